// Package builtin holds the rules of bucketwarm's own runtime. It shares vllm-gaudi's default sets
// and admissible shapes, but warms exactly what it is given and runs a step in the cheapest bucket
// that fits.
package builtin

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
)

// Name is the engine's name in files and flags.
const Name = "builtin"

// DefaultLimits fill in the limits that [New] is not given.
func DefaultLimits() bucketing.Limits {
	return bucketing.Limits{
		MaxNumSeqs:          128,
		MaxNumBatchedTokens: 2048,
		MaxModelLen:         8192,
		BlockSize:           128,
		KVBlocks:            3584,
	}
}

// Rules implements [bucketing.Rules] for the built-in runtime.
type Rules struct {
	gaudi     *gaudi.Rules
	cost      bucketing.Cost
	inOwnList bucketing.Lookup
}

// New returns the rules for limits, with the default set that defaults selects.
func New(limits bucketing.Limits, defaults bucketing.Defaults) (*Rules, error) {
	if limits.ContiguousPA {
		return nil, fmt.Errorf("the built-in engine has no contiguous paged attention: %w", errors.ErrUnsupported)
	}
	limits = limits.Or(DefaultLimits())
	// The runtime has none of vllm-gaudi's modes, and keeps to the formulas of one version.
	if limits.SpeculativeTokens > 0 {
		return nil, fmt.Errorf("the built-in engine has no speculative decoding: %w", errors.ErrUnsupported)
	}
	defaults.Version = gaudi.Main
	inner, err := gaudi.New(limits, defaults)
	if err != nil {
		return nil, err
	}
	// However the ranges are overridden, a set must hold a full cache with prefixes shared threefold.
	inner = inner.Covering(3 * limits.KVBlocks)
	r := &Rules{gaudi: inner, cost: bucketing.ReferenceCost(limits.BlockSize)}
	r.inOwnList = r.Lookup(r.Default())
	return r, nil
}

// Engine implements [bucketing.Rules].
func (*Rules) Engine() string { return Name }

// Limits implements [bucketing.Rules].
func (r *Rules) Limits() bucketing.Limits { return r.gaudi.Limits() }

// Default implements [bucketing.Rules].
func (r *Rules) Default() bucketing.Set { return r.gaudi.Default() }

// Admissible implements [bucketing.Rules].
func (r *Rules) Admissible() []bucketing.Region { return r.gaudi.Admissible() }

// CanRun serves [bucketing.Runnable].
func (r *Rules) CanRun(shape bucketing.Shape) bool { return r.gaudi.CanRun(shape) }

// Load drops the buckets that the limits rule out, and changes none.
func (r *Rules) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	loaded := bucketing.Set{}
	var problems []bucketing.Problem
	for _, bucket := range buckets {
		if reason := r.gaudi.DropReason(bucket); reason != "" {
			problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: reason})
			continue
		}
		loaded = append(loaded, bucket)
	}
	return loaded, problems
}

// Accepts reports whether the limits allow a bucket.
func (r *Rules) Accepts(bucket bucketing.Shape) bool { return r.gaudi.DropReason(bucket) == "" }

// Prefer orders buckets by the reference cost. No fitted cost takes its place, so that a plan
// and the runtime always agree on where a step goes.
func (r *Rules) Prefer(a, b bucketing.Shape) int {
	return cmp.Or(cmp.Compare(r.cost.StepMillis(a), r.cost.StepMillis(b)), a.Compare(b))
}

// Lookup implements [bucketing.Rules].
func (r *Rules) Lookup(loaded bucketing.Set) bucketing.Lookup {
	return bucketing.FirstFit(loaded, r.Prefer)
}

// Fallback is the shape's bucket in the default set or, past that set, a coarse rounding.
func (r *Rules) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	if i := r.inOwnList(shape); i >= 0 {
		return r.Default()[i], true
	}
	return r.gaudi.Fallback(shape)
}
