package place

import (
	"math"
	"testing"
)

const llama8B = `{"model_type": "llama", "hidden_act": "silu", "hidden_size": 4096, "intermediate_size": 14336,
	"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
	"tie_word_embeddings": false, "head_dim": null}`

func TestModelSizes(t *testing.T) {
	const bloom = `{"model_type": "bloom", "n_embed": 14336, "n_layer": 70, "n_head": 112, "vocab_size": 250880}`
	llamaWith := func(key string) string { return "{" + key + "," + llama8B[1:] }
	for _, test := range []struct {
		config          string
		parameters      float64 // as published, or 0 if they must stay unknown
		kvBytesPerToken float64
	}{
		{llama8B, 8.03e9, 131072},
		{bloom, 176.2e9, 4014080},
		{llamaWith(`"num_local_experts": 8`), 0, 131072},
		{llamaWith(`"quantization_config": {"bits": 4}`), 0, 131072},
		{`{"text_config": ` + llama8B + "}", 0, 131072},
		{llamaWith(`"kv_lora_rank": 512`), 0, 0},
	} {
		model := must(parseModel([]byte(test.config)))
		parameters := model.WeightBytes / bytesPerValue
		if math.Abs(parameters-test.parameters) > 0.001*test.parameters || model.KVBytesPerToken != test.kvBytesPerToken {
			t.Errorf("got %+v, want %+v", model, test)
		}
	}
}

func FuzzParseModel(f *testing.F) {
	f.Add([]byte(llama8B))
	f.Fuzz(func(t *testing.T, text []byte) {
		model, err := parseModel(text)
		if err != nil {
			return
		}
		hasSizes := min(model.WeightBytes, model.KVBytesPerToken) >= 0 // NaN fails this
		if min(model.Layers, model.Heads, model.KVHeads) < 1 || !hasSizes {
			t.Fatalf("got %+v", model)
		}
	})
}
