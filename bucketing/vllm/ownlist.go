package vllm

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
)

// HasSeparateLists reports whether a release, such as "0.34.1", has a list for each phase. A version
// that is empty or no number is taken to have one list.
func HasSeparateLists(version string) bool {
	var major, minor int
	_, err := fmt.Sscanf(version, "%d.%d", &major, &minor)
	return err == nil && (major > 0 || minor >= 34)
}

// vLLM's own list is this ladder, up to twice a full batch or usualCeiling. On Blackwell GPUs it goes
// further, which only vLLM itself can report.
var ladder = sizelist.Ladder{
	{First: 1, Step: 1}, {First: 2, Step: 2}, {First: 4, Step: 4}, {First: 8, Step: 8}, {First: 256, Step: 16},
}

const usualCeiling = 512

// estimateOwnList returns the list that vLLM logs when it is given none, and the release that the
// formula is from.
func (r *Rules) estimateOwnList(version string) (listed bucketing.Set, release string) {
	limits := r.Limits()
	sizesUpTo := func(userCeiling int) []int {
		largest := cmp.Or(userCeiling, min(2*limits.MaxNumSeqs*r.width, usualCeiling))
		sizes := ladder.UpTo(min(largest, limits.MaxNumBatchedTokens))
		if limits.MaxNumBatchedTokens <= largest {
			sizes = append(sizes, limits.MaxNumBatchedTokens)
		}
		if HasSeparateLists(version) && r.fullBatch() <= largest {
			sizes = append(sizes, r.fullBatch())
		}
		return slices.DeleteFunc(sizes, func(size int) bool { return size%r.ranks() != 0 })
	}

	listed = sizelist.Buckets(bucketing.Prefill, sizesUpTo(r.userCeiling(bucketing.Prefill))...)
	if r.separate {
		var requests []int
		for _, size := range sizesUpTo(r.userCeiling(bucketing.Decode)) {
			requests = append(requests, min(bucketing.CeilDiv(size, r.width), limits.MaxNumSeqs))
		}
		listed = listed.Union(sizelist.Buckets(bucketing.Decode, requests...))
	}
	if HasSeparateLists(version) {
		return listed, "0.34"
	}
	return listed, "0.27"
}

// captured returns the graphs that vLLM captures for the list that it has logged. It logs the one
// list before speculative decoding rounds it, and never rounds a size past the largest.
func (r *Rules) captured(listed bucketing.Set) bucketing.Set {
	if !r.separate && r.width > 1 {
		largest := r.largestTokens(listed)
		// The newer model runner rounds only its decodes, so other steps keep a graph up to the end.
		rounded := []int{max(r.multiple, largest/r.multiple*r.multiple)}
		for _, bucket := range listed {
			if size := bucketing.RoundUp(r.Tokens(bucket), r.multiple); size <= largest {
				rounded = append(rounded, size)
			}
		}
		listed = sizelist.Buckets(bucketing.Prefill, rounded...)
	}
	loaded, _ := r.Load(listed)
	return loaded
}
