package warmup

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// shortestPass is the least time in which a lone pass is believed to have ended. A graph that returns
// sooner has only queued its work, or does so little that reading the clock would slow it down, so
// [Cache.Run] stops timing it.
const shortestPass = 20 * time.Microsecond

// shortestStep is the least time of a whole step that is worth recording. No model runs in less, and
// recording it would cost about a tenth as much again.
const shortestStep = 5 * time.Microsecond

// Step is one step of an engine: the forward passes that it runs for one decision of its scheduler.
// It belongs to one goroutine.
//
// An accelerator's call may return before its work has ended, so the time of one pass can show up in
// the next. Only the step as a whole has a true time. That time goes to [Cache.OnTimed], unless a pass
// failed, had to compile or ran without a graph, or the cache did other work meanwhile.
type Step[In, Out any] struct {
	cache   *Cache[In, Out]
	work    work
	buckets []bucketing.Shape // of the passes that ran in a warm graph
	failed  bool
	// usual is room for the buckets of most steps, a decode and a prefill, and saves an allocation.
	usual [2]bucketing.Shape
}

// BeginStep starts the clock of a step. Call it once there is work, so that no idle time is counted,
// and call [Step.End] exactly once.
func (c *Cache[In, Out]) BeginStep() *Step[In, Out] {
	step := &Step[In, Out]{cache: c, work: c.activity.begin()}
	step.buckets = step.usual[:0]
	return step
}

// Run runs one forward pass of the step, as [Cache.Run] does.
func (s *Step[In, Out]) Run(ctx context.Context, shape bucketing.Shape, in In) (Out, error) {
	out, err := s.cache.runPass(ctx, shape, in, s)
	if err != nil {
		s.failed = true
	}
	return out, err
}

// End stops the clock. Call it when the results of every pass have been read from the device.
func (s *Step[In, Out]) End() {
	// A compile or a pass without a graph is work of its own, so the step was not alone then.
	took, alone := s.work.end()
	telling := alone && !s.failed && len(s.buckets) > 0 && took >= shortestStep
	if telling && s.cache.OnTimed != nil {
		s.cache.OnTimed(s.buckets, took)
	}
}

// activity tells whether a piece of work had the device to itself. The time of work that shared it
// includes waiting, and says little about a bucket.
type activity struct {
	begun, ended atomic.Int64
}

// work is a step, a compile or a pass without a graph.
type work struct {
	activity *activity
	number   int64 // in the order of beginning
	// beganAlone means that all earlier work had ended.
	beganAlone bool
	started    time.Duration // since epoch
}

// epoch lets the monotonic clock be read alone, which takes half the time of [time.Now].
var epoch = time.Now()

func (a *activity) begin() work {
	ended := a.ended.Load()
	number := a.begun.Add(1)
	return work{activity: a, number: number, beganAlone: ended == number-1, started: time.Since(epoch)}
}

// end returns the time that the work took, and whether no other work overlapped it.
func (w work) end() (took time.Duration, alone bool) {
	took = time.Since(epoch) - w.started
	alone = w.beganAlone && w.activity.begun.Load() == w.number
	w.activity.ended.Add(1)
	return took, alone
}
