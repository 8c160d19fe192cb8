package costfit

import (
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

const (
	// windowSteps is how many recent steps are compared to tell their passes apart.
	windowSteps = 1024
	// enoughAlone is how many steps a bucket must have had to itself for those alone to give its time.
	enoughAlone = 16
	// mostBuckets bounds the space that times take. It is ten times a large engine's own list.
	mostBuckets = 8192
)

// Collector turns the times of whole engine steps into the times of buckets, in bounded space. It
// is for one goroutine at a time.
//
// A step is timed as a whole because a call to an accelerator returns before its work ends. If it
// has several passes, such as a prompt and a batch of decodes, the Collector works out each one's
// share by comparing it with other steps.
type Collector struct {
	// BlockSize is the tokens in a block. It helps to share steps, and may be set once it is known.
	BlockSize int

	// compiled has the buckets that were warmed or have run, so that no compile is left in them.
	compiled map[bucketing.Shape]bool
	// alone has the steps that consisted of one pass.
	alone map[bucketing.Shape]*aloneSteps
	// window has the recent steps that can tell something of a bucket without enoughAlone such
	// steps. The last unshared of them are not yet in the times.
	window   []step
	unshared int

	// all has every time so far, and fresh those that Take has yet to return.
	all, fresh bucketing.Times
}

type aloneSteps struct {
	histogram bucketing.Histogram
	count     int64
}

type step struct {
	buckets []bucketing.Shape
	millis  float64
}

// NewCollector returns a Collector with no times.
func NewCollector(blockSize int) *Collector {
	return &Collector{
		BlockSize: blockSize,
		all:       bucketing.Times{},
		compiled:  map[bucketing.Shape]bool{},
		alone:     map[bucketing.Shape]*aloneSteps{},
		fresh:     bucketing.Times{},
	}
}

// AddWarmup notes what it took to compile a bucket and run it once, and the memory that its graph
// keeps. Either may be zero if it is unknown.
func (c *Collector) AddWarmup(bucket bucketing.Shape, took time.Duration, bytes int64) {
	c.markCompiled(bucket)
	timing := bucketing.Timing{WarmupSeconds: max(0, took.Seconds()), GraphBytes: max(0, bytes)}
	if c.compiled[bucket] && (timing.WarmupSeconds > 0 || timing.GraphBytes > 0) {
		warmup := bucketing.Times{bucket: timing}
		c.all.Add(warmup)
		c.fresh.Add(warmup)
	}
}

// AddStep notes one whole engine step, and the bucket of each of its passes. The time must leave out
// any wait for requests. A step that is the first in a bucket that was not warmed is ignored, since
// it may hold a compile. The slice is not kept.
func (c *Collector) AddStep(buckets []bucketing.Shape, took time.Duration) {
	usable := len(buckets) > 0 && took > 0
	for _, bucket := range buckets {
		if !c.compiled[bucket] {
			usable = false
			c.markCompiled(bucket)
		}
	}
	if !usable {
		return
	}

	millis := float64(took) / float64(time.Millisecond)
	settled := !slices.ContainsFunc(buckets, c.inDoubt)
	if len(buckets) == 1 {
		c.addAlone(buckets[0], millis)
	}
	if settled {
		return
	}
	c.window = append(c.window, step{buckets: slices.Clone(buckets), millis: millis})
	c.unshared++
	if c.unshared == windowSteps {
		c.share()
	}
}

// Times returns a copy of all the times so far.
func (c *Collector) Times() bucketing.Times {
	c.share()
	times := bucketing.Times{}
	times.Add(c.all)
	return times
}

// Take returns the times that have been added since the last call.
func (c *Collector) Take() bucketing.Times {
	c.share()
	times := c.fresh
	c.fresh = bucketing.Times{}
	return times
}

func (c *Collector) markCompiled(bucket bucketing.Shape) {
	if len(c.compiled) < mostBuckets && bucket.Validate() == nil {
		c.compiled[bucket] = true
	}
}

// inDoubt reports whether a bucket's time must be worked out from steps that it shares.
func (c *Collector) inDoubt(bucket bucketing.Shape) bool {
	alone := c.alone[bucket]
	return alone == nil || alone.count < enoughAlone
}

func (c *Collector) addAlone(bucket bucketing.Shape, millis float64) {
	alone := c.alone[bucket]
	if alone == nil {
		alone = &aloneSteps{histogram: bucketing.Histogram{}}
		c.alone[bucket] = alone
	}
	alone.histogram.Observe(millis)
	alone.count++
	c.observe(bucket, millis)
}

func (c *Collector) observe(bucket bucketing.Shape, millis float64) {
	c.all.Observe(bucket, millis)
	c.fresh.Observe(bucket, millis)
}
