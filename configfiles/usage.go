package configfiles

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Recording is a usage table with what is known of where it came from. On disk the table stays
// plain, and the rest goes in NAME.csv.origin beside it.
type Recording struct {
	Origin
	// Runs has, for each run of an engine in the table, its id and how many steps it gave. That is
	// how [Merge] knows a later snapshot of a run from another run.
	Runs  map[string]int64 `json:"runs,omitempty"`
	Usage bucketing.Usage  `json:"-"`
	// Times is what was measured of each bucket, or nil.
	Times bucketing.Times `json:"-"`
	// Warnings say what the reader doubted, for the caller to log. They are not saved.
	Warnings []string `json:"-"`
}

// NewRunID returns a random id for one run of an engine.
func NewRunID() string { return strings.ToLower(rand.Text()[:16]) }

// NewRecording is the usage of one run so far.
func NewRecording(origin Origin, runID string, usage bucketing.Usage) Recording {
	return Recording{Origin: origin, Runs: map[string]int64{runID: usage.Steps()}, Usage: usage}
}

const usageSuffix = ".usage.csv"

// UsagePath is NAME.usage.csv for the bucket file NAME.EXT.
func UsagePath(bucketPath string) string {
	return strings.TrimSuffix(bucketPath, filepath.Ext(bucketPath)) + usageSuffix
}

func isUsageName(path string) bool { return strings.HasSuffix(strings.ToLower(path), usageSuffix) }

// maxSteps keeps every sum of counts exact, also as a float64.
const maxSteps = 1 << 53

var errTooManySteps = errors.New("the counts add up to more than the limit of 2^53 steps")

var usageTable = table.Options{MaxBytes: maxUsageBytes, Headers: []table.Header{
	{Required: []string{"phase", "batch_size", "query_len", "blocks", "count"}},
}}

// ReadUsage reads a usage table, and its origin if it has one. Rows of one shape add up. The error
// wraps [os.ErrNotExist] only if there is no such table.
func ReadUsage(path string) (Recording, error) {
	rows, err := table.Open(path, usageTable)
	if err != nil {
		return Recording{}, err
	}
	usage, err := readRows(rows)
	if err := errors.Join(err, rows.Close()); err != nil {
		return Recording{}, err
	}
	return withOrigin(path, usage)
}

// withOrigin reads the origin of a table that has been read. Writers replace the origin first, so
// in this order it names every run in the table.
func withOrigin(path string, usage bucketing.Usage) (Recording, error) {
	recording := Recording{Usage: usage}
	known := recording.keys()
	known["runs"] = into(&recording.Runs, node.runs)
	if err := readOrigin(path, known); err != nil {
		return Recording{}, err
	}
	return recording, nil
}

func readRows(rows *table.Reader) (bucketing.Usage, error) {
	usage := bucketing.Usage{}
	var steps int64
	for rows.Next() {
		phase, err := bucketing.ParsePhase(rows.Text(0))
		rows.Fail(err)
		shape := bucketing.Shape{Phase: phase, Batch: rows.Int(1), Query: rows.Int(2), Blocks: rows.Int(3)}
		rows.Fail(shape.Validate())
		count := int64(rows.Int(4))
		if steps += count; steps > maxSteps {
			rows.Fail(errTooManySteps)
		}
		if count > 0 {
			usage[shape] += count
		}
	}
	return usage, rows.Err()
}

func (n node) runs() (map[string]int64, error) {
	runs := map[string]int64{}
	return runs, n.entries(func(id, value node) error {
		steps, err := value.whole()
		runs[id.Value] = int64(steps)
		return err
	})
}

// WriteUsage replaces the usage table at path, and its origin.
func WriteUsage(path string, recording Recording) error {
	outputs, err := recording.outputs(path, rowsOf(recording.Usage))
	if err != nil {
		return err
	}
	return replace(outputs...)
}

// outputs encodes r, whose rows are given: the origin, then the table. It refuses what [ReadUsage] would.
func (r Recording) outputs(path string, rows []row) ([]output, error) {
	if err := checkUsagePath(path); err != nil {
		return nil, err
	}
	text, err := encodeUsage(rows)
	if err := errors.Join(err, r.Limits.Validate()); err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	if len(text) > maxUsageBytes {
		return nil, fmt.Errorf("write %s: %d shapes pass the limit of %d MiB; record to a new path", path, len(r.Usage), maxUsageBytes>>20)
	}
	header := r.document()
	header.Runs = r.Runs
	origin, err := originOutput(path, header)
	return []output{origin, {path, text}}, err
}

// checkUsagePath keeps a table from taking a name that would be read as another format.
func checkUsagePath(path string) error {
	if _, err := formatOf(path); err == nil && extension(path) != ".csv" {
		return fmt.Errorf("%s is the name of a bucket file, and usage is a table: use %s", path, UsagePath(path))
	}
	return nil
}

// WriteTable writes the usage as sorted CSV, which is also the body of an HTTP response.
func (r Recording) WriteTable(w io.Writer) error {
	text, err := encodeUsage(rowsOf(r.Usage))
	if err == nil {
		_, err = w.Write(text)
	}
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

// encodeUsage runs every second while recording, under the lock. No cell can need quotes, and gocsv
// would take as long as all the rest.
func encodeUsage(rows []row) ([]byte, error) {
	text := fmt.Appendln(make([]byte, 0, 24*len(rows)), usageTable.Headers[0])
	var steps int64
	for _, row := range rows {
		shape, count := row.Shape, row.count
		switch err := shape.Validate(); {
		case err != nil:
			return nil, fmt.Errorf("shape %v: %w", shape, err)
		case count < 0:
			return nil, fmt.Errorf("shape %v has a negative count", shape)
		case count > maxSteps-steps:
			return nil, errTooManySteps
		case count == 0:
			continue
		}
		steps += count
		text = append(text, shape.Phase.String()...)
		for _, cell := range [...]int64{int64(shape.Batch), int64(shape.Query), int64(shape.Blocks), count} {
			text = strconv.AppendInt(append(text, ','), cell, 10)
		}
		text = append(text, '\n')
	}
	return text, nil
}

// OriginHeader is the HTTP header that carries a recording's origin beside its table.
const OriginHeader = "Bucketwarm-Origin"

// Header is the value of [OriginHeader]: the origin and the runs, as one line of JSON.
func (r Recording) Header() string {
	text, _ := json.Marshal(r) // strings and whole numbers always encode
	return string(text)
}

// DecodeUsage reads what [Recording.WriteTable] and [Recording.Header] wrote. The header may be
// empty. Errors call the source name.
func DecodeUsage(name string, body io.Reader, header string) (Recording, error) {
	var recording Recording
	if header != "" {
		if err := errors.Join(json.Unmarshal([]byte(header), &recording), recording.Limits.Validate()); err != nil {
			return Recording{}, fmt.Errorf("%s: header %s: %w", name, OriginHeader, err)
		}
	}
	rows, err := table.NewReader(body, name, usageTable)
	if err != nil {
		return Recording{}, err
	}
	if recording.Usage, err = readRows(rows); err != nil {
		return Recording{}, err
	}
	return recording, nil
}
