// Package trial runs the whole loop of the calibrate command on one engine. It records one half of a
// workload, plans and saves the buckets, restarts on them, and measures the other half. It can then
// measure the engine's own list too, and say which was faster.
package trial

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// trial is the state of one call of [Run].
type trial struct {
	Options
	path      string // of the bucket file
	usagePath string

	spec                  workload.Spec
	firstHalf, secondHalf []workload.Request

	// cornerTimes were taken beside the traffic, and are saved with it. They may be nil.
	cornerTimes bucketing.Times
	// cost is what the plan was made by, and what prices every padding figure.
	cost   *bucketing.CostModel
	fitted bool // to the recorded times
	result Result
}

// Run runs the trial. If it fails or ctx ends, what was recorded until then is in the files.
func Run(ctx context.Context, options Options) (Result, error) {
	t := &trial{Options: options, path: options.BucketPath()}
	t.usagePath = configfiles.UsagePath(t.path)
	t.result = Result{File: t.path, UsageFile: t.usagePath, Warnings: []string{}}
	err := t.run(ctx)
	if errors.Is(err, context.Canceled) {
		return Result{}, fmt.Errorf("interrupted; any traffic so far is in %s", t.usagePath)
	}
	if err != nil {
		return Result{}, err
	}
	return t.result, nil
}

func (t *trial) run(ctx context.Context) error {
	if err := t.prepare(); err != nil {
		return err
	}
	recording, err := t.recordOverOldFiles(ctx)
	if err != nil {
		return err
	}
	if err := t.save(ctx, recording); err != nil {
		return err
	}
	t.result.Recording = recording.measured(t.cost)
	t.result.Recording.Graphs += recording.atEnd.Misses

	calibrated, err := t.measureFile(ctx)
	if err != nil {
		return err
	}
	t.result.Calibrated = calibrated.measured(t.cost)
	if t.fitted && !t.result.NoCompileCost {
		t.result.Prediction = predict(t.cost, calibrated, recording.parallelSpeedup)
	}
	if !t.Compare {
		return nil
	}

	// The file is measured before and after the own list. Its two runs differ by noise alone, and
	// a machine that slowly gets busier does not favour either side.
	ownList, err := t.measureOwnList(ctx)
	if err != nil {
		return err
	}
	repeated, err := t.measureFile(ctx)
	if err != nil {
		return err
	}
	t.result.Default = new(ownList.measured(t.cost))
	t.result.Repeated = new(repeated.measured(t.cost))
	t.result.Comparison = new(compare(calibrated.sample, ownList.sample, repeated.sample, recording.sample))
	return nil
}

// prepare does all that can fail before an engine is started.
func (t *trial) prepare() error {
	if err := t.checkInputs(); err != nil {
		return err
	}
	spec, err := t.workload().Hold()
	if err != nil {
		return err
	}
	t.spec = spec
	if err := t.loadHalves(); err != nil {
		return err
	}
	return t.checkOutputs()
}

// loadHalves cuts the workload in two by time. Each half starts at once.
func (t *trial) loadHalves() error {
	source := workload.New(t.spec)
	requests, err := source.Load()
	if err != nil {
		return err
	}
	if len(requests) < 2 {
		return errors.New("the workload has one request, and needs at least one to record and one to measure")
	}
	middle := len(requests) / 2
	t.firstHalf = startAtOnce(requests[:middle])
	t.secondHalf = startAtOnce(requests[middle:])
	t.result.Skipped = source.Skipped
	return nil
}

func startAtOnce(requests []workload.Request) []workload.Request {
	first := requests[0].Arrival
	for i := range requests {
		requests[i].Arrival -= first
	}
	return requests
}

// environ is the user's environment without what would load buckets, or put the trial's traffic in
// the tables of production.
func (t *trial) environ() []string {
	return without(t.Environ, calibrateVariable, bucketPathVariable, recordVariable, autoVariable)
}

// recordOverOldFiles is record. With Force, it first empties the files that cannot be added to. Only
// the engine knows its limits, so files that were made for others cost one more start.
func (t *trial) recordOverOldFiles(ctx context.Context) (*run, error) {
	if t.Force {
		if err := t.resetFiles(ctx, configfiles.Origin{}); err != nil {
			return nil, err
		}
	}
	recording, err := t.record(ctx)
	mismatch, ok := errors.AsType[*configfiles.MismatchError](err)
	switch {
	case !ok:
		return recording, err
	case !t.Force:
		return nil, fmt.Errorf("%w, or give --force to replace it", err)
	}
	if err := t.resetFiles(ctx, mismatch.Running); err != nil {
		return nil, err
	}
	return t.record(ctx)
}

func (t *trial) resetFiles(ctx context.Context, running configfiles.Origin) error {
	store := configfiles.Store{BucketPath: t.path, Origin: running}
	emptied, err := store.Reset(ctx)
	for _, path := range emptied {
		t.warn(path + " could not be added to, so --force replaced it")
	}
	return err
}

// record sends the first half to a calibrating engine.
func (t *trial) record(ctx context.Context) (*run, error) {
	t.Log.Info().Msg("starting the engine to record")
	environ := with(t.environ(), calibrateVariable, "true")
	environ = with(environ, bucketPathVariable, t.path)
	if !t.UsedOnly {
		// A plan will replace the file, and completing it all the while would disturb the times.
		environ = with(environ, coverVariable, "false")
	}
	clock := new(loadgen.Clock)
	recording, err := t.serve(ctx, environ, clock, func(instance Instance) ([]results.Record, error) {
		records, err := t.send(ctx, instance, clock, t.firstHalfWithin)
		if err != nil {
			return nil, err
		}
		return records, t.measureCorners(ctx, instance)
	})
	switch {
	case err != nil:
		return nil, err
	case recording.summary.Completed == 0:
		causes := slices.Sorted(maps.Keys(recording.summary.Failures))
		return nil, fmt.Errorf("every request failed: %s", strings.Join(causes, "; "))
	case len(recording.traffic.Usage) == 0:
		return nil, errors.New("the engine answered, but reported no step: " +
			"check that its logging is on, and see its output with --debug")
	case recording.atEnd.Rules == nil:
		return nil, fmt.Errorf("the engine's limits stayed unknown, so only the usage was saved; "+
			"give them to: bucketwarm plan %s -o %s", t.usagePath, t.path)
	}
	return recording, nil
}

// firstHalfWithin cuts the workload again, now that it is known which requests are too long.
func (t *trial) firstHalfWithin(longest int) ([]workload.Request, error) {
	t.spec.MaxModelLen = longest
	err := t.loadHalves()
	return t.firstHalf, err
}

// measureCorners sets t.cornerTimes, if the engine is the built-in one, has compiles to save, and is
// to be planned for on its times.
func (t *trial) measureCorners(ctx context.Context, instance Instance) (err error) {
	builtin, ok := instance.(*builtinInstance)
	if !ok || builtin.backend.info.Interprets || t.CostPath != "" {
		return nil
	}
	t.Log.Info().Msg("timing a few large buckets, for the cost")
	t.cornerTimes, err = timeCorners(ctx, builtin.backend, builtin.Rules())
	return err
}

func (t *trial) measureFile(ctx context.Context) (*run, error) {
	t.Log.Info().Msgf("restarting on %s", t.path)
	measured, err := t.measure(ctx, with(t.environ(), bucketPathVariable, t.path))
	if err != nil {
		return nil, fmt.Errorf("on the buckets in %s: %w", t.path, err)
	}
	return measured, nil
}

func (t *trial) measureOwnList(ctx context.Context) (*run, error) {
	t.Log.Info().Msgf("restarting on the %d default buckets", t.result.DefaultGraphs)
	measured, err := t.measure(ctx, t.environ())
	if err != nil {
		return nil, fmt.Errorf("on the default buckets: %w", err)
	}
	return measured, nil
}

// measure sends the second half to a warm engine.
func (t *trial) measure(ctx context.Context, environ []string) (*run, error) {
	environ = with(environ, skipWarmupVariable, "false")
	return t.serve(ctx, environ, nil, func(instance Instance) ([]results.Record, error) {
		return t.send(ctx, instance, nil, t.wholeSecondHalf)
	})
}

// wholeSecondHalf is the same for every run, so that the runs can be compared request by request.
func (t *trial) wholeSecondHalf(int) ([]workload.Request, error) { return t.secondHalf, nil }
