package known_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

func TestDefaultListsHaveTheEnginesLengths(t *testing.T) {
	for _, test := range []struct {
		engine          string
		limits          bucketing.Limits
		prefill, decode int
	}{
		{vllm.Name, bucketing.Limits{MaxNumSeqs: 256}, 51, 35},
		{vllm.Name, bucketing.Limits{MaxNumSeqs: 1024}, 51, 51},
		{vllm.Name, bucketing.Limits{MaxNumSeqs: 1024, MaxCaptureSize: 1024}, 83, 83},
		{vllm.Name, bucketing.Limits{MaxNumSeqs: 8}, 5, 4},
		{sglang.Name, bucketing.Limits{MaxNumSeqs: 4096}, 58, 36},
		{sglang.Name, bucketing.Limits{MaxNumSeqs: 4096, MaxCaptureSize: 512}, 58, 52},
		{sglang.Name, bucketing.Limits{MaxNumSeqs: 10}, 58, 5},
	} {
		test.limits.MaxNumBatchedTokens = 8192
		rules, err := known.NewRules(test.engine, test.limits, bucketing.Defaults{})
		if err != nil {
			t.Fatal(err)
		}
		if set := rules.Default(); len(set.Phase(bucketing.Prefill)) != test.prefill || len(set.Phase(bucketing.Decode)) != test.decode {
			t.Errorf("%s %+v: got %v", test.engine, test.limits, set)
		}
	}
}

func TestVLLMHasOneListForBothPhases(t *testing.T) {
	v, err := vllm.New(bucketing.Limits{MaxNumSeqs: 10, MaxNumBatchedTokens: 100, SpeculativeTokens: 2}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	given := bucketing.NewSet(bucketing.SizeBucket(bucketing.Decode, 4), bucketing.SizeBucket(bucketing.Prefill, 50), bucketing.SizeBucket(bucketing.Prefill, 101))
	loaded, problems := v.Load(given)
	want := bucketing.NewSet(bucketing.SizeBucket(bucketing.Decode, 4), bucketing.SizeBucket(bucketing.Prefill, 12), bucketing.SizeBucket(bucketing.Prefill, 51))
	if !slices.Equal(loaded, want) || len(problems) != 2 || problems[0].Fate != bucketing.Altered || problems[1].Fate != bucketing.Dropped {
		t.Errorf("got %v and %v", loaded, problems)
	}
	if got := strings.Join(v.Args(given), " "); got != "--cudagraph-capture-sizes 12 51" {
		t.Errorf("got %q", got)
	}
}

func TestSGLangDoesNotPadAPrefillPastDouble(t *testing.T) {
	s, err := sglang.New(bucketing.Limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 512}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	lookup := s.Lookup(bucketing.NewSet(bucketing.SizeBucket(bucketing.Prefill, 512), bucketing.SizeBucket(bucketing.Decode, 64)))
	if got := []int{lookup(bucketing.SizeBucket(bucketing.Prefill, 255)), lookup(bucketing.SizeBucket(bucketing.Prefill, 256)), lookup(bucketing.SizeBucket(bucketing.Decode, 1))}; !slices.Equal(got, []int{-1, 0, 1}) {
		t.Errorf("got %v", got)
	}
}
