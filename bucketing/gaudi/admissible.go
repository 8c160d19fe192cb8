package gaudi

import "github.com/bucketwarm/bucketwarm/bucketing"

// sequenceBlocks is the most blocks that one sequence holds.
func sequenceBlocks(limits bucketing.Limits) int {
	return bucketing.CeilDiv(limits.MaxModelLen, limits.BlockSize)
}

// contextBlocks is the most blocks that can be cached before a chunk of query tokens.
func contextBlocks(limits bucketing.Limits, query int) int {
	return bucketing.CeilDiv(limits.MaxModelLen-query, limits.BlockSize)
}

// decodeBlocks is the most blocks that a decode of batch sequences can name.
func decodeBlocks(limits bucketing.Limits, batch int) int {
	if limits.ContiguousPA {
		return limits.KVBlocks
	}
	return batch * sequenceBlocks(limits)
}

// CanRun serves [bucketing.Runnable]. It allows the padded prompts that old logs record, which can
// have more context than their length leaves room for.
func (r *Rules) CanRun(shape bucketing.Shape) bool {
	limits := r.limits
	if shape.Phase == bucketing.Decode {
		return shape.Batch <= limits.MaxNumSeqs && shape.Blocks <= decodeBlocks(limits, shape.Batch)
	}
	if shape.Batch > 1 && (shape.Batch > limits.MaxPrefillBatch || shape.Blocks > 0) {
		return false // only prompts without context share a pass
	}
	return r.promptPastLimits(shape) == ""
}

// longestQuery is the longest query that a prompt bucket can have.
func (r *Rules) longestQuery() int {
	longest := min(r.limits.MaxNumBatchedTokens, r.limits.MaxModelLen)
	return longest - longest%r.queryMultiple()
}

// singlePrompts are the prefills of one prompt, in a region for each largest context.
func (r *Rules) singlePrompts() []bucketing.Region {
	var regions []bucketing.Region
	for first := 1; first <= r.longestQuery(); {
		context := contextBlocks(r.limits, first)
		last := min(r.longestQuery(), r.limits.MaxModelLen-(context-1)*r.limits.BlockSize-1)
		regions = append(regions,
			bucketing.Box(bucketing.PrefillShape(1, first, 0), bucketing.PrefillShape(1, last, context)))
		first = last + 1
	}
	return regions
}

// mergedPrompts are the prefills of several prompts. The engine merges prompts that have no
// context if their bucket keeps within the limits, and otherwise runs them apart. So a set must
// cover those that the own list merges, and those that would merge into a fallback bucket.
func (r *Rules) mergedPrompts() []bucketing.Region {
	var regions []bucketing.Region
	for batch := 2; batch <= min(r.limits.MaxPrefillBatch, r.limits.MaxNumSeqs); batch++ {
		if longest := r.longestMerged(batch); longest > 0 {
			regions = append(regions,
				bucketing.Box(bucketing.PrefillShape(batch, 1, 0), bucketing.PrefillShape(batch, longest, 0)))
		}
	}
	return regions
}

// longestMerged is the longest query at which batch prompts share a pass, or 0 if they never do.
func (r *Rules) longestMerged(batch int) int {
	limits := r.limits
	longest := 0
	for _, bucket := range r.ownList.Phase(bucketing.Prefill) {
		if bucket.Batch >= batch {
			longest = max(longest, bucket.Query)
		}
	}
	// The engine cannot be given a prompt bucket of one token.
	for query := max(2, longest+1); query <= min(limits.MaxNumBatchedTokens/batch, limits.MaxModelLen); query++ {
		bucket, _ := r.Fallback(bucketing.PrefillShape(batch, query, 0))
		if bucket.Batch <= limits.MaxPrefillBatch && bucket.Size() <= limits.MaxNumBatchedTokens {
			longest = query
		}
	}
	return longest
}

// decodes has a region for each batch size. Every sequence holds at least one block.
func (r *Rules) decodes() []bucketing.Region {
	widest := min(r.limits.MaxNumSeqs, r.decodeCeiling)
	if r.seedRows != nil {
		widest = min(widest, r.seedRows[len(r.seedRows)-1].Batch)
	}
	var regions []bucketing.Region
	for batch := 1; batch <= widest; batch++ {
		most := min(r.decodeCeiling, decodeBlocks(r.limits, batch))
		regions = append(regions, bucketing.Box(bucketing.DecodeShape(batch, batch), bucketing.DecodeShape(batch, most)))
	}
	return regions
}
