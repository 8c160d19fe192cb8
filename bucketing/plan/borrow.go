package plan

import (
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A borrower completes sets for rules whose lookup the planner cannot see into. It takes buckets
// from their default set, so the result is safe but not the smallest.
type borrower struct{ *job }

func (b borrower) plan() (bucketing.Set, []Point, error) {
	return nil, nil, fmt.Errorf("to plan for %s, its rules must implement plan.GridRules: %w", b.rules.Engine(), errors.ErrUnsupported)
}

func (b borrower) complete() (bucketing.Set, error) {
	set := b.pinned.Union(bucketing.TraitsOf(b.rules).Pinned)
	for _, shape := range slices.Backward(bucketing.Outliers(b.rules, b.usage)) {
		if b.rules.Lookup(set)(shape) < 0 {
			bucket, _ := b.rules.Fallback(shape)
			set, _ = b.rules.Load(set.Union(bucketing.Set{bucket}))
		}
	}
	for {
		safety := bucketing.Assess(b.rules, set, nil, b.Criteria)
		shape := safety.Slowest
		if !safety.Covered {
			shape = safety.Uncovered[0].Smallest()
		} else if safety.WorstSlowdown <= b.MaxSlowdown {
			return b.prune(set), nil
		}
		bucket, _ := b.rules.Fallback(shape)
		if i := b.lookupDefault(shape); i >= 0 {
			bucket = b.rules.Default()[i]
		}
		if set.Contains(bucket) {
			return set, nil // the caller's check says what is left
		}
		set = set.Union(bucketing.Set{bucket})
	}
}

// prune drops each borrowed bucket that the safe set can do without.
func (b borrower) prune(set bucketing.Set) bucketing.Set {
	for _, bucket := range set.Without(b.pinned) {
		if fewer := set.Without(bucketing.Set{bucket}); b.verify(fewer) == nil {
			set = fewer
		}
	}
	return set
}
