// Package sglang models the CUDA graphs of SGLang.
package sglang

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
)

// Name is the engine's name in files and flags.
const Name = "sglang"

// SGLang pads a prefill to at most this many times its tokens; past that it uses no graph.
const maxPrefillGrowth = 2

// Rules implements [bucketing.Rules] for SGLang, which has a list of request counts for decode
// and a list of token counts for prefill. MaxNumSeqs is its max_running_requests and
// MaxNumBatchedTokens its chunked_prefill_size.
type Rules struct {
	limits     bucketing.Limits
	defaults   bucketing.Set
	admissible []bucketing.Region
}

// New needs the limits on sequences and on tokens in a step.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	if err := limits.Require("max_num_seqs", "max_num_batched_tokens"); err != nil {
		return nil, err
	}
	s := &Rules{limits: limits}
	widest := cmp.Or(limits.MaxCaptureSize, 256)
	rungs := []sizelist.Stretch{
		{First: 1, Last: 2, Step: 1}, {First: 4, Last: 12, Step: 4}, {First: 16, Last: 256, Step: 8}, {First: 272, Last: 496, Step: 16}, {First: 512, Last: math.MaxInt, Step: 32},
	}
	if limits.SpeculativeTokens > 0 {
		rungs = []sizelist.Stretch{
			{First: 1, Last: 8, Step: 1}, {First: 10, Last: 32, Step: 2}, {First: 40, Last: 64, Step: 4}, {First: 72, Last: 256, Step: 8}, {First: 272, Last: math.MaxInt, Step: 16},
		}
	}
	var listed bucketing.Set
	for _, size := range append(sizelist.Sizes(widest, rungs), widest) {
		listed = append(listed, bucketing.SizeBucket(bucketing.Decode, size))
	}
	tokens := sizelist.Sizes(limits.MaxNumBatchedTokens, []sizelist.Stretch{
		{First: 4, Last: 32, Step: 4}, {First: 48, Last: 256, Step: 16}, {First: 288, Last: 512, Step: 32}, {First: 576, Last: 1024, Step: 64}, {First: 1280, Last: 4096, Step: 256}, {First: 4608, Last: math.MaxInt, Step: 512},
	})
	for _, size := range tokens {
		listed = append(listed, bucketing.SizeBucket(bucketing.Prefill, size))
	}
	s.defaults, _ = s.Load(listed)
	if defaults.OwnList != nil {
		s.defaults = defaults.OwnList
	}

	if len(tokens) > 0 {
		s.admissible = append(s.admissible, sizelist.Between(bucketing.Prefill, tokens[0]/maxPrefillGrowth, limits.MaxNumBatchedTokens))
	}
	// The request pool is often thousands wide, and the engine sets memory aside in proportion to
	// the widest graph. So a set need go no further than the defaults do on the largest GPUs.
	if requests := min(limits.MaxNumSeqs, max(widest, 512)) / s.Multiple() * s.Multiple(); requests > 0 {
		s.admissible = append(s.admissible, sizelist.Between(bucketing.Decode, 1, requests))
	}
	return s, nil
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Multiple is what every decode size must be a multiple of.
func (s *Rules) Multiple() int { return max(1, s.limits.SizeMultiple) }

// Load implements [bucketing.Rules].
func (s *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	var loaded bucketing.Set
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		size := bucket.Size()
		if bucket.Phase == bucketing.Decode && size > s.limits.MaxNumSeqs {
			size = s.limits.MaxNumSeqs
			problems = append(problems, problem(bucket, bucketing.Altered, fmt.Sprintf("it is lowered to the %d requests that can run", size)))
		}
		switch {
		case bucket.Phase == bucketing.Decode && size%s.Multiple() != 0:
			problems = append(problems, problem(bucket, bucketing.Dropped, fmt.Sprintf("the parallel layout needs a multiple of %d", s.Multiple())))
		case bucket.Phase == bucketing.Prefill && size > s.limits.MaxNumBatchedTokens:
			problems = append(problems, problem(bucket, bucketing.Dropped, fmt.Sprintf("no prefill has more than %d tokens", s.limits.MaxNumBatchedTokens)))
		default:
			loaded = append(loaded, bucketing.SizeBucket(bucket.Phase, size))
		}
	}
	return bucketing.NewSet(loaded...), problems
}

// Pads reports whether SGLang will pad a shape as far as a bucket that it fits.
func (*Rules) Pads(shape, bucket bucketing.Shape) bool {
	return shape.Phase == bucketing.Decode || bucket.Query <= maxPrefillGrowth*shape.Size()
}

// Lookup implements [bucketing.Rules].
func (s *Rules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	lookup := sizelist.Lookup(loaded)
	return func(shape bucketing.Shape) int {
		if i := lookup(shape); i >= 0 && s.Pads(shape, loaded[i]) {
			return i
		}
		return -1
	}
}

// Args are the arguments that make SGLang capture buckets, in their spelling since June 2026.
func (s *Rules) Args(buckets bucketing.Set) []string {
	loaded, _ := s.Load(buckets)
	return slices.Concat(
		sizelist.Flag("--cuda-graph-bs-decode", loaded.Sizes(bucketing.Decode)),
		sizelist.Flag("--cuda-graph-bs-prefill", loaded.Sizes(bucketing.Prefill)),
	)
}

// Limits implements [bucketing.Rules].
func (s *Rules) Limits() bucketing.Limits { return s.limits }

// Default implements [bucketing.Rules].
func (s *Rules) Default() bucketing.Set { return s.defaults }

// Admissible implements [bucketing.Rules]. Larger steps than these can run, but are long enough
// that the engine's defaults leave them without a graph on purpose.
func (s *Rules) Admissible() []bucketing.Region { return s.admissible }

// Fallback implements [bucketing.Rules]. A step without a bucket runs without a graph.
func (*Rules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	return sizelist.Bucket(shape), false
}

// CanRun serves [bucketing.Runnable].
func (s *Rules) CanRun(shape bucketing.Shape) bool { return sizelist.WithinLimits(s.limits, shape) }

func problem(bucket bucketing.Shape, fate bucketing.Fate, reason string) bucketing.Problem {
	return bucketing.Problem{Bucket: bucket, Fate: fate, Reason: reason}
}

// Traits serves [bucketing.TraitsOf].
func (*Rules) Traits() bucketing.Traits { return bucketing.Traits{PrefillFirst: true} }

// SizeLists describes the list for decodes and the list for prefills.
func (s *Rules) SizeLists() []bucketing.SizeList {
	decode := s.sizeList(bucketing.Decode, s.limits.MaxNumSeqs, s.Multiple())
	decode.Headroom = 2
	return []bucketing.SizeList{decode, s.sizeList(bucketing.Prefill, s.limits.MaxNumBatchedTokens, 1)}
}

func (s *Rules) sizeList(phase bucketing.Phase, last, step int) bucketing.SizeList {
	return bucketing.SizeList{
		Last:     last,
		Step:     step,
		Required: sizelist.Largest(s.admissible, phase).Size(),
		Pads:     s.Pads,
		Buckets:  func(size int) bucketing.Set { return bucketing.Set{bucketing.SizeBucket(phase, size)} },
		Size: func(shape bucketing.Shape) int {
			if shape.Phase != phase {
				return 0
			}
			return shape.Size()
		},
	}
}
