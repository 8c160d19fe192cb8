//go:build cgo

package xla

import (
	"slices"

	"github.com/gomlx/go-xla/pkg/stablehlo"
	"github.com/gomlx/go-xla/pkg/types"
	"github.com/gomlx/go-xla/pkg/types/dtypes"
	"github.com/gomlx/go-xla/pkg/types/shapes"
)

// This file lets StableHLO be written as expressions. An operation that the builder refuses
// panics with a buildError, which [lower] recovers.

type (
	value    = *stablehlo.Value
	binaryOp = func(a, b value) (value, error)
)

type buildError struct{ error }

func check(err error) {
	if err != nil {
		panic(buildError{err})
	}
}

func must[T any](result T, err error) T {
	check(err)
	return result
}

func dims(x value) []int { return slices.Clone(x.Shape().Dimensions) }

// span lists the axes from first up to end.
func span(first, end int) (axes []int) {
	for axis := first; axis < end; axis++ {
		axes = append(axes, axis)
	}
	return axes
}

func add(a, b value) value { return must(stablehlo.Add(a, b)) }
func sub(a, b value) value { return must(stablehlo.Subtract(a, b)) }
func mul(a, b value) value { return must(stablehlo.Multiply(a, b)) }
func div(a, b value) value { return must(stablehlo.Divide(a, b)) }
func exp(x value) value    { return must(stablehlo.Exponential(x)) }

func compare(a value, direction types.ComparisonDirection, b value) value {
	return must(stablehlo.Compare(a, b, direction, types.CompareSigned))
}

func reshape(x value, sizes ...int) value {
	return must(stablehlo.Reshape(x, shapes.Make(x.Shape().DType, sizes...)))
}

func concat(axis int, parts ...value) value { return must(stablehlo.Concatenate(axis, parts...)) }

func transpose(x value, order ...int) value { return must(stablehlo.Transpose(x, order...)) }

// spread repeats x to fill sizes, where its own axes become the given ones.
func spread(x value, sizes []int, axes ...int) value {
	return must(stablehlo.BroadcastInDim(x, shapes.Make(x.Shape().DType, sizes...), axes))
}

// cut keeps the part of one axis from first up to end.
func cut(x value, axis, first, end int) value {
	starts := make([]int, x.Shape().Rank())
	starts[axis] = first
	limits := dims(x)
	limits[axis] = end
	return must(stablehlo.Slice(x, starts, limits, nil))
}

// take picks from the first axis of x by a flat list of ids, which XLA clamps to its range.
func take(x, ids value) value {
	sliceSizes := dims(x)
	sliceSizes[0] = 1
	return must(stablehlo.Gather(x, reshape(ids, dims(ids)[0], 1),
		1,                        // the axis that holds an id
		span(1, len(sliceSizes)), // the axes of the result that come from a slice
		[]int{0},                 // the axis of a slice that is dropped
		nil, nil,                 // there are no batch axes
		[]int{0}, // what an id indexes
		sliceSizes,
		false)) // the ids are not sorted
}

// dot contracts one axis of a with one of b. The result has the batch axes, then the rest of a,
// then the rest of b. It asks for full precision, which a GPU would otherwise trade for speed.
func dot(a value, aAxis int, aBatch []int, b value, bAxis int, bBatch []int) value {
	const full = types.DotGeneralPrecisionHighest
	return must(stablehlo.DotGeneral(a, []int{aAxis}, aBatch, b, []int{bAxis}, bBatch).Precision(full, full).Done())
}

// scope is a function or loop body, for the operations that must be told where they belong.
type scope struct{ *stablehlo.Function }

func (s scope) integer(n int) value { return must(s.ConstantFromScalar(int32(n))) }

func (s scope) fill(constant float32, sizes []int) value {
	return spread(must(s.ConstantFromScalar(constant)), sizes)
}

// iota has the given sizes, and counts from zero along one axis.
func (s scope) iota(sizes []int, axis int) value {
	return must(s.Iota(shapes.Make(dtypes.Int32, sizes...), axis))
}

// combiner makes op into the body of a reduction or a scatter.
func (s scope) combiner(op binaryOp) *stablehlo.Function {
	body := s.Closure()
	scalar := shapes.Make(dtypes.Float32)
	left := must(body.Input(scalar))
	right := must(body.Input(scalar))
	check(body.Return(must(op(left, right))))
	return body
}

// masked is a score that softmax ignores. It is finite, so that a row of nothing else gives no NaN.
const masked = -1e30

func (s scope) mask(keep, scores value) value {
	return must(stablehlo.Select(keep, scores, s.fill(masked, dims(scores))))
}

func (s scope) max(x value, axis int) value { return s.reduce(x, axis, masked, stablehlo.Maximum) }
func (s scope) sum(x value, axis int) value { return s.reduce(x, axis, 0, stablehlo.Add) }

func (s scope) reduce(x value, axis int, initial float32, op binaryOp) value {
	return must(stablehlo.Reduce(x, must(s.ConstantFromScalar(initial)), s.combiner(op), axis))
}

// loop replaces state with the result of step, for each offset from 0 up to end by stride.
func (s scope) loop(end, stride int, state value, step func(body scope, offset, state value) value) value {
	zero := s.integer(0)

	// The condition and the body both take the offset and the state.
	condition := scope{s.Closure()}
	offset := must(condition.Input(zero.Shape()))
	must(condition.Input(state.Shape()))
	check(condition.Return(compare(offset, types.CompareLT, condition.integer(end))))

	body := scope{s.Closure()}
	offset = must(body.Input(zero.Shape()))
	current := must(body.Input(state.Shape()))
	check(body.Return(add(offset, body.integer(stride)), step(body, offset, current)))

	offsetAndState := must(stablehlo.While(condition.Function, body.Function, zero, state))
	return offsetAndState[1]
}

// outer brings a value of the enclosing function into a loop body.
func (s scope) outer(x value) value { return must(s.UseParentValue(x)) }
