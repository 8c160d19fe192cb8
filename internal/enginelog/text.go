package enginelog

import (
	"bytes"
	"math"
	"strconv"
)

const escape = 0x1b

// appendPlain appends line without its terminal control sequences.
func appendPlain(plain, line []byte) []byte {
	for {
		before, after, found := bytes.Cut(line, []byte{escape, '['})
		if plain = append(plain, before...); !found {
			return plain
		}
		end := 0
		for end < len(after) && after[end] < '@' {
			end++
		}
		line = after[min(end+1, len(after)):]
	}
}

func isDigit(c byte) bool { return c-'0' < 10 }

// leadingNumber reads the digits that text starts with, and returns what follows them. A number
// too large for any limit is read as MaxInt32.
func leadingNumber(text []byte) (n int, rest []byte) {
	i := 0
	for ; i < len(text) && isDigit(text[i]); i++ {
		n = min(n*10+int(text[i]-'0'), math.MaxInt32)
	}
	return n, text[i:]
}

func number(text []byte) int {
	n, _ := leadingNumber(text)
	return n
}

// numberAfter is the number that follows key, or 0.
func numberAfter(text []byte, key string) int {
	_, rest, _ := bytes.Cut(text, []byte(key))
	return number(rest)
}

// appendNumbers appends every run of digits in text.
func appendNumbers(numbers []int, text []byte) []int {
	for len(text) > 0 {
		if !isDigit(text[0]) {
			text = text[1:]
			continue
		}
		var n int
		n, text = leadingNumber(text)
		numbers = append(numbers, n)
	}
	return numbers
}

// between returns the text after the first open, up to the next end.
func between(text []byte, open, end string) ([]byte, bool) {
	_, rest, _ := bytes.Cut(text, []byte(open))
	inner, _, found := bytes.Cut(rest, []byte(end))
	return inner, found
}

// byteSize reads a number of bytes with a binary prefix such as G. It is NaN if that is no number.
func byteSize(value, prefix []byte) float64 {
	size, err := strconv.ParseFloat(string(value), 64)
	if err != nil || math.IsInf(size, 0) {
		return math.NaN()
	}
	return math.Ldexp(size, 10*bytes.Index([]byte(" KMGT"), prefix))
}

func contains(text []byte, part string) bool { return bytes.Contains(text, []byte(part)) }
