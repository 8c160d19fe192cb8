package warmup

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// Budget bounds the memory that warmup spends on graphs. The zero Budget allows nine tenths of what
// is free, and has no bound on a backend that cannot tell its memory.
type Budget struct {
	// Bytes, if positive, is the most that graphs may keep on each rank.
	Bytes int64
	// ReservedMem, if set, is the most as a share of the device (VLLM_GRAPH_RESERVED_MEM).
	ReservedMem *float64
	// PromptRatio is prefill's share of a budget that cannot hold every graph; what one phase
	// leaves goes to the other. Nil means 0.3 (VLLM_GRAPH_PROMPT_RATIO).
	PromptRatio *float64
	// The strategies say which buckets such a budget goes to first. The defaults are [MinTokens]
	// for prompts and [MaxBatch] for decode.
	PromptStrategy, DecodeStrategy Strategy
}

// Strategy is a value of VLLM_GRAPH_PROMPT_STRATEGY or VLLM_GRAPH_DECODE_STRATEGY.
type Strategy string

// The strategies.
const (
	MinTokens Strategy = "min_tokens" // the least work first
	MaxBatch  Strategy = "max_bs"     // the largest batch first, and within it the least work
)

const (
	unbounded          = math.MaxInt64
	defaultPromptRatio = 0.3
	usableShare        = 0.9 // of the free memory; the rest is for the steps themselves
)

func (b Budget) validate() error {
	for _, share := range []*float64{b.ReservedMem, b.PromptRatio} {
		if share != nil && !(*share >= 0 && *share <= 1) {
			return fmt.Errorf("graph memory share %v is outside 0 to 1", *share)
		}
	}
	for _, strategy := range []Strategy{b.PromptStrategy, b.DecodeStrategy} {
		if strategy != "" && strategy != MinTokens && strategy != MaxBatch {
			return fmt.Errorf("unknown graph strategy %q: want %s or %s", strategy, MinTokens, MaxBatch)
		}
	}
	return nil
}

// on is the budget's size on a device, of which graphs already keep held bytes.
func (b Budget) on(memory device.Memory, held int64) int64 {
	bytes := int64(unbounded)
	if b.Bytes > 0 {
		bytes = b.Bytes
	}
	if memory.TotalBytes > 0 {
		bytes = min(bytes, int64(usableShare*float64(memory.FreeBytes+held)))
		if b.ReservedMem != nil {
			bytes = min(bytes, int64(*b.ReservedMem*float64(memory.TotalBytes)))
		}
	}
	return bytes
}

// shares splits bytes between the phases.
func (b Budget) shares(bytes int64) [2]int64 {
	prompts := int64(*cmp.Or(b.PromptRatio, new(defaultPromptRatio)) * float64(bytes))
	return [2]int64{bucketing.Prefill: prompts, bucketing.Decode: bytes - prompts}
}

// byPriority lists the prefill buckets and then the decode buckets, each by their strategy.
func (b Budget) byPriority(buckets bucketing.Set) []bucketing.Shape {
	return slices.Concat(
		slices.SortedStableFunc(slices.Values(buckets.Phase(bucketing.Prefill)), cmp.Or(b.PromptStrategy, MinTokens).compare),
		slices.SortedStableFunc(slices.Values(buckets.Phase(bucketing.Decode)), cmp.Or(b.DecodeStrategy, MaxBatch).compare),
	)
}

func (s Strategy) compare(a, b bucketing.Shape) int {
	length := func(bucket bucketing.Shape) int {
		if bucket.Phase == bucketing.Decode {
			return bucket.Blocks
		}
		return bucket.Query
	}
	if s == MaxBatch {
		return cmp.Or(b.Batch-a.Batch, length(a)-length(b))
	}
	return cmp.Or(a.Batch*length(a)-b.Batch*length(b), length(a)-length(b))
}

// coverOf returns the buckets that fit in no other. They alone take every shape that the set does.
func coverOf(buckets bucketing.Set) bucketing.Set {
	var cover []bucketing.Shape
	for _, bucket := range slices.Backward(buckets) { // a bucket only fits in later ones
		if !slices.ContainsFunc(cover, bucket.Fits) {
			cover = append(cover, bucket)
		}
	}
	return bucketing.NewSet(cover...)
}
