package plan_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
)

// bareRules is a made-up engine with no blocks, and only the methods that all rules have.
type bareRules struct{ compiles bool }

func (bareRules) Engine() string           { return "bare" }
func (bareRules) Limits() bucketing.Limits { return bucketing.Limits{MaxNumSeqs: 64} }

func (bareRules) Default() bucketing.Set {
	var set bucketing.Set
	for size := 4; size <= 64; size += 4 {
		set = append(set, decode(size, 0))
	}
	return set
}

func (bareRules) Admissible() []bucketing.Region {
	return []bucketing.Region{bucketing.Box(decode(1, 0), decode(64, 0))}
}

func (bareRules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	return buckets, nil
}

func (bareRules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	return bucketing.FirstFit(loaded, bucketing.Shape.Compare)
}

func (r bareRules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) { return shape, r.compiles }

type gridRules struct{ bareRules }

func (gridRules) Prefer(a, b bucketing.Shape) int { return a.Compare(b) }
func (gridRules) Accepts(bucketing.Shape) bool    { return true }

// listRules cut the sizes into lists that end at ends.
type listRules struct {
	bareRules
	ends, only []int
}

func (r listRules) SizeLists() []bucketing.SizeList {
	var lists []bucketing.SizeList
	after := 0
	for _, end := range r.ends {
		lists = append(lists, bucketing.SizeList{
			After: after, Last: end, Step: 1, Required: end, Only: r.only, Size: bucketing.Shape.Size,
			Buckets: func(size int) bucketing.Set { return bucketing.Set{decode(size, 0)} },
		})
		after = end
	}
	return lists
}

// widestRules run every step in their largest bucket unless it has one of just its size, which the planner
// cannot know.
type widestRules struct{ bareRules }

func (widestRules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	return func(shape bucketing.Shape) int {
		if i := slices.Index(loaded, decode(bucketing.RoundUp(shape.Batch, 4), 0)); i >= 0 {
			return i
		}
		if len(loaded) > 0 && shape.Fits(loaded[len(loaded)-1]) {
			return len(loaded) - 1
		}
		return -1
	}
}

func TestRulesWithOneListAndNoBlocksPlan(t *testing.T) {
	terms := []bucketing.Term{{Feature: bucketing.Fixed, Rate: 20}, {Feature: bucketing.Tokens, Rate: 1}}
	criteria := by(&bucketing.CostModel{Step: bucketing.Formula{Prefill: terms, Decode: terms}})
	usage := decodes(1, 2, 3, 9, 10)
	for _, compiles := range []bool{true, false} {
		bare := bareRules{compiles}
		for name, rules := range map[string]bucketing.Rules{
			"bare":        bare,
			"grid":        gridRules{bare},
			"one list":    listRules{bareRules: bare, ends: []int{64}},
			"four lists":  listRules{bareRules: bare, ends: []int{16, 16, 40, 64}},
			"some sizes":  listRules{bareRules: bare, ends: []int{64}, only: bare.Default().Sizes(bucketing.Decode)},
			"odd lookups": widestRules{bare},
		} {
			result := mustPlan(t, rules, usage, plan.Options{Criteria: criteria})
			got := bucketing.Assess(rules, result.Buckets, usage, criteria)
			if !got.Safe || got.Graphs > 16 || result.Chosen.LatencyPct > 0 {
				t.Errorf("%s: got %v: %+v", name, result.Buckets, result.Chosen)
			}
			// Where a miss compiles the goal is few graphs, and otherwise little time.
			free := name != "some sizes" && name != "odd lookups"
			if free && (compiles && got.Graphs > 12 || !compiles && result.Chosen.LatencyPct > -3) {
				t.Errorf("%s, compiles %v: got %v: %+v", name, compiles, result.Buckets, result.Chosen)
			}
			if !free && len(result.Buckets.Without(bare.Default())) > 0 {
				t.Errorf("%s: got %v", name, result.Buckets)
			}

			done, err := plan.CompleteFor(rules, bucketing.Set{decode(8, 0)}, nil, criteria)
			if err != nil || !done.Buckets.Contains(decode(8, 0)) || len(done.Added) == 0 {
				t.Errorf("%s: completing gave %+v, %v", name, done, err)
			}
		}
	}
}

func TestEveryModeGetsASafeAndSmallerSet(t *testing.T) {
	slow(t)
	for name, test := range map[string]struct {
		limits   bucketing.Limits
		defaults bucketing.Defaults
	}{
		"lazy": {limits: bucketing.Limits{MaxCaptureSize: 3000}},
		// The engine cannot warm all that this mode needs near the length limit, so only its own list is a start.
		"lazy to the length limit": {
			limits: bucketing.Limits{MaxCaptureSize: 4096, MaxNumBatchedTokens: 4096, MaxModelLen: 4096},
		},
		"speculative": {limits: bucketing.Limits{SpeculativeTokens: 3}},
		"hybrid":      {limits: bucketing.Limits{SizeMultiple: 256}},
		"odd blocks":  {limits: bucketing.Limits{BlockSize: 528, ContiguousPA: true}},
		"merged":      {limits: bucketing.Limits{MaxPrefillBatch: 8}},
		"linear and contiguous": {
			limits:   bucketing.Limits{ContiguousPA: true, MaxPrefillBatch: 2},
			defaults: bucketing.Defaults{Strategy: bucketing.Linear},
		},
	} {
		limits := test.limits.Or(gaudiLimits(64, 2048, 8192, 1500))
		estimated, err := gaudi.New(limits, test.defaults)
		if err != nil {
			t.Fatal(err)
		}
		rules, err := gaudi.New(limits, bucketing.Defaults{OwnList: estimated.Default()})
		if err != nil {
			t.Fatal(err)
		}
		usage := steady(limits, 1000, 100, 1, 3, 10)
		criteria := by(bucketing.UnmeasuredCost(limits.BlockSize))
		result := mustPlan(t, rules, usage, plan.Options{Criteria: criteria})
		got := bucketing.Assess(rules, result.Buckets, usage, criteria)
		t.Logf("%s: %d of %d graphs", name, got.Graphs, result.Own.Graphs)
		if !got.Safe || got.Graphs != result.Chosen.Graphs || 4*got.Graphs > 3*result.Own.Graphs {
			t.Errorf("%s: %+v against %+v, and %q", name, result.Chosen, result.Own, got.Failures)
		}
	}
}

// The own list has holes, and the wider bucket that closes one makes some other shape a little slower.
func TestABoundOfOneIsRefusedWithAWayOn(t *testing.T) {
	limits := gaudiLimits(16, 1024, 2048, 200)
	rules, err := gaudi.New(limits, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	usage := steady(limits, 700, 100, 1, 5)
	criteria := bucketing.Criteria{Cost: bucketing.UnmeasuredCost(128), MaxSlowdown: 1}
	_, err = plan.Plan(rules, usage, plan.Options{Criteria: criteria})
	if !errors.Is(err, plan.ErrNoSafeSet) || !strings.Contains(err.Error(), "allow more slowdown") {
		t.Errorf("got %v", err)
	}
	criteria.MaxSlowdown = 1.1
	mustPlan(t, rules, usage, plan.Options{Criteria: criteria})
}

// A shared prefix is named once for each sequence, so a decode can name many times the cache.
func TestRecordedStepsPastTheOwnListGetBuckets(t *testing.T) {
	rules := newRules(t, gaudi.Name, gaudiLimits(256, 2048, 8192, 1000))
	usage := bucketing.Usage{prefill(1, 100, 48): 200, decode(100, 4900): 100, decode(200, 9900): 100}
	planned := mustPlan(t, rules, usage, plan.Options{}).Buckets
	listed := decode(256, 12800)
	completed, err := plan.CompleteFor(rules, bucketing.Set{decode(8, 64)}, usage, bucketing.Criteria{})
	if err != nil {
		t.Fatal(err)
	}
	for _, set := range []bucketing.Set{planned, completed.Buckets} {
		got := bucketing.Assess(rules, set, usage, bucketing.Criteria{})
		if largest := slices.Max(bucketing.CutsOf(set).Blocks); !got.Safe || got.Misses > 0 || largest != 9900 {
			t.Errorf("%d steps miss %v: %q", got.Misses, set, got.Failures)
		}
	}
	if done := mustComplete(t, rules, listed); !done.Buckets.Contains(listed) {
		t.Errorf("skipped %v", done.Skipped)
	}
}
