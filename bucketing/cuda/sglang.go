package cuda

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// SGLangName is the engine's name in files and flags.
const SGLangName = "sglang"

// SGLang pads a prefill to at most this many times its tokens; past that it uses no graph.
const maxPrefillGrowth = 2

// SGLang implements [bucketing.Rules] for SGLang, which has a list of request counts for decode
// and a list of token counts for prefill. MaxNumSeqs is its max_running_requests and
// MaxNumBatchedTokens its chunked_prefill_size.
type SGLang struct{ lists }

// NewSGLang needs the limits on sequences and on tokens in a step.
func NewSGLang(limits bucketing.Limits) (*SGLang, error) {
	if err := limits.Require("max_num_seqs", "max_num_batched_tokens"); err != nil {
		return nil, err
	}
	s := &SGLang{lists{limits: limits}}
	widest := cmp.Or(limits.MaxCaptureSize, 256)
	rungs := []rung{{1, 2, 1}, {4, 12, 4}, {16, 256, 8}, {272, 496, 16}, {512, math.MaxInt, 32}}
	if limits.SpeculativeTokens > 0 {
		rungs = []rung{{1, 8, 1}, {10, 32, 2}, {40, 64, 4}, {72, 256, 8}, {272, math.MaxInt, 16}}
	}
	var listed bucketing.Set
	for _, size := range append(ladder(widest, rungs...), widest) {
		listed = append(listed, Bucket(bucketing.Decode, size))
	}
	tokens := ladder(limits.MaxNumBatchedTokens,
		rung{4, 32, 4}, rung{48, 256, 16}, rung{288, 512, 32}, rung{576, 1024, 64}, rung{1280, 4096, 256}, rung{4608, math.MaxInt, 512})
	for _, size := range tokens {
		listed = append(listed, Bucket(bucketing.Prefill, size))
	}
	s.defaults, _ = s.Load(listed)

	if len(tokens) > 0 {
		s.admissible = append(s.admissible, upTo(bucketing.Prefill, tokens[0]/maxPrefillGrowth, limits.MaxNumBatchedTokens))
	}
	// The request pool is often thousands wide, and the engine sets memory aside in proportion to
	// the widest graph. So a set need go no further than the defaults do on the largest GPUs.
	if requests := min(limits.MaxNumSeqs, max(widest, 512)) / s.Multiple() * s.Multiple(); requests > 0 {
		s.admissible = append(s.admissible, upTo(bucketing.Decode, 1, requests))
	}
	return s, nil
}

// Engine implements [bucketing.Rules].
func (*SGLang) Engine() string { return SGLangName }

// Multiple is what every decode size must be a multiple of.
func (s *SGLang) Multiple() int { return max(1, s.limits.SizeMultiple) }

// Load implements [bucketing.Rules].
func (s *SGLang) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	var loaded bucketing.Set
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		size := Size(bucket)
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
			loaded = append(loaded, Bucket(bucket.Phase, size))
		}
	}
	return bucketing.NewSet(loaded...), problems
}

// Pads reports whether SGLang will pad a shape as far as a bucket that it fits.
func (*SGLang) Pads(shape, bucket bucketing.Shape) bool {
	return shape.Phase == bucketing.Decode || bucket.Query <= maxPrefillGrowth*Size(shape)
}

// Lookup implements [bucketing.Rules].
func (s *SGLang) Lookup(loaded bucketing.Set) bucketing.Lookup {
	lookup := s.lists.Lookup(loaded)
	return func(shape bucketing.Shape) int {
		if i := lookup(shape); i >= 0 && s.Pads(shape, loaded[i]) {
			return i
		}
		return -1
	}
}

// Args are the arguments that make SGLang capture buckets, in their spelling since June 2026.
func (s *SGLang) Args(buckets bucketing.Set) []string {
	loaded, _ := s.Load(buckets)
	return slices.Concat(
		listFlag("--cuda-graph-bs-decode", Sizes(loaded, bucketing.Decode)),
		listFlag("--cuda-graph-bs-prefill", Sizes(loaded, bucketing.Prefill)),
	)
}
