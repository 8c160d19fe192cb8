//go:build cgo

package xla

import (
	"fmt"

	"github.com/gomlx/go-xla/pkg/stablehlo"
	"github.com/gomlx/go-xla/pkg/types/dtypes"
	"github.com/gomlx/go-xla/pkg/types/shapes"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// cacheShape is one layer's cache: by block and token, the keys and then the values.
func cacheShape(config model.Config, limits bucketing.Limits) shapes.Shape {
	return shapes.Make(dtypes.Float32, limits.KVBlocks, limits.BlockSize, 2*config.KVWidth())
}

// lower writes the StableHLO program for one bucket. It takes the caches, the weights and the
// feed, and returns the caches and the logits.
func lower(m *model.Model, limits bucketing.Limits, bucket bucketing.Shape) (text []byte, err error) {
	defer func() {
		failure := recover()
		refusal, refused := failure.(buildError)
		switch {
		case refused:
			err = refusal.error
		case failure != nil:
			panic(failure)
		}
	}()
	builder := stablehlo.New("decoder")
	o := &ops{scope: scope{builder.Main()}, Config: m.Config, bucket: bucket, weights: map[*model.Weight]value{}}
	for layer := range m.Layers {
		// Without the alias, every step would copy the whole cache.
		alias := map[string]any{"tf.aliasing_output": int32(layer)}
		cache := must(o.NamedInputWithAttributes(fmt.Sprint("cache", layer), cacheShape(m.Config, limits), alias))
		o.caches = append(o.caches, cache)
	}
	for _, w := range m.Weights() {
		o.weights[w] = must(o.Input(shapes.Make(dtypes.Float32, w.Rows, w.Cols)))
	}
	// The feed of an empty step gives the length of each parameter.
	empty := newFeed(model.NewStep(bucket, nil), limits)
	parameters := o.feed.fields(bucket)
	for i, list := range empty.fields(bucket) {
		*parameters[i] = must(o.Input(shapes.Make(dtypes.Int32, len(*list))))
	}
	logits := model.Forward(o, m, o.feed.tokens, o.feed.positions)
	check(o.Return(append(o.caches, logits)...))
	return builder.Build()
}

// ops implements [model.Ops] by adding to a program.
type ops struct {
	scope
	model.Config
	bucket  bucketing.Shape
	feed    feed[value]
	weights map[*model.Weight]value
	caches  []value
}

func (o *ops) Lookup(table *model.Weight, ids value) value { return take(o.weights[table], ids) }

func (o *ops) Norm(x value, gain *model.Weight) value {
	sizes := dims(x)
	mean := mul(o.sum(mul(x, x), 1), o.fill(1/float32(sizes[1]), sizes[:1]))
	scale := must(stablehlo.Rsqrt(add(mean, o.fill(o.NormEpsilon, sizes[:1]))))
	return mul(mul(x, spread(scale, sizes, 0)), spread(o.weights[gain], sizes, 0, 1))
}

func (o *ops) Linear(x value, w *model.Weight) value { return dot(x, 1, nil, o.weights[w], 1, nil) }

func (*ops) Add(a, b value) value { return add(a, b) }

func (*ops) Gate(gate, x value) value { return mul(mul(gate, must(stablehlo.Logistic(gate))), x) }

func (o *ops) Rotate(x, rotations value) value {
	rows, width := dims(x)[0], dims(x)[1]
	pairs := o.HeadWidth / 2
	heads := reshape(x, rows, width/o.HeadWidth, o.HeadWidth)
	a := cut(heads, 2, 0, pairs)
	b := cut(heads, 2, pairs, 2*pairs)
	cos := spread(cut(rotations, 1, 0, pairs), dims(a), 0, 2)
	sin := spread(cut(rotations, 1, pairs, 2*pairs), dims(a), 0, 2)
	turned := concat(2, sub(mul(a, cos), mul(b, sin)), add(mul(b, cos), mul(a, sin)))
	return reshape(turned, rows, width)
}

func (o *ops) Last(x value) value {
	if o.bucket.Query == 1 {
		return x
	}
	return take(x, o.feed.last)
}
