package place

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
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

// Or returns m with each zero field taken from fallback.
func (m Model) Or(fallback Model) Model {
	return Model{
		cmp.Or(m.Layers, fallback.Layers), cmp.Or(m.Heads, fallback.Heads), cmp.Or(m.KVHeads, fallback.KVHeads),
		cmp.Or(m.WeightBytes, fallback.WeightBytes), cmp.Or(m.KVBytesPerToken, fallback.KVBytesPerToken), cmp.Or(m.MaxLen, fallback.MaxLen),
	}
}

// config is the part of a Hugging Face config.json that sizes a model.
type config struct {
	Text *config `json:"text_config"`

	Type       string `json:"model_type"`
	Hidden     int    `json:"hidden_size"`
	Layers     int    `json:"num_hidden_layers"`
	Heads      int    `json:"num_attention_heads"`
	KVHeads    int    `json:"num_key_value_heads"`
	HeadDim    int    `json:"head_dim"`
	FFN        int    `json:"intermediate_size"`
	Activation string `json:"hidden_act"`
	Vocab      int    `json:"vocab_size"`
	Positions  int    `json:"max_position_embeddings"`
	Tied       *bool  `json:"tie_word_embeddings"`

	// As OPT and BLOOM spell them.
	OPTFFN      int `json:"ffn_dim"`
	BloomHidden int `json:"n_embed"`
	BloomLayers int `json:"n_layer"`
	BloomHeads  int `json:"n_head"`

	// Any of these means that the sizes above do not give the weights, or the cache.
	Quantization  map[string]json.RawMessage `json:"quantization_config"`
	Experts       int                        `json:"num_experts"`
	LocalExperts  int                        `json:"num_local_experts"`
	RoutedExperts int                        `json:"n_routed_experts"`
	LatentRank    int                        `json:"kv_lora_rank"`
	MultiQuery    bool                       `json:"multi_query"`
}

// ReadModel sizes a model from a Hugging Face config.json, or the folder that holds one, at the 16
// bits that engines serve in. It does not guess: the weights of a quantized, multimodal or
// mixture-of-experts model stay unknown, as does the cache under latent attention.
func ReadModel(path string) (Model, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "config.json")
	}
	text, err := table.ReadText(path, 16<<20)
	if err != nil {
		return Model{}, err
	}
	model, err := parseModel(text)
	if err != nil {
		return Model{}, &table.Error{File: path, Err: err}
	}
	return model, nil
}

func parseModel(text []byte) (Model, error) {
	var c config
	if err := json.Unmarshal(text, &c); err != nil {
		return Model{}, fmt.Errorf("want a Hugging Face config.json: %w", err)
	}
	plain := c.Text == nil && len(c.Quantization) == 0 && max(c.Experts, c.LocalExperts, c.RoutedExperts) <= 1
	if c.Text != nil {
		c = *c.Text
	}
	m := Model{Layers: cmp.Or(c.Layers, c.BloomLayers), Heads: cmp.Or(c.Heads, c.BloomHeads), MaxLen: c.Positions}
	hidden := cmp.Or(c.Hidden, c.BloomHidden)
	if min(m.Layers, m.Heads, hidden) < 1 || min(c.KVHeads, c.HeadDim, c.FFN, c.OPTFFN, c.Vocab, c.Positions) < 0 {
		return Model{}, errors.New("want num_hidden_layers, num_attention_heads and hidden_size, and no negative size")
	}
	if c.LatentRank > 0 || c.MultiQuery {
		m.KVHeads = 1 // every rank keeps all of the cache
		return m, nil
	}
	m.KVHeads = cmp.Or(c.KVHeads, m.Heads)

	const bytesPerValue = 2
	layers, width, headDim := float64(m.Layers), float64(hidden), float64(cmp.Or(c.HeadDim, hidden/m.Heads))
	m.KVBytesPerToken = bytesPerValue * layers * 2 * float64(m.KVHeads) * headDim
	if !plain || c.Vocab == 0 {
		return m, nil
	}
	gemma := strings.HasPrefix(c.Type, "gemma")
	matrices, embeddings := 2.0, 2.0
	if c.Activation == "silu" || gemma { // a gated feed-forward block
		matrices = 3
	}
	if c.Tied != nil && *c.Tied || c.Tied == nil && (gemma || c.Type == "opt" || c.Type == "bloom") {
		embeddings = 1
	}
	attention := 2 * (float64(m.Heads) + float64(m.KVHeads)) * headDim
	feedForward := matrices * cmp.Or(float64(c.FFN), float64(c.OPTFFN), 4*width)
	m.WeightBytes = bytesPerValue * width * (layers*(attention+feedForward) + embeddings*float64(c.Vocab))
	return m, nil
}
