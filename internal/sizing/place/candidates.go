package place

import (
	"cmp"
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
	free := c.DeviceBytes*c.Utilization - c.ReservedBytes - m.WeightBytes/float64(p.devices())
	return int(max(-1, min(1<<40, free/m.kvShare(p))))
}

// kvShare is the bytes of one token that each device holds. Beyond a rank for each KV head, ranks
// hold copies.
func (m Model) kvShare(p Parallel) float64 {
	return m.KVBytesPerToken / float64(min(p.Tensor, m.KVHeads)*p.Pipeline)
}

// candidates lists the placements that the model can be split into and the cluster has devices
// for, those with the fewest devices first. The ranks of a stage always share a node.
func (c Cluster) candidates(m Model, maxPipeline int) []Placement {
	var instances []Parallel
	for tensor := 1; tensor <= c.DevicesPerNode; tensor++ {
		if m.Heads%tensor != 0 || m.KVHeads%tensor != 0 && tensor%m.KVHeads != 0 {
			continue
		}
		for pipeline := 1; pipeline <= min(maxPipeline, m.Layers); pipeline++ {
			if m.Layers%pipeline == 0 {
				instances = append(instances, Parallel{tensor, pipeline})
			}
		}
	}
	var all []Placement
	for _, prefill := range instances {
		all = append(all, Placement{false, prefill, prefill})
		for _, decode := range instances {
			all = append(all, Placement{true, prefill, decode})
		}
	}
	all = slices.DeleteFunc(all, func(p Placement) bool {
		replicas, _ := c.pack(p)
		return replicas == 0
	})
	slices.SortStableFunc(all, func(a, b Placement) int { return cmp.Compare(a.Devices(), b.Devices()) })
	return all
}

// pack says how many replicas of p the cluster holds, and whether the KV cache has to leave its
// node. It need not if both pipelines can be cut into segments that hold the same layers, and a
// node has room for a segment of each.
func (c Cluster) pack(p Placement) (replicas int, overNetwork bool) {
	if !p.Apart {
		return c.Nodes * (c.DevicesPerNode / p.Prefill.Tensor) / p.Prefill.Pipeline, false
	}
	for segments := 1; segments <= p.Prefill.Pipeline; segments++ {
		if p.Prefill.Pipeline%segments == 0 && p.Decode.Pipeline%segments == 0 {
			replicas = max(replicas, c.Nodes*(c.DevicesPerNode/(p.Devices()/segments))/segments)
		}
	}
	if replicas > 0 {
		return replicas, false
	}
	wide, narrow := p.Prefill, p.Decode
	if wide.Tensor < narrow.Tensor {
		wide, narrow = narrow, wide
	}
	for replicas = c.Nodes * c.DevicesPerNode / p.Devices(); replicas > 0; replicas-- {
		// The wide stages fill nodes one by one, and the narrow ones go in the gaps.
		wideLeft, narrowLeft := replicas*wide.Pipeline, replicas*narrow.Pipeline
		for range c.Nodes {
			here := min(wideLeft, c.DevicesPerNode/wide.Tensor)
			wideLeft -= here
			narrowLeft -= (c.DevicesPerNode - here*wide.Tensor) / narrow.Tensor
		}
		if wideLeft == 0 && narrowLeft <= 0 {
			break
		}
	}
	return replicas, true
}
