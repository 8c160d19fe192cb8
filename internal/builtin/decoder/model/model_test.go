package model

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// sizes are the keys that a config.json must have.
const sizes = `"vocab_size": 48, "hidden_size": 24, "intermediate_size": 40, ` +
	`"num_hidden_layers": 2, "num_attention_heads": 4`

// parseWith parses a config.json that has the sizes, and then more keys.
func parseWith(keys string) (Config, error) {
	return parseConfig("config.json", []byte("{"+sizes+","+keys+"}"))
}

func TestConfigDefaultsAndSpellings(t *testing.T) {
	c, err := parseConfig("config.json", []byte("\uFEFF{\r\n"+sizes+`, "rope_scaling": null, "head_dim": null}`))
	if err != nil {
		t.Fatal(err)
	}
	if c.KVHeads != 4 || c.HeadWidth != 6 || c.rope != (rope{Theta: 10000}) || !slices.Equal(c.EOS, []int32{2}) {
		t.Errorf("got %+v", c)
	}

	c, err = parseWith(`"eos_token_id": [7, 9], "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4}`)
	if err != nil || c.rope.frequency(0, 3) != 0.25 || c.rope.Theta != 5e5 || !slices.Equal(c.EOS, []int32{7, 9}) {
		t.Errorf("as Transformers 4 writes it: got %+v, %v", c, err)
	}

	c, err = parseWith(`"eos_token_id": null`)
	if err != nil || len(c.EOS) != 0 {
		t.Errorf("with no end token: got %v, %v", c.EOS, err)
	}
}

func TestConfigRefusals(t *testing.T) {
	for extra, want := range map[string]string{
		`"model_type": "gpt2"`:                                   `model_type "gpt2" is not supported`,
		`"hidden_act": "gelu"`:                                   `hidden_act "gelu"`,
		`"attention_bias": true`:                                 "biases",
		`"quantization_config": {"bits": 4}`:                     "quantized",
		`"rope_scaling": {"rope_type": "yarn", "factor": 4}`:     `rope type "yarn"`,
		`"rope_scaling": {"rope_type": "linear"}`:                "rope factor",
		`"rope_parameters": {"rope_type": "llama3", "factor":8}`: "llama3 rope needs",
		`"num_key_value_heads": 3`:                               "not a multiple",
		`"head_dim": 5`:                                          "odd",
		`"hidden_size": -24`:                                     "hidden_size is -24",
		`"vocab_size": 1000000000000`:                            "vocab_size is 1000000000000",
		"\n" + `"hidden_size": 24.5`:                             "config.json:2: hidden_size is a number 24.5",
		"\n\n" + `"hidden_size" 24`:                              "config.json:3: invalid character",
	} {
		if _, err := parseWith(extra); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", extra, err, want)
		}
	}
}

func read(t testing.TB, name string) string {
	data, err := os.ReadFile(filepath.Join("..", "testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// load loads the model of a folder that holds files.
func load(t *testing.T, files map[string]string) (*Model, error) {
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	m, err := New(dir)
	if err != nil {
		t.Fatal(err)
	}
	return m, m.Load(8)
}

func TestAConfigAloneGetsSeededWeights(t *testing.T) {
	files := map[string]string{"config.json": "{" + sizes + "}", "README.md": ""}
	first, firstErr := load(t, files)
	second, secondErr := load(t, files)
	if firstErr != nil || secondErr != nil {
		t.Fatal(firstErr, secondErr)
	}
	var bytes int64
	for i, w := range first.Weights() {
		bytes += int64(len(w.Values)) * floatBytes
		if slices.Min(w.Values) == slices.Max(w.Values) || !slices.Equal(w.Values, second.Weights()[i].Values) {
			t.Errorf("%s is constant, or differs between loads", w.name)
		}
	}
	if bytes != first.WeightBytes(8) {
		t.Errorf("the weights take %d bytes, and WeightBytes says %d", bytes, first.WeightBytes(8))
	}
}

func TestABadCheckpointIsNeverReplacedBySeededWeights(t *testing.T) {
	config := read(t, "f32/config.json")
	weights := read(t, "f32/model.safetensors")
	deeper := strings.Replace(config, `layers": 2`, `layers": 3`, 1)
	wider := strings.Replace(config, `"vocab_size": 48`, `"vocab_size": 49`, 1)
	for want, files := range map[string]map[string]string{
		"download it again":       {singleFile: weights[:len(weights)/2]},
		"not a whole safetensors": {singleFile: "version https://git-lfs.github.com/spec/v1\n"},
		"save_pretrained":         {"pytorch_model.bin": ""},
		"has model-1.safetensors": {"model-1.safetensors": weights},
		"no such file":            {indexFile: `{"weight_map": {"a": "model-1.safetensors"}}`},
		"its own folder":          {indexFile: `{"weight_map": {"a": "../model.safetensors"}}`},
		"I32 is not supported":    {singleFile: strings.ReplaceAll(weights, `"F32"`, `"I32"`)},
		"lacks model.layers.2.":   {singleFile: weights, "config.json": deeper},
		"makes it [49 24]":        {singleFile: weights, "config.json": wider},
	} {
		if files["config.json"] == "" {
			files["config.json"] = config
		}
		if _, err := load(t, files); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzParseConfig(f *testing.F) {
	f.Add([]byte(read(f, "bf16-sharded-tied-llama3/config.json")))
	f.Fuzz(func(t *testing.T, text []byte) {
		if c, err := parseConfig("config.json", text); err == nil && c.BlockBytes(1) <= 0 {
			t.Errorf("accepted %+v", c)
		}
	})
}

func FuzzReadTensors(f *testing.F) {
	f.Add(`{"w":{"dtype":"F16","shape":[2,2],"data_offsets":[0,8]}}`, make([]byte, 8))
	f.Add(`{"w":null}`, []byte{})
	f.Fuzz(func(t *testing.T, header string, data []byte) {
		w := &Weight{Rows: 2, Cols: 2, name: "w"}
		file := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
		if readTensors(file, []*Weight{w}) == nil && w.Values != nil && len(w.Values) != 4 {
			t.Errorf("read %d values of 4", len(w.Values))
		}
	})
}
