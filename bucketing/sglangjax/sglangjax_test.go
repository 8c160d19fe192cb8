package sglangjax_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglangjax"
)

type limits = bucketing.Limits

func newRules(t *testing.T, limits limits, ownList bucketing.Set) *sglangjax.Rules {
	t.Helper()
	rules, err := sglangjax.New(limits, bucketing.Defaults{OwnList: ownList})
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func tokens(sizes ...int) bucketing.Set   { return sizelist.Buckets(bucketing.Prefill, sizes...) }
func requests(sizes ...int) bucketing.Set { return sizelist.Buckets(bucketing.Decode, sizes...) }

func TestTheEstimateIsTheEnginesList(t *testing.T) {
	for want, limits := range map[string]limits{
		"[64 128 256 512 1024] [1 2 4 8 16 32]":               {MaxNumSeqs: 32, MaxNumBatchedTokens: 1024},
		"[128 256 512 1024 2048] [1 2 4 8 16 32 64 100]":      {MaxNumSeqs: 100, MaxNumBatchedTokens: 2048},
		"[128 256 512 1024 2048] [2 4 8 16 32]":               {MaxNumSeqs: 33, MaxNumBatchedTokens: 2048, SizeMultiple: 2},
		"[100] [1 2 4 8 16 32 64 100]":                        {MaxNumSeqs: 256, MaxNumBatchedTokens: 100},
		"[512 1024 2048 3000] [1 2 4 8 16 32 64 128 256 300]": {MaxNumSeqs: 300, MaxNumBatchedTokens: 3000},
	} {
		own := newRules(t, limits, nil).Default()
		if got := fmt.Sprint(own.Sizes(bucketing.Prefill), own.Sizes(bucketing.Decode)); got != want {
			t.Errorf("%+v: got %s, want %s", limits, got, want)
		}
	}
}

// The engine was given these lists, and logged the same result.
func TestTheEngineFiltersAListAndEndsItAtItsLimits(t *testing.T) {
	rules := newRules(t, limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 1024}, nil)
	given := tokens(300, 8, 100, 5000).Union(requests(3, 64))
	const want = "--precompile-token-paddings 100 300 1024 --precompile-bs-paddings 3 32"
	if got := strings.Join(rules.Args(given), " "); got != want {
		t.Errorf("got %q", got)
	}
	if _, problems := rules.Load(given); len(problems) != 3 {
		t.Errorf("got %v", problems)
	}
}

func TestRanksShareEachSizeEvenly(t *testing.T) {
	rules := newRules(t, limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 2048, SizeMultiple: 2}, nil)
	const want = "--precompile-token-paddings 254 2048 --precompile-bs-paddings 8 32"
	if got := strings.Join(rules.Args(tokens(255).Union(requests(1, 7, 8))), " "); got != want {
		t.Errorf("got %q", got)
	}
}

func TestAListOfTheLimitsAloneIsCoveredButTooSlow(t *testing.T) {
	rules := newRules(t, limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 1024}, nil)
	if got := bucketing.Assess(rules, nil, nil, bucketing.Criteria{}); !got.Covered || got.Safe || got.Graphs != 2 {
		t.Errorf("got %+v", got)
	}
}

func TestAnUnusualOwnListIsOnlyThinned(t *testing.T) {
	fusedMoE := tokens(128, 256, 512, 1024).Union(requests(16, 32, 64, 128))
	rules := newRules(t, limits{MaxNumSeqs: 128, MaxNumBatchedTokens: 1024}, fusedMoE)
	usage := bucketing.Usage{bucketing.DecodeShape(40, 0): 5000, bucketing.PrefillShape(1, 300, 0): 500}
	result, err := plan.Plan(rules, usage, plan.Options{Prefer: plan.PreferLatency})
	if err != nil || len(result.Buckets.Without(fusedMoE)) > 0 {
		t.Errorf("got %v, %v", result.Buckets, err)
	}
}

func TestSpeculativeDecodingIsNotModelled(t *testing.T) {
	speculative := limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 1024, SpeculativeTokens: 4}
	if _, err := sglangjax.New(speculative, bucketing.Defaults{}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}
