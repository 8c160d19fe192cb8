package warmup

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// group is the backends of the ranks. They act at the same time, as ranks that meet in a
// collective operation must.
type group[In, Out any] []device.Backend[In, Out]

// graph is one bucket compiled on every rank.
type graph[In, Out any] struct {
	bucket bucketing.Shape
	ranks  []device.Graph[In, Out]
	size   int64 // in bytes on each rank, once it is kept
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

func (ranks group[In, Out]) compile(ctx context.Context, bucket bucketing.Shape) (*graph[In, Out], error) {
	g := &graph[In, Out]{bucket: bucket, ranks: make([]device.Graph[In, Out], len(ranks))}
	err := onEachRank(ctx, len(ranks), func(ctx context.Context, rank int) error {
		compiled, err := ranks[rank].Compile(ctx, bucket)
		if err == nil {
			g.ranks[rank] = compiled
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("compile %v: %w", bucket, err), g.free())
	}
	return g, nil
}

// freeBytes is the least free memory of the ranks that can tell, and whether any can.
func (ranks group[In, Out]) freeBytes() (least int64, known bool) {
	for _, rank := range ranks {
		if memory := rank.Memory(); memory.TotalBytes > 0 && (!known || memory.FreeBytes < least) {
			least, known = memory.FreeBytes, true
		}
	}
	return least, known
}

func (g *graph[In, Out]) run(ctx context.Context, in In) (out Out, err error) {
	if len(g.ranks) == 1 {
		out, err = g.ranks[0].Run(ctx, in)
	} else {
		out, err = g.runAll(ctx, in)
	}
	if err != nil {
		err = fmt.Errorf("run %v: %w", g.bucket, err)
	}
	return out, err
}

func (g *graph[In, Out]) runAll(ctx context.Context, in In) (Out, error) {
	outs := make([]Out, len(g.ranks))
	err := onEachRank(ctx, len(g.ranks), func(ctx context.Context, rank int) (err error) {
		outs[rank], err = g.ranks[rank].Run(ctx, in)
		return err
	})
	return outs[0], err
}

// bytes is the most that the graph keeps on any rank.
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
		if compiled == nil {
			continue
		}
		if err := compiled.Free(); err != nil {
			errs = append(errs, fmt.Errorf("free %v: rank %d: %w", g.bucket, rank, err))
		}
	}
	return errors.Join(errs...)
}
