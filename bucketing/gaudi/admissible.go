package gaudi

import "github.com/bucketwarm/bucketwarm/bucketing"

// sequenceBlocks is the most blocks that one sequence holds.
func sequenceBlocks(l bucketing.Limits) int { return bucketing.CeilDiv(l.MaxModelLen, l.BlockSize) }

// contextBlocks is the most blocks that can be cached before a chunk of query tokens.
func contextBlocks(l bucketing.Limits, query int) int {
	return bucketing.CeilDiv(l.MaxModelLen-query, l.BlockSize)
}

// cacheBlocks is the most blocks that a decode names. A shared prefix counts once for each
// sequence, so that can exceed the cache; the engine's own defaults allow for three times.
func cacheBlocks(l bucketing.Limits) int {
	if l.ContiguousPA {
		return l.KVBlocks
	}
	return 3 * l.KVBlocks
}

func (r *Rules) singlePrompts() []bucketing.Region {
	l := r.limits
	var regions []bucketing.Region
	for first, longest := 1, min(l.MaxNumBatchedTokens, l.MaxModelLen); first <= longest; {
		context := contextBlocks(l, first)
		last := min(longest, l.MaxModelLen-(context-1)*l.BlockSize-1)
		regions = append(regions, bucketing.Box(bucketing.PrefillShape(1, first, 0), bucketing.PrefillShape(1, last, context)))
		first = last + 1
	}
	return regions
}

// mergedPrompts are the prefills of several prompts. The engine merges prompts that have no
// context if their bucket keeps within the limits, and otherwise runs them apart. So a set must
// cover those that the default set merges, and those that would merge into a fallback bucket.
func (r *Rules) mergedPrompts() []bucketing.Region {
	l := r.limits
	var regions []bucketing.Region
	for batch := 2; batch <= min(l.MaxPrefillBatch, l.MaxNumSeqs); batch++ {
		longest := 0
		for _, bucket := range r.defaults.Phase(bucketing.Prefill) {
			if bucket.Batch >= batch {
				longest = max(longest, bucket.Query)
			}
		}
		// The engine's file cannot hold a prompt bucket of one token.
		for query := max(2, longest+1); query <= min(l.MaxNumBatchedTokens/batch, l.MaxModelLen); query++ {
			bucket, _ := r.Fallback(bucketing.PrefillShape(batch, query, 0))
			if bucket.Batch <= l.MaxPrefillBatch && bucket.Batch*bucket.Query <= l.MaxNumBatchedTokens {
				longest = query
			}
		}
		if longest > 0 {
			regions = append(regions, bucketing.Box(bucketing.PrefillShape(batch, 1, 0), bucketing.PrefillShape(batch, longest, 0)))
		}
	}
	return regions
}

func (r *Rules) decodes() []bucketing.Region {
	l := r.limits
	var regions []bucketing.Region
	for batch := 1; batch <= min(l.MaxNumSeqs, cacheBlocks(l)); batch++ {
		most := cacheBlocks(l)
		if !l.ContiguousPA {
			most = min(most, batch*sequenceBlocks(l))
		}
		regions = append(regions, bucketing.Box(bucketing.DecodeShape(batch, batch), bucketing.DecodeShape(batch, most)))
	}
	return regions
}
