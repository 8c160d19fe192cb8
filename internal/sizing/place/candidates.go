package place

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Cluster is a number of like nodes.
type Cluster struct {
	Nodes, DevicesPerNode int
	DeviceBytes           float64
	// Utilization is the share of a device's memory that an engine may take.
	Utilization float64
	// ReservedBytes of that share go to activations, graphs and the runtime.
	ReservedBytes float64
	// The bytes a second at which one device sends a KV cache, within a node and between two.
	LinkRate, NetworkRate float64
}

// UsualCluster is one node of eight accelerators with 80 GiB each, which are linked at 300 GB a
// second, and have 100 Gbit a second each to other nodes.
func UsualCluster() Cluster {
	return Cluster{
		Nodes:          1,
		DevicesPerNode: 8,
		DeviceBytes:    80 << 30,
		Utilization:    0.9,
		ReservedBytes:  2 << 30,
		LinkRate:       300e9,
		NetworkRate:    12.5e9,
	}
}

func (c Cluster) validate() error {
	// NaN fails both of these.
	hasSizes := min(c.DeviceBytes, c.LinkRate, c.NetworkRate) > 0
	isShare := c.Utilization > 0 && c.Utilization <= 1
	switch {
	case c.Nodes < 1 || c.Nodes > 4096 || c.DevicesPerNode < 1 || c.DevicesPerNode > 128:
		return fmt.Errorf("%d nodes of %d devices: want 1 to 4096 nodes of 1 to 128", c.Nodes, c.DevicesPerNode)
	case !hasSizes:
		return errors.New("device memory and link rates must be above 0")
	case !isShare:
		return fmt.Errorf("memory utilization is %g: want a share above 0, up to 1", c.Utilization)
	}
	return nil
}

// Parallel is how one instance is spread over devices.
type Parallel struct {
	Tensor   int `json:"tensor_parallel"`
	Pipeline int `json:"pipeline_parallel"`
}

func (p Parallel) devices() int   { return p.Tensor * p.Pipeline }
func (p Parallel) String() string { return fmt.Sprintf("TP %d PP %d", p.Tensor, p.Pipeline) }

// Placement is one replica of a service: an instance for each phase, or one for both.
type Placement struct {
	Apart   bool     `json:"apart"`
	Prefill Parallel `json:"prefill"`
	Decode  Parallel `json:"decode"` // the same instance as Prefill unless Apart
}

func together(instance Parallel) Placement { return Placement{Prefill: instance, Decode: instance} }

func apart(prefill, decode Parallel) Placement {
	return Placement{Apart: true, Prefill: prefill, Decode: decode}
}

// Devices is the number that one replica takes.
func (p Placement) Devices() int {
	if p.Apart {
		return p.Prefill.devices() + p.Decode.devices()
	}
	return p.Prefill.devices()
}

func (p Placement) String() string {
	if p.Apart {
		return fmt.Sprintf("prefill %v, decode %v", p.Prefill, p.Decode)
	}
	return fmt.Sprintf("together %v", p.Prefill)
}

// kvTokens is the size of an instance's cache. It is negative if the weights do not fit.
func (c Cluster) kvTokens(m Model, p Parallel) int {
	const beyondAnyCache = 1 << 40 // keeps absurd sizes within an int
	freeBytes := c.DeviceBytes*c.Utilization - c.ReservedBytes - m.WeightBytes/float64(p.devices())
	return int(max(-1, min(beyondAnyCache, freeBytes/m.kvShare(p))))
}

// candidates lists the placements that the model can be split into and the cluster has devices
// for, those with the fewest devices first.
func (c Cluster) candidates(m Model, maxPipeline int) []Placement {
	instances := m.splits(c.DevicesPerNode, maxPipeline) // the ranks of a stage always share a node
	var placements []Placement
	for _, prefill := range instances {
		placements = append(placements, together(prefill))
		for _, decode := range instances {
			placements = append(placements, apart(prefill, decode))
		}
	}
	placements = slices.DeleteFunc(placements, func(p Placement) bool {
		replicas, _ := c.pack(p)
		return replicas == 0
	})
	slices.SortStableFunc(placements, func(a, b Placement) int { return cmp.Compare(a.Devices(), b.Devices()) })
	return placements
}

// pack says how many replicas of p the cluster holds, and whether the KV cache has to leave its node.
func (c Cluster) pack(p Placement) (replicas int, overNetwork bool) {
	if !p.Apart {
		stages := c.Nodes * (c.DevicesPerNode / p.Prefill.Tensor)
		return stages / p.Prefill.Pipeline, false
	}
	if replicas := c.packSideBySide(p); replicas > 0 {
		return replicas, false
	}
	return c.packAnywhere(p), true
}

// packSideBySide counts the replicas whose KV cache stays within nodes. For that, both pipelines
// are cut into segments that hold the same layers, and a node takes a segment of each.
func (c Cluster) packSideBySide(p Placement) (replicas int) {
	for segments := 1; segments <= p.Prefill.Pipeline; segments++ {
		if p.Prefill.Pipeline%segments == 0 && p.Decode.Pipeline%segments == 0 {
			segmentsInNode := c.DevicesPerNode / (p.Devices() / segments)
			replicas = max(replicas, c.Nodes*segmentsInNode/segments)
		}
	}
	return replicas
}

// packAnywhere counts the replicas that fit if a stage may go on any node. The stages with the
// higher tensor degree fill the nodes one by one, and the others go in the gaps.
func (c Cluster) packAnywhere(p Placement) int {
	wide, narrow := p.Prefill, p.Decode
	if wide.Tensor < narrow.Tensor {
		wide, narrow = narrow, wide
	}
	for replicas := c.Nodes * c.DevicesPerNode / p.Devices(); replicas > 0; replicas-- {
		wideLeft := replicas * wide.Pipeline
		narrowLeft := replicas * narrow.Pipeline
		for range c.Nodes {
			wideHere := min(wideLeft, c.DevicesPerNode/wide.Tensor)
			wideLeft -= wideHere
			narrowLeft -= (c.DevicesPerNode - wideHere*wide.Tensor) / narrow.Tensor
		}
		if wideLeft == 0 && narrowLeft <= 0 {
			return replicas
		}
	}
	return 0
}
