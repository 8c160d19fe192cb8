// Package decoder runs the built-in engine's model, a Llama-style decoder with a paged KV cache,
// as one graph for each bucket.
//
// [Open] gives a [Backend] for the graph cache. It checks each [Batch], pads it up to the bucket, and
// hands it to one of two executors: package cpu computes in pure Go, and package xla compiles with a
// PJRT plugin. Both run the one forward pass that package model defines.
package decoder

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/cpu"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/xla"
)

// Devices lists the names of the backends, the default first.
func Devices() []string { return []string{cpu.Name, xla.Name} }

// Options say what to open.
type Options struct {
	// Device is one of [Devices]. Empty means the default.
	Device string
	// Plugin is the path of the PJRT plugin that xla needs.
	Plugin string
	// Model is a Hugging Face folder. Empty means the built-in model.
	Model string
	// Limits must give the block size, the KV blocks and the longest sequence.
	Limits bucketing.Limits
	// MemoryLimit is the bytes that the weights, the cache and one step may take together.
	// Zero means all that the device has.
	MemoryLimit int64
	// VisibleGPUs is the value of CUDA_VISIBLE_DEVICES, or nil if that is not set. It tells whose
	// memory to report under a CUDA plugin.
	VisibleGPUs *string
}

// executor is a backend on padded steps. Its result has a row of logits for each of the bucket's
// sequences.
type executor interface {
	device.Backend[*model.Step, []float32]
	Close() error
}

// Backend implements [device.Backend]. Its graphs share one KV cache, so they run one at a time.
type Backend struct {
	executor executor
	config   model.Config
	limits   bucketing.Limits
	// spareBytes is what the weights and the cache leave for a step.
	spareBytes int64
	running    sync.Mutex
}

// Open loads a model onto a device and allocates its KV cache. If they do not fit, the error
// wraps [device.ErrOutOfMemory].
func Open(options Options) (*Backend, error) {
	limits := options.Limits
	if err := limits.Require("max_model_len", "block_size", "kv_blocks"); err != nil {
		return nil, err
	}
	target, err := findTarget(options)
	if err != nil {
		return nil, err
	}
	m, err := model.New(options.Model)
	if err != nil {
		return nil, err
	}
	spare, err := spareBytes(describe(m, limits), limits.KVBlocks, capacity(options.MemoryLimit, target.onHost))
	if err != nil {
		return nil, err
	}
	if err := m.Load(limits.MaxModelLen); err != nil {
		return nil, err
	}
	opened, err := target.open(m)
	if err != nil {
		return nil, err
	}
	return &Backend{executor: opened, config: m.Config, limits: limits, spareBytes: spare}, nil
}

// target is a device that a model can be loaded onto.
type target struct {
	// onHost means that the device computes in the host's memory.
	onHost bool
	open   func(*model.Model) (executor, error)
}

func findTarget(options Options) (target, error) {
	switch options.Device {
	case "", cpu.Name:
		open := func(m *model.Model) (executor, error) { return cpu.New(m, options.Limits), nil }
		return target{onHost: true, open: open}, nil
	case xla.Name:
		plugin, err := xla.LoadPlugin(options.Plugin)
		if err != nil {
			return target{}, err
		}
		open := func(m *model.Model) (executor, error) { return plugin.Open(m, options.Limits, options.VisibleGPUs) }
		return target{onHost: plugin.OnHost(), open: open}, nil
	}
	return target{}, fmt.Errorf("unknown device %q: want %s", options.Device, strings.Join(Devices(), " or "))
}

// Compile implements [device.Backend].
func (b *Backend) Compile(ctx context.Context, bucket bucketing.Shape) (device.Graph[Batch, Logits], error) {
	if err := errors.Join(ctx.Err(), bucket.Validate()); err != nil {
		return nil, err
	}
	if bucket.Phase == bucketing.Decode && bucket.Blocks == 0 {
		return nil, fmt.Errorf("bucket %v has no blocks, so no decode fits it", bucket)
	}
	if err := b.checkRoom(bucket, b.config.ActivationBytes(bucket)); err != nil {
		return nil, err
	}
	compiled, err := b.executor.Compile(ctx, bucket)
	if err != nil {
		return nil, err
	}
	if err := b.checkRoom(bucket, compiled.Bytes()); err != nil {
		return nil, errors.Join(err, compiled.Free())
	}
	return &graph{compiled: compiled, backend: b, bucket: bucket}, nil
}

// Memory is that of the GPU under a CUDA plugin, and otherwise unknown.
func (b *Backend) Memory() device.Memory { return b.executor.Memory() }

// Info implements [device.Backend].
func (b *Backend) Info() device.Info { return b.executor.Info() }

// Close waits for the step in progress, and frees the weights and the cache. Free the graphs first.
func (b *Backend) Close() error {
	b.running.Lock()
	defer b.running.Unlock()
	return b.executor.Close()
}

// graph checks and pads a batch for the executor's graph, and takes the padding off the result.
type graph struct {
	compiled device.Graph[*model.Step, []float32]
	backend  *Backend
	bucket   bucketing.Shape
}

func (g *graph) Run(ctx context.Context, batch Batch) (Logits, error) {
	b := g.backend
	if err := errors.Join(ctx.Err(), batch.validate(g.bucket, b.limits, b.config.Vocab)); err != nil {
		return nil, err
	}
	b.running.Lock()
	defer b.running.Unlock()
	logits, err := g.compiled.Run(ctx, model.NewStep(g.bucket, batch))
	if err != nil {
		return nil, err
	}
	unpadded := logits[:len(batch)*b.config.Vocab]
	return slices.Collect(slices.Chunk(unpadded, b.config.Vocab)), nil
}

func (g *graph) Bytes() int64 { return g.compiled.Bytes() }

func (g *graph) Free() error {
	g.backend.running.Lock()
	defer g.backend.running.Unlock()
	return g.compiled.Free()
}
