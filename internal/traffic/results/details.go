package results

import (
	"cmp"
	"fmt"
	"math"
	"strings"
	"time"
)

// details are the records of a run as they are saved: each list has an entry for each request, or
// is left out. Times are in seconds.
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

func detailsOf(records []Record) details {
	var d details
	for _, r := range records {
		gaps := make([]float64, len(r.ITLs))
		for i, gap := range r.ITLs {
			gaps[i] = toSeconds(gap)
		}
		d.InputLens = append(d.InputLens, r.InputTokens)
		d.OutputLens = append(d.OutputLens, r.OutputTokens)
		d.StartTimes = append(d.StartTimes, toSeconds(r.Start))
		d.TTFTs = append(d.TTFTs, toSeconds(r.TTFT))
		d.ITLs = append(d.ITLs, gaps)
		d.Errors = append(d.Errors, r.Error)
		d.Latencies = append(d.Latencies, toSeconds(r.Latency))
		d.Lateness = append(d.Lateness, toSeconds(r.Late))
		d.Samples = append(d.Samples, r.Samples)
	}
	return d
}

// records is the reverse of [detailsOf]. It also fills in what vLLM leaves out.
func (d details) records() ([]Record, error) {
	count, err := d.count()
	if err != nil {
		return nil, err
	}
	origin := d.origin()
	var records []Record
	for i := range count {
		r := Record{
			ID:           i,
			Start:        fromSeconds(max(0, entry(d.StartTimes, i)-origin)),
			Late:         fromSeconds(entry(d.Lateness, i)),
			TTFT:         fromSeconds(entry(d.TTFTs, i)),
			Latency:      fromSeconds(entry(d.Latencies, i)),
			InputTokens:  entry(d.InputLens, i),
			OutputTokens: entry(d.OutputLens, i),
			Samples:      entry(d.Samples, i),
			Error:        entry(d.Errors, i),
		}
		for _, gap := range entry(d.ITLs, i) {
			r.ITLs = append(r.ITLs, fromSeconds(gap))
		}
		if d.fromVLLM() {
			d.complete(&r)
		}
		records = append(records, r)
	}
	return records, nil
}

func (d details) fromVLLM() bool { return len(d.Latencies) == 0 }

// complete works out the latency and the cause of failure of a request that vLLM saved.
func (d details) complete(r *Record) {
	if len(d.ITLs) > 0 {
		r.Latency = r.TTFT
		for _, gap := range r.ITLs {
			r.Latency += gap
		}
	}
	// vLLM saves an exception as its whole traceback, and a refusal as its reason, which can be empty.
	traceback := strings.TrimSpace(r.Error)
	lastLine := traceback[strings.LastIndexByte(traceback, '\n')+1:]
	hadNoReply := len(d.TTFTs) > 0 && len(d.OutputLens) > 0 && r.TTFT == 0 && r.OutputTokens == 0
	if r.Error != "" || hadNoReply {
		r.Error = cmp.Or(lastLine, "no reply, for a cause that was not saved")
	}
}

// count is the number of requests, which all the lists must agree on.
func (d details) count() (int, error) {
	count := 0
	for _, length := range []int{
		len(d.TTFTs), len(d.InputLens), len(d.OutputLens), len(d.StartTimes), len(d.ITLs),
		len(d.Errors), len(d.Latencies), len(d.Lateness), len(d.Samples),
	} {
		count = cmp.Or(count, length)
		if length != 0 && length != count {
			return 0, fmt.Errorf("a list has %d requests, where another has %d", length, count)
		}
	}
	return count, nil
}

// origin is the start time at which the run began. Ours begin at 0. vLLM reads a clock that counts
// from boot, and leaves 0 for a request that it never sent.
func (d details) origin() float64 {
	if !d.fromVLLM() {
		return 0
	}
	earliest := math.Inf(1)
	for i, start := range d.StartTimes {
		neverSent := start == 0 && entry(d.TTFTs, i) == 0
		if !neverSent {
			earliest = min(earliest, start)
		}
	}
	return earliest
}

// entry is list[i], or zero if the list was left out.
func entry[T any](list []T, i int) T {
	if len(list) == 0 {
		var zero T
		return zero
	}
	return list[i]
}

// toSeconds keeps whole microseconds, so that files stay short.
func toSeconds(d time.Duration) float64 {
	return float64(d.Round(time.Microsecond).Microseconds()) / 1e6
}

func fromSeconds(seconds float64) time.Duration {
	return time.Duration(math.Round(seconds * float64(time.Second)))
}
