package warmup

import (
	"context"
	"errors"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// Options steer a warmup.
type Options struct {
	// Skip makes the cache ready at once. Each graph is then compiled on first use, with no budget.
	Skip    bool
	ReadyAt ReadyAt
	Budget  Budget
	// Strict fails the warmup if the budget would leave some shape without the bucket that it had.
	Strict bool
	// OnProgress, if set, is called after each bucket, whose log line then drops to debug level.
	// Under [ReadyAtCover] the calls go on after Warm has returned, from another goroutine.
	OnProgress func(Progress)

	// Expected and Cost help to choose what to warm next behind the traffic. Expected is the traffic
	// of earlier runs, and may be nil. A nil Cost means [bucketing.ReferenceCost].
	Expected bucketing.Usage
	Cost     bucketing.Cost
}

// ReadyAt is how much must be warm before the cache is ready. The empty value means [ReadyAtAll].
type ReadyAt string

const (
	// ReadyAtAll warms every bucket first.
	ReadyAtAll ReadyAt = "all"
	// ReadyAtCover warms a few large buckets that hold every shape, and the rest behind the traffic.
	// A pass whose bucket is not yet warm pads to the cheapest one that is, so it is slower but waits
	// for no compile.
	ReadyAtCover ReadyAt = "cover"
)

// Validate refuses a value other than the two, and the empty one.
func (r ReadyAt) Validate() error {
	if r != "" && r != ReadyAtAll && r != ReadyAtCover {
		return fmt.Errorf("cannot be ready at %q: want %s or %s", r, ReadyAtCover, ReadyAtAll)
	}
	return nil
}

// Progress says that Bucket, the Done-th of Total, has been warmed or given up.
type Progress struct {
	Bucket      bucketing.Shape
	Done, Total int
	// FreeBytes is the least free memory of any rank, or 0 if none can tell.
	FreeBytes int64
}

// Warm compiles buckets, runs each once, and returns when the cache is ready. The largest go first,
// so that a lack of memory shows at once. If the budget cannot hold them all, it goes first to the
// buckets that keep every shape covered, and the passes of a bucket that is given up pad to a larger
// one.
//
// Under [ReadyAtCover] the warmup goes on after Warm has returned, whatever becomes of ctx, until it
// is done or the cache is closed.
//
// A failure on any rank fails the warmup. Calling Warm again continues it, and the graphs that
// are already held count against the budget.
func (c *Cache[In, Out]) Warm(ctx context.Context, options Options) error {
	if err := errors.Join(options.Budget.validate(), options.ReadyAt.Validate()); err != nil {
		return err
	}
	c.lifecycle.Lock()
	defer c.lifecycle.Unlock()
	if c.stopBehind != nil {
		c.stopBehind()
	}
	c.gate.Lock()
	defer c.gate.Unlock()
	if c.closed {
		return ErrClosed
	}
	if options.Skip {
		c.log.Info().Int("buckets", len(c.Status().Buckets)).Msg("warmup is off: each graph is compiled on first use")
		c.updateStatus(func(s *Status) { s.Ready = true })
		return nil
	}

	defer c.activity.begin().end() // the steps that wait for the gate must not be timed
	if err := newWarmer(c, options).warm(ctx); err != nil {
		return fmt.Errorf("warmup: %w", err)
	}
	return nil
}

// warm is called with the gate held alone.
func (w *warmer[In, Out]) warm(ctx context.Context) error {
	if w.options.ReadyAt == ReadyAtCover {
		covered, err := w.warmEarlyCover(ctx)
		if err != nil {
			return err
		}
		if covered && len(w.pending()) > 0 {
			w.continueBehindTraffic(ctx)
			return nil
		}
	}
	if err := w.warmPending(ctx); err != nil {
		return err
	}
	if w.options.Strict {
		if lost := notHeldBy(bucketsOf(w.cache.held()), w.givenUp); len(lost) > 0 {
			return fmt.Errorf("%w: the memory for graphs does not hold %v, and a strict start leaves no shape "+
				"without a bucket; raise the graph memory budget or plan smaller graphs", device.ErrOutOfMemory, lost[0])
		}
	}
	return w.finish()
}

// warmPending warms every bucket that is still to do, as far as the budget goes.
func (w *warmer[In, Out]) warmPending(ctx context.Context) error {
	pending := w.pending()
	if w.budget == unbounded {
		return w.warmLargestFirst(ctx, pending)
	}

	rest := pending.Without(coverOf(w.buckets))
	if err := w.warmLargestFirst(ctx, pending.Without(rest)); err != nil {
		return err
	}
	var largest int64
	for _, size := range w.sizes {
		largest = max(largest, size)
	}
	if len(rest) == 0 || largest <= w.bytesLeft()/int64(len(rest)) {
		return w.warmLargestFirst(ctx, rest)
	}
	return w.ration(ctx, rest)
}

// warmLargestFirst compiles ahead as far as the backend gains from it, and runs the graphs in turn.
func (w *warmer[In, Out]) warmLargestFirst(ctx context.Context, buckets bucketing.Set) (err error) {
	order := largestFirst(w.reference, buckets)
	atOnce := min(max(1, w.cache.ranks[0].Info().Concurrency), len(order))

	var compiling []chan compilation[In, Out] // in order
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		for _, result := range compiling {
			if abandoned := <-result; abandoned.err == nil {
				err = errors.Join(err, abandoned.graph.free())
			}
		}
	}()

	for i, bucket := range order {
		if err := ctx.Err(); err != nil {
			return err
		}
		for _, next := range order[i+len(compiling) : min(i+atOnce, len(order))] {
			result := make(chan compilation[In, Out], 1)
			compiling = append(compiling, result)
			go func() { result <- w.compile(ctx, next, atOnce) }()
		}
		compiled := <-compiling[0]
		compiling = compiling[1:]
		kept, err := w.admit(ctx, compiled, w.bytesLeft())
		if err != nil {
			return err
		}
		w.markDone(bucket, kept)
	}
	return nil
}

// ration spends a budget that may run out: each phase's share first, then whatever is left.
func (w *warmer[In, Out]) ration(ctx context.Context, buckets bucketing.Set) error {
	shares := w.options.Budget.split(w.budget)
	var waiting []bucketing.Shape
	for _, bucket := range w.options.Budget.byPriority(buckets) {
		room := min(w.bytesLeft(), shares[bucket.Phase]-w.spent[bucket.Phase])
		kept, err := w.warmIfItFits(ctx, bucket, room, w.admit)
		if err != nil {
			return err
		}
		if kept {
			w.markDone(bucket, true)
		} else {
			waiting = append(waiting, bucket)
		}
	}
	for _, bucket := range waiting {
		kept, err := w.warmIfItFits(ctx, bucket, w.bytesLeft(), w.admit)
		if err != nil {
			return err
		}
		w.markDone(bucket, kept)
	}
	return nil
}
