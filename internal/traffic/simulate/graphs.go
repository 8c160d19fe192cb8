package simulate

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// graphCache stands for an engine's graphs. It pads each forward pass to the bucket that a
// [bucketing.Router] gives it, prices it, and counts the shapes.
type graphCache struct {
	config   Config
	splitter *scheduler.Splitter
	router   *bucketing.Router
	// compiled has the buckets whose graphs exist. Any other stalls the first pass that needs it.
	compiled map[bucketing.Shape]bool
	stats    *results.Simulation

	shapes map[bucketing.Shape]*shapeUse
	// latest is the shape of the last pass. It saves a lookup, since decodes often repeat a shape.
	latest                       *shapeUse
	unpaddedMillis, paddedMillis float64 // of all passes
}

// shapeUse is how often one shape has run, and what it costs.
type shapeUse struct {
	shape                        bucketing.Shape
	count                        int64
	unpaddedMillis, paddedMillis float64
	missed                       bool
	// router gave the price. If the cache has another by now, a new bucket may suit the shape better.
	router *bucketing.Router
}

// newGraphCache returns a cache as it is after warmup. It keeps its counts in stats.
func newGraphCache(config Config, stats *results.Simulation) *graphCache {
	rules := config.Rules
	loaded := rules.Default()
	var problems []bucketing.Problem
	if config.Buckets != nil {
		loaded, problems = rules.Load(config.Buckets)
	}

	compiled := make(map[bucketing.Shape]bool, len(loaded))
	for _, bucket := range loaded {
		compiled[bucket] = true
	}
	for _, problem := range problems {
		if problem.Fate == bucketing.NeverWarmed {
			delete(compiled, problem.Bucket)
		}
	}
	neverWarmed := len(loaded) - len(compiled)
	stats.Graphs = len(bucketing.Graphs(rules, loaded)) - neverWarmed

	return &graphCache{
		config:   config,
		splitter: scheduler.NewSplitter(rules),
		router:   bucketing.NewRouter(rules, loaded),
		compiled: compiled,
		stats:    stats,
		shapes:   map[bucketing.Shape]*shapeUse{},
		latest:   &shapeUse{},
	}
}

// run returns how long a step takes, with any compiles that it waits for.
func (c *graphCache) run(step *scheduler.Step) (millis float64) {
	passes := c.splitter.Split(step)
	for i := range passes {
		use := c.useOf(passes[i].Shape)
		if use.router != c.router {
			millis += 1000 * c.route(use)
		}
		if use.missed {
			c.stats.Misses++
		}
		use.count++
		c.unpaddedMillis += use.unpaddedMillis
		c.paddedMillis += use.paddedMillis
		millis += use.paddedMillis
	}
	return millis
}

func (c *graphCache) useOf(shape bucketing.Shape) *shapeUse {
	if c.latest.shape == shape {
		return c.latest
	}
	use, seen := c.shapes[shape]
	if !seen {
		use = &shapeUse{shape: shape, unpaddedMillis: bucketing.UnpaddedMillis(c.config.Rules, c.config.Cost, shape)}
		c.shapes[shape] = use
	}
	c.latest = use
	return use
}

// route prices a shape by its bucket, and returns how long compiling that bucket stalls the engine.
func (c *graphCache) route(use *shapeUse) (stallSeconds float64) {
	route := c.router.Route(use.shape)
	use.router = c.router
	use.paddedMillis = route.Millis(c.config.Cost)
	use.missed = route.Missed()
	c.router = c.router.After(route)
	if route.Eager || c.compiled[route.Bucket] {
		return 0
	}

	stallSeconds, _ = c.config.compileTime(route.Bucket)
	c.compiled[route.Bucket] = true
	c.stats.RuntimeCompiles++
	c.stats.StallSeconds += stallSeconds
	return stallSeconds
}

// paddingPct is the time of all passes over the time of their unpadded shapes, less one.
func (c *graphCache) paddingPct() float64 {
	if c.unpaddedMillis == 0 {
		return 0
	}
	return 100 * (c.paddedMillis/c.unpaddedMillis - 1)
}

func (c *graphCache) usage() bucketing.Usage {
	usage := make(bucketing.Usage, len(c.shapes))
	for shape, use := range c.shapes {
		usage[shape] = use.count
	}
	return usage
}
