package bucketing_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

var tiny = bucketing.Limits{MaxNumSeqs: 7, MaxNumBatchedTokens: 30, MaxModelLen: 50, BlockSize: 4, KVBlocks: 13}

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

func TestCheckEqualsPlainEnumeration(t *testing.T) {
	cost := bucketing.ReferenceCost(4096)
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 1))
		rules := rulesOf(t, known.Names()[seed%4], tiny)
		set := randomSet(rng, 1)
		loaded, _ := rules.Load(set)
		lookup, lookupDefault := rules.Lookup(loaded), rules.Lookup(rules.Default())
		got := bucketing.Check(rules, cost, set)

		covered, worst := true, 0.0
		var reached []bucketing.Shape
		for _, r := range rules.Admissible() {
			every := bucketing.Cuts{Batch: upTo(r.Batch.Max), Query: upTo(r.Query.Max), Blocks: upTo(r.Blocks.Max)}
			for cell := range r.Split(every) {
				shape := cell.Smallest()
				i := lookup(shape)
				if listed := slices.ContainsFunc(got.Uncovered, func(gap bucketing.Region) bool { return gap.Contains(shape) }); listed != (i < 0) {
					t.Fatalf("%s, %v: %v has bucket %d, and the gaps are %v", rules.Engine(), loaded, shape, i, got.Uncovered)
				}
				if covered = covered && i >= 0; i < 0 {
					continue
				}
				reached = append(reached, loaded[i])
				if d := lookupDefault(shape); d >= 0 {
					worst = max(worst, cost.StepMillis(loaded[i])/cost.StepMillis(rules.Default()[d]))
				}
			}
		}
		if _, compiles := rules.Fallback(bucketing.DecodeShape(1, 1)); !compiles {
			reached = loaded
		}
		for _, bucket := range bucketing.Outliers(rules, onceEach(loaded)) {
			reached = append(reached, bucket) // a step of exactly this shape can run
		}
		if got.Covered != covered || got.WorstSlowdown != worst || !slices.Equal(got.Unreachable, loaded.Without(bucketing.NewSet(reached...))) {
			t.Fatalf("%s, %v: got %+v, want covered %v and slowdown %v", rules.Engine(), loaded, got, covered, worst)
		}
	}
}

func TestSafeForgivesRounding(t *testing.T) {
	if safety := (bucketing.Safety{Covered: true, WorstSlowdown: math.Nextafter(1.5, 2)}); !safety.Safe(1.5) || safety.Safe(1.499) {
		t.Error("want it safe at 1.5 and no lower")
	}
}

func upTo(last int) []int { return bucketing.Range{Min: 0, Step: 1, Max: last}.Sizes() }

func TestEvaluatePricesBucketsAndMisses(t *testing.T) {
	rules := rulesOf(t, gaudi.Name, bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 4096, BlockSize: 128, KVBlocks: 100})
	usage := bucketing.Usage{bucketing.DecodeShape(2, 10): 3, bucketing.PrefillShape(1, 300, 0): 1}
	got := bucketing.Evaluate(rules, bucketing.ReferenceCost(128), bucketing.Set{bucketing.DecodeShape(4, 100)}, usage)

	// The prompt misses, and runs in the fallback bucket of 448 tokens.
	needed := 3*(8+0.02*2+0.0084*10) + 4 + 0.053*300 + 2.6e-6*300*300
	spent := 3*(8+0.02*4+0.0084*100) + 4 + 0.053*448 + 2.6e-6*448*448
	if got.Steps != 4 || got.Misses != 1 || got.Buckets[0].Steps != 3 || math.Abs(got.PaddingPct-100*(spent/needed-1)) > 1e-9 {
		t.Errorf("got %+v", got)
	}
}

func TestEvaluateIgnoresWhatACUDAEngineDoesNotBucket(t *testing.T) {
	rules := rulesOf(t, "vllm", tiny)
	usage := bucketing.Usage{bucketing.DecodeShape(4, 900): 1, bucketing.PrefillShape(2, 4, 50): 1}
	if got := bucketing.Evaluate(rules, bucketing.ReferenceCost(128), rules.Default(), usage); got.PaddingPct != 0 || got.Misses > 0 {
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
	if err != nil || len(set.Phase(bucketing.Prefill)) != 31 || len(set.Phase(bucketing.Decode)) != 112 {
		t.Errorf("got %d prefill and %d decode buckets, %v", len(set.Phase(bucketing.Prefill)), len(set.Phase(bucketing.Decode)), err)
	}

	ranges.DecodeBatch, ranges.DecodeBlocks = bucketing.Range{Min: 1, Step: 1, Max: 60_000}, bucketing.Range{Min: 1, Step: 1, Max: 60_000}
	if _, err := ranges.Buckets(limits); err == nil {
		t.Error("billions of buckets were not refused")
	}
}

func TestBuiltinTakesTheCheapestFitAndFallsBackToItsLadder(t *testing.T) {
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

func onceEach(shapes []bucketing.Shape) bucketing.Usage {
	usage := bucketing.Usage{}
	for _, shape := range shapes {
		usage[shape] = 1
	}
	return usage
}
