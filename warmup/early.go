package warmup

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// This file is the warmup under [ReadyAtCover].

// standIns are the warm graphs that run the passes whose own bucket is not yet warm.
type standIns[In, Out any] struct {
	lookup bucketing.Lookup
	graphs []*graph[In, Out] // by the index that lookup gives
}

// graphFor returns the cheapest graph that holds a shape, or nil if none does.
func (s *standIns[In, Out]) graphFor(shape bucketing.Shape) *graph[In, Out] {
	if i := s.lookup(shape); i >= 0 {
		return s.graphs[i]
	}
	return nil
}

// updateStandIns lets every graph that is held stand in. The caller holds the gate alone.
func (w *warmer[In, Out]) updateStandIns() {
	graphs := w.cache.held()
	slices.SortFunc(graphs, func(a, b *graph[In, Out]) int { return a.bucket.Compare(b.bucket) })
	w.cache.standIns = &standIns[In, Out]{
		lookup: bucketing.FirstFit(bucketsOf(graphs), cheaperBy(w.cost())),
		graphs: graphs,
	}
}

func bucketsOf[In, Out any](graphs []*graph[In, Out]) bucketing.Set {
	var buckets []bucketing.Shape
	for _, g := range graphs {
		buckets = append(buckets, g.bucket)
	}
	return bucketing.NewSet(buckets...)
}

// cost is the best account of step times that the warmup has.
func (w *warmer[In, Out]) cost() bucketing.Cost {
	if w.options.Cost != nil {
		return w.options.Cost
	}
	return w.reference
}

// warmEarlyCover warms the buckets of [earlyCover], and reports whether they all fit in the budget.
// If not, it frees those that are not in the set, which leaves the whole budget to a plain warmup.
func (w *warmer[In, Out]) warmEarlyCover(ctx context.Context) (covered bool, err error) {
	c := w.cache
	cover := c.cold(earlyCover(c.rules, w.reference, w.buckets))
	for _, bucket := range largestFirst(w.reference, cover) {
		kept, err := w.warmIfItFits(ctx, bucket, w.bytesLeft(), w.admit)
		if err != nil {
			return false, err
		}
		if !kept {
			c.log.Warn().Msgf("cannot be ready early: the memory for graphs does not hold %v", bucket)
			_, err := w.retireMerged(w.buckets)
			return false, err
		}
		if w.buckets.Contains(bucket) {
			w.markDone(bucket, true)
		} else {
			c.merged = c.merged.Union(bucketing.Set{bucket})
			c.log.Info().Stringer("bucket", bucket).Msg("warmed a bucket that stands in for several")
		}
	}
	return true, nil
}

// retireMerged frees the merged buckets, but returns and keeps any that holds a bucket of the set
// which inForce does not. The caller holds the gate alone.
func (w *warmer[In, Out]) retireMerged(inForce bucketing.Set) (stillNeeded bucketing.Set, err error) {
	c := w.cache
	orphans := notHeldBy(inForce, w.buckets.Without(inForce))
	for _, bucket := range c.merged {
		if slices.ContainsFunc(orphans, func(orphan bucketing.Shape) bool { return orphan.Fits(bucket) }) {
			stillNeeded = append(stillNeeded, bucket)
			continue
		}
		g := c.slot(bucket).graph.Load()
		w.spent[bucket.Phase] -= g.keptBytes
		err = errors.Join(err, c.evict(g))
	}
	c.merged = nil
	c.standIns = nil
	w.freeBytes, _ = c.ranks.freeBytes()
	return stillNeeded, err
}

// continueBehindTraffic makes the cache ready, and starts the goroutine that warms the rest. The
// caller holds the gate alone.
func (w *warmer[In, Out]) continueBehindTraffic(ctx context.Context) {
	c := w.cache
	w.updateStandIns()
	seconds := time.Since(w.started).Seconds()
	c.updateStatus(func(s *Status) {
		s.Ready = true
		s.Warming = true
		s.ReadySeconds = seconds
	})
	c.log.Info().
		Int("graphs", c.Status().Graphs).
		Float64("seconds", toMillisecond(seconds)).
		Msgf("every shape has a bucket; warming %d more behind the traffic", len(w.pending()))

	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	ended := make(chan struct{})
	c.stopBehind = func() {
		cancel()
		<-ended
	}
	go func() {
		defer close(ended)
		defer cancel()
		w.warmBehindTraffic(ctx)
	}()
}

// warmBehindTraffic warms the pending buckets one at a time, which leaves the most to the traffic.
// After a failure it gives up the rest, and the cache serves on with the graphs that it has.
func (w *warmer[In, Out]) warmBehindTraffic(ctx context.Context) {
	c := w.cache
	defer c.activity.begin().end() // compiles slow the steps beside them, so those are not timed

	err := w.warmMostUsefulFirst(ctx)
	if ctx.Err() != nil {
		c.updateStatus(func(s *Status) { s.Warming = false })
		return
	}
	if err != nil {
		c.log.Error().Err(err).Msg("the warmup behind the traffic failed; serving on with the buckets that are warm")
		for _, bucket := range w.pending() {
			w.markDone(bucket, false)
		}
	}

	c.gate.Lock()
	defer c.gate.Unlock()
	if err := w.finish(); err != nil {
		c.log.Error().Err(err).Msg("could not free a graph that stood in for others")
	}
}

func (w *warmer[In, Out]) warmMostUsefulFirst(ctx context.Context) error {
	c := w.cache
	queue := newQueue(c.routes.Load().router, w.cost(), w.options.Expected, w.pending())
	for _, g := range c.held() {
		queue.warmed(g.bucket)
	}
	wanted := func(bucket bucketing.Shape) int64 { return c.slot(bucket).wanted.Load() }
	for !queue.empty() {
		bucket := queue.next(wanted)
		kept, err := w.warmIfItFits(ctx, bucket, w.bytesLeft(), w.admitBetweenPasses)
		if err != nil {
			return err
		}
		if kept {
			queue.warmed(bucket)
		}
		w.markDone(bucket, kept)
	}
	return nil
}

// admitBetweenPasses is the [admitFunc] of a cache that is serving. A graph's first run must not
// overlap a pass, since the backend may rely on its program running one pass at a time.
func (w *warmer[In, Out]) admitBetweenPasses(
	ctx context.Context, compiled compilation[In, Out], room int64,
) (kept bool, err error) {
	w.cache.gate.Lock()
	defer w.cache.gate.Unlock()
	kept, err = w.admit(ctx, compiled, room)
	if kept {
		w.updateStandIns()
	}
	return kept, err
}
