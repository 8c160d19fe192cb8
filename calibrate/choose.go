package calibrate

import (
	"errors"
	"fmt"
	"os"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Choice is the buckets in force.
type Choice struct {
	// Buckets is the set as the engine holds it.
	Buckets bucketing.Set
	// FromFile is false if Buckets is the default set.
	FromFile bool
	// PlannedPaddingPct is how much Buckets pad the usage that lies beside the file, by the
	// reference cost. It is nil if there is no such usage.
	PlannedPaddingPct *float64
}

// Load reads the bucket file to warm. It returns nil if the default buckets are in force: there is
// no path, this is a calibration, or the file is missing. It does not use c.Rules, so the file's
// limits can help to make them.
func (c Config) Load() (*configfiles.File, error) {
	if c.Env.BucketPath == "" || c.Env.Calibrate {
		return nil, nil
	}
	file, err := configfiles.ReadFile(c.Env.BucketPath)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return nil, c.FallBack(fmt.Errorf("%w; calibrate first, or correct VLLM_HPU_BUCKET_CFG", err))
	case err != nil:
		return nil, err
	}
	return &file, nil
}

// FallBack logs why the default buckets must take the place of the file's. If c is strict, it
// returns that as an error.
func (c Config) FallBack(cause error) error {
	if c.Strict {
		return fmt.Errorf("a strict start does not fall back to the default buckets: %w", cause)
	}
	c.Log.Error().Err(cause).Msg("starting on the default buckets")
	return nil
}

// Choose returns the buckets to warm under c.Rules, given the result of [Config.Load]. It logs each
// bucket that it skips, and each that it adds to close a hole.
func (c Config) Choose(file *configfiles.File) (Choice, error) {
	for _, line := range c.Env.Ignored(file) {
		c.Log.Warn().Msg(line)
	}
	defaults := Choice{Buckets: c.Rules.Default()}
	if file == nil {
		return defaults, nil
	}
	path := c.Env.BucketPath
	if err := file.Agree(path, c.origin(), "this run"); err != nil {
		c.Log.Warn().Msgf("%v: its buckets may suit this run badly, so plan again", err)
	}
	listed, err := c.Env.Buckets(*file, c.Rules.Limits())
	if err != nil {
		return Choice{}, fmt.Errorf("%s: %w", path, err)
	}
	completion, err := c.complete(listed, file.Planned)
	if err != nil {
		return defaults, c.FallBack(fmt.Errorf("complete %s: %w", path, err))
	}
	for _, skipped := range completion.Skipped {
		c.Log.Warn().Msgf("skipped a bucket: %v", skipped)
	}
	for _, bucket := range completion.Added {
		c.Log.Warn().Msgf("added %v to make the set safe", bucket)
	}
	c.Log.Info().Str("file", path).Int("buckets", len(completion.Buckets)).Int("added", len(completion.Added)).
		Int("skipped", len(completion.Skipped)).Int("default_buckets", len(defaults.Buckets)).Msg("loaded the bucket file")
	return Choice{Buckets: completion.Buckets, FromFile: true, PlannedPaddingPct: c.plannedPadding(completion.Buckets)}, nil
}

func (c Config) cost() bucketing.Cost { return bucketing.ReferenceCost(c.Rules.Limits().BlockSize) }

// complete adds nothing to a set without holes, however it pads: it may have been planned with a
// measured cost or a looser bound.
func (c Config) complete(listed bucketing.Set, planned bool) (plan.Completion, error) {
	safety := bucketing.Check(c.Rules, c.cost(), listed)
	if c.Env.NoCover {
		return c.asListed(listed, safety), nil
	}
	var options plan.Options
	if safety.Covered && safety.WorstSlowdown > bucketing.DefaultMaxSlowdown {
		options.MaxSlowdown = safety.WorstSlowdown
		if !planned {
			c.Log.Warn().Msgf("by the reference cost, %v runs %.1f times slower than on the default buckets; see bucketwarm check",
				safety.Slowest, safety.WorstSlowdown)
		}
	}
	return plan.Complete(c.Rules, listed, options)
}

// asListed keeps what the engine can use of listed, and adds nothing.
func (c Config) asListed(listed bucketing.Set, safety bucketing.Safety) plan.Completion {
	var kept plan.Completion
	kept.Buckets, _ = c.Rules.Load(listed)
	for _, problem := range safety.Problems {
		if !kept.Buckets.Contains(problem.Bucket) {
			kept.Skipped = append(kept.Skipped, problem)
		}
	}
	for _, bucket := range safety.Unreachable {
		kept.Skipped = append(kept.Skipped, bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: "no step can reach it"})
	}
	kept.Buckets = kept.Buckets.Without(safety.Unreachable)
	if !safety.Covered {
		c.Log.Warn().Msgf("BUCKETWARM_COVER=false leaves shapes without a bucket, such as %v", safety.Uncovered[0])
	}
	return kept
}

func (c Config) plannedPadding(buckets bucketing.Set) *float64 {
	recording, err := configfiles.ReadUsage(configfiles.UsagePath(c.Env.BucketPath))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		c.Log.Warn().Err(err).Msg("the planned padding is unknown")
	}
	if len(recording.Usage) == 0 {
		return nil
	}
	return new(bucketing.Evaluate(c.Rules, c.cost(), buckets, recording.Usage).PaddingPct)
}
