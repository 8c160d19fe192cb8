package bucketing_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

var tiny = bucketing.Limits{MaxNumSeqs: 7, MaxNumBatchedTokens: 30, MaxModelLen: 50, BlockSize: 4, KVBlocks: 13}

var small = bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 4096, BlockSize: 128, KVBlocks: 100}

func rulesOf(t testing.TB, engine string, limits bucketing.Limits) bucketing.Rules {
	t.Helper()
	rules, err := known.NewRules(engine, limits, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func randomShape(rng *rand.Rand, scale int) bucketing.Shape {
	if rng.IntN(2) == 0 {
		return bucketing.DecodeShape(1+rng.IntN(8), rng.IntN(40)*scale)
	}
	return bucketing.PrefillShape(1+rng.IntN(4)/3, 1+rng.IntN(32), rng.IntN(14)*scale)
}

func randomSet(rng *rand.Rand, scale int) bucketing.Set {
	buckets := make([]bucketing.Shape, rng.IntN(30))
	for i := range buckets {
		buckets[i] = randomShape(rng, scale)
	}
	return bucketing.NewSet(buckets...)
}

func TestFirstFitEqualsAScan(t *testing.T) {
	prefer := func(a, b bucketing.Shape) int { return a.Batch*a.Query + a.Blocks - b.Batch*b.Query - b.Blocks }
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		scale := 1
		if seed%20 == 0 { // too large for the tables
			scale = 400_000
		}
		set := randomSet(rng, scale)
		lookup := bucketing.FirstFit(set, prefer)
		for range 200 {
			shape, want := randomShape(rng, scale), -1
			for i, bucket := range set {
				if shape.Fits(bucket) && (want < 0 || prefer(bucket, set[want]) < 0) {
					want = i
				}
			}
			if got := lookup(shape); got != want {
				t.Fatalf("%v in %v: got %d, want %d", shape, set, got, want)
			}
		}
	}
}

func TestEvaluatePricesBucketsAndMisses(t *testing.T) {
	rules := rulesOf(t, gaudi.Name, small)
	usage := bucketing.Usage{bucketing.DecodeShape(2, 10): 3, bucketing.PrefillShape(1, 300, 0): 1}
	got := bucketing.Evaluate(rules, bucketing.ReferenceCost(128), bucketing.Set{bucketing.DecodeShape(4, 100)}, usage)

	// The prompt misses, and runs in the fallback bucket of 448 tokens.
	needed := 3*(8+0.02*2+0.0084*10) + 4 + 0.053*300 + 2.6e-6*300*300
	spent := 3*(8+0.02*4+0.0084*100) + 4 + 0.053*448 + 2.6e-6*448*448
	if got.Steps != 4 || got.Misses != 1 || got.ColdSteps != 1 || got.Buckets[0].Steps != 3 {
		t.Errorf("got %+v", got)
	}
	if want := 100 * (spent/needed - 1); math.Abs(got.PaddingPct-want) > 1e-9 {
		t.Errorf("got %g%% of padding, want %g%%", got.PaddingPct, want)
	}
}

func TestEvaluateIgnoresWhatACUDAEngineDoesNotBucket(t *testing.T) {
	rules := rulesOf(t, "vllm", tiny)
	usage := bucketing.Usage{bucketing.DecodeShape(4, 900): 1, bucketing.PrefillShape(2, 4, 50): 1}
	got := bucketing.Evaluate(rules, bucketing.ReferenceCost(128), rules.Default(), usage)
	if got.PaddingPct != 0 || got.Misses > 0 {
		t.Errorf("got %+v", got)
	}
}

func TestRangesExpandAsPR345Does(t *testing.T) {
	for r, want := range map[bucketing.Range][]int{
		{Min: 2, Step: 32, Max: 64}:      {2, 4, 8, 16, 32, 64},
		{Min: 384, Step: 128, Max: 700}:  {384, 512, 640},
		{Min: 1, Step: 32, Max: 16}:      {1, 2, 4, 8, 16},
		{Min: 0, Step: 4, Max: 8}:        {0, 4, 8},
		{Min: 130, Step: 128, Max: 1000}: {256, 384, 512, 640, 768, 896},
	} {
		if diff := cmp.Diff(want, r.Sizes()); diff != "" {
			t.Errorf("%v: %s", r, diff)
		}
	}

	// The counts are those in the pull request's own log.
	limits := bucketing.Limits{MaxNumSeqs: 128, MaxNumBatchedTokens: 4096, BlockSize: 128}
	batch := bucketing.Range{Min: 1, Step: 32, Max: 64}
	ranges := bucketing.Ranges{
		PromptBatch: batch, PromptQuery: bucketing.Range{Min: 128, Step: 128, Max: 1024},
		DecodeBatch: batch, DecodeBlocks: bucketing.Range{Min: 128, Step: 128, Max: 2048},
	}
	set, err := ranges.Buckets(limits)
	prefills, decodes := len(set.Phase(bucketing.Prefill)), len(set.Phase(bucketing.Decode))
	if err != nil || prefills != 31 || decodes != 112 {
		t.Errorf("got %d prefill and %d decode buckets, %v", prefills, decodes, err)
	}

	ranges.DecodeBatch = bucketing.Range{Min: 1, Step: 1, Max: 60_000}
	ranges.DecodeBlocks = ranges.DecodeBatch
	if _, err := ranges.Buckets(limits); err == nil {
		t.Error("billions of buckets were not refused")
	}
}

func TestBuiltinTakesTheCheapestFitAndFallsBackToItsOwnList(t *testing.T) {
	rules := rulesOf(t, "builtin", bucketing.Limits{})
	set := bucketing.NewSet(bucketing.DecodeShape(64, 4096), bucketing.DecodeShape(128, 1024))
	if i := rules.Lookup(set)(bucketing.DecodeShape(60, 896)); i != 1 {
		t.Errorf("got bucket %d, want 1", i)
	}
	if bucket, _ := rules.Fallback(bucketing.PrefillShape(1, 300, 3)); bucket != bucketing.PrefillShape(1, 384, 4) {
		t.Errorf("got %v", bucket)
	}
}

func BenchmarkLookup(b *testing.B) {
	for _, strategy := range []bucketing.Strategy{bucketing.Exponential, bucketing.Linear} {
		rules, err := known.NewRules("builtin", bucketing.Limits{}, bucketing.Defaults{Strategy: strategy})
		if err != nil {
			b.Fatal(err)
		}
		rng, shapes := rand.New(rand.NewPCG(1, 1)), make([]bucketing.Shape, 1024)
		for i := range shapes {
			shapes[i] = randomShape(rng, 4)
		}
		lookup := rules.Lookup(rules.Default())
		b.Run(string(strategy), func(b *testing.B) {
			for i := 0; b.Loop(); i++ {
				lookup(shapes[i%len(shapes)])
			}
		})
	}
}
