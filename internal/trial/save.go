package trial

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// save settles the cost, and leaves the buckets to restart on in the file.
func (t *trial) save(recording *run, result *Result) error {
	rules := recording.Status().Rules
	if err := t.chooseCost(recording, result); err != nil {
		return err
	}
	result.Engine, result.DefaultGraphs, result.Cost = rules.Engine(), len(rules.Default()), t.cost.Name

	file, err := configfiles.ReadFile(t.Path)
	if err != nil {
		return err
	}
	if t.UsedOnly && !file.Planned {
		return nil
	}
	// The table also holds what earlier runs recorded.
	saved, err := configfiles.ReadUsage(result.UsageFile)
	if err != nil {
		return err
	}
	file = configfiles.File{Origin: configfiles.Origin{Engine: rules.Engine(), Model: saved.Model, Limits: rules.Limits()}}
	if t.UsedOnly {
		return t.replacePlan(file, rules, bucketing.Used(rules, recording.Status().Buckets, saved.Usage))
	}
	planned, err := plan.Plan(rules, saved.Usage, plan.Options{Cost: t.cost, MaxGraphs: t.MaxGraphs})
	if err != nil {
		return fmt.Errorf("%w; the recording is saved, so plan again with: bucketwarm plan %s -o %[2]s", err, t.Path)
	}
	file.Buckets, file.Planned, result.Planned = planned.Buckets, true, true
	result.Warnings = append(result.Warnings, planned.Warnings...)
	return configfiles.WriteFile(t.Path, file)
}

// replacePlan writes the buckets that ran over an earlier plan, which recording leaves as it is.
func (t *trial) replacePlan(file configfiles.File, rules bucketing.Rules, used bucketing.Set) error {
	env, err := configfiles.ParseEnv(t.Environ)
	if err != nil {
		return err
	}
	if file.Buckets = used; !env.NoCover {
		completion, err := plan.Complete(rules, used, plan.Options{})
		if err != nil {
			return err
		}
		file.Buckets, file.ForSafety = completion.Buckets, completion.Added
	}
	return configfiles.WriteFile(t.Path, file)
}

// fits reports whether the cost is to be fitted to timed, which may be nil.
func (t *trial) fits(timed *timings) bool {
	return t.CostPath == "" && timed != nil && !timed.info.Interprets
}

func (t *trial) chooseCost(recording *run, result *Result) error {
	blockSize := recording.Status().Rules.Limits().BlockSize
	t.cost = bucketing.ReferenceCost(blockSize)
	timed := timingsOf(recording)
	if timed != nil {
		result.Device, result.NoCompileCost = timed.info.Name, timed.info.Interprets
	}
	if !t.fits(timed) {
		// A cost that an earlier trial saved is what the file will be judged by, so plan by it too.
		cost, err := configfiles.ReadCost(cmp.Or(t.CostPath, t.SaveCostPath), blockSize)
		if err == nil {
			t.cost = cost
		} else if t.CostPath == "" && errors.Is(err, os.ErrNotExist) {
			return nil
		}
		return err
	}
	traffic, _ := recording.Recording()
	fitted, err := fit.Fit(timed.measurements(fit.Group{Model: traffic.Model, Device: timed.info.Name}, blockSize))
	if err != nil {
		return fmt.Errorf("fit a cost to the timed steps: %w", err)
	}
	t.cost, t.fitted = &fitted.Model, true
	result.Warnings = append(result.Warnings, fitted.Warnings...)
	if result.CostFile = t.SaveCostPath; t.SaveCostPath == "" {
		return nil
	}
	return configfiles.WriteCost(t.SaveCostPath, t.cost)
}
