// Package vllm models the CUDA graphs of vLLM. It captures them all at start-up, and runs a step
// that fits none of them without a graph.
//
// Before release 0.34, vLLM has one list of token counts. It captures a piecewise graph for each
// size, which is a prefill bucket here, and a full graph for each size that a decode can have, which
// is a decode bucket. From 0.34 each kind of graph has a list of its own.
//
// Its settings are described by [bucketing.Limits]:
//
//   - GraphMode is its cudagraph_mode: empty for FULL_AND_PIECEWISE, mixed for PIECEWISE and FULL,
//     and decode-only for FULL_DECODE_ONLY.
//   - MaxCaptureSize is a ceiling in tokens that the user set. With a list for each phase it holds
//     for decodes, and MaxPrefillCaptureSize for prefills.
//   - SpeculativeTokens adds that many tokens to each request of a decode.
//   - SizeMultiple is the tensor-parallel size under sequence parallelism.
package vllm

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
)

// Name is the engine's name in files and flags.
const Name = "vllm"

// Rules implements [bucketing.Rules] for vLLM.
type Rules struct {
	sizelist.Base
	// estimate names the release whose formulas gave the own list. It is empty if vLLM reported it.
	estimate string
	// separate means that prefills and decodes each have a list.
	separate bool
	// width is the number of tokens that a request has in a decode.
	width int
	// multiple is what the tokens of a decode graph, and any size of the one list, are multiples of.
	multiple int
	// widestDecode is the tokens of the widest decode that every set must have a full graph for.
	widestDecode int
	// longestPrefill is the tokens of the longest other step that every set must have a graph for.
	longestPrefill int
}

// New needs the limits on sequences and on tokens in a step. Of defaults it uses OwnList, and
// Version to tell whether there is one list or two.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	base, err := sizelist.NewBase(limits)
	if err != nil {
		return nil, err
	}
	r := &Rules{Base: base, width: 1 + limits.SpeculativeTokens}
	r.separate = HasSeparateLists(defaults.Version) && limits.GraphMode != bucketing.MixedGraphs
	r.multiple = max(r.width, limits.SizeMultiple)
	if r.multiple%r.width != 0 || r.multiple%r.ranks() != 0 || r.multiple > r.ceiling(bucketing.Decode) {
		return nil, fmt.Errorf("vLLM has no sizes up to %d that suit both %d tokens a request and multiples of %d",
			r.ceiling(bucketing.Decode), r.width, r.ranks())
	}

	listed := defaults.OwnList
	if listed == nil {
		listed, r.estimate = r.estimateOwnList(defaults.Version)
	}
	ownList := r.captured(listed)

	// vLLM's own list often stops just short of a full batch, which then loses its full graph. A set
	// must close that gap, as long as it takes no larger graph than vLLM or the user has allowed.
	allowed := r.largestTokens(ownList)
	if r.separate {
		allowed = r.largestTokens(ownList.Phase(bucketing.Decode))
	}
	allowed = cmp.Or(r.userCeiling(bucketing.Decode), allowed)
	r.widestDecode = min(r.fullBatch(), allowed) / r.multiple * r.multiple

	// A ceiling may be the end of a list that the user gave, which an estimate would stop short of.
	r.longestPrefill = sizelist.Largest(ownList, bucketing.Prefill)
	if r.estimate != "" && r.userCeiling(bucketing.Prefill) > 0 && limits.GraphMode != bucketing.DecodeGraphs {
		r.longestPrefill = max(r.longestPrefill, r.ceiling(bucketing.Prefill)/r.multiple*r.multiple)
	}

	prefills := bucketing.Interval{Max: r.longestPrefill}
	decodes := bucketing.Interval{Max: r.widestDecode / r.width}
	r.Base = sizelist.Holding(base, ownList, prefills, decodes)
	return r, nil
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Traits serves [bucketing.TraitsOf].
func (r *Rules) Traits() bucketing.Traits { return bucketing.Traits{Estimate: r.estimate} }

// Separate reports whether prefills and decodes each have a list.
func (r *Rules) Separate() bool { return r.separate }

// Tokens is the number of tokens in a step of some shape.
func (r *Rules) Tokens(shape bucketing.Shape) int {
	if shape.Phase == bucketing.Decode {
		return shape.Batch * r.width
	}
	return shape.Size()
}

func (r *Rules) largestTokens(set bucketing.Set) int {
	return max(sizelist.Largest(set, bucketing.Prefill), sizelist.Largest(set, bucketing.Decode)*r.width)
}

// ranks is the number of ranks that a step's tokens are divided among.
func (r *Rules) ranks() int { return max(1, r.Limits().SizeMultiple) }

// fullBatch is the tokens of the widest decode that may have a graph.
func (r *Rules) fullBatch() int {
	return min(r.Limits().MaxNumSeqs*r.width, r.ceiling(bucketing.Decode))
}

// userCeiling is the most tokens that the user allows in a graph of one phase, or 0 for any number.
func (r *Rules) userCeiling(phase bucketing.Phase) int {
	limits := r.Limits()
	switch {
	case r.separate && phase == bucketing.Prefill:
		return limits.MaxPrefillCaptureSize
	case limits.GraphMode == bucketing.MixedGraphs: // decodes run in the graphs for prefills
		return cmp.Or(limits.MaxPrefillCaptureSize, limits.MaxCaptureSize)
	}
	return limits.MaxCaptureSize
}

// ceiling is the most tokens that a graph of one phase can have.
func (r *Rules) ceiling(phase bucketing.Phase) int {
	budget := r.Limits().MaxNumBatchedTokens
	return min(budget, cmp.Or(r.userCeiling(phase), budget))
}

// Buckets are what vLLM captures for one size of a list that both phases share.
func (r *Rules) Buckets(size int) bucketing.Set {
	var buckets bucketing.Set
	mode := r.Limits().GraphMode
	if mode != bucketing.DecodeGraphs {
		buckets = append(buckets, bucketing.SizeBucket(bucketing.Prefill, size))
	}
	// A full graph has a slot for each request, so none is wider than a batch can be. A mixed graph
	// takes any decode that fits.
	mostRequests := r.Limits().MaxNumSeqs
	if mode == bucketing.MixedGraphs {
		mostRequests = bucketing.MaxBatch
	}
	if requests := size / r.width; requests <= mostRequests {
		buckets = append(buckets, bucketing.SizeBucket(bucketing.Decode, requests))
	}
	return buckets
}

// Graphs serves [bucketing.Graphs]. In the mixed mode, both buckets of a size are one graph.
func (r *Rules) Graphs(loaded bucketing.Set) bucketing.Set {
	if r.Limits().GraphMode == bucketing.MixedGraphs {
		return loaded.Phase(bucketing.Prefill)
	}
	return loaded
}

// Load implements [bucketing.Rules].
func (r *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	if r.separate {
		return sizelist.Load(buckets, r.judgeInOwnPhase)
	}
	return sizelist.Load(buckets, r.judgeInSharedList)
}

func (r *Rules) judgeInSharedList(bucket bucketing.Shape) sizelist.Verdict {
	size := bucketing.RoundUp(r.Tokens(bucket), r.width)
	if reason := r.objection(bucket.Phase, size); reason != "" {
		return sizelist.Drop(reason)
	}
	held := r.Buckets(size)
	switch {
	case len(held) == 0:
		return sizelist.Drop("only decodes get a graph in this mode, and none has that many tokens")
	case size != r.Tokens(bucket):
		return sizelist.Alter(held, fmt.Sprintf("speculative decoding rounds it up to %d, a multiple of %d", size, r.width))
	case len(held.Phase(bucketing.Decode)) == 0 && bucket.Phase == bucketing.Decode:
		return sizelist.Alter(held, fmt.Sprintf("it is above max_num_seqs %d, so it gets a PIECEWISE graph and no FULL one",
			r.Limits().MaxNumSeqs))
	}
	return sizelist.Keep(held)
}

func (r *Rules) judgeInOwnPhase(bucket bucketing.Shape) sizelist.Verdict {
	limits := r.Limits()
	if bucket.Phase == bucketing.Prefill && limits.GraphMode == bucketing.DecodeGraphs {
		return sizelist.Drop("only decodes get a graph in this mode")
	}
	if bucket.Phase == bucketing.Decode && bucket.Batch > limits.MaxNumSeqs {
		return sizelist.Drop(fmt.Sprintf("it is above max_num_seqs %d", limits.MaxNumSeqs))
	}
	if reason := r.objection(bucket.Phase, r.Tokens(bucket)); reason != "" {
		return sizelist.Drop(reason)
	}
	return sizelist.Keep(sizelist.Buckets(bucket.Phase, bucket.Size()))
}

// objection says why no graph may have that many tokens, or returns "".
func (r *Rules) objection(phase bucketing.Phase, tokens int) string {
	switch {
	case tokens > r.Limits().MaxNumBatchedTokens:
		return fmt.Sprintf("its %d tokens exceed max_num_batched_tokens %d", tokens, r.Limits().MaxNumBatchedTokens)
	case tokens > r.ceiling(phase):
		return fmt.Sprintf("its %d tokens exceed the ceiling of %d that was set", tokens, r.ceiling(phase))
	case tokens%r.ranks() != 0:
		return fmt.Sprintf("sequence parallelism needs a multiple of %d", r.ranks())
	}
	return ""
}

// SizeLists describes the sizes that a plan chooses from.
func (r *Rules) SizeLists() []bucketing.SizeList {
	lastPrefill := r.ceiling(bucketing.Prefill)
	if r.Limits().GraphMode == bucketing.DecodeGraphs {
		lastPrefill = 0
	}
	if r.separate {
		decodes := sizelist.ForPhase(bucketing.Decode, r.multiple/r.width, r.widestDecode/r.width, r.fullBatch()/r.width)
		decodes.Headroom = 1
		return []bucketing.SizeList{decodes, sizelist.ForPhase(bucketing.Prefill, r.ranks(), r.longestPrefill, lastPrefill)}
	}

	// vLLM never tries the next size up, and a size above a full batch has no full graph. So the one
	// list is cut where a decode must find its size: at the widest that is required, and at a full batch.
	part := func(after, required, last int) bucketing.SizeList {
		return bucketing.SizeList{
			After: after, Required: required, Last: last, Step: r.multiple, Size: r.Tokens, Buckets: r.Buckets,
		}
	}
	fullBatch := r.fullBatch() / r.multiple * r.multiple
	widerDecodes := part(r.widestDecode, 0, fullBatch)
	widerDecodes.Headroom = 1
	longer := part(fullBatch, 0, lastPrefill)
	if r.longestPrefill > fullBatch {
		longer.Required = r.longestPrefill
	}
	return []bucketing.SizeList{part(0, r.widestDecode, r.widestDecode), widerDecodes, longer}
}

// Sizes returns the distinct token counts of the graphs that vLLM captures for buckets.
func (r *Rules) Sizes(buckets bucketing.Set) []int {
	loaded, _ := r.Load(buckets)
	var sizes []int
	for _, bucket := range loaded {
		sizes = append(sizes, r.Tokens(bucket))
	}
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

// The keys of vLLM's --compilation-config that hold a list for each phase.
const (
	PrefillListKey = "prefill_cudagraph_capture_token_sizes"
	DecodeListKey  = "decode_cudagraph_capture_request_sizes"
)

// Args are the arguments that make vLLM capture buckets. They go last, so that a list cannot
// swallow a positional argument.
func (r *Rules) Args(buckets bucketing.Set) []string {
	if !r.separate {
		return sizelist.Flag("--cudagraph-capture-sizes", r.Sizes(buckets))
	}
	loaded, _ := r.Load(buckets)
	lists := map[string][]int{DecodeListKey: loaded.Sizes(bucketing.Decode)}
	if tokens := loaded.Sizes(bucketing.Prefill); len(tokens) > 0 {
		lists[PrefillListKey] = tokens
	}
	config, _ := json.Marshal(lists) // lists of numbers always encode
	return []string{"--compilation-config", string(config)}
}
