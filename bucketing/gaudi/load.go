package gaudi

import (
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Load implements [bucketing.Rules].
func (r *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	loaded, problems := r.filter(buckets)
	loaded = slices.DeleteFunc(loaded, func(bucket bucketing.Shape) bool {
		if readsAsDecode(bucket) {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: "in the engine's file, a query of 1 means decode"})
		}
		return readsAsDecode(bucket)
	})
	lookup := r.Lookup(loaded)
	for i, bucket := range loaded {
		report := func(fate bucketing.Fate, reason string) {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: fate, Reason: reason})
		}
		if warmed := lookup(r.WarmupShape(bucket)); warmed < 0 {
			report(bucketing.NeverWarmed, "the warmup request takes two blocks a sequence, which no bucket has")
		} else if warmed != i {
			report(bucketing.NeverWarmed, fmt.Sprintf("its warmup request runs in %v", loaded[warmed]))
		}
		// The shortest prompt that reaches a bucket is one longer than the bucket before it.
		shortest := bucketing.PrefillShape(bucket.Batch, 1, 0)
		if i > 0 && loaded[i-1].Batch == bucket.Batch && loaded[i-1].Query < bucket.Query {
			shortest.Query = loaded[i-1].Query + 1
		}
		if bucket.Blocks > 0 && lookup(shortest) == i && shortest.Query <= r.LongestPlainPrompt() {
			report(bucketing.Misused, fmt.Sprintf("prompts with no context run in it and lose the mask-free kernel; add %v",
				bucketing.PrefillShape(bucket.Batch, bucket.Query, 0)))
		}
		endsRow := i+1 == len(loaded) || loaded[i+1].Batch != bucket.Batch
		if r.limits.ContiguousPA && bucket.Phase == bucketing.Decode && endsRow && bucket.Blocks < r.limits.KVBlocks {
			report(bucketing.Misused, fmt.Sprintf("contiguous attention looks up the batch size and the blocks apart, so it also needs %v",
				bucketing.DecodeShape(bucket.Batch, r.limits.KVBlocks)))
		}
	}
	return loaded, problems
}

func readsAsDecode(bucket bucketing.Shape) bool {
	return bucket.Phase == bucketing.Prefill && bucket.Query == 1
}

// filter applies the engine's filters and its one corrector.
func (r *Rules) filter(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	var kept bucketing.Set
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		if reason := r.DropReason(bucket); reason != "" {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: reason})
			continue
		}
		corrected := r.corrected(bucket)
		if corrected != bucket {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: bucketing.Altered,
				Reason: fmt.Sprintf("its blocks are lowered to %d, all that this batch can hold", corrected.Blocks)})
		}
		kept = append(kept, corrected)
	}
	return bucketing.NewSet(kept...), problems
}

func (r *Rules) corrected(bucket bucketing.Shape) bucketing.Shape {
	if bucket.Phase == bucketing.Decode && !r.limits.ContiguousPA {
		bucket.Blocks = min(bucket.Blocks, bucket.Batch*sequenceBlocks(r.limits))
	}
	return bucket
}

// Accepts reports whether the engine would load and warm a bucket as it is, were it alone.
func (r *Rules) Accepts(bucket bucketing.Shape) bool {
	return !readsAsDecode(bucket) && r.corrected(bucket) == bucket && r.WarmupShape(bucket).Fits(bucket) && r.DropReason(bucket) == ""
}

// DropReason says why the limits rule a bucket out, or is empty if they do not.
func (r *Rules) DropReason(bucket bucketing.Shape) string {
	l := r.limits
	switch {
	case bucket.Phase == bucketing.Decode:
		if !l.ContiguousPA && bucket.Batch > bucket.Blocks {
			return "it has fewer blocks than sequences"
		}
	case bucket.Batch*bucket.Query > l.MaxNumBatchedTokens:
		return fmt.Sprintf("its %d tokens exceed max_num_batched_tokens %d", bucket.Batch*bucket.Query, l.MaxNumBatchedTokens)
	case bucket.Query > l.MaxModelLen:
		return fmt.Sprintf("its query exceeds max_model_len %d", l.MaxModelLen)
	case bucket.Blocks > contextBlocks(l, 1):
		return fmt.Sprintf("its context exceeds the %d blocks of max_model_len %d", contextBlocks(l, 1), l.MaxModelLen)
	}
	return ""
}

// WarmupShape is the dummy step that the engine sends through its lookup to warm a bucket. If
// that lands in another bucket, this one stays cold.
func (r *Rules) WarmupShape(bucket bucketing.Shape) bucketing.Shape {
	l := r.limits
	if bucket.Phase == bucketing.Prefill {
		bucket.Blocks = min(bucket.Blocks, max(0, l.MaxModelLen-bucket.Query)/l.BlockSize)
	} else if l.ContiguousPA {
		bucket.Blocks = max(bucket.Blocks, min(2*bucket.Batch, l.KVBlocks))
	}
	return bucket
}

// LongestPlainPrompt is the longest prompt without context that must run in a bucket without
// context. That is all of them, unless a prompt can come within a block of the length limit: the
// engine warms only one bucket for the last query length then, and the cover needs it to have context.
func (r *Rules) LongestPlainPrompt() int {
	l := r.limits
	if l.MaxNumBatchedTokens <= l.MaxModelLen-l.BlockSize {
		return l.MaxNumBatchedTokens
	}
	return (l.MaxModelLen/l.BlockSize - 1) * l.BlockSize
}
