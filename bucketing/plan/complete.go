package plan

import (
	"fmt"
	"slices"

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

// maxGiven is a hundred times a usual default set.
const maxGiven = 20_000

// Complete keeps what the engine can use of buckets, and adds the fewest that make the set safe.
// Of the options it uses Cost, MaxSlowdown and Align. For rules of your own that are not
// [GridRules], it adds buckets of their default set, which may be more than the fewest.
//
// Where vllm-gaudi can warm only one more bucket for a query length and the cover needs a wider
// one than was given, the wider one takes its place.
//
// Deprecated: use [CompleteFor].
func Complete(rules bucketing.Rules, buckets bucketing.Set, options Options) (Completion, error) {
	return complete(rules, buckets, nil, options)
}

// CompleteFor keeps what the engine can use of buckets, and adds the fewest that make the set safe
// by [bucketing.Assess] with the same arguments. usage may be nil.
func CompleteFor(rules bucketing.Rules, buckets bucketing.Set, usage bucketing.Usage, criteria bucketing.Criteria) (Completion, error) {
	return complete(rules, buckets, usage, Options{Criteria: criteria})
}

func complete(rules bucketing.Rules, buckets bucketing.Set, usage bucketing.Usage, options Options) (Completion, error) {
	job, err := newJob(rules, bucketing.Usage{}, options)
	if err != nil {
		return Completion{}, err
	}
	if len(buckets) > maxGiven {
		return Completion{}, fmt.Errorf("%d buckets are over the limit of %d, and would take hours to warm", len(buckets), maxGiven)
	}
	loaded, problems := rules.Load(buckets)
	set := job.reachable(job.warmable(loaded))
	if job.verify(set) != nil {
		// The given buckets stand for their traffic, which an added one should not slow down.
		job.pinned = set
		for _, bucket := range set {
			job.usage[bucket] = 1
		}
		if set, err = job.solver().complete(); err != nil {
			return Completion{}, err
		}
		set = job.reachable(set)
		if err := job.verify(set); err != nil {
			return Completion{}, err
		}
	}

	if job.usage = usage; len(usage) > 0 && job.verify(set) != nil {
		job.pinned = set
		if set, err = (borrower{job}).complete(); err != nil {
			return Completion{}, err
		}
		if err := job.verify(set); err != nil {
			return Completion{}, err
		}
	}

	completion := Completion{Buckets: set, Added: set.Without(buckets)}
	if job.capturesGraphs() {
		completion.Added = set.Without(loaded) // the twins of a size were given with it
	}
	lookup := rules.Lookup(set)
	for _, bucket := range buckets.Without(set) {
		skipped := bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: "no step can reach it under these limits"}
		if i := slices.IndexFunc(problems, func(p bucketing.Problem) bool { return p.Bucket == bucket && p.Fate != bucketing.Misused }); i >= 0 {
			skipped = problems[i]
		} else if i := lookup(bucket); i >= 0 && inLimits(rules, bucket) {
			skipped.Fate, skipped.Reason = bucketing.Altered, fmt.Sprintf("%v takes its place", set[i])
		}
		completion.Skipped = append(completion.Skipped, skipped)
	}
	return completion, nil
}

// warmable leaves out the buckets that cannot be warmed, and those that keep a wider one cold.
func (j *job) warmable(loaded bucketing.Set) bucketing.Set {
	quirks, ok := j.rules.(dummyWarmup)
	if !ok {
		return loaded
	}
	var kept bucketing.Set
	for i, bucket := range loaded {
		dummy := quirks.WarmupShape(bucket)
		if dummy.Fits(bucket) && (i+1 == len(loaded) || quirks.WarmupShape(loaded[i+1]) != dummy) {
			kept = append(kept, bucket)
		}
	}
	return kept
}

// reachable leaves out the buckets that no step can run in.
func (j *job) reachable(set bucketing.Set) bucketing.Set {
	return set.Without(bucketing.Assess(j.rules, set, nil, j.Criteria).Unreachable)
}
