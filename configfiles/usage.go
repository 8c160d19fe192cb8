package configfiles

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxUsageBytes is the most text that a usage table may hold.
const maxUsageBytes = 128 << 20

// usualRowBytes is the length of a row such as "decode,100,1,2000,10".
const usualRowBytes = 21

// maxSteps keeps every sum of counts exact, also as a float64.
const maxSteps = 1 << 53

var errTooManySteps = errors.New("the counts add up to more than the limit of 2^53 steps")

// shapeColumns start each table that has a row for a shape.
var shapeColumns = []string{"phase", "batch_size", "query_len", "blocks"}

var usageTable = table.Options{MaxBytes: maxUsageBytes, Headers: []table.Header{
	{Required: slices.Concat(shapeColumns, []string{"count"})},
}}

// decodeTable reads a usage table. It takes the cells straight from the table reader, because a table
// can have millions of rows, and recorders that share one read it every second.
func decodeTable(name string, source io.Reader) (bucketing.Usage, error) {
	rows, err := table.NewReader(source, name, usageTable)
	if err != nil {
		return nil, err
	}
	usage := make(bucketing.Usage, expectedRows(source))
	var steps int64
	for rows.Next() {
		shape := shapeIn(rows)
		count := int64(rows.Int(len(shapeColumns)))
		steps += count
		if steps > maxSteps {
			rows.Fail(errTooManySteps)
		}
		if count > 0 {
			usage[shape] += count
		}
	}
	return usage, rows.Err()
}

// expectedRows guesses the rows of a table from the size of its file, since growing a map takes about as
// long as filling it. The guess is capped, because a large file may hold few shapes.
func expectedRows(source io.Reader) int {
	const most = 1 << 18

	file, isFile := source.(*os.File)
	if !isFile {
		return 0
	}
	info, err := file.Stat()
	if err != nil {
		return 0
	}
	return int(min(info.Size()/usualRowBytes, most))
}

// shapeIn reads the shapeColumns of the current row.
func shapeIn(rows *table.Reader) bucketing.Shape {
	phase, err := bucketing.ParsePhase(rows.Text(0))
	rows.Fail(err)
	shape := bucketing.Shape{Phase: phase, Batch: rows.Int(1), Query: rows.Int(2), Blocks: rows.Int(3)}
	rows.Fail(shape.Validate())
	return shape
}

// appendShape writes the shapeColumns of a row, each with its comma.
func appendShape(text []byte, shape bucketing.Shape) []byte {
	text = append(text, shape.Phase.String()...)
	for _, size := range [...]int{shape.Batch, shape.Query, shape.Blocks} {
		text = strconv.AppendInt(append(text, ','), int64(size), 10)
	}
	return append(text, ',')
}

// WriteTable writes the usage as sorted CSV, without its origin.
func (r Recording) WriteTable(w io.Writer) error {
	text, err := encodeUsage(rowsOf(r.Usage))
	if err != nil {
		return err
	}
	_, err = w.Write(text)
	return err
}

type row struct {
	bucketing.Shape
	count int64
}

func (r row) compare(other row) int { return r.Compare(other.Shape) }

// rowsOf lists usage in order.
func rowsOf(usage bucketing.Usage) []row {
	rows := make([]row, 0, len(usage))
	for shape, count := range usage {
		rows = append(rows, row{shape, count})
	}
	slices.SortFunc(rows, row.compare)
	return rows
}

// encodeUsage refuses what [ReadUsage] would. It runs every second while recording, under the lock.
// No cell can need quotes, and gocsv would take as long as all the rest.
func encodeUsage(rows []row) ([]byte, error) {
	text := fmt.Appendln(make([]byte, 0, usualRowBytes*len(rows)), usageTable.Headers[0])
	var steps int64
	for _, row := range rows {
		switch err := row.Validate(); {
		case err != nil:
			return nil, fmt.Errorf("shape %v: %w", row.Shape, err)
		case row.count < 0:
			return nil, fmt.Errorf("shape %v has a negative count", row.Shape)
		case row.count > maxSteps-steps:
			return nil, errTooManySteps
		case row.count == 0:
			continue
		}
		steps += row.count
		text = appendShape(text, row.Shape)
		text = strconv.AppendInt(text, row.count, 10)
		text = append(text, '\n')
	}
	if len(text) > maxUsageBytes {
		return nil, fmt.Errorf("%d shapes pass the limit of %d MiB; record to a new path", len(rows), maxUsageBytes>>20)
	}
	return text, nil
}
