package trial

import (
	"cmp"
	"context"
	"net"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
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
	backend := &watchedBackend{clock: cmp.Or(clock, new(loadgen.Clock))}
	config := server.Config(b)
	config.Env = env
	config.Strict = true
	config.Observe = backend.watch
	config.MaxQueue = 1 << 20 // so that a backlog shows as latency, and not as failures
	engine, err := server.New(config)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}

	serving, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() { ended <- engine.Serve(serving, listener) }()
	shutDown := sync.OnceValue(func() error {
		stop()
		return <-ended
	})
	select {
	case <-engine.Warm():
		url := "http://" + listener.Addr().String()
		return &builtinInstance{Server: engine, url: url, backend: backend, shutDown: shutDown}, nil
	case err := <-ended:
		stop()
		return nil, cmp.Or(err, ctx.Err())
	}
}

type builtinInstance struct {
	*server.Server
	url      string
	backend  *watchedBackend
	shutDown func() error
}

func (i *builtinInstance) URL() string  { return i.url }
func (i *builtinInstance) Close() error { return i.shutDown() }

// watchedBackend pauses a clock for the compiles of a backend, and notes how busy they keep the
// machine. Read those figures only after the server has stopped.
type watchedBackend struct {
	server.Backend
	info  device.Info
	clock interface {
		Pause()
		Resume()
	}

	mu sync.Mutex
	// The CPU time is that of the whole process.
	compileTime, compileCPUTime time.Duration
}

func (w *watchedBackend) watch(backend server.Backend) server.Backend {
	w.Backend = backend
	w.info = backend.Info()
	return w
}

// Compile implements [device.Backend].
func (w *watchedBackend) Compile(
	ctx context.Context, bucket bucketing.Shape,
) (device.Graph[decoder.Batch, decoder.Logits], error) {
	w.clock.Pause()
	defer w.clock.Resume()
	started := time.Now()
	cpuBefore := cpuTime()
	graph, err := w.Backend.Compile(ctx, bucket)

	w.mu.Lock()
	defer w.mu.Unlock()
	w.compileTime += time.Since(started)
	w.compileCPUTime += cpuTime() - cpuBefore
	return graph, err
}

// parallelSpeedup is how much sooner a warmup ends than its compiles would one after another. Those
// of a recording run alone, so their CPU time shows how much of the machine each leaves for the others.
func (w *watchedBackend) parallelSpeedup() float64 {
	if w.compileCPUTime == 0 {
		return 1
	}
	coresPerCompile := w.compileCPUTime.Seconds() / w.compileTime.Seconds()
	room := float64(runtime.GOMAXPROCS(0)) / coresPerCompile
	return max(1, min(float64(w.info.Concurrency), room))
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
