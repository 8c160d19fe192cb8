package simulate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Outcome is a simulated run, with the shapes that it ran.
type Outcome struct {
	Run   results.Run
	Usage bucketing.Usage
	// Notes say, each in a sentence, what the simulation had to assume, and which buckets the
	// engine cannot use as they are. Those of its own list are left out, since no user chose them.
	Notes []string
}

// Replay simulates the workload of spec, at its own pace. Requests that are too long for the engine
// are left out, and counted in the run's Skipped. The run has no record of each request.
func Replay(spec workload.Spec, config Config) (Outcome, error) {
	resolved := config.withDefaults()
	resolved.Pace = spec.Pace()
	spec.MaxModelLen = scheduler.Longest(resolved.Limits)
	requests := workload.New(spec)
	result, err := Run(requests.All(), resolved)
	if err := errors.Join(err, requests.Err()); err != nil {
		return Outcome{}, err
	}

	run := results.NewRun(results.Simulated, spec, requests.Skipped, result.Summary)
	run.Simulation = &result.Simulation
	if model, ok := resolved.Cost.(*bucketing.CostModel); ok {
		run.Cost = model.Name
	}

	var notes []string
	if config.Rules != nil && config.Buckets != nil && !slices.Equal(config.Buckets, config.Rules.Default()) {
		_, problems := config.Rules.Load(config.Buckets)
		for _, problem := range problems {
			notes = append(notes, problem.String())
		}
	}
	if config.assumesCache() {
		notes = append(notes, fmt.Sprintf(
			"Assuming a KV cache of %d blocks of %d tokens; set it with --kv-blocks and --block-size",
			resolved.Limits.KVBlocks, resolved.Limits.BlockSize))
	}
	if requests.Estimated {
		notes = append(notes, "The trace is text, so its lengths are estimates, at four bytes a token")
	}
	if seconds, assumed := resolved.compileTime(bucketing.Shape{}); assumed && result.Simulation.RuntimeCompiles > 0 {
		notes = append(notes, fmt.Sprintf(
			"Each compile is assumed to take %g s; set it with --compile-time or --cost", seconds))
	}
	return Outcome{Run: run, Usage: result.Usage, Notes: notes}, nil
}

// ReplayInDetail is [Replay], but the run has a record of each request, in order of arrival. So
// its memory grows with the workload.
func ReplayInDetail(spec workload.Spec, config Config) (Outcome, error) {
	var records []results.Record
	config.OnRecord = func(r results.Record) { records = append(records, r) }
	outcome, err := Replay(spec, config)
	if err != nil {
		return Outcome{}, err
	}
	slices.SortFunc(records, func(a, b results.Record) int { return cmp.Compare(a.ID, b.ID) })
	outcome.Run.Records = records
	return outcome, nil
}

// assumesCache reports whether neither the limits nor the rules describe the whole KV cache.
func (c Config) assumesCache() bool {
	limits := c.Limits
	if c.Rules != nil {
		limits = limits.Or(c.Rules.Limits())
	}
	return limits.KVBlocks == 0 || limits.BlockSize == 0
}
