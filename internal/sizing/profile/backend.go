package profile

import (
	"context"
	"errors"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// A step that is quick gets more rounds, until they have taken minTiming together: a few would
// mostly measure the machine's jitter.
const minTiming = 50 * time.Millisecond

// maxRounds bounds those extra rounds.
const maxRounds = 200

// Backend compiles each shape as a bucket, and times it on the input that fill makes for it.
func Backend[In, Out any](backend device.Backend[In, Out], fill func(bucketing.Shape) In, rounds Rounds) Probe {
	return func(ctx context.Context, shape bucketing.Shape) (m fit.Measurement, err error) {
		start := time.Now()
		graph, err := backend.Compile(ctx, shape)
		if err != nil {
			return m, err
		}
		defer func() { err = errors.Join(err, graph.Free()) }()
		var padding In
		if _, err := graph.Run(ctx, padding); err != nil { // as warmup does
			return m, err
		}
		compile := time.Since(start)

		var millis []float64
		var spent time.Duration
		in := fill(shape)
		for round := -rounds.Warmup; round < rounds.Measured || spent < minTiming && round < maxRounds; round++ {
			start := time.Now()
			if _, err := graph.Run(ctx, in); err != nil {
				return m, err
			}
			if took := time.Since(start); round >= 0 {
				millis, spent = append(millis, results.Millis(took)), spent+took
			}
		}
		return fit.Measurement{StepMillis: fit.Median(millis), CompileSeconds: compile.Seconds(), GraphBytes: graph.Bytes()}, nil
	}
}
