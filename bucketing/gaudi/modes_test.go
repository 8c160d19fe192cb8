package gaudi_test

import (
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
)

func fates(problems []bucketing.Problem) map[bucketing.Shape]bucketing.Fate {
	byBucket := map[bucketing.Shape]bucketing.Fate{}
	for _, problem := range problems {
		byBucket[problem.Bucket] = problem.Fate
	}
	return byBucket
}

func TestTheOwnListSaysHowManyBlocksADecodeMayName(t *testing.T) {
	reported := bucketing.NewSet(prefill(1, 2048, 0), decode(32, 700))
	small := limits
	small.KVBlocks = 100
	for want, defaults := range map[int]bucketing.Defaults{
		700:     {OwnList: reported},
		32 * 32: {},
		3 * 100: {Version: gaudi.Main},
	} {
		regions := newRules(t, small, defaults).Admissible()
		if got := regions[len(regions)-1].Largest(); got != decode(32, want) {
			t.Errorf("%+v: the largest decode is %v, want %d blocks", defaults, got, want)
		}
	}
}

func TestAReportedBucketIsHeldWhateverTheFiltersSay(t *testing.T) {
	reported := bucketing.NewSet(prefill(1, 4096, 0), decode(8, 4), decode(32, 1024))
	rules := newRules(t, limits, bucketing.Defaults{OwnList: reported})
	if loaded, problems := rules.Load(reported); !slices.Equal(loaded, reported) || len(problems) > 0 {
		t.Errorf("got %v and %v", loaded, problems)
	}
	if estimate := bucketing.TraitsOf(rules).Estimate; estimate != "" {
		t.Errorf("the list is called an estimate for %s", estimate)
	}
}

func TestHybridQueriesAreMultiplesOfTheMambaChunk(t *testing.T) {
	hybrid := bucketing.Limits{BlockSize: 528, SizeMultiple: 256}.Or(limits)
	rules := newRules(t, hybrid, bucketing.Defaults{})
	loaded, problems := rules.Load(bucketing.Set{prefill(1, 528, 0)})
	fate := fates(problems)[prefill(1, 528, 0)]
	if !slices.Equal(loaded, bucketing.Set{prefill(1, 768, 0)}) || fate != bucketing.Altered {
		t.Errorf("got %v and %v", loaded, problems)
	}
	if bucket, _ := rules.Fallback(prefill(1, 10, 0)); bucket.Query%256 != 0 {
		t.Errorf("a miss falls back to %v", bucket)
	}
	if step := bucketing.TraitsOf(rules).QueryStep; step != 256 {
		t.Errorf("got a query step of %d", step)
	}
}

func TestLazyModeLetsNoPromptLoseItsGraph(t *testing.T) {
	rules := newRules(t, bucketing.Limits{MaxCaptureSize: 2048}.Or(limits), bucketing.Defaults{})
	// Without this row's small contexts, its prompts are padded past the limit.
	coarse := slices.DeleteFunc(slices.Clone(rules.Default()), func(bucket bucketing.Shape) bool {
		return bucket.Query == 128 && bucket.Blocks > 0 && bucket.Blocks < 31
	})
	anySpeed := bucketing.Criteria{MaxSlowdown: 100}
	if got := bucketing.Assess(rules, rules.Default(), nil, anySpeed); len(got.Problems) > 0 {
		t.Errorf("the own list has the problems %v", got.Problems)
	}
	got := bucketing.Assess(rules, coarse, nil, anySpeed)
	if fates(got.Problems)[prefill(1, 128, 31)] != bucketing.Misused {
		t.Errorf("got the problems %v", got.Problems)
	}
}

func TestSpeculationKeepsTheRowsOfTheOwnList(t *testing.T) {
	rules := newRules(t, bucketing.Limits{SpeculativeTokens: 3}.Or(limits), bucketing.Defaults{})
	set := bucketing.NewSet(decode(7, 100), decode(8, 100), decode(32, 1024))
	got := fates(bucketing.Assess(rules, set, nil, bucketing.Criteria{}).Problems)
	for bucket, want := range map[bucketing.Shape]bucketing.Fate{
		decode(7, 100):   bucketing.Dropped,
		decode(8, 100):   "",
		decode(8, 256):   bucketing.Missing,
		decode(32, 1024): "",
	} {
		if got[bucket] != want {
			t.Errorf("%v is %q, want %q", bucket, got[bucket], want)
		}
	}
}
