package bucketing

import (
	"math"
	"sort"
)

// Cost prices a forward pass. The price is positive and never falls as a shape grows.
type Cost interface {
	StepMillis(Shape) float64
}

// Feature is a quantity of a shape that time or memory grows with.
type Feature uint8

// The features. Context is counted in tokens, so that a model holds for any block size.
const (
	Fixed     Feature = iota // 1
	Sequences                // batch
	Tokens                   // batch × query
	Context                  // cached tokens that the whole batch reads
	Attention                // query-key pairs: batch × query × (query + context) in prefill, Context in decode
)

// Of is the value of f for a shape whose blocks hold blockSize tokens.
func (f Feature) Of(shape Shape, blockSize int) float64 {
	batch := float64(shape.Batch)
	query := float64(shape.Query)
	cached := float64(shape.Blocks * blockSize)
	switch {
	case f == Fixed:
		return 1
	case f == Sequences:
		return batch
	case f == Tokens:
		return batch * query
	case shape.Phase == Decode:
		return cached // its blocks are those of the whole batch, and each is read by one query
	case f == Context:
		return batch * cached
	}
	return batch * query * (query + cached)
}

// Term adds Rate for each unit by which Feature exceeds Above. Neither number is negative.
type Term struct {
	Feature Feature
	Above   float64
	Rate    float64
}

// Formula is a sum of terms for each phase, so it never falls as a shape grows.
type Formula struct{ Prefill, Decode []Term }

// Known reports whether f has terms for both phases.
func (f Formula) Known() bool { return len(f.Prefill) > 0 && len(f.Decode) > 0 }

// Terms returns the terms of one phase.
func (f Formula) Terms(phase Phase) []Term {
	if phase == Decode {
		return f.Decode
	}
	return f.Prefill
}

// At evaluates f on a shape whose blocks hold blockSize tokens.
func (f Formula) At(shape Shape, blockSize int) float64 {
	var sum float64
	for _, term := range f.Terms(shape.Phase) {
		excess := term.Feature.Of(shape, blockSize) - term.Above
		if excess > 0 {
			sum += term.Rate * excess
		}
	}
	return sum
}

// CostModel is what a cost file holds: step time and, where they were measured, the time and
// memory that a graph takes.
type CostModel struct {
	// Name says what the model describes and where its figures came from.
	Name string
	// BlockSize is that of the shapes to be priced. Set it from the limits in force.
	BlockSize int
	Step      Formula // milliseconds
	Compile   Formula // seconds to compile a bucket and run it once; may be unknown
	Memory    Formula // bytes that a graph keeps; may be unknown
	// Measured has the step times that were taken at some buckets, in [Shape.Compare] order. No
	// bucket should be slower than one that it fits in. They override Step, so a cliff between two
	// buckets survives that no smooth formula could follow.
	Measured []Measurement
	// Assumed means that Step is a guess wherever Measured does not pin it down. A set must then be
	// safe by every cost of [CostModel.Family], and not by Step alone.
	Assumed bool
}

// Measurement is the time of one pass in a bucket.
type Measurement struct {
	Bucket Shape
	Millis float64
}

// ReferenceCost is a roofline estimate for a model of 8B parameters. It is not a measurement, and
// has no compile time or memory.
func ReferenceCost(blockSize int) *CostModel {
	return &CostModel{
		Name:      "reference (a roofline estimate for an 8B model, not a measurement)",
		BlockSize: blockSize,
		Step: Formula{
			Prefill: []Term{
				{Feature: Fixed, Rate: 4},
				{Feature: Tokens, Rate: 0.053},
				{Feature: Attention, Rate: 2.6e-6},
			},
			Decode: []Term{
				{Feature: Fixed, Rate: 8},
				{Feature: Sequences, Rate: 0.02},
				{Feature: Context, Rate: 0.0084 / 128},
			},
		},
	}
}

// StepMillis implements [Cost]. It is the value of Step, kept within the [CostModel.Bounds] of shape.
// All three never fall as a shape grows, so neither does the result.
func (m *CostModel) StepMillis(shape Shape) float64 {
	millis := m.Step.At(shape, m.BlockSize)
	if len(m.Measured) == 0 {
		return millis
	}
	least, most := m.Bounds(shape)
	return max(least, min(millis, most))
}

// Bounds says what the measurements alone tell of a shape's time. It is at least that of any
// measured bucket that fits in it, and at most that of any that it fits in. Where there is none,
// the bound is 0 or +Inf. At a measured bucket the two are equal.
func (m *CostModel) Bounds(shape Shape) (least, most float64) {
	// Measured is sorted, so the buckets that fit in shape end where those that it fits in begin.
	split := sort.Search(len(m.Measured), func(i int) bool { return m.Measured[i].Bucket.Compare(shape) >= 0 })

	most = math.Inf(1)
	for i := split; i < len(m.Measured) && m.Measured[i].Bucket.Phase == shape.Phase; i++ {
		larger := &m.Measured[i]
		if larger.Millis < most && shape.Fits(larger.Bucket) {
			most = larger.Millis
		}
	}
	for i := min(split, len(m.Measured)-1); i >= 0 && m.Measured[i].Bucket.Phase >= shape.Phase; i-- {
		smaller := &m.Measured[i]
		if smaller.Millis > least && smaller.Bucket.Fits(shape) {
			least = smaller.Millis
		}
	}
	return least, most
}

// CompileSeconds is the time to warm buckets one after another, or 0 if it is unknown.
func (m *CostModel) CompileSeconds(buckets ...Shape) float64 { return m.total(m.Compile, buckets) }

// MemoryBytes is the memory that the graphs of buckets keep, or 0 if it is unknown.
func (m *CostModel) MemoryBytes(buckets ...Shape) float64 { return m.total(m.Memory, buckets) }

func (m *CostModel) total(f Formula, buckets []Shape) float64 {
	var sum float64
	for _, bucket := range buckets {
		sum += f.At(bucket, m.BlockSize)
	}
	return sum
}
