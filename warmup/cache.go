// Package warmup is the graph cache. It warms a set of buckets, in a safe order and within a
// memory budget, on one device or a group of ranks, and then runs each step in the right graph.
package warmup

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// ErrClosed is the error of a call on a closed [Cache].
var ErrClosed = errors.New("the graph cache is closed")

// Cache holds the graphs of a set of buckets. It is safe for concurrent use.
type Cache[In, Out any] struct {
	// OnStep, if set before the first Run, is given the shape of each step that succeeds. Close
	// waits for it, so it must not call the cache's Run, Warm or Close.
	OnStep func(bucketing.Shape)

	rules bucketing.Rules
	ranks group[In, Out]
	log   zerolog.Logger
	debug bool // asked once, to keep the cost of logging off every step

	// Steps share gate. Warm and Close hold it alone, since they free graphs.
	gate     sync.RWMutex
	closed   bool
	lookup   bucketing.Lookup
	bucketed []*slot[In, Out] // by the index that lookup gives

	mu     sync.Mutex
	slots  map[bucketing.Shape]*slot[In, Out]
	status Status
}

// slot is the place of one bucket's graph.
type slot[In, Out any] struct {
	bucket bucketing.Shape
	graph  atomic.Pointer[graph[In, Out]]
	turn   chan struct{} // held by the caller that compiles
}

// Status is the state of a [Cache] at one moment.
type Status struct {
	// Ready means that Warm has succeeded and Close has not been called.
	Ready bool
	// Buckets are those that steps are padded to: the ones given, less GivenUp.
	Buckets bucketing.Set
	// GivenUp are the buckets that did not fit in the budget.
	GivenUp bucketing.Set
	// Done of Total buckets have been warmed or given up.
	Done, Total   int
	WarmupSeconds float64
	// Graphs are held now, and keep GraphBytes on each rank.
	Graphs     int
	GraphBytes int64
	// RuntimeCompiles is the number of graphs that were compiled while a step waited.
	RuntimeCompiles int
}

// New returns an empty cache for buckets that rules have loaded. Several ranks hold the same graphs
// and run the same steps, and the first one answers. It panics if there is no rank.
func New[In, Out any](rules bucketing.Rules, buckets bucketing.Set, log zerolog.Logger, ranks ...device.Backend[In, Out]) *Cache[In, Out] {
	if len(ranks) == 0 {
		panic("warmup: no backend")
	}
	c := &Cache[In, Out]{rules: rules, ranks: ranks, log: log, debug: log.Debug().Enabled(), slots: map[bucketing.Shape]*slot[In, Out]{}}
	c.use(buckets)
	return c
}

// use makes buckets the ones that steps are padded to. The caller holds the gate alone.
func (c *Cache[In, Out]) use(buckets bucketing.Set) {
	c.lookup = c.rules.Lookup(buckets)
	c.bucketed = make([]*slot[In, Out], len(buckets))
	for i, bucket := range buckets {
		c.bucketed[i] = c.slot(bucket)
	}
	c.update(func(s *Status) { s.Buckets = buckets })
}

func (c *Cache[In, Out]) slot(bucket bucketing.Shape) *slot[In, Out] {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.slots[bucket] == nil {
		c.slots[bucket] = &slot[In, Out]{bucket: bucket, turn: make(chan struct{}, 1)}
	}
	return c.slots[bucket]
}

func (c *Cache[In, Out]) update(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.status)
}

// Status never waits for a warmup or a step.
func (c *Cache[In, Out]) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.status
}

// Run runs one forward pass of the given unpadded shape, in the bucket that the rules choose. If
// none fits it takes their fallback. A graph that is missing is compiled once, however many callers
// need it. Run waits while Warm is at work.
func (c *Cache[In, Out]) Run(ctx context.Context, shape bucketing.Shape, in In) (out Out, err error) {
	if err := shape.Validate(); err != nil {
		return out, fmt.Errorf("run a step: %w", err)
	}
	c.gate.RLock()
	defer c.gate.RUnlock()
	if c.closed {
		return out, ErrClosed
	}
	var s *slot[In, Out]
	i := c.lookup(shape)
	if i >= 0 {
		s = c.bucketed[i]
	} else {
		bucket, _ := c.rules.Fallback(shape)
		s = c.slot(bucket)
	}
	g := s.graph.Load()
	if g == nil {
		if g, err = c.compileLate(ctx, s, i < 0); err != nil {
			return out, err
		}
	}
	if c.debug {
		for rank := range c.ranks {
			c.log.Debug().Stringer("shape", shape).Stringer("bucket", s.bucket).Int("rank", rank).Msg("step")
		}
	}
	if out, err = g.run(ctx, in); err == nil && c.OnStep != nil {
		c.OnStep(shape)
	}
	return out, err
}

// compileLate fills a slot while a step waits. If that fails, the next caller tries again.
func (c *Cache[In, Out]) compileLate(ctx context.Context, s *slot[In, Out], missed bool) (*graph[In, Out], error) {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if g := s.graph.Load(); g != nil {
		return g, nil
	}
	if missed {
		c.log.Warn().Msgf("Configuration: %v was not warmed-up!", s.bucket)
	} else {
		c.log.Debug().Stringer("bucket", s.bucket).Msg("compiling on first use")
	}
	g, err := c.ranks.compile(ctx, s.bucket)
	if err != nil {
		return nil, err
	}
	c.keep(g, g.bytes())
	c.update(func(s *Status) { s.RuntimeCompiles++ })
	return g, nil
}

func (c *Cache[In, Out]) keep(g *graph[In, Out], bytes int64) {
	g.size = bytes
	c.slot(g.bucket).graph.Store(g)
	c.update(func(s *Status) {
		s.Graphs++
		s.GraphBytes += bytes
	})
}

// Close waits for the steps that are running, and frees every graph.
func (c *Cache[In, Out]) Close() error {
	c.gate.Lock()
	defer c.gate.Unlock()
	c.closed = true
	c.update(func(s *Status) { s.Ready, s.Graphs, s.GraphBytes = false, 0, 0 })
	var errs []error
	for _, s := range c.slots {
		if g := s.graph.Swap(nil); g != nil {
			errs = append(errs, g.free())
		}
	}
	return errors.Join(errs...)
}
