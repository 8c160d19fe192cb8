package plan

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Completion is a set that was made safe.
type Completion struct {
	// Buckets is the safe set.
	Buckets bucketing.Set
	// Added are those of Buckets that were not given.
	Added bucketing.Set
	// Skipped are the given buckets that are not in Buckets, with the reasons.
	Skipped []bucketing.Problem
}

// Complete keeps what the engine can use of buckets, and adds the fewest that make the set safe.
func Complete(rules bucketing.Rules, buckets bucketing.Set, options Options) (Completion, error) {
	loaded, problems := rules.Load(buckets)
	all := loaded
	for _, gap := range bucketing.Check(rules, bucketing.ReferenceCost(rules.Limits().BlockSize), all).Uncovered {
		for _, region := range rules.Admissible() {
			if region.Phase == gap.Phase && rules.Lookup(all)(region.Largest()) < 0 {
				bucket, _ := rules.Fallback(region.Largest())
				all, _ = rules.Load(all.Union(bucketing.Set{bucket, region.Largest()}))
			}
		}
	}
	return Completion{Buckets: all, Added: all.Without(buckets), Skipped: problems}, nil
}
