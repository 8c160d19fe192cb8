package plan_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

// Each test here is a public report of a bad choice of buckets, named by its tracker and number.

func TestGaudi1347LongPromptsPadLittleWithinABudget(t *testing.T) {
	slow(t)
	limits := gaudiLimits(8, 8192, 262144, 9000)
	rules, usage := newRules(t, gaudi.Name, limits), steady(limits, 140_000, 300, 1, 2, 4)
	set := mustPlan(t, rules, usage, plan.Options{MaxGraphs: 90}).Buckets
	got, usual := padding(rules, set, usage), padding(rules, rules.Default(), usage)
	if len(set) > 90 || got > 5 || usual < 20 {
		t.Errorf("%d graphs pad %.1f%%, and the default %.1f%%", len(set), got, usual)
	}
}

func TestGaudi1736GraphsFitTheMemoryLeft(t *testing.T) {
	slow(t)
	limits := gaudiLimits(64, 8192, 262144, 9000)
	rules := newRules(t, gaudi.Name, limits)
	cost := flat(rules, 1, 200<<20)
	usage := steady(limits, 20_000, 500, 4, 16, 48)
	set := mustPlan(t, rules, usage, plan.Options{Criteria: by(cost), MaxMemoryBytes: 18 << 30}).Buckets
	if got := cost.MemoryBytes(set...); got > 18<<30 || cost.MemoryBytes(rules.Default()...) < 18<<30 {
		t.Errorf("the plan takes %.1f GiB", got/(1<<30))
	}
}

func TestGenAIComps1557AndGaudi1160WarmupKeepsToItsTime(t *testing.T) {
	slow(t)
	limits := gaudiLimits(21, 8192, 131072, 7593)
	rules := newRules(t, gaudi.Name, limits)
	usage := steady(limits, 30_000, 400, 1, 7, 21)
	options := plan.Options{Criteria: by(flat(rules, 14, 0)), MaxWarmup: 900 * time.Second}
	if graphs := len(mustPlan(t, rules, usage, options).Buckets); 14*graphs > 900 {
		t.Errorf("%d graphs take over 900 s", graphs)
	}

	options.MaxWarmup = time.Minute
	_, err := plan.Plan(rules, usage, options)
	if !errors.Is(err, plan.ErrNoSafeSet) {
		t.Fatalf("a minute gave %v", err)
	}
	if options.MaxWarmup, err = time.ParseDuration(err.Error()[strings.LastIndex(err.Error(), " ")+1:]); err != nil {
		t.Fatal(err)
	}
	mustPlan(t, rules, usage, options)
}

func TestFork328EachBatchSizeGetsItsOwnBlocks(t *testing.T) {
	slow(t)
	limits := gaudiLimits(128, 2048, 2048, 2000)
	rules := newRules(t, gaudi.Name, limits)
	set := mustPlan(t, rules, steady(limits, 512, 1024, 1, 2, 4, 8, 16, 32, 64, 128), plan.Options{MaxGraphs: 40}).Buckets
	one, all := bucketFor(rules, set, decode(1, 12)), bucketFor(rules, set, decode(128, 1536))
	// The planner allows for lengths to drift, so it may leave a little room above the largest step.
	if one.Blocks > 32 || all.Blocks < 1536 || all.Blocks > 1600 {
		t.Errorf("one sequence runs in %v and 128 in %v", one, all)
	}
}

func TestFork209TinyBucketsLeaveRealShapesUncovered(t *testing.T) {
	rules := newRules(t, gaudi.Name, gaudiLimits(128, 2048, 4096, 2000))
	if set := bucketing.NewSet(prefill(1, 1, 0), decode(128, 4096)); !uncovered(rules, set, prefill(1, 512, 0)) {
		t.Errorf("got %v", check(rules, set).Uncovered)
	}
}

func TestTGIGaudi256LimitsNeedNotBePowersOfTwo(t *testing.T) {
	slow(t)
	limits := gaudiLimits(100, 3000, 10000, 900)
	rules := newRules(t, gaudi.Name, limits)
	requireSafe(t, rules, reference(rules), mustPlan(t, rules, steady(limits, 7000, 300, 3, 11), plan.Options{}).Buckets)
}

func TestGaudi1361DecodeAboveTheListIsCovered(t *testing.T) {
	rules, shape := newRules(t, gaudi.Name, gaudiLimits(16, 8192, 262144, 13464)), decode(16, 25008)
	if !uncovered(rules, bucketing.Set{decode(16, 13464)}, shape) {
		t.Error("the hole is not reported")
	}
	if set := mustComplete(t, rules, decode(16, 13464)).Buckets; !shape.Fits(bucketFor(rules, set, shape)) {
		t.Errorf("%v has no bucket in %v", shape, set)
	}
}

func TestGaudi1362TheLargestContextIsKept(t *testing.T) {
	limits := bucketing.Limits{BlockSize: 528}.Or(gaudiLimits(32, 8192, 131072, 2000))
	rules := newRules(t, gaudi.Name, limits)
	done := mustComplete(t, rules, prefill(1, 8192, 249), prefill(1, 8192, 250))
	if !done.Buckets.Contains(prefill(1, 8192, 249)) ||
		len(done.Skipped) != 1 || !strings.Contains(done.Skipped[0].Reason, "max_model_len") {
		t.Errorf("got %+v", done)
	}
}

func TestGaudi1700TheCoverIsNoLargerThanTheDefaults(t *testing.T) {
	slow(t)
	limits := gaudiLimits(256, 2048, 40960, 7593)
	rules := newRules(t, gaudi.Name, limits)
	set := mustPlan(t, rules, steady(limits, 1000, 200, 8, 30), plan.Options{}).Buckets
	if largest := slices.Max(bucketing.CutsOf(set).Blocks); largest != 3*7593 {
		t.Errorf("the largest bucket has %d blocks", largest)
	}
}

func TestGaudi1486UsageInAnotherBlockSizeIsFlagged(t *testing.T) {
	slow(t)
	counted := gaudiLimits(45, 8192, 262144, 3000)
	rules := newRules(t, gaudi.Name, bucketing.Limits{BlockSize: 640}.Or(counted))
	result := mustPlan(t, rules, steady(counted, 200_000, 100, 1, 5), plan.Options{})
	if !strings.Contains(strings.Join(result.Warnings, "\n"), "outside the limits") {
		t.Errorf("got %q", result.Warnings)
	}
}

func TestGaudi1447ContiguousBucketsMayExceedTheLength(t *testing.T) {
	limits := bucketing.Limits{BlockSize: 256, ContiguousPA: true}.Or(gaudiLimits(256, 2048, 2048, 2112))
	if done := mustComplete(t, newRules(t, gaudi.Name, limits), decode(256, 2112)); len(done.Skipped) > 0 {
		t.Errorf("skipped %v", done.Skipped)
	}
}

func TestGaudi1064PromptsWithoutContextGetTheirOwnBucket(t *testing.T) {
	rules := newRules(t, gaudi.Name, gaudiLimits(32, 2048, 4096, 512))
	got := bucketFor(rules, mustComplete(t, rules, prefill(1, 256, 4)).Buckets, prefill(1, 200, 0))
	if got != prefill(1, 256, 0) {
		t.Errorf("it runs in %v", got)
	}
}

func TestFork1054AnotherCacheSizeChangesOnlyTheCover(t *testing.T) {
	first := mustComplete(t, newRules(t, gaudi.Name, gaudiLimits(128, 2048, 8192, 2000))).Buckets
	done := mustComplete(t, newRules(t, gaudi.Name, gaudiLimits(128, 2048, 8192, 2010)), first...)
	if !done.Added.Contains(decode(128, 6030)) || len(done.Added) > 2 || len(done.Skipped) > 0 {
		t.Errorf("added %v, skipped %v", done.Added, done.Skipped)
	}
}

func decodes(batches ...int) bucketing.Usage {
	usage := bucketing.Usage{}
	for _, batch := range batches {
		usage[decode(batch, 0)] = 10_000
	}
	return usage
}

func TestVLLMReports(t *testing.T) {
	for _, test := range []struct {
		report       string
		seqs, tokens int
		speculative  int
		usage        bucketing.Usage
		// hole is a step that has no graph of its own on the default list, if there is one.
		hole bucketing.Shape
		want []int
	}{
		{"vllm 57355", 100, 2048, 0, decodes(97, 98, 99, 100), decode(100, 0), []int{100}},
		{"vllm 54933", 6, 2048, 6, decodes(5, 6), bucketing.Shape{}, []int{35, 42}},
		{"vllm 46329", 6, 2048, 0, decodes(5, 6), decode(5, 0), []int{6}},
		{"vllm 12920", 256, 2048, 0, decodes(9), bucketing.Shape{}, []int{9}},
		{"vllm 50488", 32, 2048, 16, decodes(32), decode(32, 0), []int{544}},
		{"TensorRT-LLM 12895", 1024, 8192, 0, decodes(576), decode(576, 0), []int{576}},
	} {
		rules := newRules(t, vllm.Name, bucketing.Limits{
			MaxNumSeqs: test.seqs, MaxNumBatchedTokens: test.tokens, SpeculativeTokens: test.speculative,
		})
		if test.hole != (bucketing.Shape{}) && rules.Lookup(rules.Default())(test.hole) >= 0 {
			t.Errorf("%s: the default has a graph for %v", test.report, test.hole)
		}
		set := mustPlan(t, rules, test.usage, plan.Options{}).Buckets
		sizes := set.Sizes(bucketing.Prefill)
		missing := slices.ContainsFunc(test.want, func(size int) bool { return !slices.Contains(sizes, size) })
		illegal := slices.ContainsFunc(sizes, func(size int) bool {
			return size > test.tokens || size%(1+test.speculative) != 0
		})
		if missing || illegal || len(set) > len(rules.Default()) {
			t.Errorf("%s: got %v, want it to hold %v", test.report, sizes, test.want)
		}
	}
}

func TestVLLM40734PrefillsPassTheDefaultCeilingOnlyIfAsked(t *testing.T) {
	for ceiling, want := range map[int]int{0: 512, 700: 700} {
		rules := newRules(t, vllm.Name, bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 700, MaxCaptureSize: ceiling})
		set := mustPlan(t, rules, bucketing.Usage{prefill(1, 700, 0): 1000}, plan.Options{}).Buckets
		if got := slices.Max(set.Sizes(bucketing.Prefill)); got != want {
			t.Errorf("with the ceiling %d, the largest size is %d, want %d", ceiling, got, want)
		}
	}
}

func TestVLLM54933ATruncatedListLosesTheWidestDecode(t *testing.T) {
	limits := bucketing.Limits{MaxNumSeqs: 6, MaxNumBatchedTokens: 2048, SpeculativeTokens: 6, MaxCaptureSize: 42}
	rules := newRules(t, vllm.Name, limits)
	if !uncovered(rules, rules.Default(), decode(6, 0)) {
		t.Errorf("the default is %v", rules.Default())
	}
}

func TestVLLM20098SmallBatchesNeedAShortList(t *testing.T) {
	rules := newRules(t, vllm.Name, bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048})
	result := mustPlan(t, rules, decodes(1, 2, 3, 4, 5, 6, 7, 8), plan.Options{})
	if 3*len(result.Buckets) > len(rules.Default()) || len(result.Curve) < 3 {
		t.Errorf("got %v against %d graphs, and the curve %v", result.Buckets, len(rules.Default()), result.Curve)
	}
}

func TestVLLM16716TheBudgetUsesTheMeasuredCaptureTime(t *testing.T) {
	rules := newRules(t, vllm.Name, bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048})
	usage := decodes(3, 20, 40, 60, 80, 100, 120, 140, 160, 180, 200, 220)
	graphs := func(seconds float64) int {
		options := plan.Options{Criteria: by(flat(rules, seconds, 0)), MaxWarmup: 15 * time.Second}
		return len(mustPlan(t, rules, usage, options).Buckets)
	}
	if slow, fast := graphs(1), graphs(0.06); slow > 15 || fast <= 15 {
		t.Errorf("%d slow graphs and %d fast ones", slow, fast)
	}
}

func TestSGLang33483ABatchPastTheTopGraphGetsOneAndAWarning(t *testing.T) {
	limits := bucketing.Limits{MaxNumSeqs: 4096, MaxNumBatchedTokens: 2048}
	own := slices.DeleteFunc(slices.Clone(newRules(t, sglang.Name, limits).Default()), func(bucket bucketing.Shape) bool {
		return bucket.Batch > 32
	})
	rules, err := sglang.New(limits, bucketing.Defaults{OwnList: own})
	if err != nil {
		t.Fatal(err)
	}
	result := mustPlan(t, rules, decodes(20, 67, 103), plan.Options{})
	sizes := result.Buckets.Sizes(bucketing.Decode)
	if slices.Max(sizes) != 103 || !strings.Contains(strings.Join(result.Warnings, "\n"), "record again") {
		t.Errorf("got %v and %q", sizes, result.Warnings)
	}
}
