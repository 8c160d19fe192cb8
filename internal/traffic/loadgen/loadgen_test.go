package loadgen

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const (
	ms     = time.Millisecond
	token  = `data: {"choices":[{"text":"a"}]}` + "\n\n"
	ending = `data: {"choices":[{"text":"","finish_reason":"length"}]}` + "\n\n"
	done   = "data: [DONE]\n\n"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// data is one server-sent event.
func data(text string) string { return "data: " + text + "\n\n" }

// counted is the event with a server's token counts.
func counted(prompt, output int) string {
	return data(fmt.Sprintf(`{"choices":[],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}`, prompt, output))
}

func sendAll(t *testing.T, requests []workload.Request, config Config) []results.Record {
	client := must(Connect(t.Context(), config))
	defer client.Close()
	return must(client.Run(t.Context(), slices.Values(requests)))
}

// fake starts a server on loopback that lists one model and completes with handler.
func fake(t testing.TB, handler http.HandlerFunc) string {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"data":[{"id":"m","max_model_len":99}]}`)
	})
	mux.Handle("POST /v1/completions", handler)
	mux.Handle("POST /v1/chat/completions", handler)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL
}

func saying(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
}

// arriving is requests for two tokens at the given times.
func arriving(times ...time.Duration) (requests []workload.Request) {
	for id, at := range times {
		requests = append(requests, workload.Request{ID: id, Arrival: at, Input: 5, Output: 2})
	}
	return requests
}

func TestFailuresHaveTheirCause(t *testing.T) {
	echoKey := func(w http.ResponseWriter, r *http.Request) {
		key := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		http.Error(w, `{"error":{"message":"bad\nkey `+key+`\u001b[31m"}}`, http.StatusUnauthorized)
	}
	redirect := func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "/other", http.StatusTemporaryRedirect)
	}
	hangUp := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "1000")
		fmt.Fprint(w, token)
	}
	for _, test := range []struct {
		handler http.HandlerFunc
		want    string
	}{
		{saying(token + token + ending + counted(5, 2) + done), ""},
		{echoKey, "refused with HTTP 401: bad key [key] [31m"},
		{redirect, "refused with HTTP 307: "},
		{saying(token + token), "the reply was cut: it ended with no finish_reason"},
		{hangUp, "the reply was cut: unexpected EOF"},
		{saying(token + ending + counted(5, 1)), "the reply is short: fewer tokens than max_tokens, despite ignore_eos"},
		{saying(token + data(`{"error":{"message":"out of memory"}}`)), "the reply ended in an error: out of memory"},
		{saying(data(`{"choices":[{"finish_reason":"abort"}]}`)), `the server gave up, with finish_reason "abort"`},
		{saying(data("<html>")), "the reply is not a completion in JSON"},
		{saying(data(`{"choices":[{"index":1}]}`)), "the reply has a choice that was not asked for"},
	} {
		records := sendAll(t, arriving(0), Config{URL: fake(t, test.handler), APIKey: "secret"})
		if records[0].Error != test.want {
			t.Errorf("got %q, want %q", records[0].Error, test.want)
		}
	}
}

func TestRequestBodies(t *testing.T) {
	var got string
	url := fake(t, func(w http.ResponseWriter, r *http.Request) {
		got = r.URL.Path + " " + string(must(io.ReadAll(r.Body)))
		fmt.Fprint(w, token+ending+done)
	})
	const streamed = `"ignore_eos":true,"stream":true,"stream_options":{"include_usage":true}`
	ids := string(must(json.Marshal(workload.Request{Input: 3}.Tokens(0))))
	for _, test := range []struct {
		config  Config
		request workload.Request
		want    string
	}{
		{
			Config{URL: url + "/v1/"},
			workload.Request{Input: 3, Output: 1, Samples: 2},
			`/v1/completions {"model":"m","max_tokens":1,"n":2,"temperature":1,` + streamed + `,"prompt":` + ids + `}`,
		},
		{
			Config{URL: url, Model: "x", StopAtEOS: true},
			workload.Request{Text: "hi", Output: 1, Samples: 4, Beam: true},
			`/v1/completions {"model":"x","prompt":"hi","max_tokens":1,"n":4,"temperature":0,` +
				`"use_beam_search":true,"stream":false}`,
		},
		{
			Config{URL: url + "/v1/chat/completions"},
			workload.Request{Text: "hi", Output: 1},
			`/v1/chat/completions {"model":"m","messages":[{"role":"user","content":"hi"}],"max_tokens":1,` +
				`"temperature":0,` + streamed + `}`,
		},
	} {
		sendAll(t, []workload.Request{test.request}, test.config)
		if got != test.want {
			t.Errorf("got  %s\nwant %s", got, test.want)
		}
	}
}

func TestChatPromptsHaveTheTracedLength(t *testing.T) {
	for name, count := range map[string]func(string) int{
		"words": func(text string) int { return 7 + len(strings.Fields(text)) },
		"bytes": func(text string) int { return 20 + len(text) },
	} {
		url := fake(t, func(w http.ResponseWriter, r *http.Request) {
			var body requestBody
			must(0, json.NewDecoder(r.Body).Decode(&body))
			fmt.Fprint(w, token+ending+counted(count(body.Messages[0].Content), 1)+done)
		})
		requests := []workload.Request{{Input: 100, Output: 1}, {ID: 1, Input: 101, Output: 1}, {ID: 2, Input: 1, Output: 1}}
		r := sendAll(t, requests, Config{URL: url, Chat: true})
		if r[0].InputTokens != 100 || r[1].InputTokens != 101 || r[1].Resized || !r[2].Resized {
			t.Errorf("%s: got %+v", name, r)
		}
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// inBubble is a client whose server, in the fake time of synctest, calls before and then gives two
// tokens, 10 ms apart.
func inBubble(config Config, before func()) *Client {
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	c := &Client{config: config, clock: cmp.Or(config.Clock, new(Clock)), endpoint: "http://unused/v1/completions"}
	c.http = &http.Client{Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
		body, w := io.Pipe()
		context.AfterFunc(r.Context(), func() { w.CloseWithError(r.Context().Err()) })
		go func() {
			before()
			fmt.Fprint(w, data(`{"choices":[{"delta":{"role":"assistant"}}]}`))
			for range 2 {
				time.Sleep(10 * ms)
				fmt.Fprint(w, token)
			}
			fmt.Fprint(w, ending+done)
		}()
		return &http.Response{StatusCode: http.StatusOK, Body: body}, nil
	})}
	return c
}

func TestTiming(t *testing.T) {
	type timing struct{ Start, TTFT time.Duration }
	for name, test := range map[string]struct {
		pace         workload.Pace
		stall, pause bool
		arrivals     []time.Duration
		want         []timing
	}{
		"sends follow the clock through a stall": {
			stall:    true,
			arrivals: []time.Duration{0, 100 * ms},
			want:     []timing{{0, 1010 * ms}, {100 * ms, 910 * ms}},
		},
		"a paused clock leaves the stall out": {
			stall:    true,
			pause:    true,
			arrivals: []time.Duration{0, 100 * ms},
			want:     []timing{{0, 10 * ms}, {100 * ms, 10 * ms}},
		},
		"waiting for room is latency": {
			pace:     workload.Pace{Concurrency: 1},
			arrivals: []time.Duration{0, 5 * ms, 6 * ms},
			want:     []timing{{0, 10 * ms}, {5 * ms, 25 * ms}, {6 * ms, 44 * ms}},
		},
		"a closed loop sends when there is room, until its end": {
			pace:     workload.Pace{Concurrency: 2, Closed: true, Duration: 30 * ms},
			arrivals: make([]time.Duration, 1000),
			want:     []timing{{0, 10 * ms}, {0, 10 * ms}, {20 * ms, 10 * ms}, {20 * ms, 10 * ms}},
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			clock := new(Clock)
			// The first request to come stalls the server, and the others wait until that is over.
			stall := sync.OnceFunc(func() {
				if test.pause {
					clock.Pause()
					defer clock.Resume()
				}
				if test.stall {
					time.Sleep(time.Second)
				}
			})
			turn := make(chan struct{}, 1) // a channel, since fake time stands still behind a mutex
			client := inBubble(Config{Pace: test.pace, Clock: clock}, func() {
				turn <- struct{}{}
				stall()
				<-turn
			})
			var got []timing
			for _, r := range must(client.Run(t.Context(), slices.Values(arriving(test.arrivals...)))) {
				got = append(got, timing{r.Start, r.TTFT})
				hasTwoTokens := r.OutputTokens == 2 && slices.Equal(r.ITLs, []time.Duration{10 * ms})
				if r.Error != "" || r.Late != 0 || !hasTwoTokens || r.Latency != r.TTFT+10*ms {
					t.Errorf("%s: got %+v", name, r)
				}
			}
			if !slices.Equal(got, test.want) {
				t.Errorf("%s: got %v, want %v", name, got, test.want)
			}
		})
	}
}

func TestTimeoutFailsAndInterruptKeepsWhatEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		records := must(inBubble(Config{Timeout: 15 * ms}, func() {}).Run(t.Context(), slices.Values(arriving(0))))
		if records[0].Error != "timed out after 15ms" {
			t.Errorf("got %+v", records)
		}
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(25*ms, cancel)
		records, err := inBubble(Config{}, func() {}).Run(ctx, slices.Values(arriving(0, 10*ms, time.Hour)))
		if len(records) != 1 || records[0].Error != "" || !errors.Is(err, context.Canceled) {
			t.Errorf("got %+v and %v", records, err)
		}
		time.Sleep(time.Second) // for the fake server to end
	})
}

func TestConnect(t *testing.T) {
	var refusals atomic.Int32
	client := must(Await(t.Context(), Config{URL: fake(t, func(w http.ResponseWriter, _ *http.Request) {
		if refusals.Add(1) == 1 {
			http.Error(w, "warming up", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprint(w, token+ending)
	})}, time.Minute))
	if client.Model != "m" || client.MaxModelLen != 99 || refusals.Load() != 2 {
		t.Errorf("got %+v after %d requests", client, refusals.Load())
	}

	bare := httptest.NewServer(http.NotFoundHandler())
	if _, err := Connect(t.Context(), Config{URL: bare.URL, Model: "m"}); err != nil {
		t.Errorf("a server need not list a model that is named: %v", err)
	}
	bare.Close()
	_, err := Connect(t.Context(), Config{URL: strings.Replace(bare.URL, "//", "//me:secret@", 1), Model: "m"})
	if !errors.Is(err, errUnreachable) || strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

func events(r io.Reader) (all []string) {
	for event, err := range serverEvents(r) {
		all = append(all, string(event))
		if err != nil {
			break
		}
	}
	return all
}

func TestServerEvents(t *testing.T) {
	long := strings.Repeat("x", 200_000)
	stream := ": ping\r\n\r\nevent: a\r\ndata:1\r\n\r\ndata:2\ndata:3\n\n\n" + data(long) + "data: [DONE]"
	got := events(strings.NewReader(stream))
	if !slices.Equal(got, []string{"1", "2\n3", long, "[DONE]"}) {
		t.Errorf("got %.20q", got)
	}
}

func FuzzReply(f *testing.F) {
	f.Add([]byte(token + ending + counted(5, 2) + done))
	f.Fuzz(func(t *testing.T, text []byte) {
		whole := events(bytes.NewReader(text))
		slow := events(iotest.OneByteReader(bytes.NewReader(text)))
		if !slices.Equal(whole, slow) {
			t.Errorf("%q read whole, but %q byte by byte", whole, slow)
		}
		r := reply{client: &Client{clock: new(Clock)}, choices: make([]choice, 1), streamed: true}
		err := errors.Join(r.readStream(bytes.NewReader(text)), r.finish(workload.Request{Input: 5, Output: 2}))
		if err == nil && r.OutputTokens < 2 {
			t.Errorf("a short reply passed: %+v", r.Record)
		}
	})
}
