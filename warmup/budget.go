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

// Strategy says which buckets of a phase get a graph first when the budget cannot hold them all.
type Strategy = bucketing.GraphOrder

// The strategies.
const (
	MinTokens = bucketing.FewestTokens
	MaxBatch  = bucketing.WidestBatch
)

const (
	unbounded          = math.MaxInt64
	defaultPromptRatio = 0.3
	// usableShare is the part of the free memory that graphs may take. The steps need the rest.
	usableShare = 0.9
)

// phaseBytes has an amount of memory for each [bucketing.Phase].
type phaseBytes [2]int64

func (b Budget) validate() error {
	for _, share := range []*float64{b.ReservedMem, b.PromptRatio} {
		if share != nil && !(*share >= 0 && *share <= 1) { // written so that NaN is refused too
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

// bytesOn is the size of the budget on a device, where graphs already keep heldBytes.
func (b Budget) bytesOn(memory device.Memory, heldBytes int64) int64 {
	bytes := int64(unbounded)
	if b.Bytes > 0 {
		bytes = b.Bytes
	}
	if memory.TotalBytes == 0 {
		return bytes
	}
	bytes = min(bytes, int64(usableShare*float64(memory.FreeBytes+heldBytes)))
	if b.ReservedMem != nil {
		bytes = min(bytes, int64(*b.ReservedMem*float64(memory.TotalBytes)))
	}
	return bytes
}

// split divides bytes between the phases.
func (b Budget) split(bytes int64) phaseBytes {
	ratio := defaultPromptRatio
	if b.PromptRatio != nil {
		ratio = *b.PromptRatio
	}
	prompts := int64(ratio * float64(bytes))
	return phaseBytes{bucketing.Prefill: prompts, bucketing.Decode: bytes - prompts}
}

// byPriority lists the prefill buckets and then the decode buckets, each by their strategy.
func (b Budget) byPriority(buckets bucketing.Set) []bucketing.Shape {
	prompts := sortedBy(cmp.Or(b.PromptStrategy, MinTokens), buckets.Phase(bucketing.Prefill))
	decodes := sortedBy(cmp.Or(b.DecodeStrategy, MaxBatch), buckets.Phase(bucketing.Decode))
	return slices.Concat(prompts, decodes)
}

func sortedBy(strategy Strategy, buckets bucketing.Set) []bucketing.Shape {
	return slices.SortedStableFunc(slices.Values(buckets), func(a, b bucketing.Shape) int {
		if strategy == MaxBatch {
			return cmp.Or(b.Batch-a.Batch, length(a)-length(b))
		}
		return cmp.Or(a.Batch*length(a)-b.Batch*length(b), length(a)-length(b))
	})
}

// length is the dimension that the strategies weigh besides the batch size.
func length(bucket bucketing.Shape) int {
	if bucket.Phase == bucketing.Decode {
		return bucket.Blocks
	}
	return bucket.Query
}
