package vllm_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

type limits = bucketing.Limits

func newRules(t *testing.T, limits limits, defaults bucketing.Defaults) *vllm.Rules {
	t.Helper()
	rules, err := vllm.New(limits, defaults)
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func tokens(sizes ...int) bucketing.Set   { return sizelist.Buckets(bucketing.Prefill, sizes...) }
func requests(sizes ...int) bucketing.Set { return sizelist.Buckets(bucketing.Decode, sizes...) }

// lists prints the prefill sizes of a set, and then its decode sizes.
func lists(set bucketing.Set) string {
	return fmt.Sprint(set.Sizes(bucketing.Prefill), set.Sizes(bucketing.Decode))
}

func TestTheEstimateHasAsManyGraphsAsVLLMCaptures(t *testing.T) {
	for _, test := range []struct {
		limits          limits
		piecewise, full int
	}{
		{limits{MaxNumSeqs: 256}, 51, 35},
		{limits{MaxNumSeqs: 1024}, 51, 51},
		{limits{MaxNumSeqs: 1024, MaxCaptureSize: 1024}, 83, 83},
		{limits{MaxNumSeqs: 8}, 5, 4},
		{limits{MaxNumSeqs: 256, GraphMode: bucketing.MixedGraphs}, 51, 0},
		{limits{MaxNumSeqs: 256, GraphMode: bucketing.DecodeGraphs}, 0, 35},
	} {
		test.limits.MaxNumBatchedTokens = 8192
		rules := newRules(t, test.limits, bucketing.Defaults{})
		got := bucketing.Assess(rules, rules.Default(), nil, bucketing.Criteria{})
		if got.PrefillGraphs != test.piecewise || got.DecodeGraphs != test.full || !got.Safe {
			t.Errorf("%+v: got %d and %d graphs, and %q", test.limits, got.PrefillGraphs, got.DecodeGraphs, got.Failures)
		}
		if rules.Traits().Estimate == "" {
			t.Errorf("%+v: the list is not named as an estimate", test.limits)
		}
	}
}

func TestAReportedListIsWhatASetMustHold(t *testing.T) {
	usual := limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 8192}
	rules := newRules(t, usual, bucketing.Defaults{OwnList: tokens(1, 4, 1024)})
	if got := lists(rules.Default()); got != "[1 4 1024] [1 4]" || rules.Traits().Estimate != "" {
		t.Errorf("the own list is %s, estimated for %q", got, rules.Traits().Estimate)
	}
	if bucketing.Assess(rules, tokens(1, 4, 512), nil, bucketing.Criteria{}).Covered {
		t.Error("a list that stops at 512 covers an engine that captures 1024")
	}
}

func TestAReportedListIsRoundedAsSpeculativeDecodingDoes(t *testing.T) {
	speculative := limits{MaxNumSeqs: 6, MaxNumBatchedTokens: 2048, SpeculativeTokens: 6}
	logged := tokens(1, 2, 4, 8, 16, 24, 32, 40)
	own := newRules(t, speculative, bucketing.Defaults{OwnList: logged}).Default()
	if got := lists(own); got != "[7 14 21 28 35] [1 2 3 4 5]" {
		t.Errorf("got %s", got)
	}
	if again := newRules(t, speculative, bucketing.Defaults{OwnList: own}).Default(); lists(again) != lists(own) {
		t.Errorf("once saved, it reads as %s", lists(again))
	}
}

func TestLoad(t *testing.T) {
	for _, test := range []struct {
		name, version string
		limits        limits
		given         bucketing.Set
		loaded, args  string
		fates         string
	}{
		{
			name: "one list for both phases", limits: limits{SpeculativeTokens: 2}, given: requests(4).Union(tokens(50, 101)),
			loaded: "[12 51] [4]", args: "--cudagraph-capture-sizes 12 51", fates: "[altered dropped]",
		},
		{
			name: "the user's ceiling", limits: limits{MaxCaptureSize: 32}, given: tokens(8, 32, 33),
			loaded: "[8 32] [8]", args: "--cudagraph-capture-sizes 8 32", fates: "[dropped]",
		},
		{
			name: "sequence parallelism", limits: limits{SizeMultiple: 4}, given: tokens(2, 4, 6),
			loaded: "[4] [4]", args: "--cudagraph-capture-sizes 4", fates: "[dropped dropped]",
		},
		{
			name: "a decode above the batch", given: requests(16),
			loaded: "[16] []", args: "--cudagraph-capture-sizes 16", fates: "[altered]",
		},
		{
			name: "a mixed graph takes any decode", limits: limits{GraphMode: bucketing.MixedGraphs}, given: tokens(16),
			loaded: "[16] [16]", args: "--cudagraph-capture-sizes 16", fates: "[]",
		},
		{
			name: "decodes only", limits: limits{GraphMode: bucketing.DecodeGraphs}, given: tokens(8, 16),
			loaded: "[] [8]", args: "--cudagraph-capture-sizes 8", fates: "[dropped]",
		},
		{
			name: "a list for each phase", version: "0.35.1", given: tokens(5, 64, 65).Union(requests(3, 11)),
			limits: limits{SpeculativeTokens: 1, MaxPrefillCaptureSize: 64},
			loaded: "[5 64] [3]", fates: "[dropped dropped]",
			args: `--compilation-config {"decode_cudagraph_capture_request_sizes":[3],` +
				`"prefill_cudagraph_capture_token_sizes":[5,64]}`,
		},
	} {
		small := test.limits.Or(limits{MaxNumSeqs: 10, MaxNumBatchedTokens: 100})
		rules := newRules(t, small, bucketing.Defaults{Version: test.version})
		loaded, problems := rules.Load(test.given)
		fates := []bucketing.Fate{}
		for _, problem := range problems {
			fates = append(fates, problem.Fate)
		}
		args := strings.Join(rules.Args(test.given), " ")
		if lists(loaded) != test.loaded || args != test.args || fmt.Sprint(fates) != test.fates {
			t.Errorf("%s: got %s, %q and %v", test.name, lists(loaded), args, problems)
		}
	}
}

func TestHasSeparateLists(t *testing.T) {
	for version, want := range map[string]bool{
		"": false, "main": false, "0.0.0+g017e9f4448": false, "0.33.1": false, "0.34.0rc0": true, "1.0": true,
	} {
		if got := vllm.HasSeparateLists(version); got != want {
			t.Errorf("%q: got %t", version, got)
		}
	}
}
