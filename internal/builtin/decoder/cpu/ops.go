package cpu

import (
	"math"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

type matrix = blas32.General

func asMatrix(rows, cols int, data []float32) matrix {
	return matrix{Rows: rows, Cols: cols, Stride: cols, Data: data}
}

func newMatrix(rows, cols int) matrix { return asMatrix(rows, cols, make([]float32, rows*cols)) }

func row(m matrix, i int) []float32 { return m.Data[i*m.Cols:][:m.Cols] }

// column holds tokens or positions. Both are below 2^24, so a float32 holds them exactly.
func column(ids []int32) matrix {
	m := newMatrix(len(ids), 1)
	for i, id := range ids {
		m.Data[i] = float32(id)
	}
	return m
}

// ops implements [model.Ops] by computing each result at once.
type ops struct {
	*Backend
	step *model.Step
}

func (ops) Lookup(table *model.Weight, ids matrix) matrix {
	out := newMatrix(ids.Rows, table.Cols)
	for i, id := range ids.Data {
		copy(row(out, i), table.Values[max(int(id), 0)*table.Cols:])
	}
	return out
}

func (o ops) Norm(x matrix, gain *model.Weight) matrix {
	out := newMatrix(x.Rows, x.Cols)
	for i := range x.Rows {
		from, to := row(x, i), row(out, i)
		var squares float32
		for _, v := range from {
			squares += v * v
		}
		scale := float32(1 / math.Sqrt(float64(squares/float32(x.Cols)+o.model.NormEpsilon)))
		for j, v := range from {
			to[j] = v * scale * gain.Values[j]
		}
	}
	return out
}

func (ops) Linear(x matrix, w *model.Weight) matrix {
	out := newMatrix(x.Rows, w.Rows)
	blas32.Gemm(blas.NoTrans, blas.Trans, 1, x, asMatrix(w.Rows, w.Cols, w.Values), 1, out)
	return out
}

func (ops) Add(a, b matrix) matrix {
	out := newMatrix(a.Rows, a.Cols)
	for i, v := range a.Data {
		out.Data[i] = v + b.Data[i]
	}
	return out
}

func (ops) Gate(gate, x matrix) matrix {
	out := newMatrix(x.Rows, x.Cols)
	for i, g := range gate.Data {
		out.Data[i] = x.Data[i] * g / (1 + exp(-g))
	}
	return out
}

func (ops) Rotate(x, rotations matrix) matrix {
	out := newMatrix(x.Rows, x.Cols)
	pairs := rotations.Cols / 2
	for i := range x.Rows {
		from, to := row(x, i), row(out, i)
		cosines, sines := row(rotations, i)[:pairs], row(rotations, i)[pairs:]
		for head := 0; head < x.Cols; head += 2 * pairs {
			for j, cos := range cosines {
				a, b := from[head+j], from[head+pairs+j]
				to[head+j] = a*cos - b*sines[j]
				to[head+pairs+j] = b*cos + a*sines[j]
			}
		}
	}
	return out
}

func (o ops) Last(x matrix) matrix {
	out := newMatrix(len(o.step.Last), x.Cols)
	for i, last := range o.step.Last {
		copy(row(out, i), row(x, int(last)))
	}
	return out
}

// exp is e^x to about six digits, at a fraction of the cost of [math.Exp]. It saturates near the
// ends of the float32 range.
func exp(x float32) float32 {
	const (
		limit        = 80
		exponentBias = 127 // of a float32
		fractionBits = 23
	)
	if x < -limit {
		return 0
	}
	if x > limit {
		x = limit
	}
	// e^x = 2^n * e^r for a whole n and |r| <= ln(2)/2, where a short Taylor series is enough.
	biased := int32(x*math.Log2E + (exponentBias + 0.5))
	r := x - float32(biased-exponentBias)*math.Ln2
	series := 1 + r + r*r*(1.0/2+r*(1.0/6)+r*r*(1.0/24+r*(1.0/120)+r*r*(1.0/720)))
	return series * math.Float32frombits(uint32(biased)<<fractionBits)
}
