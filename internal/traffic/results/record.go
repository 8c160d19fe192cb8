// Package results holds what a load test or a simulation found, in the terms and JSON keys of
// `vllm bench serve`.
//
// Each request leaves a [Record]. A [Collector] adds records up to a [Summary], and a [Run] is a
// summary together with what was run and how far to trust it. [ReadRuns] reads the runs that we
// save and those that vLLM does.
//
// No request takes no time, so a latency of zero always means that it is unknown.
package results

import "time"

// Record is what happened to one request. Its latencies count from Start.
type Record struct {
	ID      int
	Start   time.Duration // when the request was due, since the start of the run
	Late    time.Duration // how long the load generator itself held it up
	TTFT    time.Duration // to the first token; zero if the reply was not streamed
	Latency time.Duration // to the last token
	// ITLs are the gaps between the pieces of a reply. The simulator does not keep them.
	ITLs []time.Duration

	InputTokens  int
	OutputTokens int // of all samples
	Samples      int // zero means one
	// Resized means that the server counted another prompt length than the workload has.
	Resized bool
	// Error is why the request failed, or empty.
	Error string
}

// TPOT is the mean time of each token after the first, or 0 if there is none to time.
func (r Record) TPOT() time.Duration {
	if r.sampleTokens() <= 1 || r.TTFT == 0 {
		return 0
	}
	return time.Duration(float64(r.Latency-r.TTFT) / (r.sampleTokens() - 1))
}

// sampleTokens is the length of one sample. Samples are decoded side by side, so this is what the
// time for each token is taken over.
func (r Record) sampleTokens() float64 { return float64(r.OutputTokens) / float64(max(1, r.Samples)) }

// SLO is the most that a good request may take. A zero field sets no bound.
type SLO struct{ TTFT, TPOT, E2EL time.Duration }

// Met reports whether r succeeded within every bound.
func (s SLO) Met(r Record) bool {
	within := func(took, bound time.Duration) bool { return bound == 0 || took <= bound }
	return r.Error == "" && within(r.TTFT, s.TTFT) && within(r.TPOT(), s.TPOT) && within(r.Latency, s.E2EL)
}

// Millis is d in milliseconds.
func Millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
