package profile

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// Where the grid starts, in tokens.
const (
	shortestPrompt         = 32
	shortestPrefillContext = 512
	shortestDecodeContext  = 128
)

// grid spreads shapes over all that limits allow. Batches and prompts double, and contexts
// quadruple, each up to its limit.
func grid(limits bucketing.Limits) bucketing.Set {
	var shapes []bucketing.Shape
	longest := scheduler.Longest(limits)
	blocksFor := func(tokens int) int { return bucketing.CeilDiv(tokens, limits.BlockSize) }

	mostPrompts := min(max(limits.MaxPrefillBatch, 1), limits.MaxNumSeqs)
	for _, batch := range ladder(1, 2, mostPrompts) {
		for _, query := range ladder(shortestPrompt, 2, min(limits.MaxNumBatchedTokens/batch, longest)) {
			shapes = append(shapes, bucketing.PrefillShape(batch, query, 0))
			if batch > 1 {
				continue // only a single prompt has context
			}
			for _, context := range ladder(shortestPrefillContext, 4, longest-query) {
				shapes = append(shapes, bucketing.PrefillShape(batch, query, blocksFor(context)))
			}
		}
	}

	for _, batch := range ladder(1, 2, min(limits.MaxNumSeqs, limits.KVBlocks)) {
		shareOfCache := limits.KVBlocks / batch * limits.BlockSize
		for _, context := range ladder(shortestDecodeContext, 4, min(longest, shareOfCache)) {
			shapes = append(shapes, bucketing.DecodeShape(batch, batch*blocksFor(context)))
		}
	}
	return bucketing.NewSet(shapes...)
}

// ladder grows from first by factor, and ends at last. It is empty if last is not positive.
func ladder(first, factor, last int) []int {
	var steps []int
	for step := first; step < last; step *= factor {
		steps = append(steps, step)
	}
	if last > 0 {
		steps = append(steps, last)
	}
	return steps
}
