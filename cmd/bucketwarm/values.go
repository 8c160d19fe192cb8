package main

// This file has the types that flags parse their values into.

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// engineName is a flag for an engine. A misspelt one would otherwise be written to files.
type engineName string

func (e *engineName) String() string { return string(*e) }
func (*engineName) Type() string     { return "NAME" }

func (e *engineName) Set(text string) error {
	if _, err := known.Find(text); err != nil && text != "" {
		return err
	}
	*e = engineName(text)
	return nil
}

// count is a flag for a whole number that is not negative. It is always decimal, where the flag
// package's own integers read 010 as 8.
type count int

func (c *count) String() string { return strconv.Itoa(int(*c)) }
func (*count) Type() string     { return "N" }

func (c *count) Set(text string) error {
	n, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return errors.New("want a whole number, 0 or more")
	}
	*c = count(n)
	return nil
}

var errZeroBudget = errors.New("no set fits a budget of 0: give a larger one, or leave the flag out")

// graphBudget is a [count] that refuses 0, which the planner would take for no budget.
type graphBudget count

func (g *graphBudget) String() string { return (*count)(g).String() }
func (*graphBudget) Type() string     { return "N" }

func (g *graphBudget) Set(text string) error {
	err := (*count)(g).Set(text)
	if err == nil && *g == 0 {
		return errZeroBudget
	}
	return err
}

// slowdown is a flag for the bound of [bucketing.Criteria].
type slowdown float64

func (s *slowdown) String() string { return strconv.FormatFloat(float64(*s), 'g', -1, 64) }
func (*slowdown) Type() string     { return "TIMES" }

func (s *slowdown) Set(text string) error {
	times, err := strconv.ParseFloat(text, 64)
	if err != nil || !(times >= 1) {
		return errors.New("want a number, 1 or more")
	}
	// A file and JSON can hold only finite numbers.
	*s = slowdown(min(times, 1e9))
	return nil
}

// preference is a flag for a [plan.Preference].
type preference plan.Preference

func (p *preference) String() string { return string(*p) }
func (*preference) Type() string     { return "GOAL" }

func (p *preference) Set(text string) error {
	parsed, err := plan.ParsePreference(text)
	*p = preference(parsed)
	return err
}

// seconds is a flag for a length of time: a number of seconds, or a number with a unit.
type seconds time.Duration

func (*seconds) Type() string { return "TIME" }

func (s *seconds) String() string {
	if *s == 0 {
		return "0"
	}
	return time.Duration(*s).String()
}

func (s *seconds) Set(text string) error {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return errors.New("want seconds, or a time like 500ms or 5m")
	}
	*s = seconds(d)
	return nil
}

// byteSize is a flag for an amount of memory.
type byteSize int64

func (b *byteSize) String() string { return strconv.FormatInt(int64(*b), 10) }
func (*byteSize) Type() string     { return "SIZE" }

func (b *byteSize) Set(text string) error {
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 || strings.Contains(text, ",") { // 1,5GB would be read as 15GB
		return errors.New("want bytes, or a size like 512MiB or 1.5GB")
	}
	*b = byteSize(n)
	return nil
}

// amount is a [byteSize] that is kept as a float, for arithmetic.
type amount float64

func (*amount) Type() string { return "SIZE" }

func (a *amount) String() string {
	gibibytes := float64(*a) / (1 << 30)
	switch {
	case gibibytes == 0:
		return "0"
	case gibibytes == math.Trunc(gibibytes):
		return fmt.Sprintf("%gGiB", gibibytes)
	}
	return fmt.Sprintf("%gGB", float64(*a)/1e9)
}

func (a *amount) Set(text string) error {
	var size byteSize
	err := size.Set(text)
	*a = amount(size)
	return err
}

// sloFlag adds bounds like ttft:500 to an SLO.
type sloFlag results.SLO

func (*sloFlag) String() string { return "" }
func (*sloFlag) Type() string   { return "BOUNDS" }

func (s *sloFlag) Set(text string) error {
	bounds := map[string]*time.Duration{"ttft": &s.TTFT, "tpot": &s.TPOT, "e2el": &s.E2EL}
	for pair := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		name, value, _ := strings.Cut(strings.ToLower(pair), ":")
		millis, err := table.ParseFloat(value)
		if bounds[name] == nil || err != nil || millis < 1e-3 || millis > 1e12 {
			return errors.New("want ttft, tpot or e2el, a colon, and milliseconds above 0")
		}
		*bounds[name] = time.Duration(millis * float64(time.Millisecond))
	}
	return nil
}
