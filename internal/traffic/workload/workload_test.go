package workload

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"gonum.org/v1/gonum/stat"
)

const (
	ms    = time.Millisecond
	vidur = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func saved(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "trace")
	return must(path, os.WriteFile(path, []byte(text), 0o600))
}

func load(spec Spec) []Request { return must(New(spec).Load()) }

func TestBadSpecsAreRefused(t *testing.T) {
	for _, spec := range []Spec{
		{Speed: -1},
		{Speed: math.NaN()},
		{Speed: 1e-30},
		{Rate: -1},
		{Burstiness: math.Inf(1)},
		{RangeRatio: 1},
		{Jitter: -1},
		{Rate: math.Inf(1), Duration: ms},
		{Concurrency: 1, Duration: ms},
		{Input: 100, MaxModelLen: 100, Requests: 5},
		{Requests: maxLoaded + 1},
		{SharedPrefix: 5},
		{Columns: Columns{input: "in"}},
	} {
		if _, err := New(spec).Load(); err == nil {
			t.Errorf("%+v is accepted", spec)
		}
	}
	for _, text := range []string{"n1=0.5", "n0=1", "beam=1", "n1=2,n2=-1", "n1=nan", ""} {
		if new(Mix).Set(text) == nil {
			t.Errorf("the mix %q is accepted", text)
		}
	}
}

func TestSelection(t *testing.T) {
	path := saved(t, vidur+"0,1,1\n1,90,20\n2,2,0\n4,3,1\n8,4,1\n")
	inputs := func(requests []Request) (list string) {
		for _, r := range requests {
			list += fmt.Sprintf("%d@%v ", r.Input, r.Arrival)
		}
		return list
	}
	for want, spec := range map[string]Spec{
		"1@0s 3@2s 4@4s ":           {Speed: 2, Requests: 9},
		"1@0s 3@4s ":                {Duration: 8 * time.Second},
		"7@0s 7@1s 7@4s 7@8s ":      {Input: 7},
		"1@0s 3@0s 4@0s 1@0s 3@0s ": {Concurrency: 2, Requests: 5},
	} {
		spec.Trace = path
		spec.MaxModelLen = 100
		got := inputs(load(spec))
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	w := New(Spec{Trace: path, MaxModelLen: 100})
	must(w.Load())
	if w.Skipped != (Skipped{Failed: 1, TooLong: 1}) {
		t.Errorf("skipped %+v", w.Skipped)
	}
}

func TestJitteredStreamStaysInOrder(t *testing.T) {
	text := []byte(vidur)
	for i := range 5 * sortWindow {
		text = fmt.Appendf(text, "%d,1,1\n", i/30*3)
	}
	requests := load(Spec{Trace: saved(t, string(text)), Jitter: 3 * time.Second})
	for i, r := range requests[1:] {
		stillClumped := i < 100 && r.Arrival == requests[i].Arrival
		if r.Arrival < requests[i].Arrival || stillClumped {
			t.Fatalf("request %d arrives at %v, after one at %v", r.ID, r.Arrival, requests[i].Arrival)
		}
	}
	if len(requests) != 5*sortWindow {
		t.Errorf("%d requests", len(requests))
	}
}

func TestDraws(t *testing.T) {
	spec := Spec{Requests: 20_000, Rate: 50, Input: 100, RangeRatio: 0.2, Seed: 3}
	must(0, spec.Mix.Set("n1=0.7, n6=0.2, BEAM4=0.1"))
	near := func(what string, got, want float64) {
		if math.Abs(got/want-1) > 0.06 {
			t.Errorf("%s is %v, want about %v", what, got, want)
		}
	}
	for burstiness, variation := range map[float64]float64{1: 1, 0.25: 2} {
		spec.Burstiness = burstiness
		requests := load(spec)
		var gaps, inputs []float64
		early := map[int]float64{}
		for i, r := range requests[1:] {
			gaps = append(gaps, (r.Arrival - requests[i].Arrival).Seconds())
			inputs = append(inputs, float64(r.Input))
			if i < 10_000 && r.Beam == (r.Samples == 4) {
				early[r.Samples]++
			}
		}
		mean, std := stat.MeanStdDev(gaps, nil)
		near("the rate", 1/mean, 50)
		near("the variation of the gaps", std/mean, variation)
		near("the share of six samples", early[6], 2000)
		near("the share of beams", early[4], 1000)
		if slices.Min(inputs) != 80 || slices.Max(inputs) != 120 {
			t.Errorf("prompts of %v to %v tokens", slices.Min(inputs), slices.Max(inputs))
		}
	}
}

func TestTheBuiltInTraceFollowsFromTheSeed(t *testing.T) {
	if !cmp.Equal(load(Spec{}), load(Spec{})) || cmp.Equal(load(Spec{}), load(Spec{Seed: 1})) {
		t.Error("it differs for the same seed, or is the same for another")
	}
	if kept := len(load(Spec{MaxModelLen: 8192})); kept != syntheticRequests {
		t.Errorf("only %d requests fit a model length of 8192", kept)
	}
}

// sharedTokens is how far the prompts of two requests are equal.
func sharedTokens(a, b Request) int {
	first := a.Tokens(1)
	second := b.Tokens(1)
	shared := 0
	for shared < min(len(first), len(second)) && first[shared] == second[shared] {
		shared++
	}
	return shared
}

func TestPromptsShareOnlyTheTracedPrefix(t *testing.T) {
	const line = `{"input_length":1100,"output_length":1,"timestamp":0,"hash_ids":[%s]}`
	path := saved(t, fmt.Sprintf(strings.Repeat(line, 5), "0,1,2", "0,1,3", "0,4,5", "", ""))
	requests := load(Spec{Trace: path, Concurrency: 1, Requests: 6}) // the last repeats the first
	for _, test := range []struct{ a, b, want int }{
		{0, 0, 1100},
		{0, 1, 1024},
		{0, 2, 512},
		{0, 3, 0},
		{3, 3, 1100},
		{3, 4, 0},
		{0, 5, 0},
	} {
		got := sharedTokens(requests[test.a], requests[test.b])
		if got != test.want {
			t.Errorf("%+v: %d tokens are shared", test, got)
		}
	}
}

func TestASharedPrefixGoesBeforeEveryPrompt(t *testing.T) {
	requests := load(Spec{Input: 50, SharedPrefix: 200, Requests: syntheticRequests + 1})
	last := requests[syntheticRequests]
	if shared := sharedTokens(requests[0], last); shared != 200 || last.Input != 250 {
		t.Errorf("%d of %d tokens are shared", shared, last.Input)
	}
}
