// Package model is a Llama-style decoder: its configuration, its weights, and its forward pass,
// written once against the operations that each backend supplies.
//
// [New] reads the sizes, and [Model.Load] the weights. A backend implements [Ops], and calls [Forward]
// for a [Step], which is a batch that has been padded up to a bucket.
package model

import (
	"fmt"
	"path/filepath"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// floatBytes is the size of a weight, an activation and a cached value: all are float32.
const floatBytes = 4

// Weight is a constant of the model: a matrix stored row by row, or a vector, which has one row.
type Weight struct {
	Rows, Cols int
	Values     []float32

	name string // in a checkpoint
}

// Model is a decoder. Its sizes are known at once, and its values after [Model.Load].
type Model struct {
	Config
	dir string

	embeddings, norm, head *Weight
	layers                 []layer
	stored                 []*Weight // all of the above, each once
	rotations              *Weight   // computed, not stored; see [rope.table]
}

type layer struct {
	attentionNorm, query, key, value, output *Weight
	mlpNorm, gate, up, down                  *Weight
}

// New reads the configuration in a Hugging Face folder. An empty dir selects the built-in model.
func New(dir string) (*Model, error) {
	m := &Model{Config: builtinConfig(), dir: dir}
	if dir != "" {
		config, err := readConfig(filepath.Join(dir, "config.json"))
		if err != nil {
			return nil, err
		}
		m.Config = config
	}
	m.declareWeights()
	return m, nil
}

// declareWeights gives each weight its size, and its name in a checkpoint.
func (m *Model) declareWeights() {
	weight := func(name string, rows, cols int) *Weight {
		w := &Weight{Rows: rows, Cols: cols, name: name + ".weight"}
		m.stored = append(m.stored, w)
		return w
	}
	m.embeddings = weight("model.embed_tokens", m.Vocab, m.Width)
	for i := range m.Layers {
		prefix := fmt.Sprintf("model.layers.%d.", i)
		m.layers = append(m.layers, layer{
			attentionNorm: weight(prefix+"input_layernorm", 1, m.Width),
			query:         weight(prefix+"self_attn.q_proj", m.Heads*m.HeadWidth, m.Width),
			key:           weight(prefix+"self_attn.k_proj", m.KVWidth(), m.Width),
			value:         weight(prefix+"self_attn.v_proj", m.KVWidth(), m.Width),
			output:        weight(prefix+"self_attn.o_proj", m.Width, m.Heads*m.HeadWidth),
			mlpNorm:       weight(prefix+"post_attention_layernorm", 1, m.Width),
			gate:          weight(prefix+"mlp.gate_proj", m.MLPWidth, m.Width),
			up:            weight(prefix+"mlp.up_proj", m.MLPWidth, m.Width),
			down:          weight(prefix+"mlp.down_proj", m.Width, m.MLPWidth),
		})
	}
	m.norm = weight("model.norm", 1, m.Width)
	m.head = m.embeddings
	if !m.Tied {
		m.head = weight("lm_head", m.Vocab, m.Width)
	}
}

// Load gives every weight its values, for sequences of up to maxLen tokens. They come from the
// folder's safetensors files or, if it holds no checkpoint, from a fixed seed.
func (m *Model) Load(maxLen int) error {
	files, err := checkpointFiles(m.dir)
	if err != nil {
		return err
	}
	m.rotations = &Weight{Rows: maxLen, Cols: m.HeadWidth, Values: m.rope.table(maxLen, m.HeadWidth)}
	if len(files) == 0 {
		seed(m.stored)
		return nil
	}
	return readCheckpoint(m.dir, files, m.stored)
}

// Weights lists the constants that the forward pass of a loaded model reads.
func (m *Model) Weights() []*Weight { return append([]*Weight{m.rotations}, m.stored...) }

// KVWidth is the length of one token's keys in one layer, and of its values.
func (c Config) KVWidth() int { return c.KVHeads * c.HeadWidth }

// WeightBytes is the memory that the weights take, for sequences of up to maxLen tokens.
func (m *Model) WeightBytes(maxLen int) int64 {
	floats := int64(maxLen * m.HeadWidth)
	for _, w := range m.stored {
		floats += int64(w.Rows) * int64(w.Cols)
	}
	return floats * floatBytes
}

// BlockBytes is the memory that one block of the KV cache takes, over all layers.
func (c Config) BlockBytes(blockSize int) int64 {
	return 2 * int64(c.Layers) * int64(blockSize) * int64(c.KVWidth()) * floatBytes
}

// ActivationBytes estimates the memory of a step's intermediate values, attention aside.
func (c Config) ActivationBytes(bucket bucketing.Shape) int64 {
	perToken := int64(4*c.Width + 3*c.Heads*c.HeadWidth + 3*c.KVWidth() + 3*c.MLPWidth)
	return int64(bucket.Batch) * (int64(bucket.Query)*perToken + int64(c.Vocab)) * floatBytes
}
