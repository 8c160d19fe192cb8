package profile

import (
	"context"
	"errors"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/sizing/regress"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// A few rounds of a quick step would mostly measure the machine's jitter. So it gets more, until
// they have taken minTiming together or there are maxRounds of them.
const (
	minTiming = 50 * time.Millisecond
	maxRounds = 200
)

// backendMeter compiles each shape as a bucket, and times it on the input that fill makes for it.
func backendMeter[In, Out any](backend device.Backend[In, Out], fill func(bucketing.Shape) In, rounds Rounds) Meter {
	return func(ctx context.Context, shape bucketing.Shape) (m fit.Measurement, err error) {
		start := time.Now()
		graph, err := backend.Compile(ctx, shape)
		if err != nil {
			return m, err
		}
		defer func() { err = errors.Join(err, graph.Free()) }()

		// As in warmup, the time to compile includes one run on nothing but padding.
		var padding In
		if _, err := graph.Run(ctx, padding); err != nil {
			return m, err
		}
		m.CompileSeconds = time.Since(start).Seconds()

		input := fill(shape)
		millis, err := timeRounds(rounds, func() error {
			_, err := graph.Run(ctx, input)
			return err
		})
		if err != nil {
			return fit.Measurement{}, err
		}
		m.StepMillis = regress.Median(millis)
		m.GraphBytes = graph.Bytes()
		return m, nil
	}
}

// timeRounds returns the time of each measured round of run.
func timeRounds(rounds Rounds, run func() error) (millis []float64, err error) {
	for range rounds.Warmup {
		if err := run(); err != nil {
			return nil, err
		}
	}
	var spent time.Duration
	for len(millis) < rounds.Measured || (spent < minTiming && len(millis) < maxRounds) {
		start := time.Now()
		if err := run(); err != nil {
			return nil, err
		}
		took := time.Since(start)
		millis = append(millis, results.Millis(took))
		spent += took
	}
	return millis, nil
}
