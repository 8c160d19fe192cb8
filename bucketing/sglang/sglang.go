// Package sglang models the CUDA graphs of SGLang. It has a list of request counts for decodes and a
// list of token counts for prefills, and runs a step that fits neither without a graph.
//
// Its settings are described by [bucketing.Limits], for one data-parallel group:
//
//   - MaxNumSeqs is its request pool, and MaxNumBatchedTokens its chunked_prefill_size.
//   - MaxCaptureSize and MaxPrefillCaptureSize are ceilings that the user set, in requests and tokens.
//   - SizeMultiple is what its parallel layout needs decode sizes to be multiples of.
//   - GraphMode is decode-only if prefill graphs are off.
package sglang

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
)

// Name is the engine's name in files and flags.
const Name = "sglang"

// maxPrefillGrowth is how many times its tokens SGLang pads a prefill to. Past that it uses no graph.
const maxPrefillGrowth = 2

// The formulas for SGLang's own lists, as they were in estimatedRelease.
var (
	decodeLadder = sizelist.Ladder{
		{First: 1, Step: 1}, {First: 2, Step: 2}, {First: 4, Step: 4}, {First: 16, Step: 8},
		{First: 256, Step: 16}, {First: 512, Step: 32},
	}
	speculativeLadder = sizelist.Ladder{
		{First: 1, Step: 1}, {First: 8, Step: 2}, {First: 32, Step: 8}, {First: 40, Step: 4},
		{First: 64, Step: 8}, {First: 256, Step: 16},
	}
	prefillLadder = sizelist.Ladder{
		{First: 4, Step: 4}, {First: 32, Step: 16}, {First: 256, Step: 32}, {First: 512, Step: 64},
		{First: 1024, Step: 256}, {First: 4096, Step: 512},
	}
)

const (
	estimatedRelease = "2026-08"
	// usualWidestDecode is where the decode list ends on a GPU of 80 GiB. It runs from 8 to 512 with
	// the GPU's memory, which only SGLang itself can report.
	usualWidestDecode = 256
)

// Rules implements [bucketing.Rules] for SGLang.
type Rules struct {
	sizelist.Base
	// estimate names the release whose formulas gave the own list. It is empty if SGLang reported it.
	estimate string
	// multiple is what every decode size is a multiple of.
	multiple int
	// pool is the request pool, which SGLang rounds up so that a full batch has a graph.
	pool int
	// decodeCeiling and prefillCeiling are the largest sizes that may be passed.
	decodeCeiling, prefillCeiling int
}

// New needs the limits on sequences and on tokens in a step. Of defaults it uses OwnList.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	base, err := sizelist.NewBase(limits)
	if err != nil {
		return nil, err
	}
	if limits.GraphMode == bucketing.MixedGraphs {
		return nil, errors.New("SGLang has no mixed graphs: leave out graph_mode, or make it decode-only")
	}
	r := &Rules{Base: base, multiple: max(1, limits.SizeMultiple)}
	r.pool = bucketing.RoundUp(limits.MaxNumSeqs, r.multiple)
	r.decodeCeiling = min(r.pool, cmp.Or(limits.MaxCaptureSize, r.pool))
	r.prefillCeiling = min(limits.MaxNumBatchedTokens, cmp.Or(limits.MaxPrefillCaptureSize, limits.MaxNumBatchedTokens))
	if limits.GraphMode == bucketing.DecodeGraphs {
		r.prefillCeiling = 0
	}

	listed := defaults.OwnList
	if listed == nil {
		listed = r.estimateOwnList()
		r.estimate = estimatedRelease
	}
	// Later releases round the user's ceiling up themselves, as they do the pool.
	rounded := bucketing.RoundUp(r.decodeCeiling, r.multiple)
	if defaults.OwnList.Contains(bucketing.SizeBucket(bucketing.Decode, rounded)) {
		r.decodeCeiling = rounded
	}
	ownList, _ := r.Load(listed)

	widest := sizelist.Largest(ownList, bucketing.Decode)
	if widest == 0 {
		return nil, fmt.Errorf("SGLang has no decode size up to %d that is a multiple of %d", r.decodeCeiling, r.multiple)
	}
	var prefills bucketing.Interval
	if sizes := ownList.Sizes(bucketing.Prefill); len(sizes) > 0 {
		prefills = bucketing.Interval{Min: bucketing.CeilDiv(sizes[0], maxPrefillGrowth), Max: sizes[len(sizes)-1]}
	}
	r.Base = sizelist.Holding(base, ownList, prefills, bucketing.Interval{Max: min(widest, limits.MaxNumSeqs)})
	return r, nil
}

func (r *Rules) estimateOwnList() bucketing.Set {
	ladder := decodeLadder
	if r.Limits().SpeculativeTokens > 0 {
		ladder = speculativeLadder
	}
	widest := cmp.Or(r.Limits().MaxCaptureSize, usualWidestDecode)
	decodes := sizelist.Buckets(bucketing.Decode, append(ladder.UpTo(widest), widest)...)
	tokens := prefillLadder.UpTo(r.prefillCeiling)
	if r.Limits().MaxPrefillCaptureSize > 0 && r.prefillCeiling > 0 {
		tokens = append(tokens, r.prefillCeiling) // it may be the end of a list that the user gave
	}
	return decodes.Union(sizelist.Buckets(bucketing.Prefill, tokens...))
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Traits serves [bucketing.TraitsOf].
func (r *Rules) Traits() bucketing.Traits {
	return bucketing.Traits{PrefillFirst: true, Estimate: r.estimate}
}

// Load implements [bucketing.Rules].
func (r *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	return sizelist.Load(buckets, func(bucket bucketing.Shape) sizelist.Verdict {
		if bucket.Phase == bucketing.Decode {
			return r.judgeDecode(bucket.Size())
		}
		return r.judgePrefill(bucket.Size())
	})
}

func (r *Rules) judgeDecode(requests int) sizelist.Verdict {
	switch {
	case min(requests, r.pool) > r.decodeCeiling:
		return sizelist.Drop(fmt.Sprintf("it is above the ceiling of %d requests that was set", r.decodeCeiling))
	case requests > r.pool:
		reason := fmt.Sprintf("it is lowered to the request pool of %d", r.pool)
		return sizelist.Alter(sizelist.Buckets(bucketing.Decode, r.pool), reason)
	case requests%r.multiple != 0:
		return sizelist.Drop(fmt.Sprintf("the parallel layout needs a multiple of %d", r.multiple))
	}
	return sizelist.Keep(sizelist.Buckets(bucketing.Decode, requests))
}

func (r *Rules) judgePrefill(tokens int) sizelist.Verdict {
	switch {
	case r.Limits().GraphMode == bucketing.DecodeGraphs:
		return sizelist.Drop("only decodes get a graph in this mode")
	case tokens > r.Limits().MaxNumBatchedTokens:
		return sizelist.Drop(fmt.Sprintf("no prefill has more than %d tokens", r.Limits().MaxNumBatchedTokens))
	case tokens > r.prefillCeiling:
		return sizelist.Drop(fmt.Sprintf("it is above the ceiling of %d tokens that was set", r.prefillCeiling))
	}
	return sizelist.Keep(sizelist.Buckets(bucketing.Prefill, tokens))
}

// pads reports whether SGLang pads a shape as far as a bucket that it fits.
func pads(shape, bucket bucketing.Shape) bool {
	return shape.Phase == bucketing.Decode || bucket.Query <= maxPrefillGrowth*shape.Size()
}

// Lookup implements [bucketing.Rules].
func (r *Rules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	smallestFit := r.Base.Lookup(loaded)
	return func(shape bucketing.Shape) int {
		i := smallestFit(shape)
		if i < 0 || !pads(shape, loaded[i]) {
			return -1
		}
		return i
	}
}

// SizeLists describes the list for decodes and the list for prefills.
func (r *Rules) SizeLists() []bucketing.SizeList {
	widest := sizelist.Largest(r.Default(), bucketing.Decode)
	decodes := sizelist.ForPhase(bucketing.Decode, r.multiple, widest, r.decodeCeiling)
	// SGLang sets memory aside in proportion to its widest graph, so the list goes past its own only
	// as far as a recorded batch.
	decodes.Headroom = 1

	longest := sizelist.Largest(r.Default(), bucketing.Prefill)
	prefills := sizelist.ForPhase(bucketing.Prefill, 1, longest, r.prefillCeiling)
	prefills.Pads = pads
	return []bucketing.SizeList{decodes, prefills}
}

// Args are the arguments that make SGLang capture buckets, in their spelling since June 2026.
func (r *Rules) Args(buckets bucketing.Set) []string {
	loaded, _ := r.Load(buckets)
	return slices.Concat(
		sizelist.Flag("--cuda-graph-bs-decode", loaded.Sizes(bucketing.Decode)),
		sizelist.Flag("--cuda-graph-bs-prefill", loaded.Sizes(bucketing.Prefill)),
	)
}
