// Package cpu runs the decoder in pure Go.
//
// It calls its own kernels and no tensor interpreter, because attention can then read the paged
// cache in place and stop at the causal edge, where an interpreter builds every score of the
// padded bucket. Padding rows still go through all the other operations.
package cpu

import (
	"context"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// Name is the backend's name in flags.
const Name = "cpu"

// Backend holds a model and its KV cache. Its graphs must not run concurrently.
type Backend struct {
	model  *model.Model
	caches []cache // by layer
}

// New returns a backend for a loaded model, with an empty cache.
func New(m *model.Model, limits bucketing.Limits) *Backend {
	b := &Backend{model: m}
	for range m.Layers {
		b.caches = append(b.caches, newCache(m.Config, limits))
	}
	return b
}

// Compile has nothing to prepare: the kernels take any shape.
func (b *Backend) Compile(context.Context, bucketing.Shape) (device.Graph[*model.Step, []float32], error) {
	return device.RunFunc[*model.Step, []float32](b.run), nil
}

func (b *Backend) run(_ context.Context, step *model.Step) ([]float32, error) {
	return model.Forward(ops{b, step}, b.model, column(step.Tokens), column(step.Positions)).Data, nil
}

// Memory is unknown.
func (*Backend) Memory() device.Memory { return device.Memory{} }

// Info implements [device.Backend].
func (*Backend) Info() device.Info { return device.Info{Name: Name, Interprets: true} }

// Close leaves everything to the garbage collector.
func (*Backend) Close() error { return nil }
