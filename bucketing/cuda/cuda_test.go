package cuda_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/cuda"
	"github.com/bucketwarm/bucketwarm/bucketing/engines"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
)

func TestDefaultListsHaveTheEnginesLengths(t *testing.T) {
	for _, test := range []struct {
		engine          string
		limits          bucketing.Limits
		prefill, decode int
	}{
		{cuda.VLLMName, bucketing.Limits{MaxNumSeqs: 256}, 51, 35},
		{cuda.VLLMName, bucketing.Limits{MaxNumSeqs: 1024}, 51, 51},
		{cuda.VLLMName, bucketing.Limits{MaxNumSeqs: 1024, MaxCaptureSize: 1024}, 83, 83},
		{cuda.VLLMName, bucketing.Limits{MaxNumSeqs: 8}, 5, 4},
		{cuda.SGLangName, bucketing.Limits{MaxNumSeqs: 4096}, 58, 36},
		{cuda.SGLangName, bucketing.Limits{MaxNumSeqs: 4096, MaxCaptureSize: 512}, 58, 52},
		{cuda.SGLangName, bucketing.Limits{MaxNumSeqs: 10}, 58, 5},
	} {
		test.limits.MaxNumBatchedTokens = 8192
		rules, err := engines.New(test.engine, test.limits, gaudi.Defaults{})
		if err != nil {
			t.Fatal(err)
		}
		if set := rules.Default(); len(set.Phase(bucketing.Prefill)) != test.prefill || len(set.Phase(bucketing.Decode)) != test.decode {
			t.Errorf("%s %+v: got %v", test.engine, test.limits, set)
		}
	}
}

func TestVLLMHasOneListForBothPhases(t *testing.T) {
	v, err := cuda.NewVLLM(bucketing.Limits{MaxNumSeqs: 10, MaxNumBatchedTokens: 100, SpeculativeTokens: 2})
	if err != nil {
		t.Fatal(err)
	}
	given := bucketing.NewSet(cuda.Bucket(bucketing.Decode, 4), cuda.Bucket(bucketing.Prefill, 50), cuda.Bucket(bucketing.Prefill, 101))
	loaded, problems := v.Load(given)
	want := bucketing.NewSet(cuda.Bucket(bucketing.Decode, 4), cuda.Bucket(bucketing.Prefill, 12), cuda.Bucket(bucketing.Prefill, 51))
	if !slices.Equal(loaded, want) || len(problems) != 2 || problems[0].Fate != bucketing.Altered || problems[1].Fate != bucketing.Dropped {
		t.Errorf("got %v and %v", loaded, problems)
	}
	if got := strings.Join(v.Args(given), " "); got != "--cudagraph-capture-sizes 12 51" {
		t.Errorf("got %q", got)
	}
}

func TestSGLangDoesNotPadAPrefillPastDouble(t *testing.T) {
	s, err := cuda.NewSGLang(bucketing.Limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 512})
	if err != nil {
		t.Fatal(err)
	}
	lookup := s.Lookup(bucketing.NewSet(cuda.Bucket(bucketing.Prefill, 512), cuda.Bucket(bucketing.Decode, 64)))
	if got := []int{lookup(cuda.Bucket(bucketing.Prefill, 255)), lookup(cuda.Bucket(bucketing.Prefill, 256)), lookup(cuda.Bucket(bucketing.Decode, 1))}; !slices.Equal(got, []int{-1, 0, 1}) {
		t.Errorf("got %v", got)
	}
}
