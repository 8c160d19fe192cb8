package plan_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
)

// tinyLimits are small enough to try every set.
var tinyLimits = bucketing.Limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 12, MaxModelLen: 15, BlockSize: 4, KVBlocks: 3}

// mostInPhase is the most buckets of one phase that brute force tries.
const mostInPhase = 5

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

// safeSets lists, for each phase, every safe choice of buckets under tinyLimits.
func safeSets(rules bucketing.Rules, cost bucketing.Cost) (sets [2][]bucketing.Set) {
	all := bucketing.NewSet(everyShape(tinyLimits)...)
	candidates := []bucketing.Shape{prefill(1, 8, 4), prefill(1, 12, 3), prefill(1, 12, 4)}
	for _, shape := range all {
		if shape.Phase == bucketing.Prefill {
			shape.Query = bucketing.RoundUp(shape.Query, tinyLimits.BlockSize)
		}
		candidates = append(candidates, shape)
	}
	for _, phase := range []bucketing.Phase{bucketing.Prefill, bucketing.Decode} {
		shapes := all.Phase(phase)
		largest := shapes[len(shapes)-1]
		subsets(bucketing.NewSet(candidates...).Phase(phase), mostInPhase, func(set bucketing.Set) {
			if !slices.ContainsFunc(set, largest.Fits) || unsafeShape(rules, cost, set, shapes) != nil {
				return
			}
			if _, problems := rules.Load(set); len(problems) == 0 {
				sets[phase] = append(sets[phase], slices.Clone(set))
			}
		})
	}
	return sets
}

func tinyCase(t *testing.T, seed uint64) (bucketing.Rules, *bucketing.CostModel, bucketing.Usage) {
	rng := rand.New(rand.NewPCG(seed, 2))
	rules := newRules(t, []string{gaudi.Name, builtin.Name}[seed%2], tinyLimits)
	cost := steepCost(rng, tinyLimits.BlockSize)
	// So few tokens need high rates to matter.
	for _, terms := range [][]bucketing.Term{cost.Step.Prefill, cost.Step.Decode} {
		terms[len(terms)-1].Rate *= 16
	}
	return rules, cost, randomUsage(rng, rules, 60)
}

// millisOn is the time of the steps of usage that set has buckets for.
func millisOn(rules bucketing.Rules, cost bucketing.Cost, usage bucketing.Usage, set bucketing.Set) float64 {
	var millis float64
	for _, shape := range usage.Shapes() {
		if bucket, found := scan(rules, set, shape); found {
			millis += float64(usage[shape]) * cost.StepMillis(bucket)
		}
	}
	return millis
}

func TestPaddingIsWithinOnePercentOfBruteForce(t *testing.T) {
	slow(t)
	for seed := range uint64(4) {
		rules, cost, usage := tinyCase(t, seed)
		// least has the least time of each phase, by its number of graphs.
		var least [2][]float64
		for phase, sets := range safeSets(rules, cost) {
			least[phase] = slices.Repeat([]float64{math.Inf(1)}, mostInPhase+1)
			for _, set := range sets {
				least[phase][len(set)] = min(least[phase][len(set)], millisOn(rules, cost, usage, set))
			}
		}
		for graphs := 2; graphs <= mostInPhase+3; graphs++ {
			best := math.Inf(1)
			for prefills := range mostInPhase + 1 {
				for decodes := range min(mostInPhase, graphs-prefills) + 1 {
					best = min(best, least[bucketing.Prefill][prefills]+least[bucketing.Decode][decodes])
				}
			}
			options := plan.Options{Criteria: by(cost), MaxGraphs: graphs}
			possible := !math.IsInf(best, 1)
			if possible {
				options.MaxPaddingPct = 100 * (1.01*best/totalMillis(usage, cost) - 1)
			}
			if _, err := plan.Plan(rules, usage, options); (err == nil) != possible {
				t.Errorf("seed %d, %d graphs: got %v, where brute force gives %v ms", seed, graphs, err, best)
			}
		}
	}
}

func TestNoSmallerSetIsSafeAndNoSlower(t *testing.T) {
	slow(t)
	// rounding keeps a tie with the own list from counting for either side.
	const rounding = 1e-9
	for seed := range uint64(6) {
		rules, cost, usage := tinyCase(t, seed)
		judge, err := plan.NewJudge(rules, usage, by(cost))
		if err != nil {
			t.Fatal(err)
		}
		planned := mustPlan(t, rules, usage, plan.Options{Criteria: by(cost)}).Buckets
		lastResort, err := plan.CompleteFor(rules, rules.Default(), usage, by(cost))
		if err != nil {
			t.Fatal(err)
		}
		prefills, decodes := planned.Phase(bucketing.Prefill), planned.Phase(bucketing.Decode)
		noSlower := judge.NoSlower(judge.Millis(prefills), judge.Millis(decodes), rounding)
		if !noSlower && !slices.Equal(planned, lastResort.Buckets) {
			t.Errorf("seed %d: %v is forecast to be slower", seed, planned)
		}

		sets := safeSets(rules, cost)
		var decodeMillis []plan.PhaseMillis
		for _, decodes := range sets[bucketing.Decode] {
			decodeMillis = append(decodeMillis, judge.Millis(decodes))
		}
		for _, prefills := range sets[bucketing.Prefill] {
			prefillMillis := judge.Millis(prefills)
			for i, decodes := range sets[bucketing.Decode] {
				if len(prefills)+len(decodes) < len(planned) && judge.NoSlower(prefillMillis, decodeMillis[i], -rounding) {
					t.Fatalf("seed %d: got %v, but %v would do", seed, planned, prefills.Union(decodes))
				}
			}
		}
	}
}
