package calibrate

import (
	"errors"
	"fmt"
	"os"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Choice is the buckets to warm, and what is known of the traffic that they were made for.
type Choice struct {
	// Buckets is the set as the engine will hold it.
	Buckets bucketing.Set
	// FromFile is false if Buckets is the engine's own list.
	FromFile bool
	// Path names the file, for messages.
	Path string
	// Criteria are what the file was judged and completed by. They are zero without a file.
	Criteria bucketing.Criteria

	// Expected is the usage that was recorded beside the file, or nil.
	Expected bucketing.Usage
	// Cost is the best guide to step times: the file's own cost, or else one fitted to the times
	// beside it, or else [bucketing.UnmeasuredCost].
	Cost *bucketing.CostModel
	// PlannedPaddingPct is how much Buckets pad the Expected usage, by Cost. It is nil without any.
	PlannedPaddingPct *float64
}

// Load reads the bucket file to warm. It returns nil if the engine is to keep its own list: there is
// no path, this is a calibration, or the file is missing. It does not use c.Rules, so it can be
// called before the engine has started.
func (c Config) Load() (*configfiles.File, error) {
	if c.Env.BucketPath == "" || c.Env.Calibrate {
		return nil, nil
	}
	file, err := configfiles.ReadFile(c.Env.BucketPath)
	if errors.Is(err, os.ErrNotExist) {
		return nil, c.FallBack(fmt.Errorf("%w; calibrate first, or correct VLLM_HPU_BUCKET_CFG", err))
	}
	if err != nil {
		return nil, err
	}
	c.warn(file.Warnings)
	return &file, nil
}

// FallBack logs why the engine's own list must take the place of the file. If c is strict, it
// returns that as an error.
func (c Config) FallBack(cause error) error {
	if c.Strict {
		return fmt.Errorf("a strict start does not fall back to the default buckets: %w", cause)
	}
	c.Log.Error().Err(cause).Msg("starting on the default buckets")
	return nil
}

// Choose returns the buckets to warm under c.Rules, given the result of [Config.Load].
//
// It keeps each of the file's buckets that the engine can run. It then adds the fewest that make the
// set safe by the file's own criteria, and that hold every step recorded beside the file. One log
// line sums that up. The line does not say that the set is in force: only the engine can.
//
// With no file and BUCKETWARM_AUTO, it plans from the history in that folder.
func (c Config) Choose(file *configfiles.File) (Choice, error) {
	c.warn(c.Env.Ignored(file))
	if file == nil && c.Env.AutoDir != "" && !c.Env.Calibrate {
		return c.chooseFromHistory(), nil
	}
	if file == nil {
		return c.ownList(), nil
	}
	path := c.Env.BucketPath
	if err := file.Agree(path, c.origin(), "this run"); err != nil {
		c.Log.Warn().Msgf("%v: its buckets may suit this run badly, so plan again", err)
	}
	return c.chooseFrom(path, *file, c.recordingBeside(path))
}

// ownList is the choice to leave the engine alone.
func (c Config) ownList() Choice {
	return Choice{Buckets: c.Rules.Default(), Cost: bucketing.UnmeasuredCost(c.Rules.Limits().BlockSize)}
}

// chooseFrom is [Config.Choose] for a file and its traffic that are in memory. Messages call the
// file by name.
func (c Config) chooseFrom(name string, file configfiles.File, recording configfiles.Recording) (Choice, error) {
	settings := review.Settings{Rules: c.Rules, Env: c.Env}
	subject, err := settings.Resolve(review.Inputs{File: file, Recording: recording})
	if err != nil {
		return Choice{}, fmt.Errorf("%s: %w", name, err)
	}
	listed := subject.File.Buckets
	criteria := c.criteriaOf(subject)
	completion, err := c.complete(listed, recording.Usage, criteria)
	if err != nil {
		return c.ownList(), c.FallBack(fmt.Errorf("complete %s: %w", name, err))
	}
	if c.Env.NoCover {
		if err := c.reportHoles(name, completion.Buckets, recording.Usage, criteria); err != nil {
			return Choice{}, err
		}
	}

	choice := c.choiceOf(completion.Buckets, criteria, bestCost(subject), recording.Usage)
	choice.Path = name
	c.logCompletion(name, listed, completion, choice.Cost)
	return choice, nil
}

// choiceOf describes buckets that were made for the expected usage, which may be empty.
func (c Config) choiceOf(
	buckets bucketing.Set, criteria bucketing.Criteria, cost *bucketing.CostModel, expected bucketing.Usage,
) Choice {
	choice := Choice{Buckets: buckets, FromFile: true, Criteria: criteria, Cost: cost}
	if len(expected) > 0 {
		choice.Expected = expected
		choice.PlannedPaddingPct = new(bucketing.Evaluate(c.Rules, cost, buckets, expected).PaddingPct)
	}
	return choice
}

// recordingBeside reads the usage table beside a bucket file. The file can do without it, so a table
// that is missing, faulty, or of another engine or model gives the zero Recording.
func (c Config) recordingBeside(bucketPath string) configfiles.Recording {
	path := configfiles.UsagePath(bucketPath)
	recording, err := configfiles.ReadUsage(path)
	if errors.Is(err, os.ErrNotExist) {
		return configfiles.Recording{}
	}
	if err == nil {
		// Steps that ran under other limits may run again, as long as a block is the same size.
		running := configfiles.Origin{Engine: c.Rules.Engine(), Model: c.Model}
		running.Limits.BlockSize = c.Rules.Limits().BlockSize
		err = recording.Agree(path, running, "this run")
	}
	if err != nil {
		c.Log.Warn().Err(err).Msg("ignoring the usage beside the bucket file, so the planned padding is unknown")
		return configfiles.Recording{}
	}
	c.warn(recording.Warnings)
	return recording
}

// bestCost returns the cost that the file carries. If there is none, or it is a mere guess, it returns
// the one that a new plan would be made by.
func bestCost(subject review.Subject) *bucketing.CostModel {
	stated := subject.File.Criteria.Cost
	if stated == nil || (stated.Assumed && len(stated.Measured) == 0) {
		return subject.PlanCriteria.Cost
	}
	return subject.Criteria.Cost
}

func (c Config) warn(lines []string) {
	for _, line := range lines {
		c.Log.Warn().Msg(line)
	}
}
