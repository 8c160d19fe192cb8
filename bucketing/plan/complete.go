package plan

import (
	"fmt"
	"slices"
	"strings"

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

// CompleteFor keeps what the engine can use of buckets, and adds the fewest that make the set safe by
// [bucketing.Assess] with the same arguments. usage may be nil. For rules that have blocks and are not
// [GridRules], it adds buckets of their own list, which may be more than the fewest.
//
// Where the engine can warm only one more bucket for a query length, and the cover needs a wider one
// than was given, the wider one takes its place.
func CompleteFor(
	rules bucketing.Rules, buckets bucketing.Set, usage bucketing.Usage, criteria bucketing.Criteria,
) (Completion, error) {
	p, err := newProblem(rules, usage, Options{Criteria: criteria})
	if err != nil {
		return Completion{}, err
	}
	if err := checkGiven(buckets.Without(rules.Default())); err != nil {
		return Completion{}, err
	}
	loaded, problems := rules.Load(buckets)
	set, err := p.complete(loaded)
	if err != nil {
		return Completion{}, err
	}

	completion := Completion{Buckets: set, Added: set.Without(buckets)}
	if !bucketing.CountsBlocks(rules) {
		// One listed size can stand for several graphs, and those were given with it.
		completion.Added = set.Without(loaded)
	}
	completion.Skipped = explainSkipped(rules, buckets.Without(set), problems, set)
	return completion, nil
}

// checkGiven refuses buckets that would take minutes even to assess.
func checkGiven(given bucketing.Set) error {
	if len(given) > maxGiven {
		return fmt.Errorf("%d buckets are over the limit of %d, and would take hours to warm", len(given), maxGiven)
	}
	for _, phase := range []bucketing.Phase{bucketing.Prefill, bucketing.Decode} {
		cuts := bucketing.CutsOf(given.Phase(phase))
		if err := checkCells(phase, len(cuts.Batch)*len(cuts.Query), len(cuts.Blocks)); err != nil {
			return err
		}
	}
	return nil
}

// explainSkipped says why each of skipped is not in set. problems are those of loading the given buckets.
func explainSkipped(
	rules bucketing.Rules, skipped bucketing.Set, problems []bucketing.Problem, set bucketing.Set,
) []bucketing.Problem {
	known := map[bucketing.Shape]bucketing.Problem{}
	for _, problem := range slices.Backward(problems) {
		// Misuse is cured by adding a bucket, so it is never why one was left out.
		if problem.Fate != bucketing.Misused {
			known[problem.Bucket] = problem
		}
	}
	router := bucketing.NewRouter(rules, set)
	runnable := bucketing.Runnable(rules)
	var reasons []bucketing.Problem
	for _, bucket := range skipped {
		problem, found := known[bucket]
		route := router.Route(bucket)
		switch {
		case found:
		case !route.Missed() && runnable(bucket):
			problem.Fate = bucketing.Altered
			problem.Reason = fmt.Sprintf("%v takes its place", route.Bucket)
		default:
			problem.Fate = bucketing.Dropped
			problem.Reason = "no step can reach it under these limits"
		}
		problem.Bucket = bucket
		reasons = append(reasons, problem)
	}
	return reasons
}

// complete returns a safe set with as much of a loaded set as it can keep.
func (p *problem) complete(loaded bucketing.Set) (bucketing.Set, error) {
	if set, safe := p.trim(loaded); safe {
		return set, nil
	}
	kept, safe := p.trim(p.warmable(loaded))
	if safe {
		return kept, nil
	}

	// The given buckets stand for their traffic, which an added bucket should not slow down.
	around := *p
	around.options = Options{Criteria: p.options.Criteria}
	around.pinned = p.pinned.Union(kept)
	around.usage = bucketing.Usage{}
	for _, bucket := range kept {
		around.usage[bucket] = 1
	}
	parts, err := partsOf(&around)
	if err != nil {
		return nil, err
	}
	o := newObjective(newDemand(&around, asRecorded, anyShape))
	if curve := surveyParts(parts, o, highestPrice, 0); parts != nil && len(curve) > 0 {
		if set, safe := p.trim(withOtherKinds(curve[0].buckets(), kept)); safe {
			return set, nil
		}
	}

	borrowed, err := p.borrow(kept)
	if err != nil {
		// Some buckets of the own list are right only in the company of the rest.
		borrowed, err = p.borrow(loaded.Union(p.rules.Default()))
	}
	if err != nil {
		return nil, err
	}
	choices := subset{&around, borrowed}.survey(o, highestPrice, 0)
	set, _ := p.trim(choices[len(choices)-1].buckets)
	return set, nil
}

// withOtherKinds adds to a cover those of the given buckets whose kind of step it has no bucket for. No
// admissible shape is of such a kind, so they lie in no part.
func withOtherKinds(cover, given bucketing.Set) bucketing.Set {
	others := slices.Clone(given)
	for _, kind := range projections {
		if slices.ContainsFunc(cover, kind.holds) {
			others = slices.DeleteFunc(others, kind.holds)
		}
	}
	return cover.Union(others)
}

// trim leaves out the buckets that no step can run in, and reports whether the set is safe.
func (p *problem) trim(buckets bucketing.Set) (set bucketing.Set, safe bool) {
	set, _ = p.rules.Load(buckets)
	assessment := p.assess(set)
	if len(assessment.Unreachable) == 0 {
		return set, assessment.Safe
	}
	set = set.Without(assessment.Unreachable)
	return set, p.assess(set).Safe
}

// warmable leaves out the buckets that would keep a wider one from being warmed.
func (p *problem) warmable(loaded bucketing.Set) bucketing.Set {
	warmup, ok := p.rules.(dummyWarmup)
	if !ok {
		return loaded
	}
	var kept bucketing.Set
	for i, bucket := range loaded {
		if i+1 == len(loaded) || warmup.WarmupShape(loaded[i+1]) != warmup.WarmupShape(bucket) {
			kept = append(kept, bucket)
		}
	}
	return kept
}

// noSafeSet is the error for a search that got no further than this assessment.
func (p *problem) noSafeSet(best bucketing.Assessment) error {
	advice := "leave the engine on its default set"
	if p.options.Criteria.MaxSlowdown < bucketing.DefaultMaxSlowdown {
		advice = "allow more slowdown, since closing the holes of the default set can take a wider bucket"
	}
	failures := strings.Join(best.Failures, ", and ")
	return fmt.Errorf("%w: in the best that was found, %s; %s", ErrNoSafeSet, failures, advice)
}
