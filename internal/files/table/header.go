package table

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// maxTitleLines is how many lines, empty ones too, may stand above the header.
const maxTitleLines = 100

// Header is one layout that a table may have. Its columns are numbered from 0: the required ones,
// then the optional ones. A name may list its aliases, as in "time|timestamp". Letter case, spaces,
// dashes and underscores make no difference.
type Header struct{ Required, Optional []string }

func (h Header) String() string {
	names := make([]string, len(h.Required))
	for i, name := range h.Required {
		names[i] = firstAlias(name)
	}
	return strings.Join(names, ",")
}

func firstAlias(aliases string) string {
	name, _, _ := strings.Cut(aliases, "|")
	return name
}

var fillers = strings.NewReplacer(" ", "", "_", "", "-", "")

func fold(name string) string { return fillers.Replace(strings.ToLower(strings.TrimSpace(name))) }

// match is one line, split by one separator, held against one header.
type match struct {
	header    int
	separator rune
	line      int
	columns   []string // of the header
	names     []string // on the line
	cellOf    []int    // for each column of the header; -1 if it is absent
	found     int
	missing   []string
	fault     error // why the line cannot serve, even with nothing missing
}

func (m match) complete() bool { return m.found > 0 && len(m.missing) == 0 }

func (m match) beats(other match) bool {
	if m.complete() != other.complete() {
		return m.complete()
	}
	return m.found > other.found
}

func (h Header) match(names []string, allowUnknown bool) match {
	columns := slices.Concat(h.Required, h.Optional)
	columnOf := map[string]int{}
	for column, aliases := range columns {
		for alias := range strings.SplitSeq(aliases, "|") {
			columnOf[fold(alias)] = column
		}
	}
	m := match{columns: columns, names: names, cellOf: slices.Repeat([]int{-1}, len(columns))}
	for cell, name := range names {
		switch column, known := columnOf[fold(name)]; {
		case known && m.cellOf[column] >= 0:
			first := names[m.cellOf[column]]
			m.fault = fmt.Errorf("columns %s and %s mean the same: remove one", Quote(first), Quote(name))
		case known:
			m.cellOf[column] = cell
			m.found++
		case name != "" && !allowUnknown && m.fault == nil:
			m.fault = fmt.Errorf("unknown column %s: the columns are %s", Quote(name), strings.Join(columns, ", "))
		}
	}
	for column, aliases := range h.Required {
		if m.cellOf[column] < 0 {
			m.missing = append(m.missing, strings.ReplaceAll(aliases, "|", " or "))
		}
	}
	return m
}

// findHeader reads text up to and including the header. Its error has no file name yet.
func findHeader(text *bufio.Reader, options Options) (match, *Error) {
	var best match
	var titles []string
	for len(titles) <= maxTitleLines {
		line, err := text.ReadString('\n')
		if err != nil && !errors.Is(err, io.EOF) {
			return best, &Error{Line: len(titles) + 1, Err: err}
		}
		for _, separator := range ",;\t" {
			names := split(line, separator)
			for i, header := range options.Headers {
				m := header.match(names, options.AllowUnknown)
				m.header, m.separator, m.line = i, separator, len(titles)+1
				if m.beats(best) {
					best = m
				}
			}
		}
		if best.complete() {
			return best, best.check(titles)
		}
		titles = append(titles, line)
		if err != nil {
			break
		}
	}
	if best.found > 0 {
		return best, &Error{Line: best.line, Err: fmt.Errorf("the header %s lacks %s",
			Quote(strings.TrimSpace(titles[best.line-1])), strings.Join(best.missing, ", "))}
	}
	wanted := make([]string, len(options.Headers))
	for i, header := range options.Headers {
		wanted[i] = header.String()
	}
	return best, &Error{Line: 1, Err: fmt.Errorf("no header: want a line with %s", strings.Join(wanted, "; or "))}
}

// check refuses a faulty header, and a "title" that is really a row, as in a sorted file.
func (m match) check(titles []string) *Error {
	if m.fault != nil {
		return &Error{Line: m.line, Err: m.fault}
	}
	for i, title := range titles {
		cells := slices.DeleteFunc(split(title, m.separator), isEmpty)
		numbers := slices.DeleteFunc(slices.Clone(cells), func(cell string) bool {
			_, err := ParseFloat(cell)
			return err != nil
		})
		if len(cells) >= m.found && 2*len(numbers) >= m.found {
			err := fmt.Errorf("a row stands above the header on line %d: move the header up", m.line)
			return &Error{Line: i + 1, Err: err}
		}
	}
	return nil
}

func isEmpty(cell string) bool { return strings.TrimSpace(cell) == "" }

// split returns the trimmed cells of one line, or none if it is not CSV.
func split(line string, separator rune) []string {
	cells, err := newCSV(strings.NewReader(line), separator).Read()
	if err != nil {
		return nil
	}
	for i, cell := range cells {
		cells[i] = strings.TrimSpace(cell)
	}
	return cells
}

func newCSV(r io.Reader, separator rune) *csv.Reader {
	rows := csv.NewReader(r)
	rows.Comma = separator
	rows.TrimLeadingSpace = separator != '\t'
	rows.FieldsPerRecord = -1
	rows.ReuseRecord = true
	return rows
}
