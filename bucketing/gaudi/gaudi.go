// Package gaudi models the bucketing of vllm-gaudi 0.19 and later: its default sets, the filters
// that it applies to a bucket file, its first-fit lookup and its warmup.
package gaudi

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Name is the engine's name in files and flags.
const Name = "vllm-gaudi"

// Rules implements [bucketing.Rules] for vllm-gaudi.
type Rules struct {
	limits     bucketing.Limits
	defaults   bucketing.Set
	admissible []bucketing.Region
}

// New returns the rules for the five main limits, all of which it needs.
func New(limits bucketing.Limits, defaults Defaults) (*Rules, error) {
	if err := limits.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size", "kv_blocks"); err != nil {
		return nil, err
	}
	if limits.SpeculativeTokens > 0 {
		return nil, fmt.Errorf("speculative decoding is modelled only for CUDA engines: %w", errors.ErrUnsupported)
	}
	limits.MaxPrefillBatch = max(1, limits.MaxPrefillBatch)
	listed, err := defaults.buckets(limits)
	if err != nil {
		return nil, err
	}
	r := &Rules{limits: limits}
	r.defaults, _ = r.filter(listed)
	if len(r.defaults.Phase(bucketing.Prefill)) == 0 || len(r.defaults.Phase(bucketing.Decode)) == 0 {
		return nil, errors.New("these limits and ranges leave a phase of the default set empty")
	}
	r.admissible = slices.Concat(r.singlePrompts(), r.mergedPrompts(), r.decodes())
	return r, nil
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Limits implements [bucketing.Rules].
func (r *Rules) Limits() bucketing.Limits { return r.limits }

// Default implements [bucketing.Rules].
func (r *Rules) Default() bucketing.Set { return r.defaults }

// Admissible implements [bucketing.Rules].
func (r *Rules) Admissible() []bucketing.Region { return r.admissible }

// Prefer is the order in which the engine tries buckets: plain sort order, not cost.
func (*Rules) Prefer(a, b bucketing.Shape) int { return a.Compare(b) }

// Lookup implements [bucketing.Rules].
func (r *Rules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	return bucketing.FirstFit(loaded, r.Prefer)
}

// Fallback implements [bucketing.Rules].
func (r *Rules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	l := r.limits
	mostBlocks := cacheBlocks(l)
	if shape.Phase == bucketing.Prefill {
		mostBlocks = contextBlocks(l, 1)
	}
	return bucketing.Shape{
		Phase:  shape.Phase,
		Batch:  coarse(shape.Batch, 2, l.MaxNumSeqs),
		Query:  coarse(shape.Query, 32, l.MaxNumBatchedTokens),
		Blocks: coarse(shape.Blocks, 32, mostBlocks),
	}, true
}

// coarse rounds n up to a step that grows with its cube root. It stops at most, but never below n:
// the engine does not cut a tensor short.
func coarse(n, step, most int) int {
	if n <= 1 {
		return n
	}
	root := int(math.Cbrt(float64(n)))
	for root*root*root < n {
		root++
	}
	return max(n, min(most, bucketing.RoundUp(n, root*step)))
}
