package simulate

import (
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const ms = time.Millisecond

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func rulesOf(engine string, limits bucketing.Limits) bucketing.Rules {
	return must(known.NewRules(engine, limits.Or(builtin.DefaultLimits()), bucketing.Defaults{Version: "main"}))
}

func run(config Config, requests ...workload.Request) Result {
	for i := range requests {
		requests[i].ID = i
	}
	return must(Run(slices.Values(requests), config))
}

// tenMillis is an instance whose every step takes 10 ms.
func tenMillis(records *[]results.Record) Config {
	return Config{
		Limits:     builtin.DefaultLimits(),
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
	want := []results.Record{
		{ID: 2, Start: 15 * ms, InputTokens: 8192, Error: "longer than the 8192 tokens that max_model_len and the KV cache allow"},
		{ID: 0, TTFT: 20 * ms, Latency: 40 * ms, InputTokens: 3000, OutputTokens: 3},
		{ID: 1, Start: 15 * ms, TTFT: 15 * ms, Latency: 45 * ms, InputTokens: 10, OutputTokens: 8, Samples: 2},
		{ID: 3, Start: 90 * ms, TTFT: 10 * ms, Latency: 10 * ms, InputTokens: 10, OutputTokens: 1},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if s, e := result.Summary, result.Simulation; s.Failed != 1 || s.ITL.Mean != 10 || s.TPOT.Mean != 10 || e.BusyPct != 70 || e.PeakRunning != 3 {
		t.Errorf("got %+v and %+v", s, e)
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
	if diff := cmp.Diff(want, got); diff != "" || err != nil || prefilled.Simulation.Steps != 1 || decoded.Simulation.Steps != 3 {
		t.Error(err, diff, prefilled.Simulation, decoded.Simulation)
	}
}

func TestUsageAndPaddingAgreeWithEvaluate(t *testing.T) {
	for _, engine := range known.Names() {
		rules := rulesOf(engine, bucketing.Limits{})
		result := run(Config{Rules: rules}, workload.Request{Input: 2100, Output: 100}, workload.Request{Input: 77, Output: 300})
		want := bucketing.Evaluate(rules, bucketing.ReferenceCost(128), rules.Default(), result.Usage)
		if e := result.Simulation; math.Abs(e.PaddingPct-want.PaddingPct) > 1e-6 || int64(e.Misses) != want.Misses || e.Graphs != want.Graphs {
			t.Errorf("%s: got %+v, want padding %v and %d misses", engine, e, want.PaddingPct, want.Misses)
		}
	}
	got := run(Config{Rules: rulesOf("builtin", bucketing.Limits{})}, workload.Request{Input: 2170, Output: 10}).Usage
	want := bucketing.Usage{
		bucketing.PrefillShape(1, 2048, 0): 1, bucketing.PrefillShape(1, 122, 16): 1,
		bucketing.DecodeShape(1, 17): 6, bucketing.DecodeShape(1, 18): 3,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestAMissingBucketStallsOnce(t *testing.T) {
	known := bucketing.ReferenceCost(128)
	known.Compile = bucketing.Formula{Prefill: []bucketing.Term{{Rate: 2}}, Decode: []bucketing.Term{{Rate: 1}}}
	for want, config := range map[float64]Config{DefaultCompileSeconds: {}, 2: {Cost: known}, 7: {Cost: known, CompileSeconds: 7}} {
		config.Rules, config.Buckets = rulesOf("vllm-gaudi", bucketing.Limits{}), bucketing.NewSet(bucketing.DecodeShape(2, 64))
		result := run(config, workload.Request{Input: 100, Output: 5}, workload.Request{Input: 99, Output: 5})
		if e := result.Simulation; e.RuntimeCompiles != 1 || e.StallSeconds != want || int(result.Summary.TTFT.Mean/1000) != int(want) {
			t.Errorf("got %+v and TTFT %v, want one stall of %v s", e, result.Summary.TTFT.Mean, want)
		}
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
		if got := run(Config{Rules: rulesOf("builtin", bucketing.Limits{}), PrefixCaching: caching}, requests...).Simulation.CachedTokens; got != want {
			t.Errorf("caching %v: %d cached tokens, want %d", caching, got, want)
		}
	}
}

func TestASmallCachePreempts(t *testing.T) {
	result := run(Config{Rules: rulesOf("builtin", bucketing.Limits{KVBlocks: 9})}, slices.Repeat([]workload.Request{{Input: 200, Output: 600}}, 4)...)
	if e := result.Simulation; e.Preemptions == 0 || e.PeakKVPct != 100 || result.Summary.OutputTokens != 2400 {
		t.Errorf("got %+v and %d tokens", e, result.Summary.OutputTokens)
	}
}

func TestSpeculationIsRefused(t *testing.T) {
	if _, err := Run(nil, Config{Rules: rulesOf("vllm", bucketing.Limits{SpeculativeTokens: 2})}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}

func TestConcurrency(t *testing.T) {
	for _, test := range []struct {
		pace        workload.Pace
		starts, end time.Duration
	}{
		{workload.Pace{Concurrency: 2}, 0, 60 * ms},
		{workload.Pace{Concurrency: 2, Closed: true, Duration: 30 * ms}, 20 * ms, 20 * ms},
	} {
		var got []results.Record
		config := tenMillis(&got)
		config.Pace = test.pace
		result := run(config, slices.Repeat([]workload.Request{{Input: 1, Output: 2}}, 6)...)
		if last := got[len(got)-1]; last.Start != test.starts || last.Latency != test.end || result.Simulation.PeakRunning != 2 {
			t.Errorf("%+v: got %+v", test.pace, got)
		}
	}
}
