package trial

import (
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
	// Device is the built-in engine's backend.
	Device string `json:"device,omitzero"`
	// NoCompileCost means that the backend interprets, so fewer graphs save it no compiling.
	NoCompileCost bool `json:"no_compile_cost"`
	// Cost names the model behind the plan and every padding figure.
	Cost          string `json:"cost"`
	DefaultGraphs int    `json:"default_graphs"`

	// Recording served the first half, with compiles left out of its times. The others served the
	// second half.
	Recording  Measured    `json:"recording"`
	Calibrated Measured    `json:"calibrated"`
	Default    *Measured   `json:"default,omitzero"`
	Prediction *Prediction `json:"prediction,omitzero"`

	Skipped  workload.Skipped `json:"skipped_requests"`
	Warnings []string         `json:"warnings"`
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

func (r *run) summary(cost bucketing.Cost) Measured {
	status, s := r.Status(), r.served
	m := Measured{
		Graphs: r.atReady.Graphs, GraphBytes: r.atReady.GraphBytes, ReadySeconds: r.ready.Seconds(),
		WarmupSeconds: status.WarmupSeconds, RuntimeCompiles: status.Misses,
		Requests: s.Completed + s.Failed, Failed: s.Failed, Failures: s.Failures,
		MeanTTFT: s.TTFT.Mean, P99TTFT: s.TTFT.Percentiles[99], MeanTPOT: s.TPOT.Mean,
		MeanLatency: s.E2EL.Mean, MedianLatency: s.E2EL.Median, P99Latency: s.E2EL.Percentiles[99],
	}
	if traffic, _ := r.Recording(); status.Rules != nil {
		evaluation := bucketing.Evaluate(status.Rules, cost, status.Buckets, traffic.Usage)
		m.Steps, m.PaddingPct = evaluation.Steps, evaluation.PaddingPct
	}
	return m
}
