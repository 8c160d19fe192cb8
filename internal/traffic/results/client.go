package results

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// maxLateness is how late the load generator may send, at the 99th percentile, and still be
// trusted to have kept up.
const maxLateness = 5 * time.Millisecond

// Client is the load as the generator saw it.
type Client struct {
	PeakInFlight        int     `json:"max_concurrent_requests"`
	PeakTokensPerSecond float64 `json:"max_output_tokens_per_s"`
	P99LateMillis       float64 `json:"p99_send_lateness_ms"`
	// Bottleneck means that sends were so late that the latencies are partly the generator's own.
	Bottleneck bool `json:"client_is_bottleneck"`
	// Resized counts the prompts that the server counted at another length than the workload has.
	Resized     int  `json:"resized_prompts"`
	Interrupted bool `json:"interrupted"`
}

// ClientOf describes the load that left records.
func ClientOf(records []Record) *Client {
	client := &Client{PeakInFlight: peakInFlight(records), PeakTokensPerSecond: peakTokensPerSecond(records)}
	var lateness histogram
	for _, r := range records {
		lateness.add(r.Late, 1)
		if r.Resized && r.Error == "" {
			client.Resized++
		}
	}
	client.P99LateMillis = lateness.percentile(99)
	client.Bottleneck = client.P99LateMillis > Millis(maxLateness)
	return client
}

// peakInFlight is the most requests that had started and not ended at one instant.
func peakInFlight(records []Record) int {
	starts := make([]time.Duration, len(records))
	ends := make([]time.Duration, len(records))
	for i, r := range records {
		starts[i] = r.Start
		ends[i] = r.Start + r.Latency
	}
	slices.Sort(starts)
	slices.Sort(ends)
	peak := 0
	for i, start := range starts {
		ended, _ := slices.BinarySearch(ends, start+1)
		peak = max(peak, i+1-ended)
	}
	return peak
}

// peakTokensPerSecond is the output of the busiest whole second. The tokens of a reply are spread
// evenly over its pieces.
func peakTokensPerSecond(records []Record) float64 {
	tokensBySecond := map[time.Duration]float64{}
	for _, r := range records {
		if r.Error != "" {
			continue
		}
		tokensInPiece := float64(r.OutputTokens) / float64(1+len(r.ITLs))
		at := r.Start + cmp.Or(r.TTFT, r.Latency)
		tokensBySecond[at/time.Second] += tokensInPiece
		for _, gap := range r.ITLs {
			at += gap / time.Duration(max(1, r.Samples)) // the gaps of all samples run side by side
			tokensBySecond[at/time.Second] += tokensInPiece
		}
	}
	var peak float64
	for _, tokens := range tokensBySecond {
		peak = max(peak, math.Round(tokens))
	}
	return peak
}
