package plan_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
)

// slow marks a test that searches for a second or more.
func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("a long search")
	}
	t.Parallel()
}

func newRules(t testing.TB, engine string, limits bucketing.Limits) bucketing.Rules {
	t.Helper()
	rules, err := known.NewRules(engine, limits, bucketing.Defaults{Version: gaudi.Main})
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func mustPlan(t testing.TB, rules bucketing.Rules, usage bucketing.Usage, options plan.Options) plan.Result {
	t.Helper()
	result, err := plan.Plan(rules, usage, options)
	if err != nil {
		t.Fatalf("%+v: %v", rules.Limits(), err)
	}
	return result
}

func between(rng *rand.Rand, low, high int) int { return low + rng.IntN(high-low+1) }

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
	terms := func(features ...bucketing.Feature) []bucketing.Term {
		all := []bucketing.Term{{Feature: bucketing.Fixed, Rate: 1}}
		for _, feature := range features {
			rate := map[bucketing.Feature]float64{bucketing.Tokens: 0.1, bucketing.Attention: 1e-4, bucketing.Context: 3e-3}[feature]
			all = append(all, bucketing.Term{Feature: feature, Rate: rate * rng.Float64()})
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
		usage[bucketing.Shape{Phase: r.Phase, Batch: in(r.Batch), Query: in(r.Query), Blocks: in(r.Blocks)}] += rng.Int64N(1000) + 1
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
// Check's short cuts.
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
func randomGrid(t *testing.T, rng *rand.Rand) (bucketing.Rules, bucketing.Cost) {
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
			set := mustPlan(t, rules, randomUsage(rng, rules, between(rng, 1, 200)), plan.Options{Cost: cost}).Buckets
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
			done, err := plan.Complete(rules, given, plan.Options{Cost: cost})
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
			if again, err := plan.Complete(rules, done.Buckets, plan.Options{Cost: cost}); err != nil || len(again.Added)+len(again.Skipped) > 0 {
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
				if cold, _ := rules.Fallback(shape); cold.Batch <= batch && cold.Batch*cold.Query <= 8192 && !slices.ContainsFunc(set, shape.Fits) {
					t.Fatalf("limit %d: %v has no bucket in %v", batch, shape, set)
				}
			}
		}
	}
}

// subsets calls visit with each subset of all that has at most most members.
func subsets(all bucketing.Set, most int, visit func(bucketing.Set)) {
	var walk func(chosen bucketing.Set, from int)
	walk = func(chosen bucketing.Set, from int) {
		visit(chosen)
		for i := from; i < len(all) && len(chosen) < most; i++ {
			walk(append(chosen, all[i]), i+1)
		}
	}
	walk(nil, 0)
}

func TestTwoDimensionalPlansAreWithinOnePercentOfBruteForce(t *testing.T) {
	slow(t)
	limits := bucketing.Limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 12, MaxModelLen: 15, BlockSize: 4, KVBlocks: 3}
	for seed := range uint64(6) {
		rng := rand.New(rand.NewPCG(seed, 2))
		rules := newRules(t, []string{gaudi.Name, builtin.Name}[seed%2], limits)
		cost, usage := steepCost(rng, limits.BlockSize), randomUsage(rng, rules, 60)

		// The least time of each phase, by its number of graphs.
		const most = 5
		var least [2][most + 1]float64
		for phase := range least {
			shapes := bucketing.NewSet(everyShape(limits)...).Phase(bucketing.Phase(phase))
			var candidates bucketing.Set
			for _, shape := range shapes {
				shape.Query = bucketing.RoundUp(shape.Query, limits.BlockSize-3*phase)
				candidates = append(candidates, shape)
			}
			for n := range least[phase] {
				least[phase][n] = math.Inf(1)
			}
			subsets(bucketing.NewSet(append(candidates, prefill(1, 8, 4), prefill(1, 12, 3), prefill(1, 12, 4))...).Phase(bucketing.Phase(phase)), most, func(set bucketing.Set) {
				if unsafeShape(rules, cost, set, shapes[len(shapes)-1:]) != nil || unsafeShape(rules, cost, set, shapes) != nil {
					return
				}
				var millis float64
				for _, shape := range shapes {
					bucket, _ := scan(rules, set, shape)
					millis += float64(usage[shape]) * cost.StepMillis(bucket)
				}
				if millis < least[phase][len(set)] {
					if _, problems := rules.Load(set); len(problems) == 0 {
						least[phase][len(set)] = millis
					}
				}
			})
		}
		best := func(graphs int) float64 {
			millis := math.Inf(1)
			for p := range most + 1 {
				for d := range min(most, graphs-p) + 1 {
					millis = min(millis, least[0][p]+least[1][d])
				}
			}
			return millis
		}

		var unpadded float64
		for shape, count := range usage {
			unpadded += float64(count) * cost.StepMillis(shape)
		}
		for graphs := 2; graphs <= most+3; graphs++ {
			options := plan.Options{Cost: cost, MaxGraphs: graphs}
			possible := !math.IsInf(best(graphs), 1)
			if possible {
				options.MaxPaddingPct = 100 * (1.01*best(graphs)/unpadded - 1)
			}
			if _, err := plan.Plan(rules, usage, options); (err == nil) != possible {
				t.Errorf("seed %d, %d graphs: got %v, where brute force gives %v ms", seed, graphs, err, best(graphs))
			}
		}
	}
}
