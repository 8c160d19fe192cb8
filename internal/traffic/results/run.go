package results

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Run is the result of a load test or a simulation. As JSON it is one flat object.
type Run struct {
	Setup
	Summary
	// FailedUnknown means that a saved run does not tell how many requests failed. Failed is then 0.
	FailedUnknown bool

	Client     *Client     // nil unless our load generator measured the run
	Simulation *Simulation // nil unless it was simulated
	Records    []Record    // may be left out
}

// Simulated is the Backend of a run that had no server.
const Simulated = "simulated"

// DateLayout is the layout of [Setup.Date], which is vLLM's.
const DateLayout = "20060102-150405"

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
	setup := Setup{
		Backend:  backend,
		Requests: summary.Completed + summary.Failed,
		Rate:     Rate(spec.ArrivalRate()),
		Skipped:  skipped,
	}
	if setup.Rate > 0 {
		setup.Burstiness = cmp.Or(spec.Burstiness, 1)
	}
	if spec.Concurrency > 0 {
		setup.Concurrency = &spec.Concurrency
	}
	return Run{Setup: setup, Summary: summary}
}

// Caveats says why the run's figures should not be taken at face value. Each sentence reads on from
// a name for the run, as in "run.json was interrupted", and has no full stop.
func (r Run) Caveats() []string {
	var caveats []string
	if r.Client != nil && r.Client.Interrupted {
		caveats = append(caveats, "was interrupted, so it lacks the requests in flight, which tend to be the slow ones")
	}
	switch {
	case r.FailedUnknown:
		caveats = append(caveats, "does not say how many requests failed")
	case r.Failed > 0 && r.Completed == 0:
		caveats = append(caveats, fmt.Sprintf("has no latencies, since all %d requests failed%s", r.Failed, r.mainCause()))
	case r.Failed > 0:
		caveats = append(caveats, fmt.Sprintf("had %d of %d requests fail, and its latencies leave them out%s",
			r.Failed, r.Completed+r.Failed, r.mainCause()))
	}
	if r.Client != nil && r.Client.Bottleneck {
		caveats = append(caveats, fmt.Sprintf(
			"was sent %.1f ms late at p99, so the load generator is a bottleneck and its latencies are partly its own",
			r.Client.P99LateMillis))
	}
	if r.Client != nil && r.Client.Resized > 0 {
		caveats = append(caveats, fmt.Sprintf(
			"has the server's token counts, which differ from the trace's for %d prompts", r.Client.Resized))
	}
	return caveats
}

// mainCause ends a sentence about failures with their most common cause.
func (r Run) mainCause() string {
	causes := r.Causes()
	if len(causes) == 0 {
		return "; the cause was not saved"
	}
	return fmt.Sprintf("; %d with: %s", causes[0].Requests, causes[0].Text)
}

// Samples returns, in rising order, the milliseconds that the records have for the metric with that
// key. There are none if the run kept no records, or did not time that metric in them.
func (r Run) Samples(key string) []float64 {
	var samples []float64
	for _, record := range r.Records {
		if record.Error != "" {
			continue
		}
		for _, took := range record.times(key) {
			if took > 0 {
				samples = append(samples, Millis(took))
			}
		}
	}
	slices.Sort(samples)
	return samples
}

func (r Record) times(key string) []time.Duration {
	switch key {
	case "ttft":
		return []time.Duration{r.TTFT}
	case "tpot":
		return []time.Duration{r.TPOT()}
	case "itl":
		return r.ITLs
	case "e2el":
		return []time.Duration{r.Latency}
	}
	return nil
}

// Rate is requests a second. JSON has no infinity, so that is written as "inf".
type Rate float64

// MarshalJSON implements [json.Marshaler].
func (r Rate) MarshalJSON() ([]byte, error) {
	if math.IsInf(float64(r), 1) {
		return json.Marshal("inf")
	}
	return json.Marshal(float64(r))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (r *Rate) UnmarshalJSON(text []byte) error {
	var word string
	if json.Unmarshal(text, &word) == nil && word == "inf" {
		*r = Rate(math.Inf(1))
		return nil
	}
	return json.Unmarshal(text, (*float64)(r))
}
