package results

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxFileBytes holds about 80 million gaps between tokens.
const maxFileBytes = 1 << 30

const wantResults = "want the results of one run of bench, simulate or vllm bench serve"

// head and details are the fixed keys of a run. Those of its metrics go between them.
type head struct {
	Setup
	Totals
	*Client
	*Engine
}

// details has an entry for each request in each list. Times are in seconds.
type details struct {
	InputLens  []int       `json:"input_lens,omitzero"`
	OutputLens []int       `json:"output_lens,omitzero"`
	StartTimes []float64   `json:"start_times,omitzero"`
	TTFTs      []float64   `json:"ttfts,omitzero"`
	ITLs       [][]float64 `json:"itls,omitzero"`
	Errors     []string    `json:"errors,omitzero"`
	// vLLM does not write these.
	Latencies []float64 `json:"latencies,omitzero"`
	Lateness  []float64 `json:"send_lateness,omitzero"`
	Samples   []int     `json:"samples,omitzero"`
}

func toSeconds(d time.Duration) float64 {
	return float64(d.Round(time.Microsecond).Microseconds()) / 1e6
}
func fromSeconds(s float64) time.Duration {
	return time.Duration(math.Round(s * float64(time.Second)))
}

func (d *details) add(r Record) {
	gaps := make([]float64, len(r.ITLs))
	for i, gap := range r.ITLs {
		gaps[i] = toSeconds(gap)
	}
	d.InputLens, d.OutputLens = append(d.InputLens, r.InputTokens), append(d.OutputLens, r.OutputTokens)
	d.StartTimes, d.TTFTs = append(d.StartTimes, toSeconds(r.Start)), append(d.TTFTs, toSeconds(r.TTFT))
	d.ITLs, d.Errors = append(d.ITLs, gaps), append(d.Errors, r.Error)
	d.Latencies, d.Lateness = append(d.Latencies, toSeconds(r.Latency)), append(d.Lateness, toSeconds(r.Late))
	d.Samples = append(d.Samples, r.Samples)
}

// entry is list[i], or zero if the list was not written.
func entry[T any](list []T, i int) (value T) {
	if len(list) > 0 {
		value = list[i]
	}
	return value
}

func (d *details) records() (records []Record, err error) {
	for _, n := range []int{len(d.InputLens), len(d.OutputLens), len(d.StartTimes), len(d.ITLs), len(d.Errors), len(d.Latencies), len(d.Lateness), len(d.Samples)} {
		if n != 0 && n != len(d.TTFTs) {
			return nil, fmt.Errorf("a list has %d requests, where ttfts has %d", n, len(d.TTFTs))
		}
	}
	for i, ttft := range d.TTFTs {
		r := Record{
			ID: i, Start: fromSeconds(entry(d.StartTimes, i)), Late: fromSeconds(entry(d.Lateness, i)), TTFT: fromSeconds(ttft),
			InputTokens: entry(d.InputLens, i), OutputTokens: entry(d.OutputLens, i), Samples: entry(d.Samples, i), Error: entry(d.Errors, i),
		}
		r.Latency = r.TTFT
		for _, gap := range entry(d.ITLs, i) {
			r.ITLs = append(r.ITLs, fromSeconds(gap))
			r.Latency += fromSeconds(gap)
		}
		if len(d.Latencies) > 0 {
			r.Latency = fromSeconds(d.Latencies[i])
		}
		records = append(records, r)
	}
	return records, nil
}

// MarshalJSON implements [json.Marshaler].
func (r Run) MarshalJSON() ([]byte, error) {
	text, err := json.Marshal(head{r.Setup, r.Totals, r.Client, r.Engine})
	if err != nil {
		return nil, err
	}
	text = text[:len(text)-1]
	for _, metric := range r.Metrics() {
		for name, millis := range metric.All() {
			text = fmt.Appendf(text, `,"%s_%s_ms":%v`, name, metric.Key, millis)
		}
	}
	if len(r.Records) == 0 {
		return append(text, '}'), nil
	}
	var d details
	for _, record := range r.Records {
		d.add(record)
	}
	lists, err := json.Marshal(d)
	if err != nil {
		return nil, err
	}
	return append(append(text, ','), lists[1:]...), nil
}

var metricKey = regexp.MustCompile(`^(mean|median|std|p[0-9.]+)_(\w+)_ms$`)

// UnmarshalJSON also reads what `vllm bench serve` saves.
func (r *Run) UnmarshalJSON(text []byte) error {
	var fixed struct {
		head
		details
	}
	var keys map[string]json.RawMessage
	if err := json.Unmarshal(text, &keys); err != nil {
		return err
	}
	if keys["completed"] == nil || keys["duration"] == nil {
		return errors.New(`no "completed" or no "duration": ` + wantResults)
	}
	if err := json.Unmarshal(text, &fixed); err != nil {
		return err
	}
	records, err := fixed.records()
	if err != nil {
		return err
	}
	*r = Run{Setup: fixed.Setup, Summary: Summary{Totals: fixed.Totals}, Client: fixed.Client, Engine: fixed.Engine, Records: records}
	for _, metric := range r.Metrics() {
		metric.Percentiles = map[float64]float64{}
		for key, value := range keys {
			if found := metricKey.FindStringSubmatch(key); found != nil && found[2] == metric.Key {
				if err := metric.set(found[1], string(value)); err != nil {
					return fmt.Errorf("%s: %w", key, err)
				}
			}
		}
	}
	return nil
}

// set is the reverse of [Stats.All].
func (s *Stats) set(name, value string) error {
	millis, err := table.ParseFloat(value)
	if err != nil {
		return err
	}
	switch name {
	case "mean":
		s.Mean = millis
	case "median":
		s.Median = millis
	case "std":
		s.Std = millis
	default:
		p, err := strconv.ParseFloat(name[1:], 64)
		if err != nil {
			return err
		}
		s.Percentiles[p] = millis
	}
	return nil
}

// WriteFile saves run as one line of JSON.
func WriteFile(path string, run Run) error {
	return atomicfile.WriteFunc(path, func(w io.Writer) error { return json.NewEncoder(w).Encode(run) })
}

// ReadFile reads a run that bench, simulate or `vllm bench serve` saved.
func ReadFile(path string) (run Run, err error) {
	text, err := table.ReadText(path, maxFileBytes)
	if err != nil {
		return Run{}, err
	}
	if err := run.UnmarshalJSON(text); err != nil {
		fault := &table.Error{File: path, Err: err}
		lineAt := func(offset int64) int { return 1 + bytes.Count(text[:offset], []byte("\n")) }
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			fault.Line, fault.Err = lineAt(syntax.Offset), fmt.Errorf("%w: %s", err, wantResults)
		} else if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			key := cmp.Or(mistyped.Field[strings.LastIndex(mistyped.Field, ".")+1:], "the file")
			fault.Line, fault.Err = lineAt(mistyped.Offset), fmt.Errorf("%s has an unexpected %s: %s", key, mistyped.Value, wantResults)
		}
		return Run{}, fault
	}
	return run, nil
}
