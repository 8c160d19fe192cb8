// Package table reads text files, and the tables in them, as people save them: with a byte-order
// mark or gzip, any of comma, semicolon and tab, a title above the header, empty rows, stray spaces
// and columns in any order. What could mean two things is an error that names file, line and cause.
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

// Options say what a table may look like.
type Options struct {
	// Headers are the layouts to choose from. The one that has all its required columns and the
	// most columns in all wins; on a tie, the first.
	Headers []Header
	// AllowUnknown ignores the columns that the chosen header does not name.
	AllowUnknown bool
	// MaxBytes bounds the unpacked text. Zero means no limit.
	MaxBytes int64
}

// Reader streams the rows of a table in constant memory. Its first error sticks: the cell methods
// then return zero and Next returns false, so check Err before a row's values are put to use.
//
//	for rows.Next() {
//		tokens, seconds := rows.Int(0), rows.Float(1)
//		...
//	}
//	return rows.Err()
type Reader struct {
	name    string
	header  match
	width   int   // cells up to the last that has a name
	unnamed []int // cells below width that must be empty
	budget  allowance
	rows    *csv.Reader
	cells   []string
	line    int // on which the latest row starts
	file    io.Closer
	err     error
}

var errLongRow = fmt.Errorf("a row is longer than the limit of %d MiB: look for an unclosed quote", MaxLineBytes>>20)

// Open reads path up to its header. The caller closes the reader.
func Open(path string, options Options) (*Reader, error) {
	file, err := OpenFile(path, options.MaxBytes)
	if err != nil {
		return nil, err
	}
	r, err := NewReader(file, path, options)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	r.file = file
	return r, nil
}

// NewReader reads source, through [Text], up to its header. Errors call it name.
func NewReader(source io.Reader, name string, options Options) (*Reader, error) {
	text, err := Text(source, options.MaxBytes)
	if err != nil {
		return nil, &Error{File: name, Err: err}
	}
	r := &Reader{name: name, budget: allowance{text, MaxLineBytes + bufferBytes, errLongRow}}
	lines := bufio.NewReaderSize(&r.budget, bufferBytes)
	header, fault := findHeader(lines, options)
	if fault != nil {
		fault.File = name
		return nil, fault
	}
	r.header, r.line, r.rows = header, header.line, newCSV(lines, header.separator)
	for cell, name := range header.names {
		if name != "" {
			r.width = cell + 1
		}
	}
	for cell, name := range header.names[:r.width] {
		if name == "" && !options.AllowUnknown {
			r.unnamed = append(r.unnamed, cell)
		}
	}
	return r, nil
}

// Close closes the file that [Open] opened, if any.
func (r *Reader) Close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}

// Header is the index, in [Options.Headers], of the table's layout.
func (r *Reader) Header() int { return r.header.header }

// TitleLines is how many lines stand above the header.
func (r *Reader) TitleLines() int { return r.header.line - 1 }

// Has reports whether the table has a column.
func (r *Reader) Has(column int) bool { return r.header.cellOf[column] >= 0 }

// Next moves to the next row that is not empty. It returns false at the end or after an error.
func (r *Reader) Next() bool {
	for r.err == nil {
		r.budget.left = MaxLineBytes + bufferBytes
		cells, err := r.rows.Read()
		if err != nil {
			r.stop(err)
			return false
		}
		line, _ := r.rows.FieldPos(0)
		r.cells, r.line = cells, r.header.line+line
		if slices.ContainsFunc(cells, isFilled) {
			r.checkWidth()
			return r.err == nil
		}
	}
	return false
}

func isFilled(cell string) bool { return !isEmpty(cell) }

func (r *Reader) stop(err error) {
	if syntax, ok := errors.AsType[*csv.ParseError](err); ok {
		r.err = &Error{r.name, r.header.line + syntax.StartLine, syntax.Err}
	} else if errors.Is(err, errLongRow) {
		r.err = &Error{r.name, r.line + 1, err}
	} else if !errors.Is(err, io.EOF) {
		r.err = &Error{File: r.name, Err: err}
	}
}

func (r *Reader) checkWidth() {
	if len(r.cells) < r.width || slices.ContainsFunc(r.cells[r.width:], isFilled) {
		r.Fail(fmt.Errorf("the row has %d cells where the header has %d", len(r.cells), r.width))
		return
	}
	for _, cell := range r.unnamed {
		if isFilled(r.cells[cell]) {
			r.Fail(fmt.Errorf("column %d has a value and no name: remove it", cell+1))
		}
	}
}

// Fail records err as a fault of the current row, unless there already is an error.
func (r *Reader) Fail(err error) {
	if r.err == nil && err != nil {
		r.err = &Error{r.name, r.line, err}
	}
}

// Err is the first error, an [*Error], or nil.
func (r *Reader) Err() error { return r.err }

// Text is a cell of the current row without surrounding space, or "" if the table lacks the column.
func (r *Reader) Text(column int) string {
	if r.err != nil || !r.Has(column) {
		return ""
	}
	return strings.TrimSpace(r.cells[r.header.cellOf[column]])
}

// Int reads a cell with [ParseWhole]. It is 0 if the table lacks the column.
func (r *Reader) Int(column int) int {
	n, err := ParseWhole(r.Text(column))
	r.failCell(column, err)
	return n
}

// Float reads a cell with [ParseFloat]. It is 0 if the table lacks the column. A decimal comma is
// fine where it cannot be a thousands separator, and in any table with semicolons.
func (r *Reader) Float(column int) float64 {
	text := r.Text(column)
	if strings.IndexByte(text, ',') >= 0 && strings.IndexByte(text, '.') < 0 {
		if r.header.separator != ';' && mayBeThousands(text) {
			r.failCell(column, errThousands(text))
			return 0
		}
		text = strings.Replace(text, ",", ".", 1)
	}
	x, err := ParseFloat(text)
	r.failCell(column, err)
	return x
}

func (r *Reader) failCell(column int, err error) {
	if err != nil && r.Has(column) {
		r.Fail(fmt.Errorf("%s %w", r.header.names[r.header.cellOf[column]], err))
	}
}
