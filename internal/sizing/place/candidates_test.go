package place

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

func TestCandidatesFitTheClusterAndTheModel(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		upTo := func(most int, label string) int { return rapid.IntRange(1, most).Draw(t, label) }
		cluster := Cluster{Nodes: upTo(6, "nodes"), DevicesPerNode: upTo(8, "devices")}
		model := Model{Layers: upTo(80, "layers"), KVHeads: upTo(8, "kv heads")}
		model.Heads = model.KVHeads * upTo(8, "group")

		candidates := cluster.candidates(model, 4)
		if len(candidates) == 0 || candidates[0] != together(oneDevice) {
			t.Fatalf("got %v, want one device first", candidates)
		}
		for _, p := range candidates {
			replicas, overNetwork := cluster.pack(p)
			if replicas < 1 || replicas*p.Devices() > cluster.Nodes*cluster.DevicesPerNode {
				t.Fatalf("%v has %d replicas", p, replicas)
			}
			if overNetwork && p.Devices() <= cluster.DevicesPerNode {
				t.Fatalf("%v fits in a node, and still uses the network", p)
			}
			if model.Heads%p.Decode.Tensor != 0 || model.Layers%p.Prefill.Pipeline != 0 {
				t.Fatalf("%v does not divide the model", p)
			}
		}
	})
}

func TestPack(t *testing.T) {
	cluster := Cluster{Nodes: 3, DevicesPerNode: 8}
	for _, test := range []struct {
		placement   Placement
		replicas    int
		overNetwork bool
	}{
		{apart(Parallel{3, 3}, Parallel{4, 3}), 1, false}, // DistServe's placement of OPT-175B
		{apart(Parallel{2, 1}, Parallel{1, 1}), 6, false},
		{apart(Parallel{8, 1}, Parallel{4, 1}), 2, true},
		{apart(Parallel{5, 2}, Parallel{5, 2}), 0, true},
		{together(Parallel{8, 2}), 1, false},
	} {
		replicas, overNetwork := cluster.pack(test.placement)
		if replicas != test.replicas || overNetwork != test.overNetwork {
			t.Errorf("got %d and %v, want %+v", replicas, overNetwork, test)
		}
	}
}
