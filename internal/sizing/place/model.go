package place

import (
	"cmp"
	"fmt"
	"strings"
)

// Model is what placement needs to know of a transformer. A zero field is unknown.
type Model struct {
	Layers int `json:"layers"`
	Heads  int `json:"heads"`
	// KVHeads is how many ways the KV cache can be split. Zero means Heads.
	KVHeads         int     `json:"kv_heads"`
	WeightBytes     float64 `json:"weight_bytes"`
	KVBytesPerToken float64 `json:"kv_bytes_per_token"` // over all layers and heads
	MaxLen          int     `json:"max_len,omitzero"`
}

// or returns m with each zero field taken from fallback.
func (m Model) or(fallback Model) Model {
	return Model{
		Layers:          cmp.Or(m.Layers, fallback.Layers),
		Heads:           cmp.Or(m.Heads, fallback.Heads),
		KVHeads:         cmp.Or(m.KVHeads, fallback.KVHeads),
		WeightBytes:     cmp.Or(m.WeightBytes, fallback.WeightBytes),
		KVBytesPerToken: cmp.Or(m.KVBytesPerToken, fallback.KVBytesPerToken),
		MaxLen:          cmp.Or(m.MaxLen, fallback.MaxLen),
	}
}

// validate names the flags for the sizes that m lacks.
func (m Model) validate() error {
	var missing []string
	for _, size := range []struct {
		flag  string
		known bool
	}{
		{"--heads", m.Heads > 0},
		{"--kv-size", m.KVBytesPerToken > 0},
		{"--layers", m.Layers > 0},
		{"--weight-size", m.WeightBytes > 0},
	} {
		if !size.known {
			missing = append(missing, size.flag)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("the model's size does not follow from --model-config: give %s", strings.Join(missing, ", "))
	}
	return nil
}

// splits lists the ways to spread the model over devices. The tensor degree divides the heads and
// the pipeline degree the layers. Each rank gets whole KV heads, or a copy of one.
func (m Model) splits(maxTensor, maxPipeline int) []Parallel {
	var splits []Parallel
	for tensor := 1; tensor <= maxTensor; tensor++ {
		sharesKVHeads := m.KVHeads%tensor == 0 || tensor%m.KVHeads == 0
		if m.Heads%tensor != 0 || !sharesKVHeads {
			continue
		}
		for pipeline := 1; pipeline <= min(maxPipeline, m.Layers); pipeline++ {
			if m.Layers%pipeline == 0 {
				splits = append(splits, Parallel{Tensor: tensor, Pipeline: pipeline})
			}
		}
	}
	return splits
}

// kvShare is the bytes of one token that each device holds. Beyond a rank for each KV head, ranks
// hold copies.
func (m Model) kvShare(p Parallel) float64 {
	return m.KVBytesPerToken / float64(min(p.Tensor, m.KVHeads)*p.Pipeline)
}
