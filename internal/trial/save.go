package trial

import (
	"context"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// save leaves the buckets to restart on in the file, and sets the trial's cost.
func (t *trial) save(ctx context.Context, recording *run) error {
	rules := recording.atEnd.Rules
	// The plan is made from the whole table, which also holds what earlier runs recorded.
	store := configfiles.Store{UsagePath: t.usagePath, Origin: recording.traffic.Origin}
	for id := range recording.traffic.Runs {
		store.RunID = id // there is just the one
	}
	saved, err := store.Add(ctx, configfiles.Traffic{Times: t.cornerTimes})
	if err != nil {
		return err
	}
	settings := review.Settings{Rules: rules, Origin: recording.traffic.Origin, CostPath: t.CostPath}
	subject, err := settings.Resolve(review.Inputs{Recording: saved.Recording, UsagePath: t.usagePath})
	if err != nil {
		return err
	}
	t.cost = subject.PlanCriteria.Cost
	t.fitted = t.CostPath == "" && len(t.cost.Measured) > 0

	t.result.Engine = rules.Engine()
	t.result.Device = recording.traffic.Device
	t.result.NoCompileCost = recording.interprets
	t.result.DefaultGraphs = len(bucketing.Graphs(rules, rules.Default()))
	t.result.Cost = t.cost.Name

	if t.UsedOnly {
		err = t.saveUsed(ctx, subject, recording.atEnd.Buckets)
	} else {
		err = t.savePlan(ctx, subject)
	}
	if err != nil {
		return err
	}
	return t.saveCost(ctx)
}

func (t *trial) savePlan(ctx context.Context, subject review.Subject) error {
	planned, err := subject.Plan(t.Plan)
	if err != nil {
		return fmt.Errorf("%w; the recording is saved, so plan again with: bucketwarm plan %s -o %[2]s", err, t.path)
	}
	t.result.Planned = true
	t.result.Warnings = append(t.result.Warnings, planned.Warnings...)
	return planned.Write(ctx, t.bucketOutput())
}

// saveUsed writes the buckets that ran over an earlier plan. Recording has written them to any other
// file already, but leaves a plan as it is.
func (t *trial) saveUsed(ctx context.Context, subject review.Subject, held bucketing.Set) error {
	if !isPlan(t.path) {
		return nil
	}
	env, err := configfiles.ParseEnv(t.Environ)
	if err != nil {
		return err
	}
	used := bucketing.Used(subject.Rules, held, subject.Recording.Usage)
	file := configfiles.File{Origin: subject.Origin, Buckets: used}
	if !env.NoCover {
		file.Criteria = subject.PlanCriteria
		completion, err := plan.CompleteFor(subject.Rules, used, subject.Recording.Usage, file.Criteria)
		if err != nil {
			return err
		}
		file.Buckets = completion.Buckets
		file.ForSafety = completion.Added
	}
	return t.bucketOutput().WriteFile(ctx, file)
}

// saveCost writes a copy of a fitted cost, for the commands that take a cost file. The plan carries
// its own, so it is only a warning if the copy cannot go to its default place.
func (t *trial) saveCost(ctx context.Context) error {
	asked := t.SaveCostPath != ""
	output := t.costOutput()
	if asked && !t.fitted {
		t.warn(fmt.Sprintf("no cost was fitted to the steps, so %s was not written", output.Path))
	}
	if !t.fitted || (t.result.NoCompileCost && !asked) {
		return nil
	}

	err := output.WriteCost(ctx, t.cost)
	switch {
	case err == nil:
		t.result.CostFile = output.Path
	case asked:
		return err
	default:
		t.warn(fmt.Sprintf("%s stays as it is; give --save-cost for a copy of the fitted cost", output.Path))
	}
	return nil
}

func (t *trial) warn(warning string) { t.result.Warnings = append(t.result.Warnings, warning) }
