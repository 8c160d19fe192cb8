package gaudi

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// queryMultiple is what the query length of every prompt bucket must be a multiple of. A hybrid
// model reshapes a prompt into Mamba chunks, and crashes on a length that does not divide.
func (r *Rules) queryMultiple() int { return max(1, r.limits.SizeMultiple) }

// HasGraph serves [bucketing.HasGraph]. Lazy mode compares the padded size of a prompt with its
// limit, so a bucket that is too large takes the graph from every prompt that runs in it.
func (r *Rules) HasGraph(bucket bucketing.Shape) bool {
	limit := r.limits.MaxCaptureSize
	if limit == 0 || bucket.Phase == bucketing.Decode {
		return true
	}
	return bucket.Size()+bucket.Blocks*r.limits.BlockSize <= limit
}

// Graphs serves [bucketing.Graphs]. A speculative step runs each draft token as a sequence of its
// own, so the engine adds graphs that many times as wide as each decode bucket.
func (r *Rules) Graphs(loaded bucketing.Set) bucketing.Set {
	if r.limits.SpeculativeTokens == 0 {
		return loaded
	}
	width := 1 + r.limits.SpeculativeTokens
	graphs := slices.Clone(loaded)
	for _, seed := range loaded.Phase(bucketing.Decode) {
		batch := seed.Batch * width
		if batch <= seed.Blocks {
			graphs = append(graphs, bucketing.DecodeShape(batch, seed.Blocks))
		}
		graphs = append(graphs, bucketing.DecodeShape(batch, seed.Blocks*width))
	}
	return bucketing.NewSet(graphs...)
}

// leavesSeedRows reports whether a decode bucket lies outside the rows of the own list, under
// speculative decoding.
//
// A step with fewer drafts than the most has a batch of its padded size times its own width, which
// is warm only if some row happens to have that size. So a set keeps the rows of the own list, each
// with the same last bucket, and is free only below those. Then every step gets the batch size that
// it had, and finds a warm graph whenever it did.
func (r *Rules) leavesSeedRows(bucket bucketing.Shape) bool {
	if r.seedRows == nil || bucket.Phase != bucketing.Decode {
		return false
	}
	return !slices.ContainsFunc(r.seedRows, func(last bucketing.Shape) bool {
		return last.Batch == bucket.Batch && bucket.Fits(last)
	})
}

// rowEnds returns the bucket with the most blocks for each batch size of some decode buckets.
func rowEnds(decodes bucketing.Set) bucketing.Set {
	var ends bucketing.Set
	for i, bucket := range decodes {
		if endsRow(decodes, i) {
			ends = append(ends, bucket)
		}
	}
	return ends
}

// endsRow reports whether the decode bucket at i is the last with its batch size.
func endsRow(set bucketing.Set, i int) bool {
	return i+1 == len(set) || set[i+1].Batch != set[i].Batch
}
