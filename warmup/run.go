package warmup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Run runs one forward pass of the given unpadded shape, in the bucket that the rules choose. It
// waits while Warm is at work.
//
// A pass that fits no bucket goes where a [bucketing.Router] sends it. That is either a bucket that
// is compiled once and kept, however many callers need it, or no graph at all; see [device.Eager].
//
// The pass is timed as a whole engine step. If a step has several passes, or the graph returns
// before its work has ended, use a [Step].
func (c *Cache[In, Out]) Run(ctx context.Context, shape bucketing.Shape, in In) (Out, error) {
	return c.runPass(ctx, shape, in, nil)
}

// runPass runs a pass that is part of step, or a step of its own if step is nil.
func (c *Cache[In, Out]) runPass(
	ctx context.Context, shape bucketing.Shape, in In, step *Step[In, Out],
) (out Out, err error) {
	if err := shape.Validate(); err != nil {
		return out, fmt.Errorf("run a step: %w", err)
	}
	c.gate.RLock()
	defer c.gate.RUnlock()
	if c.closed {
		return out, ErrClosed
	}

	// Nearly every pass finds its own bucket warm, so that case is kept as short as it can be.
	routes := c.routes.Load()
	var g *graph[In, Out]
	if i := routes.router.Index(shape); i >= 0 {
		g = routes.slots[i].graph.Load()
	}
	if g != nil && c.debug {
		c.logPass(shape, g.bucket)
	}
	switch {
	case g == nil:
		out, err = c.runWithoutOwnGraph(ctx, routes.router.Route(shape), shape, in, step)
	case step == nil && g.instant.Load():
		out, err = g.run(ctx, in)
	default:
		out, err = c.runWarm(ctx, g, in, step)
	}
	if err == nil && c.OnStep != nil {
		c.OnStep(shape)
	}
	return out, err
}

// runWithoutOwnGraph runs a pass that has no bucket in the set, or whose bucket is not warm.
func (c *Cache[In, Out]) runWithoutOwnGraph(
	ctx context.Context, route bucketing.Route, shape bucketing.Shape, in In, step *Step[In, Out],
) (Out, error) {
	if route.Eager {
		c.logPass(shape, route.Bucket)
		return c.runEager(ctx, route.Bucket, in)
	}
	if g := c.warmGraph(c.slot(route.Bucket), shape); g != nil {
		c.logPass(shape, g.bucket)
		return c.runWarm(ctx, g, in, step)
	}
	c.logPass(shape, route.Bucket)
	return c.runCold(ctx, route, in)
}

// warmGraph returns the graph of a slot, or one that stands in for it until it is warm. It returns
// nil if the pass has to wait for a compile.
func (c *Cache[In, Out]) warmGraph(s *slot[In, Out], shape bucketing.Shape) *graph[In, Out] {
	g := s.graph.Load()
	if g != nil || c.standIns == nil {
		return g
	}
	s.wanted.Add(1)
	return c.standIns.graphFor(shape)
}

func (c *Cache[In, Out]) logPass(shape, bucket bucketing.Shape) {
	for rank := range c.ranks {
		c.log.Debug().Stringer("shape", shape).Stringer("bucket", bucket).Int("rank", rank).Msg("step")
	}
}

// runWarm runs a pass in a graph that has run before, so that its time is worth recording.
func (c *Cache[In, Out]) runWarm(ctx context.Context, g *graph[In, Out], in In, step *Step[In, Out]) (Out, error) {
	if step != nil {
		step.buckets = append(step.buckets, g.bucket)
		return g.run(ctx, in)
	}
	if c.OnTimed == nil {
		return g.run(ctx, in)
	}

	work := c.activity.begin()
	out, err := g.run(ctx, in)
	took, alone := work.end()
	switch {
	case err != nil:
	case took < shortestPass:
		g.instant.Store(true)
	case alone:
		c.OnTimed(g.onlyBucket, took)
	}
	return out, err
}

// runEager runs a pass that the engine keeps no graph for.
func (c *Cache[In, Out]) runEager(ctx context.Context, shape bucketing.Shape, in In) (out Out, err error) {
	defer c.activity.begin().end()
	c.eagerSteps.Add(1)
	if g := c.ranks.eager(shape); g != nil {
		return g.run(ctx, in)
	}

	c.explainEager.Do(func() {
		c.log.Warn().Msgf("%v has no bucket, and %s keeps no graph for such a pass; "+
			"each is compiled, run and freed, unless the backend implements device.Eager", shape, c.rules.Engine())
	})
	g, err := c.ranks.compile(ctx, shape)
	if err != nil {
		return out, err
	}
	out, err = g.run(ctx, in)
	return out, errors.Join(err, g.free())
}

// runCold compiles the bucket of a route while the pass waits. If that fails, the next caller tries
// again.
func (c *Cache[In, Out]) runCold(ctx context.Context, route bucketing.Route, in In) (out Out, err error) {
	defer c.activity.begin().end()
	started := time.Now()
	g, compiled, err := c.compileOnce(ctx, route)
	if err != nil {
		return out, err
	}
	out, err = g.run(ctx, in)
	if err == nil && compiled && c.OnWarm != nil {
		c.OnWarm(g.bucket, time.Since(started), g.keptBytes)
	}
	return out, err
}

// compileOnce returns the graph for a route, and whether this caller was the one to compile it.
func (c *Cache[In, Out]) compileOnce(ctx context.Context, route bucketing.Route) (*graph[In, Out], bool, error) {
	s := c.slot(route.Bucket)
	select {
	case s.compiling <- struct{}{}:
		defer func() { <-s.compiling }()
	case <-ctx.Done():
		return nil, false, ctx.Err()
	}
	if g := s.graph.Load(); g != nil {
		return g, false, nil
	}

	if route.Missed() {
		c.log.Warn().Msgf("Configuration: %v was not warmed-up!", route.Bucket)
	} else {
		c.log.Debug().Stringer("bucket", route.Bucket).Msg("compiling on first use")
	}
	g, err := c.ranks.compile(ctx, route.Bucket)
	if err != nil {
		return nil, false, err
	}
	c.keep(g, g.bytes())
	c.updateStatus(func(s *Status) { s.RuntimeCompiles++ })
	c.reroute(func(router *bucketing.Router) *bucketing.Router { return router.After(route) })
	return g, true, nil
}
