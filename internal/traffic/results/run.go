package results

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Run is the result of bench or simulate. As JSON it is one flat object.
type Run struct {
	Setup
	Summary
	Client  *Client  // nil unless it was measured
	Engine  *Engine  // nil unless it was simulated
	Records []Record // may be left out
}

// Simulated is the Backend of a run that had no server.
const Simulated = "simulated"

// Setup is what was run.
type Setup struct {
	Date    string `json:"date,omitzero"`
	Backend string `json:"backend"`
	Label   string `json:"label,omitzero"`
	Model   string `json:"model_id,omitzero"`
	Cost    string `json:"cost,omitzero"` // the name of a simulation's cost model

	Requests int `json:"num_prompts"`
	// Rate is zero if the arrivals were a trace's own.
	Rate        Rate             `json:"request_rate,omitzero"`
	Burstiness  float64          `json:"burstiness,omitzero"`
	Concurrency *int             `json:"max_concurrency"`
	Skipped     workload.Skipped `json:"skipped"`
}

// NewRun describes the run of spec that summary sums up.
func NewRun(backend string, spec workload.Spec, skipped workload.Skipped, summary Summary) Run {
	run := Run{Summary: summary}
	run.Setup = Setup{Backend: backend, Requests: summary.Completed + summary.Failed, Rate: Rate(spec.ArrivalRate()), Skipped: skipped}
	if run.Rate > 0 {
		run.Burstiness = cmp.Or(spec.Burstiness, 1)
	}
	if spec.Concurrency > 0 {
		run.Concurrency = &spec.Concurrency
	}
	return run
}

// Rate is requests a second. JSON has no infinity, so that is "inf".
type Rate float64

// MarshalJSON implements [json.Marshaler].
func (r Rate) MarshalJSON() ([]byte, error) {
	if math.IsInf(float64(r), 1) {
		return []byte(`"inf"`), nil
	}
	return json.Marshal(float64(r))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (r *Rate) UnmarshalJSON(text []byte) error {
	if string(text) == `"inf"` {
		*r = Rate(math.Inf(1))
		return nil
	}
	return json.Unmarshal(text, (*float64)(r))
}

// MaxLateness is how late the load generator may send, at the 99th percentile, and still be
// trusted to have kept up.
const MaxLateness = 5 * time.Millisecond

// Client is the load as the generator saw it.
type Client struct {
	PeakInFlight        int     `json:"max_concurrent_requests"`
	PeakTokensPerSecond float64 `json:"max_output_tokens_per_s"`
	P99LateMillis       float64 `json:"p99_send_lateness_ms"`
	// Bottleneck means that sends were later than [MaxLateness], so the latencies are partly the
	// generator's own.
	Bottleneck  bool `json:"client_is_bottleneck"`
	Resized     int  `json:"resized_prompts"`
	Interrupted bool `json:"interrupted"`
}

// ClientOf describes the load that records were.
func ClientOf(records []Record) *Client {
	var (
		c            Client
		late         histogram
		starts, ends []time.Duration
		tokens       = map[time.Duration]float64{} // by second
	)
	for _, r := range records {
		late.add(r.Late, 1)
		starts, ends = append(starts, r.Start), append(ends, r.Start+r.Latency)
		if r.Error != "" {
			continue
		}
		if r.Resized {
			c.Resized++
		}
		at, each := r.Start+cmp.Or(r.TTFT, r.Latency), float64(r.OutputTokens)/float64(1+len(r.ITLs))
		tokens[at/time.Second] += each
		for _, gap := range r.ITLs {
			at += gap / time.Duration(max(1, r.Samples))
			tokens[at/time.Second] += each
		}
	}
	for _, count := range tokens {
		c.PeakTokensPerSecond = max(c.PeakTokensPerSecond, math.Round(count))
	}
	slices.Sort(starts)
	slices.Sort(ends)
	for i, start := range starts {
		ended, _ := slices.BinarySearch(ends, start+1)
		c.PeakInFlight = max(c.PeakInFlight, i+1-ended)
	}
	c.P99LateMillis = late.percentile(99)
	c.Bottleneck = c.P99LateMillis > Millis(MaxLateness)
	return &c
}
