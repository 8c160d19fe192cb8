package simulate

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const ms = time.Millisecond

var usual = bucketing.Limits{
	MaxNumSeqs:          128,
	MaxNumBatchedTokens: 2048,
	MaxModelLen:         8192,
	BlockSize:           128,
	KVBlocks:            3584,
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func rulesOf(engine string, limits bucketing.Limits) bucketing.Rules {
	return must(known.NewRules(engine, limits.Or(usual), bucketing.Defaults{Version: "main"}))
}

// run numbers the requests, and simulates them.
func run(config Config, requests ...workload.Request) Result {
	for i := range requests {
		requests[i].ID = i
	}
	return must(Run(slices.Values(requests), config))
}

// tenMillis is an instance whose every step takes 10 ms.
func tenMillis(records *[]results.Record) Config {
	return Config{
		Limits:     usual,
		StepMillis: func(*scheduler.Step) float64 { return 10 },
		OnRecord:   func(r results.Record) { *records = append(*records, r) },
	}
}

func TestRecordsFollowTheSteps(t *testing.T) {
	var got []results.Record
	result := run(tenMillis(&got),
		workload.Request{Input: 3000, Output: 3},
		workload.Request{Arrival: 15 * ms, Input: 10, Output: 4, Samples: 2},
		workload.Request{Arrival: 15 * ms, Input: 8192, Output: 1},
		workload.Request{Arrival: 90 * ms, Input: 10, Output: 1})
	const tooLong = "longer than the 8192 tokens that max_model_len and the KV cache allow"
	want := []results.Record{
		{ID: 2, Start: 15 * ms, InputTokens: 8192, Error: tooLong},
		{ID: 0, TTFT: 20 * ms, Latency: 40 * ms, InputTokens: 3000, OutputTokens: 3},
		{ID: 1, Start: 15 * ms, TTFT: 15 * ms, Latency: 45 * ms, InputTokens: 10, OutputTokens: 8, Samples: 2},
		{ID: 3, Start: 90 * ms, TTFT: 10 * ms, Latency: 10 * ms, InputTokens: 10, OutputTokens: 1},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if summary := result.Summary; summary.Failed != 1 || summary.ITL.Mean != 10 || summary.TPOT.Mean != 10 {
		t.Errorf("got %+v", summary)
	}
	if stats := result.Simulation; stats.BusyPct != 70 || stats.PeakRunning != 3 {
		t.Errorf("got %+v", stats)
	}
}

func TestRunApart(t *testing.T) {
	var got []results.Record
	requests := []workload.Request{{Input: 100, Output: 3}, {ID: 1, Input: 5, Output: 2}, {ID: 2, Input: 5, Output: 1}}
	prefilled, decoded, err := RunApart(slices.Values(requests), tenMillis(nil), tenMillis(&got),
		func(r workload.Request) time.Duration { return time.Duration(r.Input) * ms })
	want := []results.Record{
		{ID: 2, TTFT: 10 * ms, Latency: 10 * ms, InputTokens: 5, OutputTokens: 1},
		{ID: 1, TTFT: 10 * ms, Latency: 25 * ms, InputTokens: 5, OutputTokens: 2},
		{ID: 0, TTFT: 10 * ms, Latency: 130 * ms, InputTokens: 100, OutputTokens: 3},
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Error(err, diff)
	}
	if prefilled.Simulation.Steps != 1 || decoded.Simulation.Steps != 3 {
		t.Errorf("got %+v and %+v", prefilled.Simulation, decoded.Simulation)
	}
}

func TestUsageHasEachPass(t *testing.T) {
	config := Config{Rules: rulesOf(known.Builtin, bucketing.Limits{})}
	got := run(config, workload.Request{Input: 2170, Output: 10}).Usage
	want := bucketing.Usage{
		bucketing.PrefillShape(1, 2048, 0): 1,
		bucketing.PrefillShape(1, 122, 16): 1,
		bucketing.DecodeShape(1, 17):       6,
		bucketing.DecodeShape(1, 18):       3,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestPrefixCaching(t *testing.T) {
	requests := []workload.Request{
		{Input: 1100, Output: 2, Prefix: []uint64{0, 1, 2}, PrefixTokens: 512},
		{Input: 1100, Output: 2, Prefix: []uint64{0, 3, 4}, PrefixTokens: 512}, // 512 tokens
		{Input: 1100, Output: 2, Prefix: []uint64{5, 1, 2}, PrefixTokens: 512}, // none: it starts otherwise
		{Input: 300, Output: 2, Samples: 2},                                    // 256 for the second sample
		{Input: 300, Output: 2, Samples: 2},                                    // likewise
	}
	for caching, want := range map[bool]int{true: 1024, false: 0} {
		config := Config{Rules: rulesOf(known.Builtin, bucketing.Limits{}), PrefixCaching: caching}
		got := run(config, requests...).Simulation.CachedTokens
		if got != want {
			t.Errorf("caching %v: %d cached tokens, want %d", caching, got, want)
		}
	}
}

func TestASmallCachePreempts(t *testing.T) {
	requests := slices.Repeat([]workload.Request{{Input: 200, Output: 600}}, 4)
	result := run(Config{Rules: rulesOf(known.Builtin, bucketing.Limits{KVBlocks: 9})}, requests...)
	if stats := result.Simulation; stats.Preemptions == 0 || stats.PeakKVPct != 100 {
		t.Errorf("got %+v", stats)
	}
	if result.Summary.OutputTokens != 2400 {
		t.Errorf("%d tokens were generated", result.Summary.OutputTokens)
	}
}

func TestSpeculationIsRefused(t *testing.T) {
	_, err := Run(nil, Config{Rules: rulesOf("vllm", bucketing.Limits{SpeculativeTokens: 2})})
	if !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}

func TestConcurrency(t *testing.T) {
	for _, test := range []struct {
		pace                   workload.Pace
		lastStart, lastLatency time.Duration
	}{
		{workload.Pace{Concurrency: 2}, 0, 60 * ms},
		{workload.Pace{Concurrency: 2, Closed: true, Duration: 30 * ms}, 20 * ms, 20 * ms},
	} {
		var got []results.Record
		config := tenMillis(&got)
		config.Pace = test.pace
		result := run(config, slices.Repeat([]workload.Request{{Input: 1, Output: 2}}, 6)...)
		last := got[len(got)-1]
		if last.Start != test.lastStart || last.Latency != test.lastLatency || result.Simulation.PeakRunning != 2 {
			t.Errorf("%+v: got %+v", test.pace, got)
		}
	}
}

func TestReplayKeepsTheLongestRequestThatTheServerTakes(t *testing.T) {
	// Two usable blocks hold 256 tokens, and the last token of a request needs no room.
	spec := workload.Spec{Trace: "trace", Content: []byte("arrival_s,input_tokens,output_tokens\n0,200,57\n1,200,58\n")}
	outcome := must(ReplayInDetail(spec, Config{Rules: rulesOf("vllm", bucketing.Limits{KVBlocks: 3})}))
	got := outcome.Run
	if got.Completed != 1 || got.Failed != 0 || got.Skipped.TooLong != 1 || len(got.Records) != 1 {
		t.Errorf("got %+v, and skipped %+v", got.Totals, got.Skipped)
	}
}
