package model

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
)

// Config is the architecture of a decoder, under the names of a Hugging Face config.json.
type Config struct {
	Vocab        int `json:"vocab_size"`
	Width        int `json:"hidden_size"`
	MLPWidth     int `json:"intermediate_size"`
	Layers       int `json:"num_hidden_layers"`
	Heads        int `json:"num_attention_heads"`
	KVHeads      int `json:"num_key_value_heads"`
	HeadWidth    int `json:"head_dim"`
	MaxPositions int `json:"max_position_embeddings"`

	NormEpsilon float32 `json:"rms_norm_eps"`
	// Tied is true if the embeddings also make the logits.
	Tied bool `json:"tie_word_embeddings"`
	// EOS lists the tokens that end a sequence, if there are any.
	EOS tokenList `json:"eos_token_id"`

	rope rope
}

// builtinConfig is small enough that two CPU cores keep up with a production trace.
func builtinConfig() Config {
	return Config{
		Vocab:       256,
		Width:       32,
		MLPWidth:    64,
		Layers:      2,
		Heads:       2,
		KVHeads:     1,
		HeadWidth:   16,
		NormEpsilon: 1e-6,
		rope:        rope{Theta: 10000},
	}
}

// tokenList is written as one token or as a list of them.
type tokenList []int32

func (l *tokenList) UnmarshalJSON(text []byte) error {
	if text[0] != '[' && string(text) != "null" {
		text = fmt.Appendf(nil, "[%s]", text)
	}
	return json.Unmarshal(text, (*[]int32)(l))
}

// configFile adds the keys that only select or rule out an architecture.
type configFile struct {
	Config
	ModelType     string    `json:"model_type"`
	Activation    string    `json:"hidden_act"`
	AttentionBias bool      `json:"attention_bias"`
	MLPBias       bool      `json:"mlp_bias"`
	Quantization  *struct{} `json:"quantization_config"`
	// Transformers 4 writes the first two, and Transformers 5 the third.
	RopeTheta      float64 `json:"rope_theta"`
	RopeScaling    *rope   `json:"rope_scaling"`
	RopeParameters *rope   `json:"rope_parameters"`
}

func readConfig(path string) (Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Config{}, fmt.Errorf("%w; a model is a Hugging Face folder with a config.json", err)
	}
	return parseConfig(path, text)
}

func parseConfig(path string, text []byte) (Config, error) {
	// Absent keys mean what they do in Transformers' LlamaConfig.
	file := configFile{
		Config:     Config{NormEpsilon: 1e-6, MaxPositions: 2048, EOS: tokenList{2}},
		ModelType:  "llama",
		Activation: "silu",
		RopeTheta:  10000,
	}
	if err := decodeJSON(path, text, &file); err != nil {
		return Config{}, err
	}
	file.KVHeads = cmp.Or(file.KVHeads, file.Heads)
	file.HeadWidth = cmp.Or(file.HeadWidth, file.Width/max(file.Heads, 1))
	file.rope = *cmp.Or(file.RopeScaling, file.RopeParameters, &rope{})
	file.rope.Theta = cmp.Or(file.rope.Theta, file.RopeTheta)
	if err := cmp.Or(file.unsupported(), file.validate(), file.rope.validate()); err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return file.Config, nil
}

// decodeJSON names the file in its error, and the line if it is known.
func decodeJSON[T any](path string, text []byte, into *T) error {
	text = bytes.TrimPrefix(text, []byte("\uFEFF"))
	err := json.Unmarshal(text, into)
	lineAt := func(offset int64) int {
		return 1 + bytes.Count(text[:min(offset, int64(len(text)))], []byte("\n"))
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("%s:%d: %w", path, lineAt(syntax.Offset), err)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		key := strings.TrimPrefix(wrong.Field, "Config.")
		return fmt.Errorf("%s:%d: %s is a %s, want %v", path, lineAt(wrong.Offset), key, wrong.Value, wrong.Type)
	}
	return err
}

// unsupported names a feature that the forward pass lacks, if the model needs one.
func (f *configFile) unsupported() error {
	var what string
	switch {
	case f.ModelType != "llama":
		what = fmt.Sprintf("model_type %q", f.ModelType)
	case f.Activation != "silu":
		what = fmt.Sprintf("hidden_act %q", f.Activation)
	case f.AttentionBias || f.MLPBias:
		what = "a model with biases"
	case f.Quantization != nil:
		what = "a quantized model"
	default:
		return nil
	}
	return fmt.Errorf("%s is not supported; use a plain Llama checkpoint", what)
}

func (c Config) validate() error {
	// The bounds are far past any real model, and keep every size within 64 bits.
	for _, size := range []struct {
		key         string
		value, most int
	}{
		{"vocab_size", c.Vocab, 1 << 22},
		{"hidden_size", c.Width, 1 << 17},
		{"intermediate_size", c.MLPWidth, 1 << 19},
		{"num_hidden_layers", c.Layers, 1 << 10},
		{"num_attention_heads", c.Heads, 1 << 10},
		{"num_key_value_heads", c.KVHeads, c.Heads},
		{"head_dim", c.HeadWidth, 1 << 10},
		{"max_position_embeddings", c.MaxPositions, math.MaxInt32},
	} {
		if size.value < 1 || size.value > size.most {
			return fmt.Errorf("%s is %d or missing, want 1 to %d", size.key, size.value, size.most)
		}
	}
	switch {
	case c.Heads%c.KVHeads != 0:
		return fmt.Errorf("num_attention_heads %d is not a multiple of num_key_value_heads %d", c.Heads, c.KVHeads)
	case c.HeadWidth%2 != 0:
		return fmt.Errorf("head_dim %d is odd, and rotary embeddings turn pairs", c.HeadWidth)
	case c.NormEpsilon <= 0:
		return fmt.Errorf("rms_norm_eps %g is not positive", c.NormEpsilon)
	}
	return nil
}
