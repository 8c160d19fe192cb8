// Package gaudi models the bucketing of vllm-gaudi 0.19 and later: its own list, the filters that it
// applies to buckets, its first-fit lookup and its warmup.
//
// The engine's modes are described by [bucketing.Limits]:
//
//   - ContiguousPA makes a decode's blocks the highest block id in use.
//   - SizeMultiple is the Mamba chunk of a hybrid model, which query lengths are multiples of.
//     BlockSize and KVBlocks are always in the unit that the engine buckets by.
//   - SpeculativeTokens makes each decode bucket a seed, from which the engine derives up to two
//     more graphs. Shapes count requests and their blocks, without the draft tokens.
//   - MaxCaptureSize is set in lazy mode. A prompt bucket then gets an HPU graph only if its query
//     and context together have at most that many tokens.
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
	limits  bucketing.Limits
	ownList bucketing.Set
	// estimate names the release whose formulas gave ownList. It is empty if the engine reported it.
	estimate string
	// decodeCeiling is the most blocks of an admissible decode.
	decodeCeiling int
	admissible    []bucketing.Region
	// seedRows has the last bucket of each batch size of ownList, under speculative decoding.
	seedRows bucketing.Set
}

// New returns the rules for the five main limits, all of which it needs.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	err := limits.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size", "kv_blocks")
	if err != nil {
		return nil, err
	}
	limits.MaxPrefillBatch = max(1, limits.MaxPrefillBatch)
	r := &Rules{limits: limits, ownList: defaults.OwnList}
	if r.ownList == nil {
		if err := r.estimateOwnList(defaults); err != nil {
			return nil, err
		}
	}
	decodes := r.ownList.Phase(bucketing.Decode)
	if len(decodes) == len(r.ownList) {
		return nil, fmt.Errorf("the default set has no prompt bucket: max_model_len %d and max_num_batched_tokens %d "+
			"must hold its shortest query, which is block_size %d unless VLLM_PROMPT_QUERY_BUCKET_MIN sets it",
			limits.MaxModelLen, limits.MaxNumBatchedTokens, limits.BlockSize)
	}
	if len(decodes) == 0 {
		return nil, errors.New("the default set has no decode bucket: " +
			"VLLM_DECODE_BLOCK_BUCKET_MAX must be at least the smallest batch size")
	}
	if limits.SpeculativeTokens > 0 {
		r.seedRows = rowEnds(decodes)
	}

	// A decode names a shared prefix once for each sequence, so it can name more blocks than the
	// cache has. How far to allow for that is the own list's choice: a larger bucket may not fit.
	if limits.ContiguousPA {
		return r.Covering(limits.KVBlocks), nil
	}
	return r.Covering(slices.Max(bucketing.CutsOf(decodes).Blocks)), nil
}

func (r *Rules) estimateOwnList(defaults bucketing.Defaults) error {
	release, err := findRelease(defaults.Version)
	if err != nil {
		return err
	}
	listed, err := release.buckets(r.limits, defaults)
	if err != nil {
		return err
	}
	r.ownList, _ = r.filter(listed)
	r.estimate = release.name()
	return nil
}

// Covering returns rules under which decodes of up to that many blocks are admissible too.
func (r *Rules) Covering(decodeBlocks int) *Rules {
	wider := *r
	wider.decodeCeiling = max(r.decodeCeiling, decodeBlocks)
	wider.admissible = slices.Concat(wider.singlePrompts(), wider.mergedPrompts(), wider.decodes())
	return &wider
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Limits implements [bucketing.Rules].
func (r *Rules) Limits() bucketing.Limits { return r.limits }

// Default implements [bucketing.Rules].
func (r *Rules) Default() bucketing.Set { return r.ownList }

// Admissible implements [bucketing.Rules].
func (r *Rules) Admissible() []bucketing.Region { return r.admissible }

// Traits serves [bucketing.TraitsOf].
func (r *Rules) Traits() bucketing.Traits {
	traits := bucketing.Traits{ReusesFallbacks: true, Estimate: r.estimate, Pinned: r.seedRows}
	if r.queryMultiple() > 1 {
		traits.QueryStep = r.queryMultiple()
	}
	return traits
}

// Prefer is the order in which the engine tries buckets: plain sort order, not cost.
func (*Rules) Prefer(a, b bucketing.Shape) int { return a.Compare(b) }

// Lookup implements [bucketing.Rules].
func (r *Rules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	return bucketing.FirstFit(loaded, r.Prefer)
}

// The engine rounds each dimension of a miss to a multiple of these.
const (
	fallbackBatchStep  = 2
	fallbackQueryStep  = 32
	fallbackBlocksStep = 32
)

// Fallback implements [bucketing.Rules].
func (r *Rules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	mostBlocks := r.decodeCeiling
	if shape.Phase == bucketing.Prefill {
		mostBlocks = contextBlocks(r.limits, 1)
	}
	return bucketing.Shape{
		Phase:  shape.Phase,
		Batch:  roundCoarsely(shape.Batch, fallbackBatchStep, r.limits.MaxNumSeqs),
		Query:  roundCoarsely(shape.Query, max(fallbackQueryStep, r.queryMultiple()), r.limits.MaxNumBatchedTokens),
		Blocks: roundCoarsely(shape.Blocks, fallbackBlocksStep, mostBlocks),
	}, true
}

// roundCoarsely rounds n up to a step that grows with its cube root. It stops at most, but never
// below n: the engine does not cut a tensor short.
func roundCoarsely(n, step, most int) int {
	if n <= 1 {
		return n
	}
	root := int(math.Cbrt(float64(n)))
	for root*root*root < n {
		root++
	}
	return max(n, min(most, bucketing.RoundUp(n, root*step)))
}
