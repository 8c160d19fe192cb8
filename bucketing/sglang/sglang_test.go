package sglang_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
)

type limits = bucketing.Limits

func newRules(t *testing.T, limits limits, ownList bucketing.Set) *sglang.Rules {
	t.Helper()
	rules, err := sglang.New(limits, bucketing.Defaults{OwnList: ownList})
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func tokens(sizes ...int) bucketing.Set   { return sizelist.Buckets(bucketing.Prefill, sizes...) }
func requests(sizes ...int) bucketing.Set { return sizelist.Buckets(bucketing.Decode, sizes...) }

func TestTheEstimateHasAsManyGraphsAsSGLangCaptures(t *testing.T) {
	for _, test := range []struct {
		limits          limits
		prefill, decode int
	}{
		{limits{MaxNumSeqs: 4096}, 58, 36},
		{limits{MaxNumSeqs: 4096, MaxCaptureSize: 512}, 58, 52},
		{limits{MaxNumSeqs: 4096, SpeculativeTokens: 4}, 58, 51},
		{limits{MaxNumSeqs: 10}, 58, 5},
		{limits{MaxNumSeqs: 10, MaxPrefillCaptureSize: 32}, 8, 5},
		{limits{MaxNumSeqs: 10, GraphMode: bucketing.DecodeGraphs}, 0, 5},
	} {
		test.limits.MaxNumBatchedTokens = 8192
		rules := newRules(t, test.limits, nil)
		got := bucketing.Assess(rules, rules.Default(), nil, bucketing.Criteria{})
		if got.PrefillGraphs != test.prefill || got.DecodeGraphs != test.decode || !got.Safe {
			t.Errorf("%+v: got %d and %d graphs, and %q", test.limits, got.PrefillGraphs, got.DecodeGraphs, got.Failures)
		}
		if rules.Traits().Estimate == "" {
			t.Errorf("%+v: the list is not named as an estimate", test.limits)
		}
	}
}

func TestThePoolIsRoundedUpToTheMultiple(t *testing.T) {
	rules := newRules(t, limits{MaxNumSeqs: 36, MaxNumBatchedTokens: 64, SizeMultiple: 8}, nil)
	if got := fmt.Sprint(rules.Default().Sizes(bucketing.Decode)); got != "[8 16 24 32 40]" {
		t.Errorf("the own list is %s", got)
	}
	short := rules.Default().Without(requests(40))
	if bucketing.Assess(rules, short, nil, bucketing.Criteria{}).Safe {
		t.Error("a list that leaves a full batch without a graph is safe")
	}
}

func TestASetNeedGoNoFurtherThanAReportedList(t *testing.T) {
	own := requests(1, 2, 4, 8).Union(tokens(4, 8))
	rules := newRules(t, limits{MaxNumSeqs: 2048, MaxNumBatchedTokens: 2048}, own)
	got := bucketing.Assess(rules, requests(8).Union(tokens(4, 8)), nil, bucketing.Criteria{})
	if !got.Safe || rules.Traits().Estimate != "" {
		t.Errorf("got %q, by an estimate for %q", got.Failures, rules.Traits().Estimate)
	}
}

func TestNoSizePassesTheUsersCeilings(t *testing.T) {
	capped := limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 512, MaxCaptureSize: 128, MaxPrefillCaptureSize: 64}
	args := newRules(t, capped, nil).Args(requests(128, 129, 999).Union(tokens(64, 65)))
	if got := strings.Join(args, " "); got != "--cuda-graph-bs-decode 128 --cuda-graph-bs-prefill 64" {
		t.Errorf("got %q", got)
	}
}

func TestACalibrationGivesRecordedDecodesAGraphWithinTheCeiling(t *testing.T) {
	rules := newRules(t, limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 64, MaxCaptureSize: 32}, requests(1, 2, 4))
	usage := bucketing.Usage{}
	for _, shape := range requests(3, 13, 14, 50) {
		usage[shape] = 1
	}
	if got := bucketing.Used(rules, rules.Default(), usage); !slices.Equal(got, requests(4, 16)) {
		t.Errorf("got %v", got)
	}
}

func TestAPrefillIsNotPaddedPastDouble(t *testing.T) {
	rules := newRules(t, limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 512}, nil)
	lookup := rules.Lookup(tokens(512).Union(requests(64)))
	var got []int
	for _, shape := range tokens(255, 256).Union(requests(1)) {
		got = append(got, lookup(shape))
	}
	if !slices.Equal(got, []int{-1, 0, 1}) {
		t.Errorf("got %v", got)
	}
}
