package trial

import (
	"context"
	"sync"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/decoder"
	"github.com/bucketwarm/bucketwarm/internal/fit"
	"github.com/bucketwarm/bucketwarm/internal/results"
	"github.com/bucketwarm/bucketwarm/internal/server"
)

type graph = device.Graph[decoder.Batch, decoder.Logits]

type pauser interface {
	Pause()
	Resume()
}

// timings is a backend that times another, and pauses clock for its compiles.
// Read it only after the server has stopped.
type timings struct {
	server.Backend
	info  device.Info
	clock pauser

	mu     sync.Mutex
	graphs []*timedGraph
}

type timedGraph struct {
	graph
	bucket bucketing.Shape
	bytes  int64
	// A warmup is the compile and the first run. The CPU time is that of the whole process.
	warmup, warmupCPU time.Duration
	ran               bool
	stepMillis        []float64
}

func (t *timings) observe(backend server.Backend) server.Backend {
	t.Backend, t.info = backend, backend.Info()
	return t
}

// Compile implements [device.Backend].
func (t *timings) Compile(ctx context.Context, bucket bucketing.Shape) (graph, error) {
	t.clock.Pause()
	defer t.clock.Resume()
	started, cpuBefore := time.Now(), cpuTime()
	compiled, err := t.Backend.Compile(ctx, bucket)
	if err != nil {
		return nil, err
	}
	g := &timedGraph{graph: compiled, bucket: bucket, bytes: compiled.Bytes(), warmup: time.Since(started), warmupCPU: cpuTime() - cpuBefore}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.graphs = append(t.graphs, g)
	return g, nil
}

// Run relies on the engine running one pass at a time.
func (g *timedGraph) Run(ctx context.Context, batch decoder.Batch) (decoder.Logits, error) {
	started := time.Now()
	logits, err := g.graph.Run(ctx, batch)
	switch took := time.Since(started); {
	case err != nil:
	case g.ran:
		g.stepMillis = append(g.stepMillis, results.Millis(took))
	default:
		g.ran, g.warmup, g.warmupCPU = true, g.warmup+took, g.warmupCPU+took
	}
	return logits, err
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func (t *timings) measurements(group fit.Group, blockSize int) []fit.Measurement {
	var all []fit.Measurement
	for _, g := range t.graphs {
		all = append(all, fit.Measurement{Group: group, Shape: g.bucket, BlockSize: blockSize, CompileSeconds: g.warmup.Seconds(), GraphBytes: g.bytes})
		for _, millis := range g.stepMillis {
			all = append(all, fit.Measurement{Group: group, Shape: g.bucket, BlockSize: blockSize, StepMillis: millis})
		}
	}
	return all
}
