// Package cuda models the engines that capture CUDA graphs at start-up: vLLM and SGLang.
//
// Their buckets have one dimension each. A decode bucket is (requests, 0 blocks) and a prefill
// bucket is (1, tokens in the whole step). A step without a bucket compiles nothing: it runs
// without a graph, every time.
package cuda

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// lists is what the two engines have in common.
type lists struct {
	limits     bucketing.Limits
	defaults   bucketing.Set
	admissible []bucketing.Region
}

// Limits implements [bucketing.Rules].
func (l *lists) Limits() bucketing.Limits { return l.limits }

// Default implements [bucketing.Rules].
func (l *lists) Default() bucketing.Set { return l.defaults }

// Admissible implements [bucketing.Rules]. Larger steps than these can run, but are long enough
// that the engine's defaults leave them without a graph on purpose.
func (l *lists) Admissible() []bucketing.Region { return l.admissible }

// Fallback implements [bucketing.Rules].
func (*lists) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	return Bucket(shape.Phase, Size(shape)), false
}

// Lookup takes the smallest size that holds the step.
func (*lists) Lookup(loaded bucketing.Set) bucketing.Lookup {
	lookup := bucketing.FirstFit(loaded, bucketing.Shape.Compare)
	return func(shape bucketing.Shape) int { return lookup(Bucket(shape.Phase, Size(shape))) }
}

// Size is the one number that these engines see in a shape: requests in decode, tokens in prefill.
func Size(shape bucketing.Shape) int { return shape.Batch * shape.Query }

// Sizes lists the sizes of the buckets of one phase.
func Sizes(set bucketing.Set, phase bucketing.Phase) []int {
	var sizes []int
	for _, bucket := range set.Phase(phase) {
		sizes = append(sizes, Size(bucket))
	}
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

// Bucket is the bucket of a size.
func Bucket(phase bucketing.Phase, size int) bucketing.Shape {
	if phase == bucketing.Decode {
		return bucketing.DecodeShape(size, 0)
	}
	return bucketing.PrefillShape(1, size, 0)
}

func upTo(phase bucketing.Phase, first, last int) bucketing.Region {
	return bucketing.Box(Bucket(phase, first), Bucket(phase, last))
}

// A rung of a default list is every step-th size from first to last.
type rung struct{ first, last, step int }

// ladder lists the sizes of rungs up to most.
func ladder(most int, rungs ...rung) []int {
	var sizes []int
	for _, r := range rungs {
		for size := r.first; size <= min(r.last, most); size += r.step {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

func problem(bucket bucketing.Shape, fate bucketing.Fate, reason string) bucketing.Problem {
	return bucketing.Problem{Bucket: bucket, Fate: fate, Reason: reason}
}
