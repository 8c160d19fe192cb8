package workload

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// layout is one way to name the columns of a trace, in a table's header or as JSON keys. Each name
// may list its aliases, as in "input_len|prompt_len".
type layout struct {
	input, output string
	// arrivals are the columns that may give the arrival. If a trace has several, the last counts.
	arrivals []arrivalColumn
}

// arrivalColumn holds either dates or numbers.
type arrivalColumn struct {
	name string
	unit time.Duration // of its numbers; zero if that is unknown
}

// arrivalColumns are the columns for an arrival, where a numeric timestamp has the given unit.
func arrivalColumns(timestampUnit time.Duration) []arrivalColumn {
	return []arrivalColumn{
		{"timestamp", timestampUnit},
		{"arrived_at|arrival_s|arrival_time", time.Second},
		{"arrival_ms", time.Millisecond},
		{"arrival_us", time.Microsecond},
	}
}

var (
	// publishedLayout is that of Azure, BurstGPT and Vidur, which count a timestamp in seconds.
	publishedLayout = layout{
		input:    "ContextTokens|Request tokens|num_prefill_tokens",
		output:   "GeneratedTokens|Response tokens|num_decode_tokens",
		arrivals: arrivalColumns(time.Second),
	}
	// plainLayout is for anyone's own trace, whose timestamp could as well be in milliseconds.
	plainLayout = layout{
		input:    "input_tokens|input_length|input_len|prompt_tokens|prompt_length|prompt_len",
		output:   "output_tokens|output_length|output_len|completion_tokens",
		arrivals: arrivalColumns(0),
	}
)

// Columns gives the names that a trace has for our columns. The zero value means the names that we
// know. It is a flag value, written like "input_tokens=in,output_tokens=out,arrival_s=t".
type Columns struct {
	input, output string
	arrival       arrivalColumn
}

// arrivalUnits are our names for the arrival in [Columns].
var arrivalUnits = map[string]time.Duration{
	"arrival_s":  time.Second,
	"arrival_ms": time.Millisecond,
	"arrival_us": time.Microsecond,
	"arrival_ns": time.Nanosecond,
}

// Set adds the pairs in text.
func (c *Columns) Set(text string) error {
	for pair := range strings.SplitSeq(text, ",") {
		ours, theirs, _ := strings.Cut(pair, "=")
		ours = strings.TrimSpace(ours)
		theirs = strings.TrimSpace(theirs)
		var name *string
		switch {
		case ours == "input_tokens":
			name = &c.input
		case ours == "output_tokens":
			name = &c.output
		case arrivalUnits[ours] != 0:
			name = &c.arrival.name
			c.arrival.unit = arrivalUnits[ours]
		default:
			return fmt.Errorf("%q does not start with our name: want input_tokens, output_tokens or one of %s, then =NAME",
				pair, strings.Join(slices.Sorted(maps.Keys(arrivalUnits)), ", "))
		}
		if theirs == "" {
			return fmt.Errorf("%q lacks the trace's name, as in %s=NAME", pair, ours)
		}
		if *name != "" {
			return fmt.Errorf("%q names a column that is already %q", pair, *name)
		}
		*name = theirs
	}
	return nil
}

func (c *Columns) String() string {
	var pairs []string
	if c.input != "" {
		pairs = append(pairs, "input_tokens="+c.input)
	}
	if c.output != "" {
		pairs = append(pairs, "output_tokens="+c.output)
	}
	for ours, unit := range arrivalUnits {
		if unit == c.arrival.unit {
			pairs = append(pairs, ours+"="+c.arrival.name)
		}
	}
	return strings.Join(pairs, ",")
}

// Type names the value in help.
func (*Columns) Type() string { return "NAMES" }

// layouts lists the layouts that a trace may have. A column that c does not name may have any name
// that we know.
func (c Columns) layouts() []layout {
	if c == (Columns{}) {
		return []layout{publishedLayout, plainLayout}
	}
	mapped := layout{
		input:    cmp.Or(c.input, plainLayout.input+"|"+publishedLayout.input),
		output:   cmp.Or(c.output, plainLayout.output+"|"+publishedLayout.output),
		arrivals: plainLayout.arrivals,
	}
	if c.arrival.name != "" {
		mapped.arrivals = []arrivalColumn{c.arrival}
	}
	return []layout{mapped}
}

// otherNamesHint ends the error for a trace whose columns we do not know.
const otherNamesHint = "for other names, give --trace-columns input_tokens=NAME,output_tokens=NAME,arrival_s=NAME"

var errUnknownUnit = errors.New(
	"the unit of timestamp is unknown: give --trace-columns arrival_s=timestamp, or arrival_ms, arrival_us or arrival_ns")

// sinceEpoch converts a number of units to a time.
func sinceEpoch(value float64, unit time.Duration) (time.Duration, error) {
	if unit == 0 {
		return 0, errUnknownUnit
	}
	nanos := math.Round(value * float64(unit))
	if nanos > float64(maxArrival) {
		return 0, fmt.Errorf("arrival %v is too large for a time in units of %v", value, unit)
	}
	return time.Duration(nanos), nil
}

// looksLikeDate tells a date, in any spelling, from a number.
func looksLikeDate(text string) bool {
	return strings.Contains(text, ":") || strings.Count(text, "/")+strings.Count(text, "-") > 1
}

// dateLayouts take any fraction of a second. A time without a zone is taken as UTC.
var dateLayouts = []string{
	time.DateTime,
	time.DateTime + "Z07:00",
	time.RFC3339,
	"2006-01-02T15:04:05",
	"2006/01/02 15:04:05",
	time.DateTime + "Z07",
}

func parseDate(text string) (time.Duration, error) {
	for _, layout := range dateLayouts {
		date, err := time.Parse(layout, text)
		if err == nil && date.Year() >= 1900 && date.Year() < 2100 {
			return time.Duration(date.UnixNano()), nil
		}
	}
	return 0, fmt.Errorf(
		"arrival %s is not a time like 2024-05-10 18:17:03.98: write the year first, and keep the seconds", table.Quote(text))
}
