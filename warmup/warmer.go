package warmup

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// warmer is the state of one warmup. It belongs to Warm, and afterwards to the goroutine that warms
// behind the traffic.
type warmer[In, Out any] struct {
	cache     *Cache[In, Out]
	options   Options
	buckets   bucketing.Set // the set to warm
	reference bucketing.Cost
	started   time.Time

	budget    int64 // in bytes, on the rank that has the least
	spent     phaseBytes
	freeBytes int64                     // after the last bucket
	sizes     map[bucketing.Shape]int64 // of every graph built so far, kept or not
	givenUp   bucketing.Set
}

func newWarmer[In, Out any](c *Cache[In, Out], options Options) *warmer[In, Out] {
	status := c.Status()
	w := &warmer[In, Out]{
		cache:     c,
		options:   options,
		buckets:   status.Buckets,
		reference: bucketing.ReferenceCost(max(1, c.rules.Limits().BlockSize)),
		started:   time.Now(),
		budget:    unbounded,
		sizes:     map[bucketing.Shape]int64{},
	}
	for _, g := range c.held() {
		w.sizes[g.bucket] = g.keptBytes
		w.spent[g.bucket.Phase] += g.keptBytes
	}
	for _, rank := range c.ranks {
		w.budget = min(w.budget, options.Budget.bytesOn(rank.Memory(), status.GraphBytes))
	}
	w.freeBytes, _ = c.ranks.freeBytes()

	total := len(w.pending())
	c.updateStatus(func(s *Status) {
		s.Done = 0
		s.Total = total
	})
	return w
}

// pending returns the buckets that are neither warm nor given up.
func (w *warmer[In, Out]) pending() bucketing.Set { return w.cache.cold(w.buckets).Without(w.givenUp) }

func (w *warmer[In, Out]) bytesLeft() int64 {
	return w.budget - w.spent[bucketing.Prefill] - w.spent[bucketing.Decode]
}

// compilation is the outcome of compiling one bucket.
type compilation[In, Out any] struct {
	graph *graph[In, Out]
	took  time.Duration
	err   error
}

// compile compiles one of atOnce buckets that are compiled side by side. They share the time, so
// that the times of a set's buckets add up to that of its warmup.
func (w *warmer[In, Out]) compile(ctx context.Context, bucket bucketing.Shape, atOnce int) compilation[In, Out] {
	started := time.Now()
	g, err := w.cache.ranks.compile(ctx, bucket)
	return compilation[In, Out]{graph: g, took: time.Since(started) / time.Duration(atOnce), err: err}
}

// admitFunc runs a new graph once, and keeps it if it takes no more than room bytes.
type admitFunc[In, Out any] func(ctx context.Context, compiled compilation[In, Out], room int64) (kept bool, err error)

// admit is the [admitFunc] of a caller that holds the gate alone.
func (w *warmer[In, Out]) admit(ctx context.Context, compiled compilation[In, Out], room int64) (bool, error) {
	if compiled.err != nil {
		return false, compiled.err
	}
	g := compiled.graph
	started := time.Now()
	var padding In
	if _, err := g.run(ctx, padding); err != nil {
		return false, errors.Join(err, g.free())
	}
	took := compiled.took + time.Since(started)

	// A graph that cannot tell its size is charged with the fall in free memory.
	freeBytes, _ := w.cache.ranks.freeBytes()
	size := cmp.Or(g.bytes(), max(0, w.freeBytes-freeBytes))
	w.sizes[g.bucket] = size
	if w.cache.OnWarm != nil {
		w.cache.OnWarm(g.bucket, took, size)
	}
	if size > room {
		return false, g.free()
	}
	w.spent[g.bucket.Phase] += size
	w.freeBytes = freeBytes
	w.cache.keep(g, size)
	return true, nil
}

// warmIfItFits warms a bucket if its graph takes no more than room bytes. Running out of memory is
// no error, since the caller has a larger graph for the bucket's passes.
func (w *warmer[In, Out]) warmIfItFits(
	ctx context.Context, bucket bucketing.Shape, room int64, admit admitFunc[In, Out],
) (kept bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	if room <= 0 || w.knownToExceed(bucket, room) {
		return false, nil
	}
	kept, err = admit(ctx, w.compile(ctx, bucket, 1), room)
	if errors.Is(err, device.ErrOutOfMemory) {
		w.sizes[bucket] = unbounded
		return false, nil
	}
	return kept, err
}

// knownToExceed spares most of the compiles that would be thrown away: a graph is no smaller than
// that of a bucket which fits in its own.
func (w *warmer[In, Out]) knownToExceed(bucket bucketing.Shape, room int64) bool {
	for smaller, size := range w.sizes {
		if size > room && smaller.Fits(bucket) {
			return true
		}
	}
	return false
}

// markDone records that a bucket of the set was warmed or given up, and reports it.
func (w *warmer[In, Out]) markDone(bucket bucketing.Shape, kept bool) {
	verb := "warmed"
	if !kept {
		verb = "gave up"
		w.givenUp = w.givenUp.Union(bucketing.Set{bucket})
	}
	freeBytes, known := w.cache.ranks.freeBytes()
	w.freeBytes = freeBytes
	progress := Progress{Bucket: bucket, FreeBytes: freeBytes}
	w.cache.updateStatus(func(s *Status) {
		s.Done++
		progress.Done = s.Done
		progress.Total = s.Total
	})

	level := zerolog.InfoLevel
	if w.options.OnProgress != nil {
		level = zerolog.DebugLevel
		w.options.OnProgress(progress)
	}
	event := w.cache.log.WithLevel(level).Stringer("bucket", bucket)
	if known {
		event.Int64("free_bytes", freeBytes)
	}
	event.Msgf("%s %d/%d", verb, progress.Done, progress.Total)
}

// finish routes passes to the buckets that are warm, and makes the cache ready. The caller holds the
// gate alone.
func (w *warmer[In, Out]) finish() error {
	c := w.cache
	inForce := w.buckets.Without(w.givenUp)
	stillNeeded, err := w.retireMerged(inForce)
	inForce = inForce.Union(stillNeeded)
	if len(w.givenUp) > 0 {
		c.reroute(func(router *bucketing.Router) *bucketing.Router {
			return bucketing.NewRouter(c.rules, router.Buckets().Without(w.givenUp).Union(stillNeeded))
		})
	}

	seconds := time.Since(w.started).Seconds()
	c.updateStatus(func(s *Status) {
		if !s.Ready {
			s.ReadySeconds = seconds
		}
		s.Ready = true
		s.Warming = false
		s.Buckets = inForce
		s.GivenUp = s.GivenUp.Union(w.givenUp)
		s.WarmupSeconds = seconds
	})
	w.logSummary()
	return err
}

func (w *warmer[In, Out]) logSummary() {
	log := w.cache.log
	status := w.cache.Status()
	if len(w.givenUp) > 0 {
		effect := "their steps pad to larger ones"
		if len(notHeldBy(status.Buckets, w.givenUp)) > 0 {
			effect = "some shapes have no bucket"
			if bucketing.CompilesMisses(w.cache.rules) {
				effect = "some shapes will compile while a request waits"
			}
		}
		event := log.Warn()
		if w.budget != unbounded {
			event.Int64("budget_bytes", w.budget)
		}
		event.Msgf("warmup left out %d of %d buckets, so %s; raise the graph memory budget or plan fewer graphs",
			len(w.givenUp), status.Total, effect)
	}
	log.Info().
		Int("graphs", status.Graphs).
		Int64("graph_bytes", status.GraphBytes).
		Int("ranks", len(w.cache.ranks)).
		Float64("seconds", toMillisecond(status.WarmupSeconds)).
		Msg("warmup finished")
}

// notHeldBy returns those of buckets that fit in none of holders.
func notHeldBy(holders, buckets bucketing.Set) bucketing.Set {
	return slices.DeleteFunc(slices.Clone(buckets), func(bucket bucketing.Shape) bool {
		return slices.ContainsFunc(holders, bucket.Fits)
	})
}

func toMillisecond(seconds float64) float64 { return math.Round(seconds*1000) / 1000 }
