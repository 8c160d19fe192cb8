package table

import (
	"encoding/csv"
	"errors"
	"fmt"

	"github.com/gocarina/gocsv"
)

// Whole is a cell that gocsv reads with [ParseWhole]. Into an int it would read 1.9 as 1, 010 as 8
// and an empty cell as 0.
type Whole int

// UnmarshalCSV implements [gocsv.TypeUnmarshaller].
func (w *Whole) UnmarshalCSV(text string) error {
	n, err := ParseWhole(text)
	*w = Whole(n)
	return err
}

// Decode has gocsv read the remaining rows into structs, and visits each. The csv tags are the
// names in the table's [Header]. The error of visit becomes a fault of that row.
//
// It takes about twice as long as [Reader.Next] with the cell methods, so tables with millions of
// rows use those.
func Decode[Row any](r *Reader, visit func(Row) error) error {
	cleaned := r.newBatch()
	for {
		cleaned.fill(r)
		if len(cleaned.lines) == 0 {
			return r.err
		}
		var rows []Row
		if err := gocsv.UnmarshalDecoder(cleaned, &rows); err != nil {
			return cleaned.locate(r.name, err)
		}
		for i, row := range rows {
			if err := visit(row); err != nil {
				return &Error{r.name, cleaned.lines[i], err}
			}
		}
	}
}

// batch is some cleaned rows below a row of the columns' own names. Reading by batches keeps the
// memory constant.
type batch struct {
	columns []int // those that the table has
	rows    [][]string
	lines   []int    // of the rows after the first
	cells   []string // the memory of those rows
}

const batchRows = 256

func (r *Reader) newBatch() *batch {
	var columns []int
	var names []string
	for column, name := range r.header.columns {
		if r.Has(column) {
			columns = append(columns, column)
			names = append(names, firstAlias(name))
		}
	}
	return &batch{columns: columns, rows: [][]string{names}, cells: make([]string, 0, batchRows*len(columns))}
}

// fill replaces the rows of b with the next ones.
func (b *batch) fill(r *Reader) {
	b.rows, b.lines, b.cells = b.rows[:1], b.lines[:0], b.cells[:0]
	for len(b.lines) < batchRows && r.Next() {
		start := len(b.cells)
		for _, column := range b.columns {
			b.cells = append(b.cells, r.Text(column))
		}
		b.rows = append(b.rows, b.cells[start:])
		b.lines = append(b.lines, r.line)
	}
}

// GetCSVRows implements [gocsv.Decoder].
func (b *batch) GetCSVRows() ([][]string, error) { return b.rows, nil }

// locate turns gocsv's place in the batch into a line of the file.
func (b *batch) locate(name string, err error) error {
	cell, ok := errors.AsType[*csv.ParseError](err)
	if !ok {
		return &Error{File: name, Err: err}
	}
	const firstRow = 2
	return &Error{name, b.lines[cell.Line-firstRow], fmt.Errorf("%s %w", b.rows[0][cell.Column-1], cell.Err)}
}
