package sizelist_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/sglangjax"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

// drawRules returns the rules of any engine that takes lists, in any of its modes.
func drawRules(t *rapid.T) bucketing.Rules {
	ranks := rapid.SampledFrom([]int{1, 1, 2, 4}).Draw(t, "ranks")
	limits := bucketing.Limits{
		MaxNumSeqs:          rapid.IntRange(4, 600).Draw(t, "sequences"),
		MaxNumBatchedTokens: ranks * rapid.IntRange(40, 700).Draw(t, "tokens of a rank"),
		SizeMultiple:        ranks,
	}
	engine := rapid.SampledFrom([]string{vllm.Name, sglang.Name, sglangjax.Name}).Draw(t, "engine")
	if engine != sglangjax.Name {
		limits.MaxCaptureSize = rapid.SampledFrom([]int{0, 0, 30, 100, 700}).Draw(t, "ceiling")
		limits.MaxPrefillCaptureSize = rapid.SampledFrom([]int{0, 0, 50}).Draw(t, "prefill ceiling")
		limits.GraphMode = rapid.SampledFrom([]bucketing.GraphMode{"", "", bucketing.DecodeGraphs}).Draw(t, "mode")
	}

	var rules bucketing.Rules
	var err error
	switch engine {
	case vllm.Name:
		if ranks == 1 {
			limits.SpeculativeTokens = rapid.IntRange(0, 3).Draw(t, "draft tokens")
		}
		if rapid.IntRange(0, 3).Draw(t, "mixed") == 3 {
			limits.GraphMode = bucketing.MixedGraphs
		}
		version := rapid.SampledFrom([]string{"0.27", "0.35"}).Draw(t, "version")
		rules, err = vllm.New(limits, bucketing.Defaults{Version: version})
	case sglang.Name:
		rules, err = sglang.New(limits, bucketing.Defaults{})
	default:
		rules, err = sglangjax.New(limits, bucketing.Defaults{})
	}
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func drawUsage(t *rapid.T, limits bucketing.Limits) bucketing.Usage {
	usage := bucketing.Usage{bucketing.DecodeShape(1, 0): 1}
	widest := min(limits.MaxNumSeqs, limits.MaxNumBatchedTokens/(1+limits.SpeculativeTokens))
	for _, requests := range rapid.SliceOfN(rapid.IntRange(1, widest), 0, 4).Draw(t, "decodes") {
		usage[bucketing.DecodeShape(requests, 0)] += 1000
	}
	for _, tokens := range rapid.SliceOfN(rapid.IntRange(1, limits.MaxNumBatchedTokens), 0, 4).Draw(t, "prefills") {
		usage[bucketing.PrefillShape(1, tokens, 0)] += 1000
	}
	return usage
}

func largestTokens(rules bucketing.Rules, set bucketing.Set) int {
	width := 1 + rules.Limits().SpeculativeTokens
	return max(sizelist.Largest(set, bucketing.Prefill), width*sizelist.Largest(set, bucketing.Decode))
}

// allowedTokens is the largest graph that the own list, the user or a recorded decode asks for.
func allowedTokens(rules bucketing.Rules, usage bucketing.Usage) int {
	limits := rules.Limits()
	decodes := bucketing.NewSet(usage.Shapes()...).Phase(bucketing.Decode)
	recorded := bucketing.RoundUp(largestTokens(rules, decodes), limits.SizeMultiple)
	return max(largestTokens(rules, rules.Default()), limits.MaxCaptureSize, limits.MaxPrefillCaptureSize, recorded)
}

func TestAPlanHoldsWhatTheOwnListHoldsAndGoesNoFurtherThanNeeded(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		rules := drawRules(t)
		usage := drawUsage(t, rules.Limits())
		result, err := plan.Plan(rules, usage, plan.Options{})
		if err != nil {
			t.Fatal(err)
		}
		loaded, problems := rules.Load(result.Buckets)
		if len(problems) > 0 || !slices.Equal(loaded, result.Buckets) {
			t.Fatalf("%v loads as %v: %v", result.Buckets, loaded, problems)
		}

		if largest, allowed := largestTokens(rules, loaded), allowedTokens(rules, usage); largest > allowed {
			t.Fatalf("%v has a graph of %d tokens, where %d were needed", loaded, largest, allowed)
		}

		planned := rules.Lookup(loaded)
		own := rules.Lookup(rules.Default())
		canRun := bucketing.Runnable(rules)
		for _, phase := range []bucketing.Phase{bucketing.Prefill, bucketing.Decode} {
			for size := 1; canRun(bucketing.SizeBucket(phase, size)); size++ {
				shape := bucketing.SizeBucket(phase, size)
				if own(shape) >= 0 && planned(shape) < 0 {
					t.Fatalf("%v has a graph on %v, and none on %v", shape, rules.Default(), loaded)
				}
			}
		}
	})
}
