package calibrate

import (
	"sync"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
)

// mostQueued steps may wait for the collector. An engine runs far fewer between two saves, so only
// a simulation fills the queue, and it then does the collecting itself.
const mostQueued = 4096

// timer puts a queue before a [costfit.Collector]. Adding a step then only copies it, and the work of
// sharing steps among their passes is left to whoever asks for the times. It is safe for concurrent use.
type timer struct {
	queueLock sync.Mutex
	queue     stepQueue

	collectorLock sync.Mutex // taken before queueLock
	collector     *costfit.Collector
	spare         stepQueue // changes places with queue, so that neither has to be allocated again
}

// stepQueue holds steps in order. The buckets of all their passes are in one slice.
type stepQueue struct {
	steps   []queuedStep
	buckets []bucketing.Shape
}

type queuedStep struct {
	passes int
	took   time.Duration
}

func newTimer(blockSize int) *timer {
	return &timer{queue: newStepQueue(), spare: newStepQueue(), collector: costfit.NewCollector(blockSize)}
}

func newStepQueue() stepQueue {
	return stepQueue{steps: make([]queuedStep, 0, mostQueued), buckets: make([]bucketing.Shape, 0, mostQueued)}
}

func (t *timer) addStep(buckets []bucketing.Shape, took time.Duration) {
	t.queueLock.Lock()
	t.queue.steps = append(t.queue.steps, queuedStep{passes: len(buckets), took: took})
	t.queue.buckets = append(t.queue.buckets, buckets...)
	full := len(t.queue.steps) >= mostQueued
	t.queueLock.Unlock()

	if full {
		t.withCollector(func(*costfit.Collector) {})
	}
}

// withCollector brings the collector up to date, and lends it to use.
func (t *timer) withCollector(use func(*costfit.Collector)) {
	t.collectorLock.Lock()
	defer t.collectorLock.Unlock()

	t.queueLock.Lock()
	queued := t.queue
	t.queue = t.spare
	t.queueLock.Unlock()

	buckets := queued.buckets
	for _, step := range queued.steps {
		t.collector.AddStep(buckets[:step.passes], step.took)
		buckets = buckets[step.passes:]
	}
	t.spare = stepQueue{steps: queued.steps[:0], buckets: queued.buckets[:0]}
	use(t.collector)
}
