// Package sglangjax models the compiled graphs of SGLang-JAX, which serves on TPUs and CPUs. It has a
// list of request counts for decodes and a list of token counts for prefills. It ends each list at
// its limit, whatever it is given, so every step has a bucket and a list decides only how many
// graphs are compiled and how far steps are padded.
//
// Its settings are described by [bucketing.Limits], for all data-parallel ranks together:
//
//   - MaxNumSeqs is its final max_running_requests.
//   - MaxNumBatchedTokens is the smaller of chunked_prefill_size and max_prefill_tokens, times the ranks.
//   - SizeMultiple is the number of ranks. A step's size is that many times the busiest rank's.
package sglangjax

import (
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/internal/sizelist"
)

// Name is the engine's name in files and flags.
const Name = "sglang-jax"

// The engine's own lists before its filters, as they were in estimatedRelease.
var (
	usualTokensPerRank = []int{64, 128, 256, 512, 1024, 2048, 4096, 8192}
	usualRequests      = []int{1, 2, 4, 8, 16, 32, 64, 128, 256}
)

const estimatedRelease = "2026-08"

// tokenTile is what a plan makes each rank's tokens a multiple of, since a TPU lays arrays out in
// tiles of up to that many rows. The engine itself takes any size.
const tokenTile = 16

// Rules implements [bucketing.Rules] for SGLang-JAX.
type Rules struct {
	sizelist.Base
	// estimate names the release whose formulas gave the own list. It is empty if the engine reported it.
	estimate string
	// ranks is the data-parallel size.
	ranks int
	// mostRequests and mostTokens are the sizes that the engine ends its lists with.
	mostRequests, mostTokens int
}

// New needs the limits on sequences and on tokens in a step. Of defaults it uses OwnList.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	base, err := sizelist.NewBase(limits)
	if err != nil {
		return nil, err
	}
	if limits.SpeculativeTokens > 0 {
		return nil, fmt.Errorf("speculative decoding on SGLang-JAX is not modelled: %w", errors.ErrUnsupported)
	}
	if limits.GraphMode != "" || limits.MaxCaptureSize > 0 || limits.MaxPrefillCaptureSize > 0 {
		return nil, errors.New("SGLang-JAX compiles a graph for every step, so it takes no graph mode and no ceiling")
	}
	r := &Rules{Base: base, ranks: max(1, limits.SizeMultiple), mostTokens: limits.MaxNumBatchedTokens}
	r.mostRequests = min(limits.MaxNumSeqs, r.mostTokens) / r.ranks * r.ranks
	if r.mostRequests == 0 || r.mostTokens%r.ranks != 0 {
		return nil, fmt.Errorf("%d requests and %d tokens cannot be divided among %d data-parallel ranks",
			limits.MaxNumSeqs, r.mostTokens, r.ranks)
	}

	ownList := r.usualList()
	r.estimate = estimatedRelease
	if defaults.OwnList != nil {
		ownList, _ = r.Load(defaults.OwnList)
		r.estimate = ""
	}
	prefills := bucketing.Interval{Max: r.mostTokens}
	decodes := bucketing.Interval{Max: r.mostRequests}
	r.Base = sizelist.Holding(base, ownList, prefills, decodes)
	return r, nil
}

// usualList is the engine's own list when neither the user nor the model has a say in it.
func (r *Rules) usualList() bucketing.Set {
	listed := sizelist.Buckets(bucketing.Decode, usualRequests...)
	for _, tokens := range usualTokensPerRank {
		listed = listed.Union(sizelist.Buckets(bucketing.Prefill, tokens*r.ranks))
	}
	loaded, _ := r.Load(listed)
	return loaded
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Traits serves [bucketing.TraitsOf].
func (r *Rules) Traits() bucketing.Traits {
	return bucketing.Traits{PrefillFirst: true, Estimate: r.estimate}
}

// Fallback implements [bucketing.Rules]. No step that the engine can run misses, but it has no way
// to run one without a graph: JAX would compile for it.
func (r *Rules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	bucket, _ := r.Base.Fallback(shape)
	return bucket, true
}

// CanRun serves [bucketing.Runnable].
func (r *Rules) CanRun(shape bucketing.Shape) bool {
	return r.Base.CanRun(shape) && (shape.Phase == bucketing.Prefill || shape.Batch <= r.mostRequests)
}

// Load implements [bucketing.Rules].
func (r *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	loaded, problems := sizelist.Load(buckets, func(bucket bucketing.Shape) sizelist.Verdict {
		if bucket.Phase == bucketing.Decode {
			return r.judgeDecode(bucket.Size())
		}
		return r.judgePrefill(bucket.Size())
	})
	ends := bucketing.Set{
		bucketing.SizeBucket(bucketing.Prefill, r.mostTokens),
		bucketing.SizeBucket(bucketing.Decode, r.mostRequests),
	}
	return loaded.Union(ends), problems
}

func (r *Rules) judgeDecode(requests int) sizelist.Verdict {
	switch {
	case requests > r.mostRequests:
		return sizelist.Drop(fmt.Sprintf("no decode has more than %d requests", r.mostRequests))
	case requests%r.ranks != 0:
		return sizelist.Drop(fmt.Sprintf("%d data-parallel ranks cannot share it evenly", r.ranks))
	}
	return sizelist.Keep(sizelist.Buckets(bucketing.Decode, requests))
}

func (r *Rules) judgePrefill(listed int) sizelist.Verdict {
	tokens := listed / r.ranks * r.ranks
	held := sizelist.Buckets(bucketing.Prefill, tokens)
	switch {
	case tokens > r.mostTokens:
		return sizelist.Drop(fmt.Sprintf("no prefill has more than %d tokens", r.mostTokens))
	case tokens < r.mostRequests:
		return sizelist.Drop(fmt.Sprintf("a prefill graph needs a token for each of %d requests", r.mostRequests))
	case tokens != listed:
		return sizelist.Alter(held, fmt.Sprintf("it is rounded down to %d, for %d data-parallel ranks", tokens, r.ranks))
	}
	return sizelist.Keep(held)
}

// SizeLists describes the list for decodes and the list for prefills.
func (r *Rules) SizeLists() []bucketing.SizeList {
	decodes := sizelist.ForPhase(bucketing.Decode, r.ranks, r.mostRequests, r.mostRequests)

	step := r.ranks * tokenTile
	offTile := func(tokens int) bool { return tokens%step != 0 }
	if slices.ContainsFunc(r.Default().Sizes(bucketing.Prefill), offTile) {
		step = r.ranks
	}
	prefills := sizelist.ForPhase(bucketing.Prefill, step, r.mostTokens, r.mostTokens)
	// No prefill graph has fewer tokens than a batch has requests, so the first takes all shorter steps.
	shortest := bucketing.RoundUp(r.mostRequests, step)
	prefills.After = shortest - step
	prefills.Size = func(shape bucketing.Shape) int {
		if shape.Phase != bucketing.Prefill {
			return 0
		}
		return max(shape.Size(), shortest)
	}

	// An own list that is not the usual one may come from a model whose kernels take only some
	// sizes, as fused MoE does. Nothing but those sizes is then known to run.
	if own := r.Default(); !slices.Equal(own, r.usualList()) {
		decodes.Only = own.Sizes(bucketing.Decode)
		prefills.Only = own.Sizes(bucketing.Prefill)
	}
	return []bucketing.SizeList{decodes, prefills}
}

// Args are the arguments that make the engine compile buckets.
func (r *Rules) Args(buckets bucketing.Set) []string {
	loaded, _ := r.Load(buckets)
	return slices.Concat(
		sizelist.Flag("--precompile-token-paddings", loaded.Sizes(bucketing.Prefill)),
		sizelist.Flag("--precompile-bs-paddings", loaded.Sizes(bucketing.Decode)),
	)
}
