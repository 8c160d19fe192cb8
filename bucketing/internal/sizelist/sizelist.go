// Package sizelist has what the rules of engines with one-dimensional buckets share. Such an engine
// takes its buckets as lists of sizes: the requests of a decode, or the tokens of a whole step.
package sizelist

import (
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Base implements the methods of [bucketing.Rules] that are the same on all these engines. An
// engine's rules embed it, and call [Holding] once they know their own list.
type Base struct {
	limits     bucketing.Limits
	ownList    bucketing.Set
	admissible []bucketing.Region
}

// NewBase needs the limits on sequences and on tokens in a step.
func NewBase(limits bucketing.Limits) (Base, error) {
	return Base{limits: limits}, limits.Require("max_num_seqs", "max_num_batched_tokens")
}

// Holding returns b with the engine's own list, and with the sizes that every set must hold in each
// phase. An interval whose Max is below its Min is empty.
func Holding(b Base, ownList bucketing.Set, prefills, decodes bucketing.Interval) Base {
	b.ownList = ownList
	b.admissible = nil
	for phase, sizes := range [...]bucketing.Interval{bucketing.Prefill: prefills, bucketing.Decode: decodes} {
		if sizes.Max >= max(1, sizes.Min) {
			smallest := bucketing.SizeBucket(bucketing.Phase(phase), max(1, sizes.Min))
			largest := bucketing.SizeBucket(bucketing.Phase(phase), sizes.Max)
			b.admissible = append(b.admissible, bucketing.Box(smallest, largest))
		}
	}
	return b
}

// Limits implements [bucketing.Rules].
func (b Base) Limits() bucketing.Limits { return b.limits }

// Default implements [bucketing.Rules].
func (b Base) Default() bucketing.Set { return b.ownList }

// Admissible implements [bucketing.Rules].
func (b Base) Admissible() []bucketing.Region { return b.admissible }

// Lookup implements [bucketing.Rules]. It takes the smallest size that holds the step.
func (Base) Lookup(loaded bucketing.Set) bucketing.Lookup {
	lookup := bucketing.FirstFit(loaded, bucketing.Shape.Compare)
	return func(shape bucketing.Shape) int { return lookup(bucketOf(shape)) }
}

// Fallback implements [bucketing.Rules]. Nothing is compiled for a step that has no bucket.
func (Base) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) { return bucketOf(shape), false }

// CanRun serves [bucketing.Runnable].
func (b Base) CanRun(shape bucketing.Shape) bool {
	if shape.Phase == bucketing.Decode && shape.Batch > b.limits.MaxNumSeqs {
		return false
	}
	return shape.Size() <= b.limits.MaxNumBatchedTokens
}

// bucketOf is the bucket of exactly the size of shape.
func bucketOf(shape bucketing.Shape) bucketing.Shape {
	return bucketing.SizeBucket(shape.Phase, shape.Size())
}

// Buckets is the set of some sizes of one phase.
func Buckets(phase bucketing.Phase, sizes ...int) bucketing.Set {
	buckets := make([]bucketing.Shape, len(sizes))
	for i, size := range sizes {
		buckets[i] = bucketing.SizeBucket(phase, size)
	}
	return bucketing.NewSet(buckets...)
}

// Largest is the largest size of one phase in set, or 0 if it has none.
func Largest(set bucketing.Set, phase bucketing.Phase) int {
	largest := 0
	for _, bucket := range set.Phase(phase) {
		largest = max(largest, bucket.Size())
	}
	return largest
}

// ForPhase describes the list of an engine that has one for each phase. Its sizes are the multiples
// of step up to last, and it must reach required.
func ForPhase(phase bucketing.Phase, step, required, last int) bucketing.SizeList {
	return bucketing.SizeList{
		Step:     step,
		Required: required,
		Last:     last,
		Buckets:  func(size int) bucketing.Set { return Buckets(phase, size) },
		Size: func(shape bucketing.Shape) int {
			if shape.Phase != phase {
				return 0
			}
			return shape.Size()
		},
	}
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

// Rung is a part of a [Ladder]: every Step-th size from First, below the next rung's First.
type Rung struct{ First, Step int }

// Ladder is an engine's formula for its own list, whose sizes are further apart as they grow.
type Ladder []Rung

// UpTo lists the sizes of the ladder that are at most largest.
func (l Ladder) UpTo(largest int) []int {
	var sizes []int
	for i, rung := range l {
		last := largest
		if i+1 < len(l) {
			last = min(largest, l[i+1].First-1)
		}
		for size := rung.First; size <= last; size += rung.Step {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// Verdict is what an engine does with one bucket. Make one with [Keep], [Alter] or [Drop].
type Verdict struct {
	held   bucketing.Set
	fate   bucketing.Fate
	reason string
}

// Keep is the verdict on a bucket that is right. held are the buckets that it stands for.
func Keep(held bucketing.Set) Verdict { return Verdict{held: held} }

// Alter is the verdict on a bucket that the engine holds in another form.
func Alter(held bucketing.Set, reason string) Verdict {
	return Verdict{held: held, fate: bucketing.Altered, reason: reason}
}

// Drop is the verdict on a bucket that the engine leaves out, or must not be given.
func Drop(reason string) Verdict { return Verdict{fate: bucketing.Dropped, reason: reason} }

// Load implements [bucketing.Rules.Load] for an engine that judges each bucket by itself.
func Load(buckets bucketing.Set, judge func(bucketing.Shape) Verdict) (bucketing.Set, []bucketing.Problem) {
	var loaded []bucketing.Shape
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		verdict := judge(bucket)
		loaded = append(loaded, verdict.held...)
		if verdict.fate != "" {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: verdict.fate, Reason: verdict.reason})
		}
	}
	return bucketing.NewSet(loaded...), problems
}
