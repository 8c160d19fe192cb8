package simulate

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// compilesFor sends prompts one at a time to an engine that has only decode buckets, and counts the
// compiles of the simulator and of the real graph cache.
func compilesFor(rules bucketing.Rules, prompts []int) (simulated, cached int) {
	buckets := rules.Default().Phase(bucketing.Decode)
	var requests []workload.Request
	for i, prompt := range prompts {
		requests = append(requests, workload.Request{Arrival: time.Duration(i) * time.Minute, Input: prompt, Output: 1})
	}
	simulated = run(Config{Rules: rules, Buckets: buckets}, requests...).Simulation.RuntimeCompiles

	compile := func(context.Context, bucketing.Shape) (device.RunFunc[int, int], error) {
		return func(context.Context, int) (int, error) { return 0, nil }, nil
	}
	cache := warmup.New(rules, buckets, zerolog.Nop(), device.CompileFunc[int, int](compile))
	for _, prompt := range prompts {
		must(cache.Run(context.Background(), bucketing.PrefillShape(1, prompt, 0), 0))
	}
	cached = cache.Status().RuntimeCompiles
	must(0, cache.Close())
	return simulated, cached
}

func TestFallingPromptsCompileAsOftenAsInTheGraphCache(t *testing.T) {
	// The built-in engine pads no prompt to a bucket that it compiled for another. vllm-gaudi does.
	for engine, want := range map[string]int{"builtin": 5, "vllm-gaudi": 1} {
		simulated, cached := compilesFor(rulesOf(engine, bucketing.Limits{}), []int{2000, 1000, 500, 250, 100})
		if simulated != want || cached != want {
			t.Errorf("%s: %d compiles in the simulator and %d in the cache, want %d", engine, simulated, cached, want)
		}
	}
}

func TestAnyPromptsCompileAsOftenAsInTheGraphCache(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		engine := rapid.SampledFrom([]string{"builtin", "vllm-gaudi"}).Draw(t, "engine")
		prompts := rapid.SliceOfN(rapid.IntRange(2, 2048), 1, 20).Draw(t, "prompts")
		simulated, cached := compilesFor(rulesOf(engine, bucketing.Limits{}), prompts)
		if simulated != cached {
			t.Fatalf("%d compiles in the simulator, and %d in the cache", simulated, cached)
		}
	})
}

// agreesWithEvaluate simulates two requests on the engine's own list, and holds the figures against
// those of its usage.
func agreesWithEvaluate(t *testing.T, rules bucketing.Rules) Result {
	t.Helper()
	cost := bucketing.ReferenceCost(rules.Limits().BlockSize)
	result := run(Config{Rules: rules, Cost: cost},
		workload.Request{Input: 2100, Output: 100},
		workload.Request{Input: 77, Output: 300})
	got := result.Simulation
	want := bucketing.Evaluate(rules, cost, rules.Default(), result.Usage)
	if math.Abs(got.PaddingPct-want.PaddingPct) > 1e-6 || int64(got.Misses) != want.Misses || got.Graphs != want.Graphs {
		t.Errorf("%s: got %+v, want %d graphs, padding %v and %d misses",
			rules.Engine(), got, want.Graphs, want.PaddingPct, want.Misses)
	}
	return result
}

func TestEveryEngineAgreesWithEvaluate(t *testing.T) {
	for _, engine := range known.Names() {
		agreesWithEvaluate(t, rulesOf(engine, bucketing.Limits{}))
	}
}

// oneList is a made-up engine with no blocks and one list of sizes, which serves both phases.
type oneList struct{}

func (oneList) Engine() string { return "one-list" }

func (oneList) Limits() bucketing.Limits {
	return bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512}
}

func (oneList) Default() bucketing.Set {
	return bucketing.NewSet(bucketing.PrefillShape(1, 8, 0), bucketing.PrefillShape(1, 512, 0))
}

func (oneList) Admissible() []bucketing.Region {
	one := bucketing.Interval{Min: 1, Max: 1}
	return []bucketing.Region{
		{Phase: bucketing.Prefill, Batch: one, Query: bucketing.Interval{Min: 1, Max: 512}},
		{Phase: bucketing.Decode, Batch: bucketing.Interval{Min: 1, Max: 8}, Query: one},
	}
}

func (oneList) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) { return buckets, nil }

func (oneList) Lookup(loaded bucketing.Set) bucketing.Lookup {
	lookup := bucketing.FirstFit(loaded, bucketing.Shape.Compare)
	return func(shape bucketing.Shape) int { return lookup(bucketing.PrefillShape(1, shape.Size(), 0)) }
}

func (oneList) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	return bucketing.PrefillShape(1, bucketing.RoundUp(shape.Size(), 256), 0), true
}

func TestAMadeUpEngineWithOneListAndNoBlocks(t *testing.T) {
	result := agreesWithEvaluate(t, oneList{})
	if result.Summary.Completed != 2 || result.Usage[bucketing.PrefillShape(1, 512, 0)] != 4 {
		t.Errorf("got %+v and %v", result.Summary.Totals, result.Usage)
	}
	for shape := range result.Usage {
		if shape.Blocks != 0 {
			t.Errorf("%v has blocks", shape)
		}
	}

	config := Config{Rules: oneList{}, Buckets: bucketing.NewSet(bucketing.PrefillShape(1, 8, 0))}
	stats := run(config, workload.Request{Input: 700, Output: 5}).Simulation
	if stats.RuntimeCompiles != 2 || stats.Misses != 2 {
		t.Errorf("chunks of 512 and 188 tokens without a bucket gave %+v", stats)
	}
}

func TestAMissingBucketStallsOnce(t *testing.T) {
	timed := bucketing.ReferenceCost(128)
	timed.Compile = bucketing.Formula{Prefill: []bucketing.Term{{Rate: 2}}, Decode: []bucketing.Term{{Rate: 1}}}
	for wantSeconds, config := range map[float64]Config{
		DefaultCompileSeconds: {},
		2:                     {Cost: timed},
		7:                     {Cost: timed, CompileSeconds: 7},
	} {
		config.Rules = rulesOf("vllm-gaudi", bucketing.Limits{})
		config.Buckets = bucketing.NewSet(bucketing.DecodeShape(2, 64))
		result := run(config, workload.Request{Input: 100, Output: 5}, workload.Request{Input: 99, Output: 5})
		stats := result.Simulation
		ttftSeconds := math.Floor(result.Summary.TTFT.Mean / 1000)
		if stats.RuntimeCompiles != 1 || stats.StallSeconds != wantSeconds || ttftSeconds != wantSeconds {
			t.Errorf("got %+v and a TTFT of %v s, want one stall of %v s", stats, ttftSeconds, wantSeconds)
		}
	}
}
