package trial

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// requestTimeout outlasts a request that has to wait for every default bucket to compile.
const requestTimeout = 3 * time.Hour

// run is one start of the engine, and the half of the workload that it served.
type run struct {
	sample
	summary results.Summary
	traffic configfiles.Recording

	timeToReady    time.Duration
	atReady, atEnd admin.Status

	// interprets and parallelSpeedup describe the compiles of the built-in engine's backend.
	interprets      bool
	parallelSpeedup float64
}

// A load is the work that a run gives to a running engine. It returns a record of each request.
type load func(Instance) ([]results.Record, error)

// serve starts the engine, gives it a load, and stops it.
func (t *trial) serve(ctx context.Context, environ []string, clock *loadgen.Clock, work load) (*run, error) {
	started := time.Now()
	instance, err := t.Engine.Start(ctx, environ, clock)
	if err != nil {
		return nil, err
	}
	r := &run{timeToReady: time.Since(started), atReady: instance.Status(), parallelSpeedup: 1}
	t.Log.Info().Msgf("ready after %.1f s", r.timeToReady.Seconds())

	r.records, err = work(instance)
	if err := errors.Join(err, instance.Close()); err != nil {
		return nil, err
	}
	r.summary = results.Summarize(r.records)
	r.atEnd = instance.Status()
	r.traffic, _ = instance.Recording()
	r.times = r.traffic.Times
	if builtin, ok := instance.(*builtinInstance); ok {
		r.interprets = builtin.backend.info.Interprets
		r.parallelSpeedup = builtin.backend.parallelSpeedup()
	}
	return r, nil
}

// requestSource gives the requests for an engine that serves up to longest tokens, or any if that is 0.
type requestSource func(longest int) ([]workload.Request, error)

// send sends the requests of source at the pace of the workload. clock may be nil.
func (t *trial) send(
	ctx context.Context, instance Instance, clock *loadgen.Clock, source requestSource,
) ([]results.Record, error) {
	var requests []workload.Request
	done := 0
	client, err := loadgen.Connect(ctx, loadgen.Config{
		URL:     instance.URL(),
		APIKey:  t.APIKey,
		Seed:    t.spec.Seed,
		Pace:    t.spec.Pace(),
		Clock:   clock,
		Timeout: requestTimeout,
		OnRecord: func(results.Record) {
			done++
			if t.OnProgress != nil {
				t.OnProgress(done, len(requests))
			}
		},
	})
	if err != nil {
		return nil, err
	}
	defer client.Close()

	requests, err = source(longestRequest(client.MaxModelLen, instance.Status().Rules))
	if err != nil {
		return nil, err
	}
	lastArrival := requests[len(requests)-1].Arrival
	t.Log.Info().Msgf("sending %d requests over %v", len(requests), lastArrival.Round(time.Second))
	return client.Run(ctx, slices.Values(requests))
}

// longestRequest is the most tokens that an engine can serve, or 0 if that is unknown. listed is what
// the engine says of its model, and rules may be nil.
func longestRequest(listed int, rules bucketing.Rules) int {
	var limits bucketing.Limits
	if rules != nil {
		limits = rules.Limits()
	}
	limits.MaxModelLen = cmp.Or(listed, limits.MaxModelLen)
	longest := scheduler.Longest(limits)
	if longest == math.MaxInt {
		return 0
	}
	return longest
}
