package warmup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// Options steer a warmup.
type Options struct {
	// Skip makes the cache ready at once. Each graph is then compiled on first use, with no budget.
	Skip   bool
	Budget Budget
	// OnProgress, if set, is called after each bucket, whose log line then drops to debug level.
	OnProgress func(Progress)
}

// Progress says that Bucket, the Done-th of Total, has been warmed or given up.
type Progress struct {
	Bucket      bucketing.Shape
	Done, Total int
	// FreeBytes is the least free memory of any rank, or 0 if none can tell.
	FreeBytes int64
}

// Warm compiles each bucket and runs it once. The largest go first, so that a lack of memory shows
// at once. If the budget cannot hold them all, it goes first to the buckets that keep every shape
// covered, and the steps of a bucket that is given up pad to a larger one.
//
// A failure on any rank fails the warmup. Calling Warm again continues it, and the graphs that
// are already held count against the budget.
func (c *Cache[In, Out]) Warm(ctx context.Context, options Options) error {
	if err := options.Budget.validate(); err != nil {
		return err
	}
	c.gate.Lock()
	defer c.gate.Unlock()
	if c.closed {
		return ErrClosed
	}
	before, started := c.Status(), time.Now()
	if options.Skip {
		c.log.Info().Int("buckets", len(before.Buckets)).Msg("warmup is off: each graph is compiled on first use")
		c.update(func(s *Status) { s.Ready = true })
		return nil
	}

	cold := slices.DeleteFunc(slices.Clone(before.Buckets), func(b bucketing.Shape) bool { return c.slot(b).graph.Load() != nil })
	cover := coverOf(before.Buckets)
	c.update(func(s *Status) { s.Done, s.Total = 0, len(cold) })
	w := &warmer[In, Out]{Cache: c, options: options, budget: unbounded, sizes: map[bucketing.Shape]int64{}}
	for bucket, s := range c.slots {
		if g := s.graph.Load(); g != nil {
			w.sizes[bucket] = g.size
			w.spent[bucket.Phase] += g.size
		}
	}
	for _, rank := range c.ranks {
		w.budget = min(w.budget, options.Budget.on(rank.Memory(), before.GraphBytes))
	}
	w.free, _ = c.ranks.freeBytes()
	if err := w.warmAll(ctx, cold, cover); err != nil {
		return fmt.Errorf("warmup: %w", err)
	}

	givenUp := bucketing.NewSet(w.givenUp...)
	c.use(before.Buckets.Without(givenUp))
	seconds := time.Since(started).Seconds()
	c.update(func(s *Status) { s.Ready, s.GivenUp, s.WarmupSeconds = true, s.GivenUp.Union(givenUp), seconds })
	w.logSummary(len(cover.Without(c.Status().Buckets)) > 0)
	return nil
}

// warmer is the state of one call of Warm.
type warmer[In, Out any] struct {
	*Cache[In, Out]
	options Options
	budget  int64                     // that of the smallest rank
	spent   [2]int64                  // by phase
	free    int64                     // the free memory after the last bucket
	sizes   map[bucketing.Shape]int64 // of every graph built so far, kept or not
	givenUp []bucketing.Shape
}

func (w *warmer[In, Out]) left() int64 { return w.budget - w.spent[0] - w.spent[1] }

func (w *warmer[In, Out]) warmAll(ctx context.Context, cold, cover bucketing.Set) error {
	if w.budget == unbounded {
		return w.warmLargestFirst(ctx, cold)
	}
	rest := cold.Without(cover)
	if err := w.warmLargestFirst(ctx, cold.Without(rest)); err != nil {
		return err
	}
	var largest int64
	for _, size := range w.sizes {
		largest = max(largest, size)
	}
	if largest*int64(len(rest)) <= w.left() {
		return w.warmLargestFirst(ctx, rest)
	}
	return w.ration(ctx, rest)
}

// warmLargestFirst compiles ahead as far as the backend gains from it, and runs the graphs in turn.
func (w *warmer[In, Out]) warmLargestFirst(ctx context.Context, buckets bucketing.Set) (err error) {
	cost := bucketing.ReferenceCost(max(1, w.rules.Limits().BlockSize))
	order := slices.SortedFunc(slices.Values(buckets), func(a, b bucketing.Shape) int {
		return cmp.Or(cmp.Compare(cost.StepMillis(b), cost.StepMillis(a)), b.Compare(a))
	})
	type result struct {
		graph *graph[In, Out]
		err   error
	}
	var compiling []chan result
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		for _, abandoned := range compiling {
			if r := <-abandoned; r.err == nil {
				err = errors.Join(err, r.graph.free())
			}
		}
	}()

	ahead := max(1, w.ranks[0].Info().Concurrency)
	for i, bucket := range order {
		if err := ctx.Err(); err != nil {
			return err
		}
		for _, next := range order[i+len(compiling) : min(i+ahead, len(order))] {
			done := make(chan result, 1)
			compiling = append(compiling, done)
			go func() {
				g, err := w.ranks.compile(ctx, next)
				done <- result{g, err}
			}()
		}
		r := <-compiling[0]
		compiling = compiling[1:]
		if r.err != nil {
			return r.err
		}
		kept, err := w.admit(ctx, r.graph, w.left())
		if err != nil {
			return err
		}
		w.settle(bucket, kept)
	}
	return nil
}

// ration spends a budget that may run out: each phase's share first, then whatever is left.
func (w *warmer[In, Out]) ration(ctx context.Context, buckets bucketing.Set) error {
	shares := w.options.Budget.shares(w.budget)
	var waiting []bucketing.Shape
	for _, bucket := range w.options.Budget.byPriority(buckets) {
		kept, err := w.try(ctx, bucket, min(w.left(), shares[bucket.Phase]-w.spent[bucket.Phase]))
		switch {
		case err != nil:
			return err
		case kept:
			w.settle(bucket, true)
		default:
			waiting = append(waiting, bucket)
		}
	}
	for _, bucket := range waiting {
		kept, err := w.try(ctx, bucket, w.left())
		if err != nil {
			return err
		}
		w.settle(bucket, kept)
	}
	return nil
}

// try warms a bucket if its graph fits in room. A graph is no smaller than that of a bucket which
// fits in its own, and that spares most of the compiles that would be thrown away.
func (w *warmer[In, Out]) try(ctx context.Context, bucket bucketing.Shape, room int64) (kept bool, err error) {
	if err := ctx.Err(); err != nil || room <= 0 {
		return false, err
	}
	for smaller, size := range w.sizes {
		if size > room && smaller.Fits(bucket) {
			return false, nil
		}
	}
	g, err := w.ranks.compile(ctx, bucket)
	if err == nil {
		kept, err = w.admit(ctx, g, room)
	}
	if errors.Is(err, device.ErrOutOfMemory) { // a larger graph stands in for it
		w.sizes[bucket] = unbounded
		return false, nil
	}
	return kept, err
}

// admit runs a new graph once, and keeps it if it fits in room.
func (w *warmer[In, Out]) admit(ctx context.Context, g *graph[In, Out], room int64) (kept bool, err error) {
	var padding In
	if _, err := g.run(ctx, padding); err != nil {
		return false, errors.Join(err, g.free())
	}
	free, _ := w.ranks.freeBytes()
	size := cmp.Or(g.bytes(), max(0, w.free-free))
	w.sizes[g.bucket] = size
	if size > room {
		return false, g.free()
	}
	w.spent[g.bucket.Phase] += size
	w.keep(g, size)
	return true, nil
}

// settle records the fate of a bucket, and reports it.
func (w *warmer[In, Out]) settle(bucket bucketing.Shape, kept bool) {
	verb := "warmed"
	if !kept {
		verb = "gave up"
		w.givenUp = append(w.givenUp, bucket)
	}
	var known bool
	w.free, known = w.ranks.freeBytes()
	progress := Progress{Bucket: bucket, FreeBytes: w.free}
	w.update(func(s *Status) {
		s.Done++
		progress.Done, progress.Total = s.Done, s.Total
	})
	level := zerolog.InfoLevel
	if w.options.OnProgress != nil {
		level = zerolog.DebugLevel
		w.options.OnProgress(progress)
	}
	event := w.log.WithLevel(level).Stringer("bucket", bucket)
	if known {
		event.Int64("free_bytes", w.free)
	}
	event.Msgf("%s %d/%d", verb, progress.Done, progress.Total)
}

func (w *warmer[In, Out]) logSummary(lostCover bool) {
	status := w.Status()
	if len(w.givenUp) > 0 {
		effect := "their steps pad to larger ones"
		if lostCover {
			effect = "some shapes will compile while a request waits"
		}
		w.log.Warn().Int64("budget_bytes", w.budget).
			Msgf("the graph memory budget left out %d of %d buckets, so %s; raise it or plan fewer graphs", len(w.givenUp), status.Total, effect)
	}
	w.log.Info().Int("graphs", status.Graphs).Int64("graph_bytes", status.GraphBytes).Int("ranks", len(w.ranks)).
		Float64("seconds", float64(int(status.WarmupSeconds*1000))/1000).Msg("warmup finished")
}
