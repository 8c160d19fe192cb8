package place

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// toy takes 1 ms for each prompt token, and 10 ms for a decode step plus 1 for each sequence. A
// token's KV cache takes 0.1 ms to send.
func toy() Problem {
	return Problem{
		Model:   Model{Layers: 4, Heads: 4, KVHeads: 4, WeightBytes: 1e9, KVBytesPerToken: 1e5},
		Cluster: Cluster{Nodes: 1, DevicesPerNode: 4, DeviceBytes: 1e10, Utilization: 1, LinkRate: 1e9, NetworkRate: 1e8},
		Costs: map[int]*bucketing.CostModel{1: {Step: bucketing.Formula{
			Prefill: []bucketing.Term{{Feature: bucketing.Tokens, Rate: 1}},
			Decode:  []bucketing.Term{{Rate: 10}, {Feature: bucketing.Sequences, Rate: 1}},
		}}},
		MaxPipeline: 2, Engine: gaudi.Name,
		Limits: bucketing.Limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 512, MaxModelLen: 512, BlockSize: 128},
		SLO:    results.SLO{TTFT: 300 * time.Millisecond, TPOT: 30 * time.Millisecond}, AttainmentPct: 90,
	}
}

func TestLatenciesByHand(t *testing.T) {
	one, piped := Parallel{1, 1}, Parallel{1, 2}
	type millis struct{ TTFT, Latency float64 }
	for name, c := range map[string]struct {
		placement Placement
		perNode   int
		requests  []workload.Request
		want      []millis
	}{
		"together": {Placement{false, one, one}, 4, []workload.Request{{Input: 100, Output: 3}}, []millis{{100, 122}}},
		"apart":    {Placement{true, one, one}, 4, []workload.Request{{Input: 100, Output: 3}}, []millis{{100, 132}}},
		"network":  {Placement{true, one, one}, 1, []workload.Request{{Input: 100, Output: 3}}, []millis{{100, 222}}},
		// The short prompt leaves the first stage at 111 ms, and waits for the long one until 201.
		"bubble": {
			Placement{true, piped, one}, 4, []workload.Request{{Input: 200, Output: 1}, {ID: 1, Arrival: time.Millisecond, Input: 20, Output: 1}},
			[]millis{{201, 201}, {210.5, 210.5}},
		},
		// Each of two batches has one sequence, and crosses to the second stage in 1 ms.
		"two batches": {
			Placement{false, piped, piped}, 4, []workload.Request{{Input: 100, Output: 2}, {ID: 1, Input: 50, Output: 2}},
			[]millis{{101, 113}, {101, 113}},
		},
	} {
		p := toy()
		p.Cluster.Nodes, p.Cluster.DevicesPerNode = 2, c.perNode
		r := replay{Problem: &p, placement: c.placement, requests: c.requests}
		if err := r.run(); err != nil {
			t.Fatal(err)
		}
		var got []millis
		for _, record := range r.records {
			got = append(got, millis{math.Round(10*results.Millis(record.TTFT)) / 10, math.Round(10*results.Millis(record.Latency)) / 10})
		}
		if diff := cmp.Diff(c.want, got); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func evenly(n, input, output int) []workload.Request {
	requests := make([]workload.Request, n)
	for i := range requests {
		requests[i] = workload.Request{ID: i, Arrival: time.Duration(i) * time.Second, Input: input, Output: output}
	}
	return requests
}

func TestGoodputIsTheCapacityOfTheBottleneck(t *testing.T) {
	// Decode allows 20 sequences at 30 ms. Each stays for 100 steps, so 6.67 may come a second.
	for _, c := range []struct {
		input, n int
		want     float64
	}{{200, 2000, 5}, {10, 2000, 6.67}, {10, 10, 6.67}} {
		p := toy()
		p.Requests = evenly(c.n, c.input, 101)
		got := must[Trial](t)(p.goodput(Placement{true, Parallel{1, 1}, Parallel{1, 1}}))
		if math.Abs(got.Rate/c.want-1) > 0.04 {
			t.Errorf("%d prompts of %d tokens: got %+v, want the rate %g", c.n, c.input, got, c.want)
		}
	}
}

func TestABurstIsNotTakenForASteadyLoad(t *testing.T) {
	p := toy()
	p.Requests, p.Exact = evenly(10, 10, 101), true
	if result := must[Result](t)(Search(t.Context(), p)); len(result.Warnings) != 1 || !strings.Contains(result.Warnings[0], "short burst") {
		t.Errorf("warnings are %q", result.Warnings)
	}
}

func TestTargetsOutOfReach(t *testing.T) {
	p := toy()
	p.Requests = evenly(50, 400, 5)
	result := must[Result](t)(Search(t.Context(), p))
	if _, ok := result.Best(); ok || math.Round(result.Ranked[0].TTFTMillis) != 400 {
		t.Errorf("got %+v, want no winner and the idle TTFT", result.Ranked[0])
	}
}

func TestWhatDoesNotFitIsSkipped(t *testing.T) {
	p := toy()
	p.Requests, p.Model.WeightBytes, p.Keep = evenly(50, 10, 5), 1.5e10, func(p Placement) bool { return !p.Apart }
	result := must[Result](t)(Search(t.Context(), p))
	var reasons []string
	for _, skipped := range result.Skipped {
		reasons = append(reasons, skipped.Reason)
	}
	want := []string{"the weights do not fit at TP 1 PP 1", "no cost for TP 2", "no cost for TP 2", "no cost for TP 4"}
	if !slices.Equal(reasons, want) || len(result.Ranked) != 1 || result.Ranked[0].Replicas != 2 {
		t.Errorf("got %+v", result)
	}
}

func TestEachInstanceRunsItsOwnAdmissibleShapes(t *testing.T) {
	p := toy()
	p.Requests = evenly(200, 300, 20)
	ranked := Ranked{Placement: Placement{true, Parallel{1, 2}, Parallel{1, 2}}, Trial: Trial{Rate: 6, Requests: 200}}
	instances := must[[]Instance](t)(Instances(p, ranked))
	if len(instances) != 2 {
		t.Fatalf("got %d instances", len(instances))
	}
	for _, in := range instances {
		if in.Usage.Steps() < 100 {
			t.Errorf("%s ran only %d steps", in.Role, in.Usage.Steps())
		}
		for shape := range in.Usage {
			if shape.Phase.String() != in.Role || !slices.ContainsFunc(in.Rules.Admissible(), func(r bucketing.Region) bool { return r.Contains(shape) }) {
				t.Errorf("%s ran %v", in.Role, shape)
			}
		}
	}
}

func TestCandidatesFitTheClusterAndTheModel(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		c := Cluster{Nodes: rapid.IntRange(1, 6).Draw(t, "nodes"), DevicesPerNode: rapid.IntRange(1, 8).Draw(t, "devices")}
		m := Model{Layers: rapid.IntRange(1, 80).Draw(t, "layers"), KVHeads: rapid.IntRange(1, 8).Draw(t, "kv heads")}
		m.Heads = m.KVHeads * rapid.IntRange(1, 8).Draw(t, "group")
		all := c.candidates(m, 4)
		if len(all) == 0 || all[0] != oneDevice {
			t.Fatalf("got %v, want one device first", all)
		}
		for _, p := range all {
			replicas, overNetwork := c.pack(p)
			if replicas < 1 || replicas*p.Devices() > c.Nodes*c.DevicesPerNode || overNetwork && p.Devices() <= c.DevicesPerNode {
				t.Fatalf("%v: %d replicas, over the network: %v", p, replicas, overNetwork)
			}
			if m.Heads%p.Decode.Tensor != 0 || m.Layers%p.Prefill.Pipeline != 0 {
				t.Fatalf("%v does not divide the model", p)
			}
		}
	})
}

func TestPack(t *testing.T) {
	c := Cluster{Nodes: 3, DevicesPerNode: 8}
	for p, want := range map[Placement]struct {
		replicas    int
		overNetwork bool
	}{
		{true, Parallel{3, 3}, Parallel{4, 3}}:  {1, false}, // DistServe's placement of OPT-175B
		{true, Parallel{2, 1}, Parallel{1, 1}}:  {6, false},
		{true, Parallel{8, 1}, Parallel{4, 1}}:  {2, true},
		{true, Parallel{5, 2}, Parallel{5, 2}}:  {0, true},
		{false, Parallel{8, 2}, Parallel{8, 2}}: {1, false},
	} {
		if replicas, overNetwork := c.pack(p); replicas != want.replicas || overNetwork != want.overNetwork {
			t.Errorf("%v: got %d and %v, want %+v", p, replicas, overNetwork, want)
		}
	}
}

const llama8B = `{"model_type": "llama", "hidden_act": "silu", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
	"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": false, "head_dim": null}`

func TestModelSizes(t *testing.T) {
	with := func(key string) string { return "{" + key + "," + llama8B[1:] }
	// The published counts of parameters, and the bytes of a token.
	for text, want := range map[string][2]float64{
		llama8B: {8.03e9, 131072},
		`{"model_type": "bloom", "n_embed": 14336, "n_layer": 70, "n_head": 112, "vocab_size": 250880}`: {176.2e9, 4014080},
		with(`"num_local_experts": 8`):             {0, 131072},
		with(`"quantization_config": {"bits": 4}`): {0, 131072},
		`{"text_config": ` + llama8B + "}":         {0, 131072},
		with(`"kv_lora_rank": 512`):                {0, 0},
	} {
		m := must[Model](t)(parseModel([]byte(text)))
		if math.Abs(m.WeightBytes/2-want[0]) > 0.001*want[0] || m.KVBytesPerToken != want[1] {
			t.Errorf("%s: got %+v, want %v", text, m, want)
		}
	}
}

func FuzzParseModel(f *testing.F) {
	f.Add([]byte(llama8B))
	f.Fuzz(func(t *testing.T, text []byte) {
		if m, err := parseModel(text); err == nil && (min(m.Layers, m.Heads, m.KVHeads) < 1 || !(min(m.WeightBytes, m.KVBytesPerToken) >= 0)) {
			t.Fatalf("got %+v", m)
		}
	})
}
