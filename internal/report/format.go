package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

// unknown stands in for a figure that the inputs do not give.
const unknown = "unknown"

func whole[N int | int64](n N) string { return humanize.Comma(int64(n)) }

// counted gives a number with its noun, as in "1 graph" and "2 graphs".
func counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return whole(n) + " " + noun
}

func percent(pct float64) string { return fmt.Sprintf("%.1f%%", pct) }

func roundPercent(pct float64) string { return figure(pct) + "%" }

// signedPercent gives a change. One that rounds to nothing has no sign.
func signedPercent(pct float64) string {
	if math.Abs(pct) < 0.05 {
		return percent(0)
	}
	return fmt.Sprintf("%+.1f%%", pct)
}

// share is part as a percentage of all.
func share[N int64 | float64](part, all N) float64 {
	if all == 0 {
		return 0
	}
	return 100 * float64(part) / float64(all)
}

// figure gives x, which is not negative, with three significant digits or more and no exponent.
func figure(x float64) string {
	if x == 0 || x >= 100 {
		return whole(int64(math.Round(x)))
	}
	decimals := max(1, 2-int(math.Floor(math.Log10(x))))
	text := strconv.FormatFloat(x, 'f', decimals, 64)
	return strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
}

// compact gives a round count in the room of a tick.
func compact(x float64) string {
	value, prefix := humanize.ComputeSI(x)
	return figure(value) + prefix
}

// millis gives a time in the unit that suits it.
func millis(ms float64) string {
	switch {
	case ms >= 120_000:
		return figure(ms/60_000) + " min"
	case ms >= 1000:
		return figure(ms/1000) + " s"
	}
	return figure(ms) + " ms"
}

// ifKnown formats a measure that cannot be zero, so that zero means it was not taken.
func ifKnown(x float64, format func(float64) string) string {
	if !(x > 0) {
		return unknown
	}
	return format(x)
}

// sentence makes a sentence of a clause.
func sentence(clause string) string {
	first, size := utf8.DecodeRuneInString(clause)
	return string(unicode.ToUpper(first)) + clause[size:] + "."
}
