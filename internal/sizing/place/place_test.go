package place

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

var (
	oneDevice = Parallel{Tensor: 1, Pipeline: 1}
	twoStages = Parallel{Tensor: 1, Pipeline: 2}
	twoRanks  = Parallel{Tensor: 2, Pipeline: 1}
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// toy takes 1 ms for each prompt token, and 10 ms for a decode step plus 1 for each sequence. A
// token's KV cache takes 0.1 ms to send within a node, and 1 ms between two.
func toy() Problem {
	step := bucketing.Formula{
		Prefill: []bucketing.Term{{Feature: bucketing.Tokens, Rate: 1}},
		Decode:  []bucketing.Term{{Feature: bucketing.Fixed, Rate: 10}, {Feature: bucketing.Sequences, Rate: 1}},
	}
	node := Cluster{Nodes: 1, DevicesPerNode: 4, DeviceBytes: 1e10, Utilization: 1, LinkRate: 1e9, NetworkRate: 1e8}
	return Problem{
		Model:         Model{Layers: 4, Heads: 4, KVHeads: 4, WeightBytes: 1e9, KVBytesPerToken: 1e5},
		Cluster:       node,
		Costs:         map[int]*bucketing.CostModel{1: {Step: step}},
		MaxPipeline:   2,
		EngineName:    known.ForPlanning,
		Limits:        bucketing.Limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 512, MaxModelLen: 512, BlockSize: 128},
		SLO:           results.SLO{TTFT: 300 * time.Millisecond, TPOT: 30 * time.Millisecond},
		AttainmentPct: 90,
	}
}

// evenly is count like requests, a second apart.
func evenly(count, input, output int) []workload.Request {
	requests := make([]workload.Request, count)
	for i := range requests {
		requests[i] = workload.Request{ID: i, Arrival: time.Duration(i) * time.Second, Input: input, Output: output}
	}
	return requests
}

func goodputOf(t *testing.T, p Problem, placement Placement) Trial {
	return must(p.rank(t.Context(), []Placement{placement}))[0].Trial
}

func TestLatenciesByHand(t *testing.T) {
	type millis struct{ TTFT, Latency float64 }
	one := []workload.Request{{Input: 100, Output: 3}}
	two := []workload.Request{{Input: 100, Output: 2}, {ID: 1, Input: 50, Output: 2}}
	for name, test := range map[string]struct {
		placement Placement
		change    func(*Problem)
		requests  []workload.Request
		want      []millis
	}{
		"together": {placement: together(oneDevice), requests: one, want: []millis{{100, 122}}},
		"apart":    {placement: apart(oneDevice, oneDevice), requests: one, want: []millis{{100, 132}}},
		"over the network": {
			placement: apart(oneDevice, oneDevice),
			change:    func(p *Problem) { p.Cluster.Nodes, p.Cluster.DevicesPerNode = 2, 1 },
			requests:  one,
			want:      []millis{{100, 222}},
		},
		// The short prompt leaves the first stage at 111 ms, and waits for the long one until 201.
		"a bubble": {
			placement: apart(twoStages, oneDevice),
			requests:  []workload.Request{{Input: 200, Output: 1}, {ID: 1, Arrival: time.Millisecond, Input: 20, Output: 1}},
			want:      []millis{{201, 201}, {210.5, 210.5}},
		},
		// The step takes 12 ms for two sequences, and 1 ms to cross to the second stage.
		"decodes stay in one batch": {placement: together(twoStages), requests: two, want: []millis{{101, 114}, {101, 114}}},
		"decodes spill over from a full batch": {
			placement: together(twoStages),
			change:    func(p *Problem) { p.Limits.MaxNumSeqs = 1 },
			requests:  two,
			want:      []millis{{101, 113}, {101, 113}},
		},
		// Rounds take 12 ms from 11 ms on. The one that takes in the second request also waits for its
		// batch to leave the last stage, which takes 5.5 ms.
		"an arrival empties a decode pipeline": {
			placement: apart(oneDevice, twoStages),
			change:    func(p *Problem) { p.Limits.MaxNumSeqs = 1 },
			requests:  []workload.Request{{Input: 10, Output: 4}, {ID: 1, Input: 10, Output: 2}},
			want:      []millis{{10, 52.5}, {20, 40.5}},
		},
	} {
		p := toy()
		if test.change != nil {
			test.change(&p)
		}
		tenths := func(d time.Duration) float64 { return math.Round(10*results.Millis(d)) / 10 }
		var got []millis
		for _, record := range must(p.replay(test.placement, test.requests)) {
			got = append(got, millis{tenths(record.TTFT), tenths(record.Latency)})
		}
		if diff := cmp.Diff(test.want, got); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestGoodputIsTheLimitOfTheBottleneck(t *testing.T) {
	// Decode allows 20 sequences at 30 ms. Each stays for 100 steps, so 6.67 may come a second.
	for _, test := range []struct {
		count, input int
		want         float64
	}{
		{2000, 200, 5},
		{2000, 10, 6.67},
		{10, 10, 6.67},
	} {
		p := toy()
		p.Requests = evenly(test.count, test.input, 101)
		got := goodputOf(t, p, apart(oneDevice, oneDevice))
		if math.Abs(got.Rate/test.want-1) > 0.04 {
			t.Errorf("%d prompts of %d tokens: got %+v, want the rate %g", test.count, test.input, got, test.want)
		}
	}
}

func TestLooseTargetsGiveTheCapacityFromAShortRun(t *testing.T) {
	// A full batch of 64 takes 74 ms, and each request stays for 100 steps. A prompt of 200 takes 200 ms.
	for input, want := range map[int]float64{10: 64 / 7.4, 200: 5} {
		p := toy()
		p.SLO = results.SLO{TTFT: time.Hour, TPOT: time.Hour}
		p.Requests = evenly(2000, input, 101)
		got := goodputOf(t, p, apart(oneDevice, oneDevice))
		if math.Abs(got.Rate/want-1) > 0.03 || got.Requests != 2000 {
			t.Errorf("prompts of %d tokens: got %+v, want the rate %.2f from 2000 requests", input, got, want)
		}
	}
}

func TestADecodePipelineFallsBetweenOneBatchAndEvenBatches(t *testing.T) {
	// With two even batches, 38 sequences take 30 ms with the hop, so 12.7 may come a second.
	p := toy()
	p.Requests = evenly(500, 10, 101)
	oneBatch := goodputOf(t, p, apart(oneDevice, oneDevice)).Rate
	piped := goodputOf(t, p, apart(oneDevice, twoStages)).Rate
	if piped < 1.1*oneBatch || piped > 0.8*12.7 {
		t.Errorf("two stages serve %.2f requests a second, and one %.2f", piped, oneBatch)
	}
}

func TestABurstIsNotTakenForASteadyLoad(t *testing.T) {
	p := toy()
	p.Requests = evenly(10, 10, 101)
	p.Exact = true
	p.MaxPipeline = 1 // a pipeline would win, and has a warning of its own
	warnings := must(Search(t.Context(), p)).Warnings
	if len(warnings) != 1 || !strings.Contains(warnings[0], "short burst") {
		t.Errorf("warnings are %q", warnings)
	}
}

func TestTargetsOutOfReach(t *testing.T) {
	p := toy()
	p.Requests = evenly(50, 400, 5)
	result := must(Search(t.Context(), p))
	if _, ok := result.Best(); ok || math.Round(result.Ranked[0].TTFTMillis) != 400 {
		t.Errorf("got %+v, want no winner and the idle TTFT", result.Ranked[0])
	}
}

func TestWhatDoesNotFitIsSkipped(t *testing.T) {
	p := toy()
	p.Requests = evenly(50, 10, 5)
	p.Model.WeightBytes = 1.5e10
	p.Phases = Together
	result := must(Search(t.Context(), p))
	want := []string{"no cost for TP 2", "no cost for TP 4", "the weights do not fit at TP 1 PP 1"}
	if !slices.Equal(result.SkipReasons(), want) || len(result.Skipped) != 4 {
		t.Errorf("skipped %+v", result.Skipped)
	}
	if len(result.Ranked) != 1 || result.Ranked[0].Replicas != 2 {
		t.Errorf("ranked %+v", result.Ranked)
	}
}

func TestEachInstanceRunsItsOwnAdmissibleShapes(t *testing.T) {
	p := toy()
	p.Requests = evenly(200, 300, 20)
	ranked := Ranked{Placement: apart(twoStages, twoStages), Trial: Trial{Rate: 6, Requests: 200}}
	instances := must(p.instances(ranked))
	if len(instances) != 2 {
		t.Fatalf("got %d instances", len(instances))
	}
	for _, in := range instances {
		if in.usage.Steps() < 100 {
			t.Errorf("%s ran only %d steps", in.role, in.usage.Steps())
		}
		for shape := range in.usage {
			admissible := slices.ContainsFunc(in.rules.Admissible(), func(r bucketing.Region) bool { return r.Contains(shape) })
			if shape.Phase.String() != in.role || !admissible {
				t.Errorf("%s ran %v", in.role, shape)
			}
		}
	}
}

func TestAWinnerWhosePipelineWasNeverCheckedIsFlagged(t *testing.T) {
	p := toy()
	p.Requests = evenly(20, 100, 5)
	result := must(Search(t.Context(), p))
	for _, ranked := range result.Ranked {
		if ranked.Unchecked != (ranked.Prefill == twoStages) {
			t.Errorf("%v: unchecked is %t", ranked.Placement, ranked.Unchecked)
		}
	}

	unchecked := Ranked{Placement: together(twoStages), Goodput: 3, Unchecked: true}
	checked := Ranked{Placement: apart(oneDevice, twoStages), Goodput: 2}
	if warning := (Result{Ranked: []Ranked{checked, unchecked}}).uncheckedWinner(); warning != "" {
		t.Errorf("warned of a checked winner: %s", warning)
	}
	warning := Result{Ranked: []Ranked{unchecked, checked}}.uncheckedWinner()
	if !strings.Contains(warning, "without one is prefill TP 1 PP 1, decode TP 1 PP 2, at 2 requests/s") {
		t.Errorf("warned %q", warning)
	}

	p.Model.WeightBytes = 1.5 * p.Cluster.DeviceBytes // so that only pipelines fit
	warnings := strings.Join(must(Search(t.Context(), p)).Warnings, "\n")
	if !strings.Contains(warnings, "never compared with a measured run") {
		t.Errorf("warned %q", warnings)
	}
}
