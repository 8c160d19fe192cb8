// Package sizelist has what the rules of engines with one-dimensional buckets share. A decode bucket
// is (requests, 0 blocks) and a prefill bucket is (1, tokens in the whole step).
package sizelist

import (
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Bucket is the bucket of exactly the size of shape.
func Bucket(shape bucketing.Shape) bucketing.Shape {
	return bucketing.SizeBucket(shape.Phase, shape.Size())
}

// Lookup takes the smallest size that holds the step.
func Lookup(loaded bucketing.Set) bucketing.Lookup {
	lookup := bucketing.FirstFit(loaded, bucketing.Shape.Compare)
	return func(shape bucketing.Shape) int { return lookup(Bucket(shape)) }
}

// WithinLimits reports whether a step keeps to the limits on tokens and on sequences.
func WithinLimits(limits bucketing.Limits, shape bucketing.Shape) bool {
	if shape.Phase == bucketing.Decode && shape.Batch > limits.MaxNumSeqs {
		return false
	}
	return shape.Size() <= limits.MaxNumBatchedTokens
}

// Between is the region of the sizes from first to last.
func Between(phase bucketing.Phase, first, last int) bucketing.Region {
	return bucketing.Box(bucketing.SizeBucket(phase, first), bucketing.SizeBucket(phase, last))
}

// Largest is the largest shape of a phase in regions, or the zero Shape if there is none.
func Largest(regions []bucketing.Region, phase bucketing.Phase) bucketing.Shape {
	var largest bucketing.Shape
	for _, region := range regions {
		if region.Phase == phase && region.Largest().Size() > largest.Size() {
			largest = region.Largest()
		}
	}
	return largest
}

// Stretch is every Step-th size from First to Last.
type Stretch struct{ First, Last, Step int }

// Sizes lists the sizes of stretches, up to most.
func Sizes(most int, stretches []Stretch) []int {
	var sizes []int
	for _, stretch := range stretches {
		for size := stretch.First; size <= min(stretch.Last, most); size += stretch.Step {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// Flag is a flag followed by its sizes, or nothing if there are none.
func Flag(name string, sizes []int) []string {
	if len(sizes) == 0 {
		return nil
	}
	args := []string{name}
	for _, size := range sizes {
		args = append(args, strconv.Itoa(size))
	}
	return args
}
