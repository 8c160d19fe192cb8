package gaudi_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	limits  = bucketing.Limits{
		MaxNumSeqs: 32, MaxNumBatchedTokens: 2048, MaxModelLen: 4096, BlockSize: 128, KVBlocks: 512,
	}
)

func newRules(t *testing.T, limits bucketing.Limits, defaults bucketing.Defaults) *gaudi.Rules {
	t.Helper()
	rules, err := gaudi.New(limits, defaults)
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func shapeOf(phase bucketing.Phase, sizes [3]int) bucketing.Shape {
	return bucketing.Shape{Phase: phase, Batch: sizes[0], Query: sizes[1], Blocks: sizes[2]}
}

// The fixture is the output of vllm-gaudi's own bucketing code at commit 091bbadd.
func TestDefaultSetsAndLookupsMatchTheEngine(t *testing.T) {
	data, err := os.ReadFile("../../testdata/engines/gaudi-default-sets.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	settings := 0
	for line := range strings.Lines(string(data)) {
		var want struct {
			bucketing.Limits
			Strategy        bucketing.Strategy
			Prefill, Decode [][3]int
			Lookups         [][3]json.RawMessage
		}
		if err := json.Unmarshal([]byte(line), &want); err != nil {
			t.Fatal(err)
		}
		settings++
		t.Run(fmt.Sprint(settings, want.Strategy), func(t *testing.T) {
			set := setOf(want.Prefill, want.Decode)
			rules := newRules(t, want.Limits, bucketing.Defaults{Strategy: want.Strategy, Version: gaudi.Main})
			if diff := cmp.Diff(set, rules.Default()); diff != "" {
				t.Fatal(diff)
			}
			lookup := rules.Lookup(set)
			for _, row := range want.Lookups {
				var phase bucketing.Phase
				var shape, bucket [3]int // a null bucket stays zero
				err := errors.Join(
					json.Unmarshal(row[0], &phase), json.Unmarshal(row[1], &shape), json.Unmarshal(row[2], &bucket))
				if err != nil {
					t.Fatal(err)
				}
				got := shapeOf(phase, [3]int{})
				if i := lookup(shapeOf(phase, shape)); i >= 0 {
					got = set[i]
				}
				if got != shapeOf(phase, bucket) {
					t.Errorf("%v %v runs in %v, want %v", phase, shape, got, bucket)
				}
			}
		})
	}
	if settings != 23 {
		t.Errorf("compared %d settings, want 23", settings)
	}
}

func TestLookupTakesTheFirstFitAndNotTheCheapest(t *testing.T) {
	set := bucketing.NewSet(prefill(1, 256, 31), prefill(1, 512, 0))
	if i := newRules(t, limits, bucketing.Defaults{}).Lookup(set)(prefill(1, 200, 0)); i != 0 {
		t.Errorf("got bucket %d, want 0", i)
	}
}

func TestLoadNamesEachProblem(t *testing.T) {
	contiguous := limits
	contiguous.ContiguousPA = true
	for _, test := range []struct {
		name   string
		limits bucketing.Limits
		bucket bucketing.Shape
		others []bucketing.Shape
		want   bucketing.Fate
	}{
		{"too many tokens", limits, prefill(4, 1024, 0), nil, bucketing.Dropped},
		{"context past the length", limits, prefill(1, 128, 33), nil, bucketing.Dropped},
		{"a one-token prompt", limits, prefill(1, 1, 32), nil, bucketing.Dropped},
		{"fewer blocks than sequences", limits, decode(8, 4), nil, bucketing.Dropped},
		{"more blocks than the batch holds", limits, decode(2, 999), nil, bucketing.Altered},
		{
			"warmup cut short", limits, prefill(1, 2048, 32),
			bucketing.Set{prefill(1, 2048, 0), prefill(1, 2048, 16)}, bucketing.NeverWarmed,
		},
		{"no bucket without context", limits, prefill(1, 256, 4), bucketing.Set{prefill(1, 128, 0)}, bucketing.Misused},
		{"contiguous row stops short", contiguous, decode(4, 32), bucketing.Set{decode(32, 512)}, bucketing.Misused},
		{"more blocks than a contiguous cache", contiguous, decode(32, 600), nil, bucketing.Altered},
	} {
		rules := newRules(t, test.limits, bucketing.Defaults{})
		_, problems := rules.Load(bucketing.NewSet(append(test.others, test.bucket)...))
		if len(problems) != 1 || problems[0].Bucket != test.bucket || problems[0].Fate != test.want {
			t.Errorf("%s: got %v, want %v %s", test.name, problems, test.bucket, test.want)
		}
	}
}

func TestFallbackRoundsAsTheEngineDoes(t *testing.T) {
	rules := newRules(t, limits, bucketing.Defaults{})
	for shape, want := range map[bucketing.Shape]bucketing.Shape{
		prefill(1, 300, 0):  prefill(1, 448, 0),
		prefill(1, 600, 5):  prefill(1, 864, 32),
		prefill(1, 2040, 0): prefill(1, 2048, 0),
		decode(5, 20):       decode(8, 96),
		decode(9, 31):       decode(12, 128),
		decode(32, 5000):    decode(32, 5000),
	} {
		if got, compiles := rules.Fallback(shape); got != want || !compiles {
			t.Errorf("%v falls back to %v, want %v", shape, got, want)
		}
	}
}

func TestOverridesSteerTheLinearStrategy(t *testing.T) {
	defaults := bucketing.Defaults{
		Strategy:    bucketing.Linear,
		PromptQuery: bucketing.Override{Min: new(512), Step: new(1024)},
	}
	got := bucketing.CutsOf(newRules(t, limits, defaults).Default().Phase(bucketing.Prefill)).Query
	if diff := cmp.Diff([]int{512, 1024, 2048}, got); diff != "" {
		t.Error(diff)
	}
	defaults.PromptQuery.Max = new(4)
	if _, err := gaudi.New(limits, defaults); err == nil || !strings.Contains(err.Error(), "prompt query range") {
		t.Errorf("a min above the max gave %v", err)
	}
}

func TestNewSaysWhatItCannotModel(t *testing.T) {
	_, err := gaudi.New(bucketing.Limits{MaxNumSeqs: 1, MaxModelLen: 8, BlockSize: 1}, bucketing.Defaults{})
	missing, ok := errors.AsType[*bucketing.MissingLimitsError](err)
	if !ok || !cmp.Equal(missing.Names, []string{"max_num_batched_tokens", "kv_blocks"}) {
		t.Errorf("got %v, want two missing limits", err)
	}
}
