// Package vllm models the CUDA graphs of vLLM.
package vllm

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
)

// Name is the engine's name in files and flags.
const Name = "vllm"

// Rules implements [bucketing.Rules] for vLLM in its default mode, FULL_AND_PIECEWISE.
//
// vLLM has one list of token counts. It captures a piecewise graph for each, which is a prefill
// bucket here, and a full graph for each that a decode step can have, which is a decode bucket.
// So a loaded set counts the graphs that are really captured.
type Rules struct {
	limits     bucketing.Limits
	defaults   bucketing.Set
	admissible []bucketing.Region
	width      int // tokens that a request has in a decode step
	multiple   int // of every size
}

// New needs the limits on sequences and on tokens in a step.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	if err := limits.Require("max_num_seqs", "max_num_batched_tokens"); err != nil {
		return nil, err
	}
	v := &Rules{limits: limits, width: 1 + limits.SpeculativeTokens}
	v.multiple = max(v.width, limits.SizeMultiple)
	tokens := limits.MaxNumBatchedTokens
	if v.multiple%v.width != 0 || v.multiple%max(1, limits.SizeMultiple) != 0 || v.multiple > tokens {
		return nil, fmt.Errorf("vLLM has no sizes up to %d that suit both %d tokens a request and multiples of %d", tokens, v.width, max(1, limits.SizeMultiple))
	}

	largest := min(cmp.Or(limits.MaxCaptureSize, min(2*limits.MaxNumSeqs*v.width, 512)), tokens)
	sizes := sizelist.Sizes(largest, []sizelist.Stretch{
		{First: 1, Last: 2, Step: 1}, {First: 4, Last: 4, Step: 1}, {First: 8, Last: 248, Step: 8}, {First: 256, Last: math.MaxInt, Step: 16},
	})
	if largest == tokens {
		sizes = append(sizes, tokens)
	}
	largest = slices.Max(sizes)
	for _, size := range sizes {
		if rounded := bucketing.RoundUp(size, v.width); rounded <= largest && rounded%v.multiple == 0 {
			v.defaults = append(v.defaults, v.Buckets(rounded)...)
		}
	}
	v.defaults = bucketing.NewSet(v.defaults...)
	if defaults.OwnList != nil {
		v.defaults = defaults.OwnList
	}

	widest := min(limits.MaxNumSeqs*v.width, tokens) / v.multiple * v.multiple
	v.admissible = []bucketing.Region{sizelist.Between(bucketing.Prefill, 1, max(largest/v.multiple*v.multiple, widest, v.multiple))}
	if widest > 0 {
		v.admissible = append(v.admissible, sizelist.Between(bucketing.Decode, 1, widest/v.width))
	}
	return v, nil
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Multiple is what every size must be a multiple of.
func (v *Rules) Multiple() int { return v.multiple }

// Tokens is the size in vLLM's list that a shape needs.
func (v *Rules) Tokens(shape bucketing.Shape) int {
	if shape.Phase == bucketing.Decode {
		return shape.Batch * v.width
	}
	return shape.Size()
}

// Buckets are the graphs that vLLM captures for one size of its list.
func (v *Rules) Buckets(size int) bucketing.Set {
	set := bucketing.Set{bucketing.SizeBucket(bucketing.Prefill, size)}
	if requests := size / v.width; requests <= v.limits.MaxNumSeqs {
		set = append(set, bucketing.SizeBucket(bucketing.Decode, requests))
	}
	return set
}

// Load implements [bucketing.Rules].
func (v *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	var loaded bucketing.Set
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		size := bucketing.RoundUp(v.Tokens(bucket), v.width)
		switch {
		case size > v.limits.MaxNumBatchedTokens:
			problems = append(problems, problem(bucket, bucketing.Dropped,
				fmt.Sprintf("its %d tokens exceed max_num_batched_tokens %d", size, v.limits.MaxNumBatchedTokens)))
			continue
		case size%v.multiple != 0:
			problems = append(problems, problem(bucket, bucketing.Dropped, fmt.Sprintf("sequence parallelism needs a multiple of %d", v.multiple)))
			continue
		case size != v.Tokens(bucket):
			problems = append(problems, problem(bucket, bucketing.Altered,
				fmt.Sprintf("speculative decoding rounds it up to %d, a multiple of %d", size, v.width)))
		case bucket.Phase == bucketing.Decode && bucket.Batch > v.limits.MaxNumSeqs:
			problems = append(problems, problem(bucket, bucketing.Altered,
				fmt.Sprintf("it is above max_num_seqs %d, so it gets a PIECEWISE graph and no FULL one", v.limits.MaxNumSeqs)))
		}
		loaded = append(loaded, v.Buckets(size)...)
	}
	return bucketing.NewSet(loaded...), problems
}

// Args are the arguments that make vLLM capture buckets. They go last, so that the list cannot
// swallow a positional argument.
func (v *Rules) Args(buckets bucketing.Set) []string {
	loaded, _ := v.Load(buckets)
	return sizelist.Flag("--cudagraph-capture-sizes", loaded.Sizes(bucketing.Prefill))
}

// Limits implements [bucketing.Rules].
func (v *Rules) Limits() bucketing.Limits { return v.limits }

// Default implements [bucketing.Rules].
func (v *Rules) Default() bucketing.Set { return v.defaults }

// Admissible implements [bucketing.Rules]. Larger steps than these can run, but are long enough
// that the engine's defaults leave them without a graph on purpose.
func (v *Rules) Admissible() []bucketing.Region { return v.admissible }

// Fallback implements [bucketing.Rules]. A step without a bucket runs without a graph.
func (*Rules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	return sizelist.Bucket(shape), false
}

// CanRun serves [bucketing.Runnable].
func (v *Rules) CanRun(shape bucketing.Shape) bool { return sizelist.WithinLimits(v.limits, shape) }

func problem(bucket bucketing.Shape, fate bucketing.Fate, reason string) bucketing.Problem {
	return bucketing.Problem{Bucket: bucket, Fate: fate, Reason: reason}
}

// Lookup implements [bucketing.Rules].
func (*Rules) Lookup(loaded bucketing.Set) bucketing.Lookup { return sizelist.Lookup(loaded) }

// SizeLists cuts vLLM's one list at the widest decode, which it must hold. Below that a size costs
// two graphs, and above it one.
func (v *Rules) SizeLists() []bucketing.SizeList {
	widest := v.Tokens(sizelist.Largest(v.admissible, bucketing.Decode))
	longest := v.Tokens(sizelist.Largest(v.admissible, bucketing.Prefill))
	return []bucketing.SizeList{
		{Last: widest, Step: v.multiple, Required: widest, Size: v.Tokens, Buckets: v.Buckets},
		{
			After: widest, Last: v.limits.MaxNumBatchedTokens, Step: v.multiple, Required: longest,
			Size: v.Tokens, Buckets: v.Buckets,
		},
	}
}
