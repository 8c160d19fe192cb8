package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/steploop"
)

func TestStreamedAndWholeAnswersAgree(t *testing.T) {
	config := configFor()
	config.Ranks = 2
	r := start(t, config)

	got := r.post(`{"model": "any", "prompt": ["hé", [104, 195, 169]], "n": 2, "max_tokens": 5, "seed": 7, "stop": null}`)
	whole := parseCompletion(got.body)
	if got.status != http.StatusOK || len(whole.Choices) != 4 || *whole.Usage != (usage{6, 20, 26}) {
		t.Fatal(got)
	}
	if slices.Equal(whole.Choices[0].TokenIDs, whole.Choices[1].TokenIDs) {
		t.Errorf("two samples are the same: %s", got.body)
	}

	got = r.post(`{"prompt": [[104,195,169], "hé"], "n": 2, "max_tokens": 5, "seed": 7,
		"stream": true, "stream_options": {"include_usage": true}}`)
	events := strings.Split(strings.TrimPrefix(got.body, "data: "), "\n\ndata: ")
	if len(events) != 22 || events[21] != "[DONE]\n\n" || *parseCompletion(events[20]).Usage != *whole.Usage {
		t.Fatal(got)
	}
	texts := make([]string, 4)
	finishes := 0
	for _, event := range events[:20] {
		c := parseCompletion(event).Choices[0]
		texts[c.Index] += c.Text
		if c.FinishReason != nil && *c.FinishReason == steploop.Length {
			finishes++
		}
	}
	for i, c := range whole.Choices {
		if c.Index != i || c.Text != texts[i] || finishes != 4 {
			t.Errorf("choice %d is %+v whole, and %q streamed with %d finishes", i, c, texts[i], finishes)
		}
	}
}

func TestABadRequestIsToldItsFault(t *testing.T) {
	r := start(t, configFor())
	for _, test := range []struct{ body, want string }{
		{``, "not a JSON object"},
		{`[]`, "not a JSON object"},
		{`{"prompt": "a"} x`, "not a JSON object"},
		{`{}`, "prompt is missing"},
		{`{"prompt": ""}`, "0 prompt"},
		{`{"prompt": []}`, "0 prompt"},
		{`{"prompt": 5}`, "prompt must be"},
		{`{"prompt": [1, null]}`, "is not a token id"},
		{`{"prompt": [1.9]}`, "is not a token id"},
		{`{"prompt": [256]}`, "outside the vocabulary"},
		{`{"prompt": "a", "max_tokens": "5"}`, "max_tokens cannot be a JSON string"},
		{`{"prompt": "a", "max_tokens": 256}`, "max_model_len 256"},
		{`{"prompt": "a", "n": 9}`, "n is 9"},
		{`{"prompt": "a", "stop": ["x"]}`, "stop is not supported"},
		{`{"prompt": "a", "use_beam_search": true}`, "use_beam_search is not supported"},
	} {
		if got := r.post(test.body); !got.is(http.StatusBadRequest, test.want) {
			t.Errorf("%s gave %v, want %s", test.body, got, test.want)
		}
	}
}

func TestTheListedLengthIsTheLongestRequest(t *testing.T) {
	// With 5 blocks of 16, one is for padding, and the last token needs no place.
	for kvBlocks, longest := range map[int]int{80: small.MaxModelLen, 5: 65} {
		config := configFor("VLLM_SKIP_WARMUP=true")
		config.Decoder.Limits.KVBlocks = kvBlocks
		r := start(t, config)
		if got := r.get("/v1/models"); !got.is(http.StatusOK, fmt.Sprintf(`"max_model_len":%d}`, longest)) {
			t.Errorf("%d blocks: the models are %v", kvBlocks, got)
		}
		for tokens, want := range map[int]int{longest: http.StatusOK, longest + 1: http.StatusBadRequest} {
			got := r.post(fmt.Sprintf(`{"prompt": %q, "max_tokens": 2}`, strings.Repeat("a", tokens-2)))
			if got.status != want {
				t.Errorf("%d blocks: %d tokens gave %v", kvBlocks, tokens, got)
			}
		}
	}
}

func TestAFullQueueAndAClientThatLeaves(t *testing.T) {
	config := configFor("VLLM_SKIP_WARMUP=true")
	turns := gatePasses(&config)
	r := start(t, config)
	turns <- struct{}{}
	response := r.open(`{"prompt": "a", "n": 8, "max_tokens": 255, "stream": true}`)
	if got := r.post(`{"prompt": "a"}`); got.status != http.StatusTooManyRequests {
		t.Errorf("got %v", got)
	}

	if err := response.Body.Close(); err != nil {
		t.Fatal(err)
	}
	if got := r.get("/metrics"); !got.is(http.StatusOK, "bucketwarm_sequences 8\n") {
		t.Error(got)
	}
	r.requests.Wait()
	close(turns)
	eventually(t, func() bool { return r.loop.Load() == steploop.Load{FreeBlocks: small.KVBlocks - 1} })
	if recording, _ := r.Recording(); recording.Usage.Steps() > 12 {
		t.Errorf("%d passes ran for a client that had left", recording.Usage.Steps())
	}
}

func TestAModelWithoutATokenizerTakesTokenIDs(t *testing.T) {
	config := configFor()
	config.Decoder.Model = filepath.Join("..", "decoder", "testdata", "f32")
	config.Decoder.Limits.MaxModelLen = 0
	r := start(t, config)
	if got := r.post(`{"prompt": "a"}`); !got.is(http.StatusBadRequest, "token ids") {
		t.Errorf("text gave %v", got)
	}

	answer := parseCompletion(r.post(`{"prompt": [1, 2], "max_tokens": 2, "ignore_eos": true}`).body)
	c := answer.Choices[0]
	if c.Text != fmt.Sprintf(" %d %d", c.TokenIDs[0], c.TokenIDs[1]) || answer.Model != "f32" {
		t.Errorf("got %+v", answer)
	}
}

func FuzzPromptsAgreeWithTheJSONPackage(f *testing.F) {
	for _, seed := range []string{`"a"`, `[1, -2]`, `[[1],["a"]]`, `[ ]`, `["a,b", [3]]`, `[1,[2]]`, `null`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var got prompts
		var want []int32
		err := errors.Join(json.Unmarshal([]byte(text), &got), json.Unmarshal([]byte(text), &want))
		if err == nil && want != nil && !slices.Equal(got.tokens[0], want) {
			t.Errorf("read %q as %v", text, got.tokens)
		}
	})
}

// instant is a backend whose passes take no time, which leaves the server's own.
type instant struct{ Backend }

func withInstantPasses(backend Backend) Backend { return instant{backend} }

func (instant) Compile(context.Context, bucketing.Shape) (graph, error) {
	logits := slices.Repeat(decoder.Logits{make([]float32, 256)}, 128)
	return runFunc(func(_ context.Context, batch decoder.Batch) (decoder.Logits, error) {
		return logits[:len(batch)], nil
	}), nil
}

// BenchmarkCompletion times a request over loopback HTTP, through the scheduler, the graph cache and
// the sampler, without the model. The client runs in the same process.
func BenchmarkCompletion(b *testing.B) {
	r := start(b, Config{Env: configFor().Env, Observe: withInstantPasses})
	for _, stream := range []bool{true, false} {
		for _, scale := range []int{1, 10} {
			in, out := 500*scale, 100*scale
			body := fmt.Sprintf(`{"prompt": [%s1], "max_tokens": %d, "temperature": 0, "stream": %t}`,
				strings.Repeat("123,", in-1), out, stream)
			b.Run(fmt.Sprintf("stream=%t/in=%d/out=%d", stream, in, out), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					response := r.open(body)
					_, readErr := io.Copy(io.Discard, response.Body)
					err := errors.Join(readErr, response.Body.Close())
					if err != nil || response.StatusCode != http.StatusOK {
						b.Fatal(response.Status, err)
					}
				}
				b.ReportMetric(float64(b.N*out)/b.Elapsed().Seconds(), "tokens/s")
			})
		}
	}
}
