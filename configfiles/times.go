package configfiles

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// The bounds on saved times. They leave half of an origin file for its runs and its own list.
const (
	maxTimedBuckets = 8192
	maxTimesBytes   = yamlfile.MaxBytes / 2
)

// timesTable is [bucketing.Times] in an origin file. It is one block of CSV, because it is saved every
// second, and as YAML values it would take many times as long.
type timesTable bucketing.Times

var timesLayout = table.Options{Headers: []table.Header{
	{Required: slices.Concat(shapeColumns, []string{"warmup_seconds", "graph_bytes", "step_bins"})},
}}

func (t *timesTable) UnmarshalYAML(node *yaml.Node) error {
	var text yamlfile.Text
	if err := text.UnmarshalYAML(node); err != nil || text == "" {
		return err
	}
	times, err := decodeTimes(string(text))
	if fault, ok := errors.AsType[*table.Error](err); ok {
		fault.Line += node.Line
		fault.Err = fmt.Errorf("times: %w", fault.Err)
	}
	*t = timesTable(times)
	return err
}

func decodeTimes(text string) (bucketing.Times, error) {
	rows, err := table.NewReader(strings.NewReader(text), "", timesLayout)
	if err != nil {
		return nil, err
	}
	const warmupSeconds, graphBytes, stepBins = 4, 5, 6
	times := bucketing.Times{}
	for rows.Next() {
		bucket := shapeIn(rows)
		if _, repeated := times[bucket]; repeated {
			rows.Fail(fmt.Errorf("%v comes twice", bucket))
		}
		timing := bucketing.Timing{WarmupSeconds: rows.Float(warmupSeconds), GraphBytes: int64(rows.Int(graphBytes))}
		timing.Steps, err = decodeBins(rows.Text(stepBins))
		rows.Fail(err)
		times[bucket] = timing
	}
	return times, rows.Err()
}

// decodeBins reads pairs of the form bin:count, with spaces between them.
func decodeBins(text string) (bucketing.Histogram, error) {
	if text == "" {
		return nil, nil
	}
	histogram := make(bucketing.Histogram, strings.Count(text, ":"))
	for pair := range strings.FieldsSeq(text) {
		binText, countText, _ := strings.Cut(pair, ":")
		bin, binErr := strconv.Atoi(binText)
		count, countErr := table.ParseWhole(countText)
		if binErr != nil || countErr != nil || histogram[bin] > 0 || !validBin(bin, int64(count)) {
			return nil, fmt.Errorf("step_bins has %s: want BIN:COUNT, once for each bin from %d to %d",
				table.Quote(pair), bucketing.MinBin, bucketing.MaxBin)
		}
		histogram[bin] = int64(count)
	}
	return histogram, nil
}

func validBin(bin int, count int64) bool {
	return bin >= bucketing.MinBin && bin <= bucketing.MaxBin && count >= 0 && count <= maxSteps
}

// timedRow is the line of one bucket.
type timedRow struct {
	bucket bucketing.Shape
	steps  int64
	text   []byte
}

func (t timesTable) MarshalYAML() (any, error) {
	rows := make([]timedRow, 0, len(t))
	for bucket, timing := range t {
		row, err := encodeTiming(bucket, timing)
		if err != nil {
			return nil, fmt.Errorf("the times of %v: %w", bucket, err)
		}
		rows = append(rows, row)
	}
	rows = withinBounds(rows)
	slices.SortFunc(rows, func(a, b timedRow) int { return a.bucket.Compare(b.bucket) })

	text := fmt.Appendln(nil, timesLayout.Headers[0])
	for _, row := range rows {
		text = append(text, row.text...)
	}
	return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.LiteralStyle, Value: string(text)}, nil
}

func encodeTiming(bucket bucketing.Shape, timing bucketing.Timing) (timedRow, error) {
	seconds := timing.WarmupSeconds
	if math.IsNaN(seconds) || math.IsInf(seconds, 0) || seconds < 0 || timing.GraphBytes < 0 {
		return timedRow{}, fmt.Errorf("a warmup cannot take %g seconds and %d bytes", seconds, timing.GraphBytes)
	}
	row := timedRow{bucket: bucket, text: appendShape(nil, bucket)}
	row.text = append(strconv.AppendFloat(row.text, seconds, 'g', -1, 64), ',')
	row.text = append(strconv.AppendInt(row.text, timing.GraphBytes, 10), ',')
	for _, bin := range slices.Sorted(maps.Keys(timing.Steps)) {
		count := timing.Steps[bin]
		if !validBin(bin, count) {
			return timedRow{}, fmt.Errorf("bin %d cannot hold %d steps", bin, count)
		}
		if count == 0 {
			continue
		}
		if row.steps > 0 {
			row.text = append(row.text, ' ')
		}
		row.text = append(strconv.AppendInt(row.text, int64(bin), 10), ':')
		row.text = strconv.AppendInt(row.text, count, 10)
		row.steps += count
	}
	row.text = append(row.text, '\n')
	return row, bucket.Validate()
}

// withinBounds keeps the rows with the most steps. Among equals it goes by a hash, so that the
// warmups that stay are spread over all sizes and both phases.
func withinBounds(rows []timedRow) []timedRow {
	slices.SortFunc(rows, func(a, b timedRow) int {
		return cmp.Or(cmp.Compare(b.steps, a.steps), cmp.Compare(hashOf(a.bucket), hashOf(b.bucket)))
	})
	var size int
	for i, row := range rows {
		size += len(row.text)
		if i == maxTimedBuckets || size > maxTimesBytes {
			return rows[:i]
		}
	}
	return rows
}

// addTimes adds times to those of r, whose origin already covers them.
func (r *Recording) addTimes(times bucketing.Times) {
	if r.Device == severalDevices {
		r.Times = nil
		return
	}
	if r.Times == nil && len(times) > 0 {
		r.Times = bucketing.Times{}
	}
	r.Times.Add(times)
}
