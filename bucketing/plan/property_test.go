package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

func randomLimits(rng *rand.Rand) bucketing.Limits {
	block := between(rng, 3, 24)
	return bucketing.Limits{
		MaxNumSeqs:          between(rng, 1, 40),
		MaxNumBatchedTokens: between(rng, block, 300),
		MaxModelLen:         between(rng, 2*block, 500),
		BlockSize:           block,
		KVBlocks:            between(rng, 10, 200),
	}
}

// steepCost grows fast enough on small limits for the slowdown bound to matter.
func steepCost(rng *rand.Rand, blockSize int) *bucketing.CostModel {
	rates := map[bucketing.Feature]float64{bucketing.Tokens: 0.1, bucketing.Attention: 1e-4, bucketing.Context: 3e-3}
	terms := func(features ...bucketing.Feature) []bucketing.Term {
		all := []bucketing.Term{{Feature: bucketing.Fixed, Rate: 1}}
		for _, feature := range features {
			all = append(all, bucketing.Term{Feature: feature, Rate: rates[feature] * rng.Float64()})
		}
		return all
	}
	return &bucketing.CostModel{BlockSize: blockSize, Step: bucketing.Formula{
		Prefill: terms(bucketing.Tokens, bucketing.Attention),
		Decode:  terms(bucketing.Tokens, bucketing.Context),
	}}
}

func randomUsage(rng *rand.Rand, rules bucketing.Rules, rows int) bucketing.Usage {
	usage := bucketing.Usage{}
	in := func(v bucketing.Interval) int { return between(rng, v.Min, between(rng, v.Min, v.Max)) }
	for range rows {
		r := rules.Admissible()[rng.IntN(len(rules.Admissible()))]
		shape := bucketing.Shape{Phase: r.Phase, Batch: in(r.Batch), Query: in(r.Query), Blocks: in(r.Blocks)}
		usage[shape] += rng.Int64N(1000) + 1
	}
	return usage
}

// everyShape lists the admissible shapes of vllm-gaudi from their definition.
func everyShape(l bucketing.Limits) []bucketing.Shape {
	var shapes []bucketing.Shape
	for q := 1; q <= min(l.MaxNumBatchedTokens, l.MaxModelLen); q++ {
		for c := 0; c*l.BlockSize < l.MaxModelLen-q+l.BlockSize; c++ {
			shapes = append(shapes, prefill(1, q, c))
		}
	}
	for n := 1; n <= l.MaxNumSeqs; n++ {
		most := min(n*bucketing.CeilDiv(l.MaxModelLen, l.BlockSize), 3*l.KVBlocks)
		if l.ContiguousPA {
			most = l.KVBlocks
		}
		for b := n; b <= most; b++ {
			shapes = append(shapes, decode(n, b))
		}
	}
	return shapes
}

// scan is the engines' lookup, done the slow way.
func scan(rules bucketing.Rules, set bucketing.Set, shape bucketing.Shape) (best bucketing.Shape, found bool) {
	for _, bucket := range set {
		if shape.Fits(bucket) && (!found || rules.(plan.GridRules).Prefer(bucket, best) < 0) {
			best, found = bucket, true
		}
	}
	return best, found
}

// unsafeShape names the first of shapes that set does not serve safely, without the planner's or
// Assess's short cuts.
func unsafeShape(rules bucketing.Rules, cost bucketing.Cost, set bucketing.Set, shapes []bucketing.Shape) error {
	l := rules.Limits()
	for _, shape := range shapes {
		bucket, found := scan(rules, set, shape)
		if !found {
			return fmt.Errorf("%v has no bucket", shape)
		}
		if usual, ok := scan(rules, rules.Default(), shape); ok && cost.StepMillis(bucket) > 1.5*cost.StepMillis(usual)+1e-9 {
			return fmt.Errorf("%v runs in %v, too slow against %v", shape, bucket, usual)
		}
		nearLimit := l.MaxNumBatchedTokens > l.MaxModelLen-l.BlockSize && shape.Query > l.MaxModelLen-2*l.BlockSize
		if rules.Engine() == gaudi.Name && shape.Blocks == 0 && bucket.Blocks > 0 && !nearLimit {
			return fmt.Errorf("%v runs in %v, which has context", shape, bucket)
		}
	}
	return nil
}

func requireSafe(t *testing.T, rules bucketing.Rules, cost bucketing.Cost, set bucketing.Set) {
	t.Helper()
	l := rules.Limits()
	if err := unsafeShape(rules, cost, set, everyShape(l)); err != nil {
		t.Fatalf("%+v: %v in %v", l, err, set)
	}
	if loaded, problems := rules.Load(set); len(problems) > 0 || !slices.Equal(loaded, set) {
		t.Fatalf("%+v: the engine loads %v as %v: %v", l, set, loaded, problems)
	}
}

// randomGrid is a random engine with two-dimensional buckets, and a cost for it.
func randomGrid(t *testing.T, rng *rand.Rand) (bucketing.Rules, *bucketing.CostModel) {
	limits, engine := randomLimits(rng), gaudi.Name
	switch rng.IntN(5) {
	case 0:
		engine = builtin.Name
	case 1:
		limits.ContiguousPA = true
	case 2:
		limits.MaxPrefillBatch = between(rng, 2, 20)
	}
	return newRules(t, engine, limits), steepCost(rng, limits.BlockSize)
}

func TestPlansAreSafeOnRandomLimits(t *testing.T) {
	slow(t)
	for seed := range uint64(12) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			rules, cost := randomGrid(t, rng)
			set := mustPlan(t, rules, randomUsage(rng, rules, between(rng, 1, 200)), plan.Options{Criteria: by(cost)}).Buckets
			requireSafe(t, rules, cost, set)
			l := rules.Limits()
			for _, bucket := range set.Phase(bucketing.Prefill) {
				if bucket.Batch == 1 && bucket.Query%l.BlockSize != 0 && bucket.Query != min(l.MaxNumBatchedTokens, l.MaxModelLen) {
					t.Errorf("%+v: %v is not aligned", l, bucket)
				}
			}
		})
	}
}

func TestCompletionsAreSafeAndAccountForEveryBucket(t *testing.T) {
	slow(t)
	for seed := range uint64(100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 1))
			rules, cost := randomGrid(t, rng)
			usage := randomUsage(rng, rules, rng.IntN(40))
			given := bucketing.Used(rules, rules.Default(), usage)
			if seed%2 == 0 { // as if written by hand, with no regard for the limits
				given = append(bucketing.NewSet(usage.Shapes()...), decode(500, 9000))
			}
			done, err := plan.CompleteFor(rules, given, nil, bucketing.Criteria{Cost: cost})
			if err != nil {
				t.Fatalf("%v: %+v, %v", err, rules.Limits(), given)
			}
			requireSafe(t, rules, cost, done.Buckets)
			var skipped bucketing.Set
			for _, problem := range done.Skipped {
				skipped = append(skipped, problem.Bucket)
			}
			if !slices.Equal(given.Without(skipped).Union(done.Added), done.Buckets) {
				t.Errorf("%v less %v plus %v is not %v", given, skipped, done.Added, done.Buckets)
			}
			again, err := plan.CompleteFor(rules, done.Buckets, nil, bucketing.Criteria{Cost: cost})
			if err != nil || len(again.Added)+len(again.Skipped) > 0 {
				t.Errorf("completing it again gave %+v, %v", again, err)
			}
		})
	}
}

func TestBatchedPromptsAreCoveredAtEveryBatchLimit(t *testing.T) {
	slow(t)
	for batch := 2; batch <= 64; batch += 1 + batch/8 {
		rules := newRules(t, gaudi.Name, bucketing.Limits{MaxPrefillBatch: batch}.Or(gaudiLimits(64, 8192, 16384, 1000)))
		set := mustComplete(t, rules).Buckets
		for n := 2; n <= batch; n++ {
			for query := 2; n*query <= 8192; query++ {
				// Without a bucket, the engine would merge these prompts into one that it must compile.
				shape := prefill(n, query, 0)
				cold, _ := rules.Fallback(shape)
				if cold.Batch <= batch && cold.Batch*cold.Query <= 8192 && !slices.ContainsFunc(set, shape.Fits) {
					t.Fatalf("limit %d: %v has no bucket in %v", batch, shape, set)
				}
			}
		}
	}
}

func TestListsAreSafeOnRandomLimits(t *testing.T) {
	slow(t)
	for seed := range uint64(60) {
		rng := rand.New(rand.NewPCG(seed, 3))
		limits := bucketing.Limits{
			MaxNumSeqs: between(rng, 4, 700), MaxNumBatchedTokens: between(rng, 40, 3000),
			SpeculativeTokens: rng.IntN(2) * rng.IntN(4), MaxCaptureSize: rng.IntN(2) * between(rng, 16, 600),
		}
		if limits.SpeculativeTokens == 0 {
			limits.SizeMultiple = 1 << rng.IntN(3)
		}
		rules := newRules(t, []string{vllm.Name, sglang.Name}[seed%2], limits)
		usage := randomUsage(rng, rules, between(rng, 1, 50))
		given, _ := rules.Load(bucketing.NewSet(usage.Shapes()...))
		done := mustComplete(t, rules, given...)
		if len(given.Without(done.Buckets)) > 0 {
			t.Fatalf("%+v: completing %v gave %v", limits, given, done.Buckets)
		}
		for _, set := range []bucketing.Set{mustPlan(t, rules, usage, plan.Options{}).Buckets, done.Buckets} {
			loaded, problems := rules.Load(set)
			if len(problems) > 0 || !slices.Equal(loaded, set) {
				t.Fatalf("%+v: %v loads as %v: %v", limits, set, loaded, problems)
			}
			lookup, lookupDefault, cost := rules.Lookup(set), rules.Lookup(rules.Default()), reference(rules)
			for _, region := range rules.Admissible() {
				for size := region.Smallest().Size(); size <= region.Largest().Size(); size++ {
					shape := bucketing.SizeBucket(region.Phase, size)
					i, d := lookup(shape), lookupDefault(shape)
					if i < 0 || d >= 0 && cost.StepMillis(set[i]) > 1.5*cost.StepMillis(rules.Default()[d]) {
						t.Fatalf("%+v: %v is not safe in %v", limits, shape, set)
					}
				}
			}
		}
	}
}

// The limits here are of any size and in any mode, and the own list is that of the newest release.
func TestValidLimitsAlwaysGetASafeSet(t *testing.T) {
	slow(t)
	for seed := range uint64(30) {
		rng := rand.New(rand.NewPCG(seed, 5))
		limits := randomLimits(rng)
		limits.ContiguousPA = rng.IntN(3) == 0
		limits.MaxPrefillBatch = 1 + rng.IntN(2)*rng.IntN(8)
		limits.SpeculativeTokens = rng.IntN(2) * rng.IntN(3)
		// Graphs that reach the last block of the length can rule out every set, as docs/planning.md says.
		limits.MaxCaptureSize = min(rng.IntN(2)*between(rng, 20, 400), limits.MaxModelLen-limits.BlockSize)
		limits.SizeMultiple = rng.IntN(2) * rng.IntN(limits.BlockSize)
		strategy := []bucketing.Strategy{bucketing.Exponential, bucketing.Linear}[rng.IntN(2)]
		rules, err := gaudi.New(limits, bucketing.Defaults{Strategy: strategy})
		if err != nil {
			continue
		}
		criteria := bucketing.Criteria{Cost: steepCost(rng, limits.BlockSize), MaxSlowdown: 1.1 + rng.Float64()}
		criteria.Cost.Assumed = rng.IntN(2) == 0
		usage := randomUsage(rng, rules, between(rng, 1, 50))
		result, err := plan.Plan(rules, usage, plan.Options{Criteria: criteria})
		if err != nil {
			t.Errorf("seed %d, %+v: %v", seed, limits, err)
			continue
		}
		got := bucketing.Assess(rules, result.Buckets, usage, criteria)
		own := bucketing.Assess(rules, rules.Default(), usage, criteria)
		if !got.Safe || own.Safe && got.Graphs > own.Graphs {
			t.Errorf("seed %d, %+v: %d of %d graphs, %q", seed, limits, got.Graphs, own.Graphs, got.Failures)
		}
	}
}
