package gaudi

import (
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Load implements [bucketing.Rules].
func (r *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	loaded, problems := r.filter(buckets)
	lookup := r.Lookup(loaded)
	for i, bucket := range loaded {
		report := func(fate bucketing.Fate, reason string) {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: fate, Reason: reason})
		}
		if warmed := lookup(r.WarmupShape(bucket)); warmed != i {
			report(bucketing.NeverWarmed, fmt.Sprintf("its warmup request runs in %v", loaded[warmed]))
		}
		if r.drawsPlainPrompts(loaded, i, lookup) {
			report(bucketing.Misused, fmt.Sprintf("prompts with no context run in it and lose the mask-free kernel; add %v",
				bucketing.PrefillShape(bucket.Batch, bucket.Query, 0)))
		}
		contiguous := r.limits.ContiguousPA && bucket.Phase == bucketing.Decode
		if contiguous && endsRow(loaded, i) && bucket.Blocks < r.limits.KVBlocks {
			report(bucketing.Misused, fmt.Sprintf(
				"contiguous attention looks up the batch size and the blocks apart, so it also needs %v",
				bucketing.DecodeShape(bucket.Batch, r.limits.KVBlocks)))
		}
	}
	return loaded, problems
}

// drawsPlainPrompts reports whether the bucket at i has context, and yet runs prompts that have none.
func (r *Rules) drawsPlainPrompts(loaded bucketing.Set, i int, lookup bucketing.Lookup) bool {
	bucket := loaded[i]
	if bucket.Phase != bucketing.Prefill || bucket.Blocks == 0 {
		return false
	}
	// The shortest prompt that reaches a bucket is one longer than the bucket before it.
	shortest := bucketing.PrefillShape(bucket.Batch, 1, 0)
	if i > 0 && loaded[i-1].Batch == bucket.Batch && loaded[i-1].Query < bucket.Query {
		shortest.Query = loaded[i-1].Query + 1
	}
	return lookup(shortest) == i && shortest.Query <= r.LongestPlainPrompt()
}

// filter drops or corrects each bucket that the engine cannot hold as it is.
func (r *Rules) filter(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	var kept bucketing.Set
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		held, fate, reason := r.admit(bucket)
		if fate != "" {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: fate, Reason: reason})
		}
		if fate != bucketing.Dropped {
			kept = append(kept, held)
		}
	}
	return bucketing.NewSet(kept...), problems
}

// admit says what becomes of one bucket. The fate is empty if it is held as it is.
func (r *Rules) admit(bucket bucketing.Shape) (held bucketing.Shape, fate bucketing.Fate, reason string) {
	if r.ownList.Contains(bucket) {
		return bucket, "", "" // the engine's word counts for more than this model of it
	}
	if reason := r.DropReason(bucket); reason != "" {
		return bucket, bucketing.Dropped, reason
	}
	held = bucket
	if bucket.Phase == bucketing.Prefill {
		held.Query = bucketing.RoundUp(bucket.Query, r.queryMultiple())
	} else {
		held.Blocks = min(bucket.Blocks, decodeBlocks(r.limits, bucket.Batch))
	}
	switch {
	case held.Phase == bucketing.Prefill && held.Query == 1:
		return bucket, bucketing.Dropped, "to the engine, a query of 1 means decode"
	case r.leavesSeedRows(held):
		return bucket, bucketing.Dropped, "speculative decoding is warm only within the batch sizes of the default set"
	case held.Blocks != bucket.Blocks:
		return held, bucketing.Altered, fmt.Sprintf("its blocks are lowered to %d, all that this batch can hold", held.Blocks)
	case held.Query != bucket.Query && r.DropReason(held) != "":
		return bucket, bucketing.Dropped, fmt.Sprintf("its query must be a multiple of %d", r.queryMultiple())
	case held.Query != bucket.Query:
		return held, bucketing.Altered, fmt.Sprintf("its query is raised to %d, a multiple of the Mamba chunk", held.Query)
	}
	return held, "", ""
}

// Accepts reports whether the engine would load and warm a bucket as it is, were it alone.
func (r *Rules) Accepts(bucket bucketing.Shape) bool {
	_, fate, _ := r.admit(bucket)
	return fate == ""
}

// DropReason says why the limits rule a bucket out, or is empty if they do not.
func (r *Rules) DropReason(bucket bucketing.Shape) string {
	if bucket.Phase == bucketing.Prefill {
		return r.promptPastLimits(bucket)
	}
	if !r.limits.ContiguousPA && bucket.Batch > bucket.Blocks {
		return "it has fewer blocks than sequences"
	}
	return ""
}

// promptPastLimits names the limit that a prefill exceeds, or is empty if there is none.
func (r *Rules) promptPastLimits(shape bucketing.Shape) string {
	limits := r.limits
	switch {
	case shape.Size() > limits.MaxNumBatchedTokens:
		return fmt.Sprintf("its %d tokens exceed max_num_batched_tokens %d", shape.Size(), limits.MaxNumBatchedTokens)
	case shape.Query > limits.MaxModelLen:
		return fmt.Sprintf("its query exceeds max_model_len %d", limits.MaxModelLen)
	case shape.Blocks > contextBlocks(limits, 1):
		return fmt.Sprintf("its context exceeds the %d blocks of max_model_len %d",
			contextBlocks(limits, 1), limits.MaxModelLen)
	}
	return ""
}

// WarmupShape is the dummy step that the engine sends through its lookup to warm a bucket. It always
// fits the bucket, but a prompt's context is cut to the length limit. If the step then lands in
// another bucket, this one stays cold.
func (r *Rules) WarmupShape(bucket bucketing.Shape) bucketing.Shape {
	if bucket.Phase == bucketing.Prefill {
		room := max(0, r.limits.MaxModelLen-bucket.Query)
		bucket.Blocks = min(bucket.Blocks, room/r.limits.BlockSize)
	}
	return bucket
}

// LongestPlainPrompt is the longest prompt without context that must run in a bucket without
// context, whose kernel needs no mask.
//
// That is every prompt, unless one can come within a block of the length limit. The engine then
// warms only one bucket for the last query length, and that one needs context to cover all shapes.
func (r *Rules) LongestPlainPrompt() int {
	limits := r.limits
	if r.longestQuery() <= limits.MaxModelLen-limits.BlockSize {
		return r.longestQuery()
	}
	longest := (limits.MaxModelLen/limits.BlockSize - 1) * limits.BlockSize
	return longest - longest%r.queryMultiple()
}
