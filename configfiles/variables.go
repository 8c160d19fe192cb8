package configfiles

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kelseyhightower/envconfig"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// IsOn reads a switch as the engine does: true, t, 1, yes, y and on are on, in any letter case, and
// all else is off.
func IsOn(text string) bool {
	return slices.Contains([]string{"true", "t", "1", "yes", "y", "on"}, strings.ToLower(text))
}

// parseSwitch is [IsOn], but refuses a word that is neither on nor off, which is likely a slip.
func parseSwitch(text string) (bool, error) {
	if IsOn(text) || slices.Contains([]string{"false", "f", "0", "no", "n", "off"}, strings.ToLower(text)) {
		return IsOn(text), nil
	}
	return false, fmt.Errorf("%s is not true, false, yes, no, on, off, 1 or 0", table.Quote(text))
}

// variable is a typed field for envconfig, whose own types read 010 as 8 and refuse an empty value.
// Decode keeps an error for later, since envconfig would stop at the first.
type variable interface {
	envconfig.Decoder
	fault() error
}

// setting is the state of a variable.
type setting[T any] struct {
	value T
	set   bool
	err   error
}

func (s *setting[T]) decode(text string, parse func(string) (T, error)) error {
	text = strings.TrimSpace(text)
	*s = setting[T]{set: text != ""}
	if s.set {
		s.value, s.err = parse(text)
	}
	return nil
}

func (s *setting[T]) fault() error { return s.err }

func (s *setting[T]) or(unset T) T {
	if s.set {
		return s.value
	}
	return unset
}

// textVariable keeps its text as it is. It counts as set even if that is empty.
type textVariable struct{ setting[string] }

func (v *textVariable) Decode(text string) error {
	v.value, v.set = text, true
	return nil
}

type switchVariable struct{ setting[bool] }

func (v *switchVariable) Decode(text string) error { return v.decode(text, parseSwitch) }

type wholeVariable struct{ setting[int] }

func (v *wholeVariable) Decode(text string) error { return v.decode(text, table.ParseWhole) }

type shareVariable struct{ setting[float64] }

func (v *shareVariable) Decode(text string) error { return v.decode(text, parseShare) }

func parseShare(text string) (float64, error) {
	share, err := table.ParseFloat(text)
	if share > 1 {
		return 0, fmt.Errorf("%s is outside 0 to 1", table.Quote(text))
	}
	return share, err
}

type strategyVariable struct{ setting[bucketing.Strategy] }

func (v *strategyVariable) Decode(text string) error {
	return v.decode(text, oneOf(bucketing.Exponential, bucketing.Linear, bucketing.PaddingAware))
}

type orderVariable struct{ setting[bucketing.GraphOrder] }

func (v *orderVariable) Decode(text string) error {
	return v.decode(text, oneOf(bucketing.FewestTokens, bucketing.WidestBatch))
}

func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		choice := T(strings.ToLower(text))
		if !slices.Contains(choices, choice) {
			return "", fmt.Errorf("%s is not one of %v", table.Quote(text), choices)
		}
		return choice, nil
	}
}
