package fit

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxFileBytes is the limit on the text of a table: millions of rows.
const maxFileBytes = 256 << 20

var ownHeader = table.Header{
	Required: []string{"phase", "batch_size", "query_len", "blocks"},
	Optional: []string{
		"block_size", "step_ms", "compile_seconds", "graph_bytes", "out_of_memory",
		"model", "device", "tensor_parallel",
	},
}

// The columns of ownHeader.
const (
	phaseColumn = iota
	batchColumn
	queryColumn
	blocksColumn
	blockSizeColumn
	stepColumn
	compileColumn
	bytesColumn
	outOfMemoryColumn
	modelColumn
	deviceColumn
	degreeColumn
)

// splitwiseHeader is that of perf_model.csv in Splitwise's simulator.
var splitwiseHeader = table.Header{
	Required: []string{
		"model", "hardware", "tensor_parallel", "batch_size", "prompt_size", "token_size", "prompt_time", "token_time",
	},
	Optional: []string{"peak_power", "average_power", "e2e_time"},
}

// The columns of splitwiseHeader.
const (
	splitwiseModel = iota
	splitwiseHardware
	splitwiseDegree
	splitwiseBatch
	splitwisePromptTokens
	splitwiseOutputTokens
	splitwisePrefillMillis
	splitwiseDecodeMillis
)

// Unknown columns are refused, since a misspelt step_ms would otherwise read as "not measured".
var tableOptions = table.Options{Headers: []table.Header{ownHeader, splitwiseHeader}, MaxBytes: maxFileBytes}

// ReadFile reads a table that [Write] wrote, or one of Splitwise's.
func ReadFile(path string) ([]Measurement, error) {
	rows, err := table.Open(path, tableOptions)
	if err != nil {
		return nil, err
	}
	measurements, err := readRows(rows)
	return measurements, errors.Join(err, rows.Close())
}

func readRows(rows *table.Reader) ([]Measurement, error) {
	appendRow := appendOwn
	if rows.Header() == 1 {
		appendRow = appendSplitwise
	}
	var all []Measurement
	for rows.Next() {
		before := len(all)
		all = appendRow(all, rows)
		for _, m := range all[before:] {
			rows.Fail(m.validate())
		}
	}
	if err := rows.Err(); err != nil {
		return nil, err
	}
	return all, nil
}

func appendOwn(all []Measurement, row *table.Reader) []Measurement {
	phase, err := bucketing.ParsePhase(row.Text(phaseColumn))
	row.Fail(err)
	m := Measurement{
		Group: Group{
			Model:          unguard(row.Text(modelColumn)),
			Device:         unguard(row.Text(deviceColumn)),
			TensorParallel: optional(row, degreeColumn, row.Int),
		},
		Shape: bucketing.Shape{
			Phase:  phase,
			Batch:  row.Int(batchColumn),
			Query:  row.Int(queryColumn),
			Blocks: row.Int(blocksColumn),
		},
		BlockSize:      optional(row, blockSizeColumn, row.Int),
		StepMillis:     optional(row, stepColumn, row.Float),
		CompileSeconds: optional(row, compileColumn, row.Float),
		GraphBytes:     int64(optional(row, bytesColumn, row.Int)),
	}
	if text := row.Text(outOfMemoryColumn); text != "" {
		m.OutOfMemory, err = strconv.ParseBool(text)
		if err != nil {
			row.Fail(fmt.Errorf("out_of_memory is %s: want true, false or nothing", table.Quote(text)))
		}
	}
	return append(all, m)
}

// optional reads a cell that may be empty, which means 0.
func optional[T int | float64](row *table.Reader, column int, read func(column int) T) T {
	if row.Text(column) == "" {
		return 0
	}
	return read(column)
}

// appendSplitwise reads a batch of like requests as two shapes, in blocks of one token. The decode
// time is a mean over the whole output, so it goes with the context half-way through.
func appendSplitwise(all []Measurement, row *table.Reader) []Measurement {
	group := Group{
		Model:          row.Text(splitwiseModel),
		Device:         row.Text(splitwiseHardware),
		TensorParallel: row.Int(splitwiseDegree),
	}
	batch := row.Int(splitwiseBatch)
	prompt := row.Int(splitwisePromptTokens)
	output := row.Int(splitwiseOutputTokens)
	// The cap keeps the product from overflowing, and still makes the shape invalid.
	context := batch * min(prompt+output/2, bucketing.MaxBlocks+1)

	prefill := Measurement{Group: group, Shape: bucketing.PrefillShape(batch, prompt, 0), BlockSize: 1}
	prefill.StepMillis = row.Float(splitwisePrefillMillis)
	decode := Measurement{Group: group, Shape: bucketing.DecodeShape(batch, context), BlockSize: 1}
	decode.StepMillis = row.Float(splitwiseDecodeMillis)
	return append(all, prefill, decode)
}

// Write writes measurements as a table, in their order. What was not measured is left empty.
func Write(w io.Writer, measurements []Measurement) error {
	rows := [][]string{slices.Concat(ownHeader.Required, ownHeader.Optional)}
	for _, m := range measurements {
		outOfMemory := ""
		if m.OutOfMemory {
			outOfMemory = "true"
		}
		rows = append(rows, []string{
			m.Shape.Phase.String(),
			strconv.Itoa(m.Shape.Batch), strconv.Itoa(m.Shape.Query), strconv.Itoa(m.Shape.Blocks),
			cell(m.BlockSize), cell(m.StepMillis), cell(m.CompileSeconds), cell(m.GraphBytes), outOfMemory,
			guard(m.Group.Model), guard(m.Group.Device), cell(m.Group.TensorParallel),
		})
	}
	return csv.NewWriter(w).WriteAll(rows)
}

func cell[T int | int64 | float64](value T) string {
	if value == 0 {
		return ""
	}
	return strconv.FormatFloat(float64(value), 'f', -1, 64)
}

// guard keeps a spreadsheet from running a name as a formula, and unguard undoes that.
func guard(name string) string {
	if strings.IndexAny(name, "=+-@'\t\r") == 0 {
		return "'" + name
	}
	return name
}

func unguard(cell string) string { return strings.TrimPrefix(cell, "'") }
