package server

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
)

var small = bucketing.Limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 64, MaxModelLen: 256, BlockSize: 16, KVBlocks: 80}

type (
	graph   = device.Graph[decoder.Batch, decoder.Logits]
	runFunc = device.RunFunc[decoder.Batch, decoder.Logits]
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// configFor returns a small engine under the given variables.
func configFor(environ ...string) Config {
	return Config{
		Env:          must(configfiles.ParseEnv(environ)),
		Decoder:      decoder.Options{Limits: small},
		MaxQueue:     4,
		DrainTimeout: time.Minute,
	}
}

// running is a server on a loopback port. It stops at the end of the test, if not before.
type running struct {
	*Server
	address  string
	shutdown context.CancelFunc
	wait     func() error // until Serve has returned
}

// launch returns as soon as the server listens.
func launch(t testing.TB, s *Server) *running {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	ctx, shutdown := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- s.Serve(ctx, listener) }()
	r := &running{
		Server:   s,
		address:  listener.Addr().String(),
		shutdown: shutdown,
		wait:     sync.OnceValue(func() error { return <-ended }),
	}
	t.Cleanup(func() {
		http.DefaultClient.CloseIdleConnections()
		if err := r.wait(); err != nil {
			t.Error(err)
		}
	})
	return r
}

// start returns a server that is ready.
func start(t testing.TB, config Config) *running {
	return launch(t, must(New(config))).whenReady(t)
}

func (r *running) whenReady(t testing.TB) *running {
	eventually(t, func() bool { return r.Ready() == nil })
	return r
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for !condition() {
		if time.Now().After(deadline) {
			t.Fatal("timed out")
		}
		time.Sleep(time.Millisecond)
	}
}

// reply is a whole HTTP response.
type reply struct {
	status int
	body   string
}

func (r reply) is(status int, text string) bool {
	return r.status == status && strings.Contains(r.body, text)
}

func readReply(response *http.Response) reply {
	defer response.Body.Close() //nolint:errcheck // it has been read
	return reply{status: response.StatusCode, body: string(must(io.ReadAll(response.Body)))}
}

func (r *running) get(path string) reply {
	return readReply(must(http.Get("http://" + r.address + path))) //nolint:bodyclose // readReply closes it
}

// open sends a completion request, and returns when the answer starts.
func (r *running) open(body string) *http.Response {
	return must(http.Post("http://"+r.address+"/v1/completions", "application/json", strings.NewReader(body)))
}

func (r *running) post(body string) reply {
	return readReply(r.open(body)) //nolint:bodyclose // readReply closes it
}

func parseCompletion(body string) completion {
	var answer completion
	err := json.Unmarshal([]byte(body), &answer)
	return must(answer, err)
}

// gatePasses makes each pass wait for a value from the channel that it returns, or for it to close.
func gatePasses(config *Config) (turns chan struct{}) {
	turns = make(chan struct{}, 1)
	config.Observe = func(backend Backend) Backend { return gated{Backend: backend, passes: turns} }
	return turns
}

// gateCompiles does the same for each compile, and has room for some turns to be given in advance.
func gateCompiles(config *Config) (turns chan struct{}) {
	turns = make(chan struct{}, 16)
	config.Observe = func(backend Backend) Backend { return gated{Backend: backend, compiles: turns} }
	return turns
}

type gated struct {
	Backend
	compiles, passes chan struct{} // nil if there is no waiting
}

func (g gated) Compile(ctx context.Context, bucket bucketing.Shape) (graph, error) {
	awaitTurn(ctx, g.compiles)
	compiled, err := g.Backend.Compile(ctx, bucket)
	return runFunc(func(ctx context.Context, batch decoder.Batch) (decoder.Logits, error) {
		awaitTurn(ctx, g.passes)
		return compiled.Run(ctx, batch)
	}), err
}

func awaitTurn(ctx context.Context, turns chan struct{}) {
	if turns == nil {
		return
	}
	select {
	case <-turns:
	case <-ctx.Done():
	}
}
