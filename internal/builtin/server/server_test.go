package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/engine"
)

var small = bucketing.Limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 64, MaxModelLen: 256, BlockSize: 16, KVBlocks: 80}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func configFor(environ ...string) Config {
	return Config{Env: must(configfiles.ParseEnv(environ)), Decoder: decoder.Options{Limits: small}, MaxQueue: 4, DrainTimeout: time.Minute}
}

type running struct {
	*Server
	url      string
	shutdown context.CancelFunc
	wait     func() error
}

func launch(t testing.TB, config Config) *running {
	s, listener := must(New(config)), must(net.Listen("tcp", "127.0.0.1:0"))
	ctx, shutdown := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- s.Serve(ctx, listener) }()
	r := &running{s, "http://" + listener.Addr().String(), shutdown, sync.OnceValue(func() error { return <-ended })}
	t.Cleanup(func() {
		http.DefaultClient.CloseIdleConnections()
		if err := r.wait(); err != nil {
			t.Error(err)
		}
	})
	return r
}

func start(t testing.TB, config Config) *running {
	r := launch(t, config)
	eventually(t, func() bool { return r.Ready() == nil })
	return r
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out")
		}
	}
}

func read(response *http.Response) (int, string) {
	body := must(io.ReadAll(response.Body))
	return must(response.StatusCode, response.Body.Close()), string(body)
}

func (r *running) get(path string) (int, string) {
	return read(must(http.Get(r.url + path))) //nolint:bodyclose // read closes it
}

func (r *running) open(body string) *http.Response {
	return must(http.Post(r.url+"/v1/completions", "application/json", strings.NewReader(body)))
}

func (r *running) post(body string) (int, string) {
	return read(r.open(body)) //nolint:bodyclose // read closes it
}

func parse(body string) (answer completion) {
	err := json.Unmarshal([]byte(body), &answer)
	return must(answer, err)
}

// gated is a backend whose passes each wait for a turn, or for turns to be closed.
type gated struct {
	Backend
	turns chan struct{}
}

func gate(config *Config) (turns chan struct{}) {
	turns = make(chan struct{}, 1)
	config.Observe = func(backend Backend) Backend { return gated{backend, turns} }
	return turns
}

func (g gated) Compile(ctx context.Context, bucket bucketing.Shape) (device.Graph[decoder.Batch, decoder.Logits], error) {
	graph, err := g.Backend.Compile(ctx, bucket)
	return device.RunFunc[decoder.Batch, decoder.Logits](func(ctx context.Context, batch decoder.Batch) (decoder.Logits, error) {
		select {
		case <-g.turns:
		case <-ctx.Done():
		}
		return graph.Run(ctx, batch)
	}), err
}

func TestStreamedAndWholeAnswersAgree(t *testing.T) {
	config := configFor()
	config.Ranks = 2
	r := start(t, config)
	status, body := r.post(`{"model": "any", "prompt": ["hé", [104, 195, 169]], "n": 2, "max_tokens": 5, "seed": 7, "stop": null}`)
	var whole completion
	if err := json.Unmarshal([]byte(body), &whole); err != nil || status != http.StatusOK || len(whole.Choices) != 4 || *whole.Usage != (usage{6, 20, 26}) {
		t.Fatalf("%d %s", status, body)
	}
	if slices.Equal(whole.Choices[0].TokenIDs, whole.Choices[1].TokenIDs) {
		t.Errorf("two samples are the same: %s", body)
	}

	_, body = r.post(`{"prompt": [[104,195,169], "hé"], "n": 2, "max_tokens": 5, "seed": 7, "stream": true, "stream_options": {"include_usage": true}}`)
	events := strings.Split(strings.TrimPrefix(body, "data: "), "\n\ndata: ")
	if len(events) != 22 || events[21] != "[DONE]\n\n" || *parse(events[20]).Usage != *whole.Usage {
		t.Fatal(body)
	}
	texts, finishes := make([]string, 4), 0
	for _, event := range events[:20] {
		c := parse(event).Choices[0]
		if texts[c.Index] += c.Text; c.FinishReason != nil && *c.FinishReason == engine.Length {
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
	for body, want := range map[string]string{
		``:                                   "400 not a JSON object",
		`[]`:                                 "400 not a JSON object",
		`{"prompt": "a"} x`:                  "400 not a JSON object",
		`{}`:                                 "400 prompt is missing",
		`{"prompt": ""}`:                     "400 0 prompt",
		`{"prompt": []}`:                     "400 0 prompt",
		`{"prompt": 5}`:                      "400 prompt must be",
		`{"prompt": [1, null]}`:              "400 is not a token id",
		`{"prompt": [1.9]}`:                  "400 is not a token id",
		`{"prompt": [256]}`:                  "400 outside the vocabulary",
		`{"prompt": "a", "max_tokens": "5"}`: "400 max_tokens cannot be a JSON string",
		`{"prompt": "a", "max_tokens": 256}`: "400 max_model_len 256",
		`{"prompt": "a", "n": 9}`:            "400 n is 9",
		`{"prompt": "a", "stop": ["x"]}`:     "400 stop is not supported",
		`{"prompt": "a", "use_beam_search": true}`: "400 use_beam_search is not supported",
	} {
		status, reply := r.post(body)
		if code, cause, _ := strings.Cut(want, " "); fmt.Sprint(status) != code || !strings.Contains(reply, cause) {
			t.Errorf("%.50s gave %d %s, want %s", body, status, reply, want)
		}
	}
}

// Over a socket, the refusal would race with the client's writing.
func TestALargeBodyIsRefusedWithOrWithoutItsLength(t *testing.T) {
	r := start(t, configFor())
	for _, length := range []int64{maxRequestBytes + 1, -1} {
		request := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/completions", strings.NewReader(strings.Repeat(" ", maxRequestBytes+1)))
		request.ContentLength = length
		reply := httptest.NewRecorder()
		if r.routes().ServeHTTP(reply, request); reply.Code != http.StatusRequestEntityTooLarge || !strings.Contains(reply.Body.String(), "8 MiB") {
			t.Errorf("length %d gave %d %s", length, reply.Code, reply.Body)
		}
	}
}

func TestListensAtOnceAndIsReadyWhenWarm(t *testing.T) {
	config := configFor()
	turns := gate(&config)
	r := launch(t, config)
	check := func(want map[string]int) {
		t.Helper()
		for path, code := range want {
			if status, body := r.get(path); status != code {
				t.Errorf("%s gave %d %s, want %d", path, status, body, code)
			}
		}
	}
	turns <- struct{}{}
	eventually(t, func() bool { _, body := r.get("/metrics"); return strings.Contains(body, "warmup_buckets_done 1\n") })
	check(map[string]int{"/livez": 200, "/readyz": 503, "/health": 503, "/v1/models": 200})
	if status, body := r.post(`{"prompt": "a"}`); status != http.StatusServiceUnavailable {
		t.Errorf("a request during warmup gave %d %s", status, body)
	}
	close(turns)
	<-r.Warm()
	check(map[string]int{"/readyz": 200, "/health": 200, "/usage": 404, "/v1/completions": 405})
}

func TestAFullQueueAndAClientThatLeaves(t *testing.T) {
	config := configFor("VLLM_SKIP_WARMUP=true")
	turns := gate(&config)
	r := start(t, config)
	turns <- struct{}{}
	response := r.open(`{"prompt": "a", "n": 8, "max_tokens": 255, "stream": true}`)
	if status, body := r.post(`{"prompt": "a"}`); status != http.StatusTooManyRequests {
		t.Errorf("got %d %s", status, body)
	}
	if err := response.Body.Close(); err != nil {
		t.Fatal(err)
	}
	if _, body := r.get("/metrics"); !strings.Contains(body, "bucketwarm_sequences 8\n") {
		t.Error(body)
	}
	r.requests.Wait()
	close(turns)
	eventually(t, func() bool { return r.engine.Load() == engine.Load{FreeBlocks: small.KVBlocks - 1} })
	if recording, _ := r.Recording(); recording.Usage.Steps() > 12 {
		t.Errorf("%d passes ran for a client that had left", recording.Usage.Steps())
	}
}

func TestShutdownDrainsAndThenSaves(t *testing.T) {
	for timeout, ending := range map[time.Duration]string{time.Minute: "[DONE]", 0: "shutting down"} {
		path := filepath.Join(t.TempDir(), "b.yaml")
		config := configFor("VLLM_HPU_CALIBRATE_BUCKETS=1", "VLLM_HPU_BUCKET_CFG="+path)
		config.DrainTimeout = timeout
		turns, steps := gate(&config), int64(1)
		r := start(t, config)
		turns <- struct{}{}
		response := r.open(`{"prompt": "a", "max_tokens": 20, "stream": true}`) //nolint:bodyclose // read closes it

		if r.shutdown(); timeout > 0 {
			eventually(t, func() bool { status, _ := r.get("/readyz"); return status == http.StatusServiceUnavailable })
			if status, body := r.post(`{"prompt": "a"}`); status != http.StatusServiceUnavailable {
				t.Errorf("a request during the drain gave %d %s", status, body)
			}
			close(turns)
			steps = 20
		}
		if _, body := read(response); !strings.Contains(body, ending) || r.wait() != nil {
			t.Errorf("the stream lacks %q:\n%s", ending, body)
		}
		if got := must(configfiles.ReadUsage(configfiles.UsagePath(path))).Usage.Steps(); got != steps {
			t.Errorf("saved %d steps, want %d", got, steps)
		}
	}
}

func TestAModelWithoutATokenizerTakesTokenIDs(t *testing.T) {
	config := configFor()
	config.Decoder.Model, config.Decoder.Limits.MaxModelLen = filepath.Join("..", "decoder", "testdata", "f32"), 0
	r := start(t, config)
	if status, body := r.post(`{"prompt": "a"}`); status != http.StatusBadRequest || !strings.Contains(body, "token ids") {
		t.Errorf("text gave %d %s", status, body)
	}
	_, body := r.post(`{"prompt": [1, 2], "max_tokens": 2, "ignore_eos": true}`)
	if c := parse(body).Choices[0]; c.Text != fmt.Sprintf(" %d %d", c.TokenIDs[0], c.TokenIDs[1]) || parse(body).Model != "f32" {
		t.Error(body)
	}
}

func TestLimitsComeFromFlagsThenTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	file := configfiles.File{Origin: configfiles.Origin{Limits: bucketing.Limits{MaxNumSeqs: 7, BlockSize: 32}}, Buckets: bucketing.Set{bucketing.DecodeShape(1, 1)}}
	if err := configfiles.WriteFile(path, file); err != nil {
		t.Fatal(err)
	}
	got := must(settle(configFor("VLLM_HPU_BUCKET_CFG="+path).Env, decoder.Options{Limits: bucketing.Limits{BlockSize: 16}})).limits
	if got.MaxNumSeqs != 7 || got.BlockSize != 16 || got.MaxModelLen != 8192 {
		t.Errorf("got %+v", got)
	}
}

func TestKVBlocksFallAsSequencesGrow(t *testing.T) {
	const limit = 32 << 20
	sized := func(seqs int) (size, error) {
		return settle(configFor().Env, decoder.Options{MemoryLimit: limit, Limits: bucketing.Limits{MaxNumSeqs: seqs}})
	}
	few, many := must(sized(8)), must(sized(2048))
	for _, s := range []size{few, many} {
		if s.graphBytes < limit/10 || s.graphBytes > limit/10+s.model.BlockBytes || many.limits.KVBlocks >= few.limits.KVBlocks {
			t.Errorf("sizes %+v and %+v", few, many)
		}
	}
	if _, err := sized(60000); !errors.Is(err, device.ErrOutOfMemory) {
		t.Errorf("got %v", err)
	}
}

func FuzzPromptsAgreeWithTheJSONPackage(f *testing.F) {
	for _, seed := range []string{`"a"`, `[1, -2]`, `[[1],["a"]]`, `[ ]`, `["a,b", [3]]`, `[1,[2]]`, `null`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var got prompts
		var ids []int32
		if json.Unmarshal([]byte(text), &got) == nil && json.Unmarshal([]byte(text), &ids) == nil && ids != nil && !slices.Equal(got.tokens[0], ids) {
			t.Errorf("read %q as %v", text, got.tokens)
		}
	})
}

// instant is a backend whose passes take no time, which leaves the server's own.
type instant struct{ Backend }

func (instant) Compile(context.Context, bucketing.Shape) (device.Graph[decoder.Batch, decoder.Logits], error) {
	logits := slices.Repeat(decoder.Logits{make([]float32, 256)}, 128)
	return device.RunFunc[decoder.Batch, decoder.Logits](func(_ context.Context, batch decoder.Batch) (decoder.Logits, error) {
		return logits[:len(batch)], nil
	}), nil
}

// BenchmarkCompletion times a request over loopback HTTP, through the scheduler, the graph cache and
// the sampler, without the model. The client runs in the same process.
func BenchmarkCompletion(b *testing.B) {
	r := start(b, Config{Env: configFor().Env, Observe: func(backend Backend) Backend { return instant{backend} }})
	for _, stream := range []bool{true, false} {
		for _, scale := range []int{1, 10} {
			in, out := 500*scale, 100*scale
			body := fmt.Sprintf(`{"prompt": [%s1], "max_tokens": %d, "temperature": 0, "stream": %t}`, strings.Repeat("123,", in-1), out, stream)
			b.Run(fmt.Sprintf("stream=%t/in=%d/out=%d", stream, in, out), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					response := r.open(body)
					if _, err := io.Copy(io.Discard, response.Body); errors.Join(err, response.Body.Close()) != nil || response.StatusCode != http.StatusOK {
						b.Fatal(response.Status, err)
					}
				}
				b.ReportMetric(float64(b.N*out)/b.Elapsed().Seconds(), "tokens/s")
			})
		}
	}
}
