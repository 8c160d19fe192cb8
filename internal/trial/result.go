package trial

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Result is what a trial wrote and measured.
type Result struct {
	File      string `json:"file"`
	UsageFile string `json:"usage_file"`
	// CostFile is set if a cost was fitted and saved.
	CostFile string `json:"cost_file,omitzero"`
	// Planned is false if File holds the buckets that ran.
	Planned bool   `json:"planned"`
	Engine  string `json:"engine"`
	// Device is what the engine ran on, if it said.
	Device string `json:"device,omitzero"`
	// NoCompileCost means that the backend interprets, so fewer graphs save it no compiling.
	NoCompileCost bool `json:"no_compile_cost"`
	// Cost names the model behind the plan and every padding figure.
	Cost          string `json:"cost"`
	DefaultGraphs int    `json:"default_graphs"`

	// Recording served the first half, with compiles left out of its times. The others served the
	// second half, in this order: on the file, on the engine's own list, and on the file again.
	Recording  Measured  `json:"recording"`
	Calibrated Measured  `json:"calibrated"`
	Default    *Measured `json:"default,omitzero"`
	Repeated   *Measured `json:"calibrated_again,omitzero"`

	Comparison *Comparison `json:"comparison,omitzero"`
	Prediction *Prediction `json:"prediction,omitzero"`

	Skipped  workload.Skipped `json:"skipped_requests"`
	Warnings []string         `json:"warnings"`
}

// MeasuredRuns lists the runs that served the second half, in their order.
func (r Result) MeasuredRuns() []Measured {
	if r.Default == nil {
		return []Measured{r.Calibrated}
	}
	return []Measured{r.Calibrated, *r.Default, *r.Repeated}
}

// Failed reports whether any request of the second half failed.
func (r Result) Failed() bool {
	return slices.ContainsFunc(r.MeasuredRuns(), func(m Measured) bool { return m.Failed > 0 })
}

// Measured is one start of the engine.
type Measured struct {
	// Graphs and GraphBytes are those held when the engine became ready; for the recording, Graphs
	// are those held at the end.
	Graphs          int     `json:"graphs"`
	GraphBytes      int64   `json:"graph_bytes"`
	ReadySeconds    float64 `json:"ready_seconds"`
	WarmupSeconds   float64 `json:"warmup_seconds"`
	RuntimeCompiles int     `json:"runtime_compiles"`
	Steps           int64   `json:"steps"`
	PaddingPct      float64 `json:"padding_pct"`

	Requests int `json:"requests"`
	Failed   int `json:"failed"`
	// Failures counts the failed requests by cause.
	Failures map[string]int `json:"failures,omitempty"`

	MeanTTFT      float64 `json:"mean_ttft_ms"`
	P99TTFT       float64 `json:"p99_ttft_ms"`
	MeanTPOT      float64 `json:"mean_tpot_ms"`
	MeanLatency   float64 `json:"mean_e2el_ms"`
	MedianLatency float64 `json:"median_e2el_ms"`
	P99Latency    float64 `json:"p99_e2el_ms"`
}

// measured sums up a run, with its padding priced by cost.
func (r *run) measured(cost bucketing.Cost) Measured {
	m := Measured{
		Graphs:          r.atReady.Graphs,
		GraphBytes:      r.atReady.GraphBytes,
		ReadySeconds:    r.timeToReady.Seconds(),
		WarmupSeconds:   r.atEnd.WarmupSeconds,
		RuntimeCompiles: r.atEnd.Misses,

		Requests: r.summary.Completed + r.summary.Failed,
		Failed:   r.summary.Failed,
		Failures: r.summary.Failures,

		MeanTTFT:      r.summary.TTFT.Mean,
		P99TTFT:       r.summary.TTFT.Percentiles[99],
		MeanTPOT:      r.summary.TPOT.Mean,
		MeanLatency:   r.summary.E2EL.Mean,
		MedianLatency: r.summary.E2EL.Median,
		P99Latency:    r.summary.E2EL.Percentiles[99],
	}
	if r.atEnd.Rules != nil {
		evaluation := bucketing.Evaluate(r.atEnd.Rules, cost, r.atEnd.Buckets, r.traffic.Usage)
		m.Steps = evaluation.Steps
		m.PaddingPct = evaluation.PaddingPct
	}
	return m
}
