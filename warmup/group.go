package warmup

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// group is the backends of the ranks. They act at the same time, as ranks that meet in a
// collective operation must.
type group[In, Out any] []device.Backend[In, Out]

// graph is one bucket, compiled on every rank.
type graph[In, Out any] struct {
	bucket bucketing.Shape
	// onlyBucket lists just bucket, so that timing a lone pass does not allocate.
	onlyBucket []bucketing.Shape
	ranks      []device.Graph[In, Out]
	// keptBytes is what the graph counts for on each rank, once the cache keeps it.
	keptBytes int64
	// instant means that a run has returned within [shortestPass].
	instant atomic.Bool
}

// onEachRank returns the first failure, which cancels the other ranks.
func onEachRank(ctx context.Context, ranks int, do func(ctx context.Context, rank int) error) error {
	all, ctx := errgroup.WithContext(ctx)
	for rank := range ranks {
		all.Go(func() error {
			if err := do(ctx, rank); err != nil {
				return fmt.Errorf("rank %d: %w", rank, err)
			}
			return nil
		})
	}
	return all.Wait()
}

// compile compiles a bucket on every rank. If one fails, it frees what the others made.
func (ranks group[In, Out]) compile(ctx context.Context, bucket bucketing.Shape) (*graph[In, Out], error) {
	g := &graph[In, Out]{
		bucket:     bucket,
		onlyBucket: []bucketing.Shape{bucket},
		ranks:      make([]device.Graph[In, Out], len(ranks)),
	}
	err := onEachRank(ctx, len(ranks), func(ctx context.Context, rank int) error {
		compiled, err := ranks[rank].Compile(ctx, bucket)
		if err != nil {
			return err
		}
		g.ranks[rank] = compiled
		return nil
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("compile %v: %w", bucket, err), g.free())
	}
	return g, nil
}

// eager returns what runs a shape on every rank without compiling it, or nil if some rank cannot.
func (ranks group[In, Out]) eager(shape bucketing.Shape) *graph[In, Out] {
	g := &graph[In, Out]{bucket: shape}
	for _, rank := range ranks {
		backend, ok := rank.(device.Eager[In, Out])
		if !ok {
			return nil
		}
		run := func(ctx context.Context, in In) (Out, error) { return backend.RunEager(ctx, shape, in) }
		g.ranks = append(g.ranks, device.RunFunc[In, Out](run))
	}
	return g
}

// freeBytes is the least free memory of the ranks that can tell, and whether any can.
func (ranks group[In, Out]) freeBytes() (least int64, known bool) {
	for _, rank := range ranks {
		memory := rank.Memory()
		if memory.TotalBytes > 0 && (!known || memory.FreeBytes < least) {
			least = memory.FreeBytes
			known = true
		}
	}
	return least, known
}

// run runs a pass on every rank, and returns the answer of the first.
func (g *graph[In, Out]) run(ctx context.Context, in In) (out Out, err error) {
	if len(g.ranks) == 1 {
		out, err = g.ranks[0].Run(ctx, in)
	} else {
		out, err = g.runOnEachRank(ctx, in)
	}
	if err != nil {
		return out, fmt.Errorf("run %v: %w", g.bucket, err)
	}
	return out, nil
}

func (g *graph[In, Out]) runOnEachRank(ctx context.Context, in In) (Out, error) {
	outs := make([]Out, len(g.ranks))
	err := onEachRank(ctx, len(g.ranks), func(ctx context.Context, rank int) (err error) {
		outs[rank], err = g.ranks[rank].Run(ctx, in)
		return err
	})
	return outs[0], err
}

// bytes is the most that the graph says it keeps on any rank.
func (g *graph[In, Out]) bytes() int64 {
	var most int64
	for _, rank := range g.ranks {
		most = max(most, rank.Bytes())
	}
	return most
}

func (g *graph[In, Out]) free() error {
	var errs []error
	for rank, compiled := range g.ranks {
		if compiled == nil { // its compile failed
			continue
		}
		if err := compiled.Free(); err != nil {
			errs = append(errs, fmt.Errorf("free %v: rank %d: %w", g.bucket, rank, err))
		}
	}
	return errors.Join(errs...)
}
