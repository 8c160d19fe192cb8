// Package trial runs the whole loop on one engine: it records one half of a workload, plans and
// saves the buckets, restarts on them, and measures the other half.
package trial

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Options describe a trial.
type Options struct {
	Engine Engine
	// Environ is the environment, as NAME=value. The trial sets the variables that steer each start.
	Environ  []string
	Workload workload.Spec
	APIKey   string

	// Path is the bucket file to write.
	Path string
	// UsedOnly keeps the buckets that ran, made safe, in place of a plan.
	UsedOnly  bool
	MaxGraphs int
	// CostPath is a cost file to plan with. Without one, a cost is fitted if the engine's steps can
	// be timed, and saved to SaveCostPath.
	CostPath, SaveCostPath string
	// Compare also measures the default buckets.
	Compare bool

	Log zerolog.Logger
	// OnProgress, if set, is called as each request ends.
	OnProgress func(done, total int)
}

// Engine starts the engine under trial, once for each run.
type Engine interface {
	// Start returns when the engine takes requests. It pauses clock, if there is one, for every
	// compile that it can see.
	Start(ctx context.Context, environ []string, clock *loadgen.Clock) (Instance, error)
}

// Instance is a running engine. What it reports is final after Close.
type Instance interface {
	admin.Source
	URL() string
	Close() error
}

// Run runs the trial. If it fails or ctx ends, what was recorded until then is in the file.
func Run(ctx context.Context, options Options) (Result, error) {
	t := &trial{Options: options}
	if err := t.check(); err != nil {
		return Result{}, err
	}
	recording, err := t.record(ctx)
	if err != nil {
		return Result{}, err
	}
	result := Result{File: t.Path, UsageFile: configfiles.UsagePath(t.Path), Skipped: t.skipped, Warnings: []string{}}
	if err := t.save(recording, &result); err != nil {
		return Result{}, err
	}
	result.Recording = recording.summary(t.cost)
	result.Recording.Graphs = recording.atReady.Graphs + recording.Status().Misses

	t.Log.Info().Msgf("restarting on %s", t.Path)
	calibrated, err := t.measure(ctx, "VLLM_HPU_BUCKET_CFG="+t.Path)
	if err != nil {
		return Result{}, fmt.Errorf("on the buckets in %s: %w", t.Path, err)
	}
	result.Calibrated = calibrated.summary(t.cost)
	if t.fitted {
		result.Prediction = predict(t.cost, timingsOf(recording), timingsOf(calibrated), calibrated.Status())
	}
	if t.Compare {
		t.Log.Info().Msgf("restarting on the %d default buckets", result.DefaultGraphs)
		defaults, err := t.measure(ctx)
		if err != nil {
			return Result{}, fmt.Errorf("on the default buckets: %w", err)
		}
		result.Default = new(defaults.summary(t.cost))
	}
	return result, nil
}

type trial struct {
	Options
	halves  [2][]workload.Request
	skipped workload.Skipped
	cost    *bucketing.CostModel
	fitted  bool
}

// check finds the faults in the inputs before an engine spends minutes on starting.
func (t *trial) check() error {
	if t.UsedOnly && t.MaxGraphs > 0 {
		return errors.New("--max-graphs is a budget for the plan, and --used-only makes none: give one of them")
	}
	if t.CostPath != "" {
		if _, err := configfiles.ReadCost(t.CostPath, 1); err != nil {
			return err
		}
	}
	if info, err := os.Stat(t.Workload.Trace); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		return nil // it can be read only once, and that must wait for the engine's limits
	}
	return t.loadHalves()
}

// loadHalves cuts the workload in two by time. Each half starts at once.
func (t *trial) loadHalves() error {
	source := workload.New(t.Workload)
	requests, err := source.Load()
	if err != nil {
		return err
	}
	if len(requests) < 2 {
		return errors.New("the workload has one request, and needs at least one to record and one to measure")
	}
	middle := len(requests) / 2
	t.halves, t.skipped = [2][]workload.Request{requests[:middle], requests[middle:]}, source.Skipped
	for _, half := range t.halves {
		first := half[0].Arrival
		for i := range half {
			half[i].Arrival -= first
		}
	}
	return nil
}

// run is one start of the engine, and the half that it served.
type run struct {
	Instance
	atReady admin.Status
	ready   time.Duration
	served  results.Summary
}

func (t *trial) record(ctx context.Context) (*run, error) {
	t.Log.Info().Msg("starting the engine to record")
	settings := []string{"VLLM_HPU_CALIBRATE_BUCKETS=true", "VLLM_HPU_BUCKET_CFG=" + t.Path}
	if !t.UsedOnly { // the plan replaces the file, and completing it all the while would disturb the timings
		settings = append(settings, "BUCKETWARM_COVER=false")
	}
	r, err := t.serve(ctx, 0, new(loadgen.Clock), settings...)
	if err != nil {
		return nil, err
	}
	if r.served.Completed == 0 {
		return nil, fmt.Errorf("every request failed: %s", strings.Join(slices.Sorted(maps.Keys(r.served.Failures)), "; "))
	}
	if recording, _ := r.Recording(); len(recording.Usage) == 0 {
		return nil, errors.New("the engine answered, but reported no step: check that its logging is on, and see its output with --debug")
	}
	if r.Status().Rules == nil {
		return nil, fmt.Errorf("the engine's limits stayed unknown, so only the usage was saved; give them to: bucketwarm plan %s -o %s", configfiles.UsagePath(t.Path), t.Path)
	}
	return r, nil
}

func (t *trial) measure(ctx context.Context, settings ...string) (*run, error) {
	return t.serve(ctx, 1, nil, append(settings, "VLLM_SKIP_WARMUP=false")...)
}

// serve starts the engine with the given settings, sends it one half, and stops it.
func (t *trial) serve(ctx context.Context, half int, clock *loadgen.Clock, settings ...string) (r *run, err error) {
	environ := slices.DeleteFunc(slices.Clone(t.Environ), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == "VLLM_HPU_CALIBRATE_BUCKETS" || name == "VLLM_HPU_BUCKET_CFG" || name == "BUCKETWARM_RECORD"
	})
	started := time.Now()
	instance, err := t.Engine.Start(ctx, append(environ, settings...), clock)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, instance.Close()) }()
	r = &run{Instance: instance, ready: time.Since(started), atReady: instance.Status()}

	var done int
	client, err := loadgen.Connect(ctx, loadgen.Config{
		URL: instance.URL(), APIKey: t.APIKey, Seed: t.Workload.Seed, Pace: t.Workload.Pace(), Clock: clock, Timeout: requestTimeout,
		OnRecord: func(results.Record) {
			if done++; t.OnProgress != nil {
				t.OnProgress(done, len(t.halves[half]))
			}
		},
	})
	if err != nil {
		return nil, err
	}
	defer client.Close()
	if half == 0 { // only now is it known which requests are too long
		t.Workload.MaxModelLen = longestRequest(client.MaxModelLen, r.atReady.Rules)
		if err := t.loadHalves(); err != nil {
			return nil, err
		}
	}
	requests := t.halves[half]
	t.Log.Info().Msgf("ready after %.1f s; sending %d requests over %v", r.ready.Seconds(), len(requests), requests[len(requests)-1].Arrival.Round(time.Second))
	records, err := client.Run(ctx, slices.Values(requests))
	r.served = results.Summarize(records)
	if timed := timingsOf(r); err == nil && half == 0 && t.fits(timed) {
		t.Log.Info().Msg("timing a few large buckets, for the cost")
		err = timed.probe(ctx, r.atReady.Rules)
	}
	return r, err
}

// requestTimeout outlasts a request that has to wait for every default bucket to compile.
const requestTimeout = 3 * time.Hour

// longestRequest is the most tokens that an engine can serve, or 0 if that is unknown.
func longestRequest(listed int, rules bucketing.Rules) int {
	if rules == nil {
		return listed
	}
	limits := rules.Limits()
	longest := cmp.Or(listed, limits.MaxModelLen)
	if cache := (limits.KVBlocks - 1) * limits.BlockSize; cache > 0 {
		return min(longest, cache)
	}
	return longest
}
