package calibrate

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
)

// criteriaOf returns what a file is completed by. That is what the check command judges it by, with
// one exception.
//
// A file that states no bound may have been made for any. If it is a plan, or has no holes, its own
// worst slowdown is therefore its bound, and nothing is added to it for speed alone.
func (c Config) criteriaOf(subject review.Subject) bucketing.Criteria {
	file := subject.File
	criteria := subject.Criteria
	if file.Criteria.MaxSlowdown != 0 {
		return criteria
	}
	assessment := bucketing.Assess(c.Rules, file.Buckets, nil, criteria)
	keptAsItIs := file.Planned || assessment.Covered
	if !keptAsItIs || assessment.WorstSlowdown <= criteria.MaxSlowdown {
		return criteria
	}
	if !file.Planned {
		c.Log.Warn().Msgf("%v may run %.1f times slower than on the default buckets; see bucketwarm check",
			assessment.Slowest, assessment.WorstSlowdown)
	}
	criteria.MaxSlowdown = assessment.WorstSlowdown
	return criteria
}

// complete returns the safe set for the listed buckets or, under BUCKETWARM_COVER=false, only what
// the engine can use of them.
func (c Config) complete(
	listed bucketing.Set, usage bucketing.Usage, criteria bucketing.Criteria,
) (plan.Completion, error) {
	if c.Env.NoCover {
		return c.usablePart(listed, criteria), nil
	}
	completion, err := plan.CompleteFor(c.Rules, listed, usage, criteria)
	if err != nil {
		return plan.Completion{}, err
	}
	assessment := bucketing.Assess(c.Rules, completion.Buckets, usage, criteria)
	if !assessment.Safe {
		return plan.Completion{}, errors.New(strings.Join(assessment.Failures, "; "))
	}
	return completion, nil
}

// usablePart keeps the listed buckets that some step can run in, and adds nothing.
func (c Config) usablePart(listed bucketing.Set, criteria bucketing.Criteria) plan.Completion {
	loaded, problems := c.Rules.Load(listed)
	unreachable := bucketing.Assess(c.Rules, listed, nil, criteria).Unreachable
	kept := plan.Completion{Buckets: loaded.Without(unreachable)}
	for _, problem := range problems {
		if !loaded.Contains(problem.Bucket) {
			kept.Skipped = append(kept.Skipped, problem)
		}
	}
	for _, bucket := range unreachable {
		problem := bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: "no step can reach it"}
		kept.Skipped = append(kept.Skipped, problem)
	}
	return kept
}

// reportHoles warns if a set that was not completed leaves some step without a warm bucket. If c is
// strict, it returns that as an error.
func (c Config) reportHoles(
	name string, buckets bucketing.Set, usage bucketing.Usage, criteria bucketing.Criteria,
) error {
	hole := describeHole(bucketing.Assess(c.Rules, buckets, usage, criteria))
	switch {
	case hole == "":
		return nil
	case c.Strict:
		return fmt.Errorf("a strict start allows no holes, but %s leaves %s: unset BUCKETWARM_COVER", name, hole)
	}
	c.Log.Warn().Msgf("BUCKETWARM_COVER=false leaves %s", hole)
	return nil
}

// describeHole names one way in which a step could find no warm bucket. It is empty if there is none.
func describeHole(assessment bucketing.Assessment) string {
	if !assessment.Covered {
		return fmt.Sprintf("shapes without a bucket, such as %v", assessment.Uncovered[0])
	}
	if assessment.ColdSteps > 0 {
		return fmt.Sprintf("%d recorded steps without a bucket", assessment.ColdSteps)
	}
	for _, problem := range assessment.Problems {
		if problem.Fate == bucketing.NeverWarmed || problem.Fate == bucketing.Missing {
			return fmt.Sprintf("a bucket cold: %v", problem)
		}
	}
	return ""
}

// logCompletion sums up in one line what became of a file. Each bucket is named at debug level.
func (c Config) logCompletion(
	name string, listed bucketing.Set, completion plan.Completion, cost *bucketing.CostModel,
) {
	for _, skipped := range completion.Skipped {
		c.Log.Debug().Msgf("skipped a bucket: %v", skipped)
	}
	for _, bucket := range completion.Added {
		c.Log.Debug().Msgf("added %v to make the set safe", bucket)
	}

	level := zerolog.InfoLevel
	parts := []string{fmt.Sprintf("chose %d buckets from %s, where the engine's own list has %d",
		len(completion.Buckets), name, len(c.Rules.Default()))}
	if len(completion.Skipped) > 0 {
		level = zerolog.WarnLevel
		parts = append(parts, fmt.Sprintf("skipped %d that the engine cannot use as they are", len(completion.Skipped)))
	}
	if len(completion.Added) > 0 {
		level = zerolog.WarnLevel
		loaded, _ := c.Rules.Load(listed)
		growth := describeGrowth(cost, bucketing.Graphs(c.Rules, loaded), bucketing.Graphs(c.Rules, completion.Buckets))
		parts = append(parts, fmt.Sprintf("added %d to make the set safe%s", len(completion.Added), growth))
	}
	c.Log.WithLevel(level).
		Str("file", name).
		Int("buckets", len(completion.Buckets)).
		Int("added", len(completion.Added)).
		Int("skipped", len(completion.Skipped)).
		Int("default_buckets", len(c.Rules.Default())).
		Msg(strings.Join(parts, "; "))
}

// describeGrowth returns a clause that says how much more memory the graphs after take than those
// before. It is empty if they take no more.
func describeGrowth(cost *bucketing.CostModel, before, after bucketing.Set) string {
	const mebibyte = 1 << 20
	if cost.Memory.Known() {
		was, is := cost.MemoryBytes(before...), cost.MemoryBytes(after...)
		if is <= was {
			return ""
		}
		return fmt.Sprintf(", which raises graph memory from %.1f to %.1f MiB", was/mebibyte, is/mebibyte)
	}

	// Without measurements, all we know is that a graph takes no more than one that it fits in.
	removed := before.Without(after)
	for _, added := range after.Without(before) {
		i := slices.IndexFunc(removed, added.Fits)
		if i < 0 {
			return ", which raises graph memory by an amount that was not measured"
		}
		removed = slices.Delete(removed, i, i+1)
	}
	return ""
}
