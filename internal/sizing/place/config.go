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

const (
	maxConfigBytes = 16 << 20
	// bytesPerValue is for the 16 bits that engines serve in.
	bytesPerValue = 2
)

// modelConfig is the part of a Hugging Face config.json that sizes a model.
type modelConfig struct {
	Text *modelConfig `json:"text_config"` // the language model within a multimodal one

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

// readModel sizes a model from a Hugging Face config.json, or the folder that holds one.
func readModel(path string) (Model, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "config.json")
	}
	text, err := table.ReadText(path, maxConfigBytes)
	if err != nil {
		return Model{}, err
	}
	model, err := parseModel(text)
	if err != nil {
		return Model{}, &table.Error{File: path, Err: err}
	}
	return model, nil
}

// parseModel does not guess: the weights of a quantized, multimodal or mixture-of-experts model
// stay unknown, and under latent or multi-query attention so does the cache.
func parseModel(text []byte) (Model, error) {
	var c modelConfig
	if err := json.Unmarshal(text, &c); err != nil {
		return Model{}, fmt.Errorf("want a Hugging Face config.json: %w", err)
	}
	hasExperts := max(c.Experts, c.LocalExperts, c.RoutedExperts) > 1
	weightsFollow := c.Text == nil && len(c.Quantization) == 0 && !hasExperts && c.Vocab > 0
	if c.Text != nil {
		c = *c.Text
	}
	c.Layers = cmp.Or(c.Layers, c.BloomLayers)
	c.Heads = cmp.Or(c.Heads, c.BloomHeads)
	c.Hidden = cmp.Or(c.Hidden, c.BloomHidden)
	if min(c.Layers, c.Heads, c.Hidden) < 1 || min(c.KVHeads, c.HeadDim, c.FFN, c.OPTFFN, c.Vocab, c.Positions) < 0 {
		return Model{}, errors.New("want num_hidden_layers, num_attention_heads and hidden_size, and no negative size")
	}
	c.KVHeads = cmp.Or(c.KVHeads, c.Heads)
	c.HeadDim = cmp.Or(c.HeadDim, c.Hidden/c.Heads)

	model := Model{Layers: c.Layers, Heads: c.Heads, KVHeads: c.KVHeads, MaxLen: c.Positions}
	if c.LatentRank > 0 || c.MultiQuery {
		model.KVHeads = 1 // every rank keeps all of the cache
		return model, nil
	}
	const keyAndValue = 2
	model.KVBytesPerToken = bytesPerValue * keyAndValue * float64(c.Layers) * float64(c.KVHeads) * float64(c.HeadDim)
	if weightsFollow {
		model.WeightBytes = bytesPerValue * c.parameters()
	}
	return model, nil
}

// parameters counts the weights of a dense decoder, without its norms and biases. Every matrix has
// the hidden size on one side, so this adds up their other sides.
func (c modelConfig) parameters() float64 {
	hidden := float64(c.Hidden)
	isGemma := strings.HasPrefix(c.Type, "gemma")

	// The query and output projections are as wide as the heads, and key and value as the KV heads.
	attention := 2 * (float64(c.Heads) + float64(c.KVHeads)) * float64(c.HeadDim)

	matrices := 2.0
	if c.Activation == "silu" || isGemma {
		matrices = 3 // the block has a gate
	}
	feedForward := matrices * cmp.Or(float64(c.FFN), float64(c.OPTFFN), 4*hidden)

	tied := isGemma || c.Type == "opt" || c.Type == "bloom" // their default
	if c.Tied != nil {
		tied = *c.Tied
	}
	embeddings := 2 * float64(c.Vocab)
	if tied {
		embeddings = float64(c.Vocab)
	}
	return hidden * (float64(c.Layers)*(attention+feedForward) + embeddings)
}
