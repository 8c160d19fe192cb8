// Package logtext picks numbers and words out of the lines of a log. Its functions take any text,
// such as a line that was cut short, and those that are called for each step do not allocate.
package logtext

import (
	"bytes"
	"math"
	"regexp"
	"strconv"
	"time"
)

// Escape starts a terminal control sequence.
const Escape = 0x1b

// AppendPlain appends line without its terminal control sequences.
func AppendPlain(plain, line []byte) []byte {
	for {
		before, after, found := bytes.Cut(line, []byte{Escape, '['})
		plain = append(plain, before...)
		if !found {
			return plain
		}
		// A sequence ends with its first letter.
		end := 0
		for end < len(after) && after[end] < '@' {
			end++
		}
		line = after[min(end+1, len(after)):]
	}
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

// LeadingNumber reads the digits that text starts with, and returns what follows them. A number
// that is too large for any limit is read as MaxInt32.
func LeadingNumber(text []byte) (n int, rest []byte) {
	i := 0
	for ; i < len(text) && isDigit(text[i]); i++ {
		n = min(n*10+int(text[i]-'0'), math.MaxInt32)
	}
	return n, text[i:]
}

// Number is the number that text starts with, or 0.
func Number(text []byte) int {
	n, _ := LeadingNumber(text)
	return n
}

// NumberAfter is the number that follows key, or 0.
func NumberAfter(text []byte, key string) int {
	_, rest, _ := bytes.Cut(text, []byte(key))
	return Number(rest)
}

// DecimalAfter is the number, such as 2.58, that follows key, or 0.
func DecimalAfter(text []byte, key string) float64 {
	_, rest, _ := bytes.Cut(text, []byte(key))
	whole, rest := LeadingNumber(rest)
	value := float64(whole)
	fraction, found := bytes.CutPrefix(rest, []byte("."))
	for i, unit := 0, 0.1; found && i < len(fraction) && isDigit(fraction[i]); i, unit = i+1, unit/10 {
		value += float64(fraction[i]-'0') * unit
	}
	return value
}

// AppendNumbers appends every run of digits in text.
func AppendNumbers(numbers []int, text []byte) []int {
	for len(text) > 0 {
		if !isDigit(text[0]) {
			text = text[1:]
			continue
		}
		var n int
		n, text = LeadingNumber(text)
		numbers = append(numbers, n)
	}
	return numbers
}

// Between returns the text after the first open, up to the next end.
func Between(text []byte, open, end string) (inner []byte, found bool) {
	_, rest, _ := bytes.Cut(text, []byte(open))
	inner, _, found = bytes.Cut(rest, []byte(end))
	return inner, found
}

// Contains is [bytes.Contains] for a string.
func Contains(text []byte, part string) bool { return bytes.Contains(text, []byte(part)) }

// ByteSize reads a number of bytes with a binary prefix such as G. It is NaN if value is no number.
func ByteSize(value, prefix []byte) float64 {
	size, err := strconv.ParseFloat(string(value), 64)
	if err != nil || math.IsInf(size, 0) {
		return math.NaN()
	}
	return math.Ldexp(size, 10*bytes.Index([]byte(" KMGT"), prefix))
}

var (
	// Container runtimes stamp lines to the nanosecond, and the engines to the second.
	containerStamp = regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)`)
	engineStamp    = regexp.MustCompile(`\d\d-\d\d \d\d:\d\d:\d\d`)
)

// Time is the finest time stamp in a line, or the zero time if it has none.
func Time(line []byte) time.Time {
	at, err := time.Parse(time.RFC3339Nano, string(containerStamp.Find(line)))
	if err != nil {
		at, _ = time.Parse("01-02 15:04:05", string(engineStamp.Find(line)))
	}
	return at
}
