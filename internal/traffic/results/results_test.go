package results

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const ms = time.Millisecond

var records = []Record{
	{TTFT: 100 * ms, Latency: 160 * ms, ITLs: []time.Duration{20 * ms, 40 * ms}, InputTokens: 10, OutputTokens: 3},
	{ID: 1, Start: 100 * ms, Late: 8 * ms, TTFT: 300 * ms, Latency: 300 * ms, InputTokens: 20, OutputTokens: 1},
	{ID: 2, Start: 1000 * ms, Latency: 1000 * ms, InputTokens: 30, OutputTokens: 20, Samples: 2}, // not streamed
	{ID: 3, Start: 120 * ms, TTFT: ms, Latency: 50 * ms, InputTokens: 99, Error: "cut"},
}

// checkKeys compares some keys of a run's JSON with the text that they should have.
func checkKeys(t *testing.T, run Run, want map[string]string) {
	t.Helper()
	text, err := json.Marshal(run)
	if err != nil {
		t.Fatal(err)
	}
	var got map[string]json.RawMessage
	if err := json.Unmarshal(text, &got); err != nil {
		t.Fatal(err, string(text))
	}
	for key, value := range want {
		if string(got[key]) != value {
			t.Errorf("%s is %s, want %s", key, got[key], value)
		}
	}
}

func TestSummaryHasTheKeysOfVLLM(t *testing.T) {
	collector := Collector{SLO: SLO{TTFT: 200 * ms, E2EL: 500 * ms}, Percentiles: []float64{99.5}}
	for _, r := range records {
		collector.Add(r)
	}
	run := NewRun("openai", workload.Spec{Concurrency: 4}, workload.Skipped{}, collector.Summary())
	run.Client = ClientOf(records)
	checkKeys(t, run, map[string]string{
		"num_prompts":              "4",
		"request_rate":             `"inf"`,
		"max_concurrency":          "4",
		"duration":                 "2",
		"completed":                "3",
		"failed":                   "1",
		"failures":                 `{"cut":1}`,
		"total_input_tokens":       "60",
		"total_output_tokens":      "24",
		"request_throughput":       "1.5",
		"request_goodput":          "0.5",
		"output_throughput":        "12",
		"total_token_throughput":   "42",
		"max_concurrent_requests":  "3",
		"max_output_tokens_per_s":  "20",
		"mean_ttft_ms":             "200",
		"median_ttft_ms":           "200",
		"std_ttft_ms":              "100",
		"p99.5_ttft_ms":            "299",
		"mean_tpot_ms":             "30",
		"std_itl_ms":               "10",
		"median_e2el_ms":           "300",
		"median_e2el_per_token_ms": "100",
		"client_is_bottleneck":     "true",
	})
}

func TestALatencyThatWasNotTimedIsNull(t *testing.T) {
	notStreamed := Run{Summary: Summarize(records[2:3])}
	checkKeys(t, notStreamed, map[string]string{
		"mean_ttft_ms": "null",
		"p99_tpot_ms":  "null",
		"mean_e2el_ms": "1000",
		"std_e2el_ms":  "0",
	})
}

func TestSamplesLeaveOutWhatFailedOrWasNotTimed(t *testing.T) {
	run := Run{Records: records}
	for key, want := range map[string][]float64{
		"ttft": {100, 300},
		"tpot": {30},
		"itl":  {20, 40},
		"e2el": {160, 300, 1000},
	} {
		if got := run.Samples(key); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", key, got, want)
		}
	}
}

func TestPercentilesAreWithinABin(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		samples := rapid.SliceOfN(rapid.Int64Range(0, 1e13), 1, 300).Draw(t, "samples")
		var h histogram
		for _, sample := range samples {
			h.add(time.Duration(sample), 1)
		}
		slices.Sort(samples)
		rank := rapid.IntRange(0, len(samples)-1).Draw(t, "rank")
		got := h.at(rank)
		want := Millis(time.Duration(samples[rank]))
		if math.Abs(got-want) > 0.002*want {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestCausesAreBounded(t *testing.T) {
	var collector Collector
	for i := range 100 {
		collector.Add(Record{Error: fmt.Sprint(i)})
	}
	summary := collector.Summary()
	causes := summary.Causes()
	if len(causes) != maxCauses+1 || summary.Failed != 100 || causes[0] != (Cause{"other causes", 100 - maxCauses}) {
		t.Errorf("got %v", causes)
	}
}
