package trial

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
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

// probe times the far corners of the default set. Traffic keeps to a small part of the shapes, but a
// safe plan covers them all, and a fit to that part alone misjudges the rest many times over.
func (t *timings) probe(ctx context.Context, rules bucketing.Rules) error {
	const runs = 4
	for _, bucket := range corners(rules.Default()) {
		g, err := t.Compile(ctx, bucket)
		if err == nil {
			for i := 0; i < runs && err == nil; i++ {
				_, err = g.Run(ctx, decoder.Fill(bucket, rules.Limits()))
			}
			err = errors.Join(err, g.Free())
		}
		if err != nil && !errors.Is(err, device.ErrOutOfMemory) {
			return fmt.Errorf("time %v: %w", bucket, err)
		}
	}
	return nil
}

// corners are, for each phase, the middle bucket, the widest of the first row, and both ends of the last.
func corners(set bucketing.Set) bucketing.Set {
	var picked []bucketing.Shape
	for _, phase := range []bucketing.Set{set.Phase(bucketing.Prefill), set.Phase(bucketing.Decode)} {
		first, last := phase[0], phase[len(phase)-1]
		picked = append(picked, phase[len(phase)/2], last)
		for i, bucket := range phase[:len(phase)-1] {
			next := phase[i+1]
			if sameRow(bucket, first) && !sameRow(next, first) {
				picked = append(picked, bucket)
			}
			if !sameRow(bucket, last) && sameRow(next, last) {
				picked = append(picked, next)
			}
		}
	}
	return bucketing.NewSet(picked...)
}

func sameRow(a, b bucketing.Shape) bool { return a.Batch == b.Batch && a.Query == b.Query }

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
