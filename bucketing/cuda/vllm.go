package cuda

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// VLLMName is the engine's name in files and flags.
const VLLMName = "vllm"

// VLLM implements [bucketing.Rules] for vLLM in its default mode, FULL_AND_PIECEWISE.
//
// vLLM has one list of token counts. It captures a piecewise graph for each, which is a prefill
// bucket here, and a full graph for each that a decode step can have, which is a decode bucket.
// So a loaded set counts the graphs that are really captured.
type VLLM struct {
	lists
	width    int // tokens that a request has in a decode step
	multiple int // of every size
}

// NewVLLM needs the limits on sequences and on tokens in a step.
func NewVLLM(limits bucketing.Limits) (*VLLM, error) {
	if err := limits.Require("max_num_seqs", "max_num_batched_tokens"); err != nil {
		return nil, err
	}
	v := &VLLM{lists: lists{limits: limits}, width: 1 + limits.SpeculativeTokens}
	v.multiple = max(v.width, limits.SizeMultiple)
	tokens := limits.MaxNumBatchedTokens
	if v.multiple%v.width != 0 || v.multiple%max(1, limits.SizeMultiple) != 0 || v.multiple > tokens {
		return nil, fmt.Errorf("vLLM has no sizes up to %d that suit both %d tokens a request and multiples of %d", tokens, v.width, max(1, limits.SizeMultiple))
	}

	largest := min(cmp.Or(limits.MaxCaptureSize, min(2*limits.MaxNumSeqs*v.width, 512)), tokens)
	sizes := ladder(largest, rung{1, 2, 1}, rung{4, 4, 1}, rung{8, 248, 8}, rung{256, math.MaxInt, 16})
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

	widest := min(limits.MaxNumSeqs*v.width, tokens) / v.multiple * v.multiple
	v.admissible = []bucketing.Region{upTo(bucketing.Prefill, 1, max(largest/v.multiple*v.multiple, widest, v.multiple))}
	if widest > 0 {
		v.admissible = append(v.admissible, upTo(bucketing.Decode, 1, widest/v.width))
	}
	return v, nil
}

// Engine implements [bucketing.Rules].
func (*VLLM) Engine() string { return VLLMName }

// Multiple is what every size must be a multiple of.
func (v *VLLM) Multiple() int { return v.multiple }

// Tokens is the size in vLLM's list that a shape needs.
func (v *VLLM) Tokens(shape bucketing.Shape) int {
	if shape.Phase == bucketing.Decode {
		return shape.Batch * v.width
	}
	return Size(shape)
}

// Buckets are the graphs that vLLM captures for one size of its list.
func (v *VLLM) Buckets(size int) bucketing.Set {
	set := bucketing.Set{Bucket(bucketing.Prefill, size)}
	if requests := size / v.width; requests <= v.limits.MaxNumSeqs {
		set = append(set, Bucket(bucketing.Decode, requests))
	}
	return set
}

// Load implements [bucketing.Rules].
func (v *VLLM) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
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
func (v *VLLM) Args(buckets bucketing.Set) []string {
	loaded, _ := v.Load(buckets)
	return listFlag("--cudagraph-capture-sizes", Sizes(loaded, bucketing.Prefill))
}

func listFlag(name string, sizes []int) []string {
	if len(sizes) == 0 {
		return nil
	}
	args := []string{name}
	for _, size := range sizes {
		args = append(args, strconv.Itoa(size))
	}
	return args
}
