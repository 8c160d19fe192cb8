// Package replay plans from a trace of requests. It simulates the trace on the engine's own list to
// get usage, and then on each candidate, so that the plan grows until it is no slower.
package replay

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Runs are the trace on each set, as the simulate command gives them.
type Runs struct {
	Plan    results.Run `json:"plan"`
	Default results.Run `json:"default"`
}

// Plan chooses a set for the trace of spec, under the rules and the criteria of subject. The plan's
// recording is the simulated usage.
func Plan(subject review.Subject, spec workload.Spec, options plan.Options) (review.Plan, Runs, error) {
	spec, err := spec.Hold()
	if err != nil {
		return review.Plan{}, Runs{}, err
	}
	trace := &trace{spec: spec, rules: subject.Rules, cost: subject.PlanCriteria.Cost}
	own, err := trace.withoutCompiles(subject.Rules.Default())
	if err != nil {
		return review.Plan{}, Runs{}, err
	}
	subject.Recording = configfiles.NewPreview(subject.Origin, own.Usage)
	options.Replay = trace.latency
	planned, err := subject.Plan(options)
	if err != nil {
		return review.Plan{}, Runs{}, err
	}

	planned.Warnings = append(planned.Warnings, own.Notes...)

	var runs Runs
	runs.Default, err = trace.withCompiles(subject.Rules.Default())
	if err != nil {
		return review.Plan{}, Runs{}, err
	}
	runs.Plan, err = trace.withCompiles(planned.Buckets)
	return planned, runs, err
}

// SaveUsage writes the simulated usage of a plan beside its bucket file at path, where report and
// check find it. It never replaces recorded traffic, and the first traffic that is recorded there
// replaces it.
func SaveUsage(ctx context.Context, planned review.Plan, path string) error {
	return configfiles.Output{Path: configfiles.UsagePath(path)}.WriteUsage(ctx, planned.Subject.Recording)
}

// trace simulates one workload on one engine, once for each set.
type trace struct {
	spec  workload.Spec
	rules bucketing.Rules
	cost  *bucketing.CostModel
	done  []replayed
}

// replayed is the outcome on one set, without compiles.
type replayed struct {
	buckets bucketing.Set
	outcome simulate.Outcome
}

// The simulator takes a compile time of zero to mean the cost model's.
const (
	modelledCompile = 0
	freeCompile     = 1e-9
)

func (t *trace) latency(buckets bucketing.Set) (plan.Latency, error) {
	outcome, err := t.withoutCompiles(buckets)
	return plan.Latency{MeanMillis: outcome.Run.E2EL.Mean, P99Millis: outcome.Run.E2EL.Percentiles[99]}, err
}

// withoutCompiles leaves out the stalls of compiles. They happen once, and would make any plan look
// faster than an own list that has holes.
func (t *trace) withoutCompiles(buckets bucketing.Set) (simulate.Outcome, error) {
	for _, earlier := range t.done {
		if slices.Equal(earlier.buckets, buckets) {
			return earlier.outcome, nil
		}
	}
	outcome, err := t.simulate(buckets, freeCompile)
	if err != nil {
		return simulate.Outcome{}, err
	}
	t.done = append(t.done, replayed{buckets, outcome})
	return outcome, nil
}

func (t *trace) withCompiles(buckets bucketing.Set) (results.Run, error) {
	outcome, err := t.withoutCompiles(buckets)
	if err == nil && outcome.Run.Simulation.RuntimeCompiles > 0 {
		outcome, err = t.simulate(buckets, modelledCompile)
	}
	return outcome.Run, err
}

func (t *trace) simulate(buckets bucketing.Set, compileSeconds float64) (simulate.Outcome, error) {
	outcome, err := simulate.Replay(t.spec, simulate.Config{
		Rules:          t.rules,
		Buckets:        buckets,
		Cost:           t.cost,
		CompileSeconds: compileSeconds,
		PrefixCaching:  true,
	})
	if fault, ok := errors.AsType[*table.Error](err); ok && fault.Line == 1 {
		err = fmt.Errorf("%w\nIf it is an engine's log or profiler file, make usage of it first with bucketwarm import", err)
	}
	return outcome, err
}
