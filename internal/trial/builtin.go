package trial

import (
	"cmp"
	"context"
	"net"
	"sync"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
)

// Builtin is the built-in engine, served in this process on a free loopback port.
type Builtin server.Config

// Start implements [Engine].
func (b Builtin) Start(ctx context.Context, environ []string, clock *loadgen.Clock) (Instance, error) {
	env, err := configfiles.ParseEnv(environ)
	if err != nil {
		return nil, err
	}
	timed := &timings{clock: cmp.Or(clock, new(loadgen.Clock))}
	b.Env, b.Strict, b.Observe, b.MaxQueue = env, true, timed.observe, 1<<20 // a backlog is latency, not failure
	s, err := server.New(server.Config(b))
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	serving, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() { ended <- s.Serve(serving, listener) }()
	select {
	case <-s.Warm():
		return &local{s, "http://" + listener.Addr().String(), timed, sync.OnceValue(func() error {
			stop()
			return <-ended
		})}, nil
	case err := <-ended:
		stop()
		return nil, cmp.Or(err, ctx.Err())
	}
}

type local struct {
	*server.Server
	url     string
	timings *timings
	close   func() error
}

func (l *local) URL() string  { return l.url }
func (l *local) Close() error { return l.close() }

// timingsOf is nil for a wrapped engine.
func timingsOf(r *run) *timings {
	if l, ok := r.Instance.(*local); ok {
		return l.timings
	}
	return nil
}
