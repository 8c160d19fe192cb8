package trial

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
)

// timeCorners times a few buckets at the far corners of the engine's own list.
//
// Traffic keeps to a small part of the shapes, but a safe plan covers them all, and has to allow for
// any plausible device wherever nothing was measured. These few compiles spare it many more graphs.
func timeCorners(ctx context.Context, backend server.Backend, rules bucketing.Rules) (bucketing.Times, error) {
	collector := costfit.NewCollector(rules.Limits().BlockSize)
	for _, bucket := range corners(rules.Default()) {
		err := timeBucket(ctx, backend, bucket, decoder.Fill(bucket, rules.Limits()), collector)
		if err != nil && !errors.Is(err, device.ErrOutOfMemory) {
			return nil, fmt.Errorf("time %v: %w", bucket, err)
		}
	}
	return collector.Times(), nil
}

// timeBucket compiles a bucket, runs a batch in it a few times, and frees it.
func timeBucket(
	ctx context.Context, backend server.Backend, bucket bucketing.Shape, batch decoder.Batch, times *costfit.Collector,
) (err error) {
	const timedRuns = 8

	started := time.Now()
	graph, err := backend.Compile(ctx, bucket)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, graph.Free()) }()
	if _, err := graph.Run(ctx, batch); err != nil {
		return err
	}
	times.AddWarmup(bucket, time.Since(started), graph.Bytes())

	for range timedRuns {
		started = time.Now()
		if _, err := graph.Run(ctx, batch); err != nil {
			return err
		}
		times.AddStep([]bucketing.Shape{bucket}, time.Since(started))
	}
	return nil
}

// corners picks up to four buckets of each phase: the middle one, the last of the first row, and both
// ends of the last row. A row is the buckets that differ only in their blocks.
func corners(set bucketing.Set) bucketing.Set {
	var picked []bucketing.Shape
	for _, buckets := range []bucketing.Set{set.Phase(bucketing.Prefill), set.Phase(bucketing.Decode)} {
		if len(buckets) == 0 {
			continue
		}
		firstRow := rowOf(buckets, buckets[0])
		lastRow := rowOf(buckets, buckets[len(buckets)-1])
		picked = append(picked, buckets[len(buckets)/2], firstRow[len(firstRow)-1], lastRow[0], lastRow[len(lastRow)-1])
	}
	return bucketing.NewSet(picked...)
}

func rowOf(buckets bucketing.Set, member bucketing.Shape) bucketing.Set {
	var row bucketing.Set
	for _, bucket := range buckets {
		if bucket.Batch == member.Batch && bucket.Query == member.Query {
			row = append(row, bucket)
		}
	}
	return row
}
