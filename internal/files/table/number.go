package table

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
)

var errEmpty = errors.New("is empty: want a number")

// ParseWhole reads a decimal whole number that is not negative. It takes 128.0 and 1e+05, as
// spreadsheets and R write them, and refuses whatever could mean another number. An error reads on
// from the name of the value.
func ParseWhole(text string) (int, error) {
	digits, n := 0, 0
	for ; digits < len(text) && text[digits]-'0' <= 9; digits++ {
		n = n*10 + int(text[digits]-'0')
	}
	rest := text[digits:]
	switch {
	case text == "":
		return 0, errEmpty
	case text[0] == '-':
		return 0, fmt.Errorf("%s is negative: want 0 or more", Quote(text))
	case digits > 18:
		return 0, fmt.Errorf("%s is too large", Quote(text))
	case digits > 1 && text[0] == '0':
		return 0, errLeadingZero(text)
	case rest == "":
		return n, nil
	case mayBeThousands(text):
		return 0, errThousands(text)
	case digits > 0 && len(rest) > 1 && (rest[0] == '.' || rest[0] == ',') && strings.Trim(rest[1:], "0") == "":
		return n, nil
	}
	// The digits must match too, so that 1.00000000000000000001 is not 1.
	if x, err := ParseFloat(text); err == nil && digits > 0 && x == math.Trunc(x) && x < 1e15 {
		mantissa, _, _ := strings.Cut(strings.ToLower(text), "e")
		if significant(mantissa) == significant(strconv.Itoa(int(x))) {
			return int(x), nil
		}
	}
	return 0, fmt.Errorf("%s is not a whole number", Quote(text))
}

func significant(decimal string) string {
	return strings.Trim(strings.Replace(decimal, ".", "", 1), "0")
}

// ParseFloat reads a finite decimal number that is not negative. An error reads on from the name
// of the value.
func ParseFloat(text string) (float64, error) {
	switch {
	case text == "":
		return 0, errEmpty
	case len(text) > 1 && text[0] == '0' && text[1]-'0' <= 9:
		return 0, errLeadingZero(text)
	}
	x, err := strconv.ParseFloat(text, 64)
	for i := 0; i < len(text) && err == nil; i++ {
		if c := text[i]; c > '9' && c != 'e' && c != 'E' { // NaN, Inf, hexadecimal or 1_000
			err = strconv.ErrSyntax
		}
	}
	switch {
	case err != nil:
		return 0, fmt.Errorf("%s is not a decimal number", Quote(text))
	case x < 0:
		return 0, fmt.Errorf("%s is negative: want 0 or more", Quote(text))
	}
	return max(x, 0), nil // not -0
}

// mayBeThousands reports whether text has the form of 1.024 or 12,000.
func mayBeThousands(text string) bool {
	mark := strings.IndexAny(text, ".,")
	return mark >= 1 && mark <= 3 && len(text) == mark+4 && text[0] != '0' &&
		strings.Trim(text[:mark]+text[mark+1:], "0123456789") == ""
}

func errThousands(text string) error {
	return fmt.Errorf("%s may have a thousands separator or decimals: write it without the separator", Quote(text))
}

func errLeadingZero(text string) error {
	return fmt.Errorf("%s has a leading zero, which some readers take for octal: remove it", Quote(text))
}

// Quote quotes the start of some text from a file, for an error message.
func Quote(text string) string {
	const most = 60
	if len(text) > most {
		return fmt.Sprintf("%.*q...", most, text)
	}
	return strconv.Quote(text)
}
