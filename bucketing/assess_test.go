package bucketing_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// eachShape lists every shape of some regions.
func eachShape(regions []bucketing.Region) []bucketing.Shape {
	upTo := func(last int) []int { return bucketing.Range{Min: 0, Step: 1, Max: last}.Sizes() }
	var shapes []bucketing.Shape
	for _, r := range regions {
		every := bucketing.Cuts{Batch: upTo(r.Batch.Max), Query: upTo(r.Query.Max), Blocks: upTo(r.Blocks.Max)}
		for cell := range r.Split(every) {
			shapes = append(shapes, cell.Smallest())
		}
	}
	return shapes
}

func TestAssessEqualsPlainEnumeration(t *testing.T) {
	names := known.Names()
	for seed := range 200 {
		rules := rulesOf(t, names[seed%len(names)], tiny)
		set := randomSet(rand.New(rand.NewPCG(uint64(seed), 1)), 1)
		loaded, _ := rules.Load(set)
		lookup, lookupOwn := rules.Lookup(loaded), rules.Lookup(rules.Default())
		cost := bucketing.ReferenceCost(rules.Limits().BlockSize)
		got := bucketing.Assess(rules, set, nil, bucketing.Criteria{})

		covered, worst := true, 0.0
		var reached []bucketing.Shape
		for _, shape := range eachShape(rules.Admissible()) {
			i := lookup(shape)
			listed := slices.ContainsFunc(got.Uncovered, func(gap bucketing.Region) bool { return gap.Contains(shape) })
			if listed != (i < 0) {
				t.Fatalf("%s, %v: %v has bucket %d, and the gaps are %v", rules.Engine(), loaded, shape, i, got.Uncovered)
			}
			if i < 0 {
				covered = false
				continue
			}
			reached = append(reached, loaded[i])
			if j := lookupOwn(shape); j >= 0 {
				worst = max(worst, cost.StepMillis(loaded[i])/cost.StepMillis(rules.Default()[j]))
			}
		}
		if got.Covered != covered || got.WorstSlowdown != worst {
			t.Fatalf("%s, %v: got %+v, want covered %v and slowdown %v", rules.Engine(), loaded, got, covered, worst)
		}

		// A bucket is also of use if a step of its very shape can run, past the admissible ones.
		ownShapes := bucketing.Usage{}
		for _, bucket := range loaded {
			ownShapes[bucket] = 1
		}
		reached = append(reached, bucketing.Outliers(rules, ownShapes)...)
		if !bucketing.CompilesMisses(rules) {
			reached = loaded
		}
		if want := loaded.Without(bucketing.NewSet(reached...)); !slices.Equal(got.Unreachable, want) {
			t.Fatalf("%s, %v: got unreachable %v, want %v", rules.Engine(), loaded, got.Unreachable, want)
		}
	}
}

// coveringSet is the own list of rules for [small], with a bucket for the longest contexts.
func coveringSet(rules bucketing.Rules) bucketing.Set {
	return rules.Default().Union(bucketing.Set{bucketing.PrefillShape(1, 512, 32)}).
		Without(bucketing.Set{bucketing.PrefillShape(1, 512, 31)})
}

func TestARecordedStepThatWouldCompileIsNeverSafe(t *testing.T) {
	limits := small
	limits.KVBlocks = 50
	rules, err := gaudi.New(limits, bucketing.Defaults{Version: gaudi.Main})
	if err != nil {
		t.Fatal(err)
	}
	set := coveringSet(rules)
	if got := bucketing.Assess(rules, set, nil, bucketing.Criteria{}); !got.Safe {
		t.Fatalf("without usage: %v %v", got.Failures, got.Problems)
	}

	// Eight requests share a long prefix, so they name five times the blocks that the cache has.
	sharedPrefix, tooWide := bucketing.DecodeShape(8, 250), bucketing.DecodeShape(9, 20)
	usage := bucketing.Usage{sharedPrefix: 7, tooWide: 3}
	got := bucketing.Assess(rules, set, usage, bucketing.Criteria{})
	if got.Safe || got.ColdSteps != 7 || got.OutsideLimits != 3 {
		t.Errorf("got safe %v, %d cold steps and %d outside the limits", got.Safe, got.ColdSteps, got.OutsideLimits)
	}
	if outliers := bucketing.Outliers(rules, usage); !slices.Equal(outliers, []bucketing.Shape{sharedPrefix}) {
		t.Errorf("got the outliers %v", outliers)
	}

	wide := bucketing.DecodeShape(8, 256)
	got = bucketing.Assess(rules, set.Union(bucketing.Set{wide}), usage, bucketing.Criteria{})
	if !got.Safe || got.Unreachable.Contains(wide) {
		t.Errorf("with %v: failures %v, unreachable %v", wide, got.Failures, got.Unreachable)
	}
}

func TestStepsInABucketThatIsNeverWarmedAreCold(t *testing.T) {
	rules := rulesOf(t, gaudi.Name, small)
	// The warmup request of the last bucket is cut to 28 blocks, so it runs in the one before.
	set := bucketing.NewSet(bucketing.PrefillShape(1, 512, 28), bucketing.PrefillShape(1, 512, 32))
	usage := bucketing.Usage{bucketing.PrefillShape(1, 100, 30): 5, bucketing.PrefillShape(1, 100, 20): 1}
	if got := bucketing.Assess(rules, set, usage, bucketing.Criteria{}); got.ColdSteps != 5 {
		t.Errorf("got %d cold steps, want 5", got.ColdSteps)
	}
}

func TestASetExactlyAtItsBoundIsSafe(t *testing.T) {
	rules := rulesOf(t, gaudi.Name, small)
	set := coveringSet(rules)
	set = slices.DeleteFunc(set, func(bucket bucketing.Shape) bool { return bucket.Query == 128 })
	worst := bucketing.Assess(rules, set, nil, bucketing.Criteria{}).WorstSlowdown
	if worst < 1.2 {
		t.Fatalf("got a slowdown of only %g", worst)
	}
	for bound, want := range map[float64]bool{worst * (1 - 1e-15): true, worst * 0.999: false} {
		if got := bucketing.Assess(rules, set, nil, bucketing.Criteria{MaxSlowdown: bound}); got.Safe != want {
			t.Errorf("a slowdown of %g under a bound of %g: %v", worst, bound, got.Failures)
		}
	}
}

func TestRouterKeepsAFallbackOnlyWhereTheEngineDoes(t *testing.T) {
	for engine, want := range map[string]int{"builtin": 3, gaudi.Name: 1, "vllm": 0} {
		router := bucketing.NewRouter(rulesOf(t, engine, small), bucketing.Set{bucketing.DecodeShape(8, 256)})
		compiled := map[bucketing.Shape]bool{}
		for _, tokens := range []int{500, 250, 100} {
			route := router.Route(bucketing.PrefillShape(1, tokens, 0))
			if route.Missed() && !route.Eager {
				compiled[route.Bucket] = true
			}
			router = router.After(route)
		}
		if len(compiled) != want {
			t.Errorf("%s compiled %v, want %d buckets", engine, compiled, want)
		}
	}
}
