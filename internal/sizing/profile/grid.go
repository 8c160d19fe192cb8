package profile

import "github.com/bucketwarm/bucketwarm/bucketing"

// shortest is the fewest tokens in a prompt or a context of the grid.
const shortest = 128

// Grid spreads shapes over all that limits allow. Batches and prompts double, and contexts
// quadruple, each up to its limit.
func Grid(limits bucketing.Limits) bucketing.Set {
	var shapes []bucketing.Shape
	length := min(limits.MaxModelLen, limits.KVBlocks*limits.BlockSize)
	for _, batch := range ladder(1, 2, min(max(limits.MaxPrefillBatch, 1), limits.MaxNumSeqs)) {
		for _, query := range ladder(shortest/4, 2, min(limits.MaxNumBatchedTokens/batch, length)) {
			shapes = append(shapes, bucketing.PrefillShape(batch, query, 0))
			if batch > 1 {
				continue // only a single prompt has context
			}
			for _, context := range ladder(4*shortest, 4, length-query) {
				shapes = append(shapes, bucketing.PrefillShape(batch, query, bucketing.CeilDiv(context, limits.BlockSize)))
			}
		}
	}
	for _, batch := range ladder(1, 2, min(limits.MaxNumSeqs, limits.KVBlocks)) {
		for _, context := range ladder(shortest, 4, min(length, limits.KVBlocks/batch*limits.BlockSize)) {
			shapes = append(shapes, bucketing.DecodeShape(batch, batch*bucketing.CeilDiv(context, limits.BlockSize)))
		}
	}
	return bucketing.NewSet(shapes...)
}

// ladder grows from first by factor, and ends at last. It is empty if last is not positive.
func ladder(first, factor, last int) (steps []int) {
	for n := first; n < last; n *= factor {
		steps = append(steps, n)
	}
	if last > 0 {
		steps = append(steps, last)
	}
	return steps
}
