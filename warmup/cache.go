// Package warmup is the graph cache. It compiles a set of buckets before traffic arrives, and then
// runs each forward pass in the graph of the bucket that the engine's rules choose.
//
// Make a [Cache] with [New], over one [device.Backend] or one for each rank of a group. [Cache.Warm]
// compiles the buckets within a memory [Budget]: all of them before it returns, or with [ReadyAtCover]
// just enough to hold every shape, and the rest behind the traffic. [Cache.Run] runs a pass, and a
// [Step] ties together the passes of one engine step so that they are timed as a whole.
//
// Most programs use the cache through package calibrate, which also chooses the buckets and records
// the traffic.
package warmup

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// ErrClosed is the error of a call on a closed [Cache].
var ErrClosed = errors.New("the graph cache is closed")

// Cache holds the graphs of a set of buckets. It is safe for concurrent use.
//
// Set the hooks before the first call of any method. They may be called from several goroutines at
// once, and must not call the cache's Run, Warm or Close.
type Cache[In, Out any] struct {
	// OnStep is given the unpadded shape of each pass that succeeds. Close waits for it.
	OnStep func(bucketing.Shape)
	// OnTimed is given the time of each whole [Step] that says something about its buckets, with the
	// bucket of each of its passes. It must not keep the slice.
	OnTimed func(buckets []bucketing.Shape, took time.Duration)
	// OnWarm is given the time that it took to compile a bucket and run it once, and the memory that
	// its graph keeps, or 0 if that is unknown. Compiles that ran side by side share their time.
	OnWarm func(bucket bucketing.Shape, took time.Duration, bytes int64)

	rules bucketing.Rules
	ranks group[In, Out]
	log   zerolog.Logger
	debug bool // asked once, to keep the cost of logging off every pass

	// lifecycle lets one Warm or Close run at a time.
	lifecycle sync.Mutex
	// stopBehind ends the warmup that runs behind the traffic, and waits for it. It is nil if there
	// has been none.
	stopBehind func()

	// Passes share gate. Warmup and Close hold it alone while they run or free a graph.
	gate     sync.RWMutex
	closed   bool
	standIns *standIns[In, Out] // nil unless buckets are being warmed behind the traffic
	// merged are the buckets outside the set that were warmed to stand in for several; see [earlyCover].
	merged bucketing.Set

	routes       atomic.Pointer[routes[In, Out]]
	activity     activity
	eagerSteps   atomic.Int64
	explainEager sync.Once

	mu     sync.Mutex // guards the fields below, and changes of routes
	slots  map[bucketing.Shape]*slot[In, Out]
	status Status
}

// routes is a router with the slot of each of its buckets. It is replaced, and never changed.
type routes[In, Out any] struct {
	router *bucketing.Router
	slots  []*slot[In, Out] // by [bucketing.Route.Index]
}

// slot is the place of one bucket's graph.
type slot[In, Out any] struct {
	bucket bucketing.Shape
	graph  atomic.Pointer[graph[In, Out]] // nil until the bucket is compiled
	// compiling is a lock that a caller can stop waiting for.
	compiling chan struct{}
	// wanted counts the passes that ran in a larger bucket because this one was not yet warm.
	wanted atomic.Int64
}

// Status is the state of a [Cache] at one moment.
type Status struct {
	// Ready means that Warm has succeeded and Close has not been called.
	Ready bool
	// Warming means that the cache is ready, and is still warming buckets behind the traffic.
	Warming bool
	// Buckets are those that passes are padded to once warmup has ended: the ones given, less GivenUp.
	Buckets bucketing.Set
	// GivenUp are the buckets that did not fit in the budget.
	GivenUp bucketing.Set
	// Done of Total buckets have been warmed or given up.
	Done, Total int
	// ReadySeconds is the time that it took to become ready, and WarmupSeconds the time until the
	// last bucket was done. Each is zero until then.
	ReadySeconds, WarmupSeconds float64
	// Graphs are held now, and keep GraphBytes on each rank.
	Graphs     int
	GraphBytes int64
	// RuntimeCompiles is the number of graphs that were compiled and kept while a pass waited.
	RuntimeCompiles int
	// EagerSteps is the number of passes that had no bucket, under rules that keep no graph for those.
	EagerSteps int64
}

// New returns an empty cache for buckets that rules have loaded. Several ranks hold the same graphs
// and run the same passes, and the first one answers. It panics if there is no rank.
func New[In, Out any](
	rules bucketing.Rules, buckets bucketing.Set, log zerolog.Logger, ranks ...device.Backend[In, Out],
) *Cache[In, Out] {
	if len(ranks) == 0 {
		panic("warmup: no backend")
	}
	c := &Cache[In, Out]{
		rules:  rules,
		ranks:  ranks,
		log:    log,
		debug:  log.Debug().Enabled(),
		slots:  map[bucketing.Shape]*slot[In, Out]{},
		status: Status{Buckets: buckets},
	}
	c.setRouter(bucketing.NewRouter(rules, buckets))
	return c
}

// Status never waits for a warmup or a pass.
func (c *Cache[In, Out]) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	status.EagerSteps = c.eagerSteps.Load()
	return status
}

func (c *Cache[In, Out]) updateStatus(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.status)
}

// reroute replaces the router with what change makes of it.
func (c *Cache[In, Out]) reroute(change func(*bucketing.Router) *bucketing.Router) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.routes.Load().router
	if after := change(before); after != before {
		c.setRouter(after)
	}
}

// setRouter needs c.mu, once the cache is shared.
func (c *Cache[In, Out]) setRouter(router *bucketing.Router) {
	next := &routes[In, Out]{router: router}
	for _, bucket := range router.Buckets() {
		next.slots = append(next.slots, c.slotLocked(bucket))
	}
	c.routes.Store(next)
}

// slot returns the slot of a bucket, which it makes if there is none.
func (c *Cache[In, Out]) slot(bucket bucketing.Shape) *slot[In, Out] {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.slotLocked(bucket)
}

func (c *Cache[In, Out]) slotLocked(bucket bucketing.Shape) *slot[In, Out] {
	if c.slots[bucket] == nil {
		c.slots[bucket] = &slot[In, Out]{bucket: bucket, compiling: make(chan struct{}, 1)}
	}
	return c.slots[bucket]
}

// held lists the graphs that the cache holds.
func (c *Cache[In, Out]) held() []*graph[In, Out] {
	c.mu.Lock()
	defer c.mu.Unlock()
	var graphs []*graph[In, Out]
	for _, s := range c.slots {
		if g := s.graph.Load(); g != nil {
			graphs = append(graphs, g)
		}
	}
	return graphs
}

// cold returns those of buckets that have no graph.
func (c *Cache[In, Out]) cold(buckets bucketing.Set) bucketing.Set {
	var cold bucketing.Set
	for _, bucket := range buckets {
		if c.slot(bucket).graph.Load() == nil {
			cold = append(cold, bucket)
		}
	}
	return cold
}

// keep puts a graph in its slot, and counts it as taking bytes on each rank.
func (c *Cache[In, Out]) keep(g *graph[In, Out], bytes int64) {
	g.keptBytes = bytes
	c.slot(g.bucket).graph.Store(g)
	c.updateStatus(func(s *Status) {
		s.Graphs++
		s.GraphBytes += bytes
	})
}

// evict frees a graph that was kept. The caller holds the gate alone.
func (c *Cache[In, Out]) evict(g *graph[In, Out]) error {
	c.slot(g.bucket).graph.Store(nil)
	c.updateStatus(func(s *Status) {
		s.Graphs--
		s.GraphBytes -= g.keptBytes
	})
	return g.free()
}

// Close ends any warmup behind the traffic, waits for the passes that are running, and frees every
// graph.
func (c *Cache[In, Out]) Close() error {
	c.lifecycle.Lock()
	defer c.lifecycle.Unlock()
	if c.stopBehind != nil {
		c.stopBehind()
	}

	c.gate.Lock()
	defer c.gate.Unlock()
	c.closed = true
	c.updateStatus(func(s *Status) { s.Ready = false })
	var errs []error
	for _, g := range c.held() {
		errs = append(errs, c.evict(g))
	}
	return errors.Join(errs...)
}
