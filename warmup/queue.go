package warmup

import (
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// What the queue assumes before it has seen traffic, counted in passes. The first few hundred real
// passes outweigh both.
const (
	// expectedPasses is the weight of all the traffic of earlier runs.
	expectedPasses = 100
	// evenPasses is spread evenly over the buckets, so that they have an order when nothing is known.
	evenPasses = 1
)

// queue orders the buckets that are warmed behind the traffic. The next one is that which saves the
// most step time: for its own passes, and for those of the smaller cold buckets that it stands in for.
type queue struct {
	cost bucketing.Cost
	cold []coldBucket
}

type coldBucket struct {
	bucket bucketing.Shape
	millis float64
	// standInMillis is the cost of the cheapest warm bucket that holds this one.
	standInMillis float64
	assumedPasses float64
	// taken means that next has returned the bucket. If it is still cold, it was given up.
	taken bool
}

// newQueue returns the queue of the pending buckets. Tell it of every warm bucket before asking it.
func newQueue(router *bucketing.Router, cost bucketing.Cost, expected bucketing.Usage, pending bucketing.Set) *queue {
	counts := map[bucketing.Shape]int64{}
	for shape, count := range expected {
		counts[router.Route(shape).Bucket] += count
	}
	total := float64(max(1, expected.Steps()))

	q := &queue{cost: cost}
	for _, bucket := range pending {
		q.cold = append(q.cold, coldBucket{
			bucket:        bucket,
			millis:        cost.StepMillis(bucket),
			standInMillis: math.Inf(1),
			assumedPasses: expectedPasses*float64(counts[bucket])/total + evenPasses/float64(len(pending)),
		})
	}
	return q
}

func (q *queue) empty() bool {
	return !slices.ContainsFunc(q.cold, func(c coldBucket) bool { return !c.taken })
}

// warmed notes that a bucket has a graph.
func (q *queue) warmed(bucket bucketing.Shape) {
	q.cold = slices.DeleteFunc(q.cold, func(c coldBucket) bool { return c.bucket == bucket })
	millis := q.cost.StepMillis(bucket)
	for i := range q.cold {
		if c := &q.cold[i]; c.bucket.Fits(bucket) {
			c.standInMillis = min(c.standInMillis, millis)
		}
	}
}

// next takes the most useful bucket from a queue that is not empty. wanted gives the passes that
// have asked for a bucket so far.
func (q *queue) next(wanted func(bucketing.Shape) int64) bucketing.Shape {
	passes := make([]float64, len(q.cold))
	for i, c := range q.cold {
		passes[i] = c.assumedPasses + float64(wanted(c.bucket))
	}

	var best *coldBucket
	var mostSaved float64
	for i, candidate := range q.cold {
		if candidate.taken {
			continue
		}
		var saved float64
		for j, c := range q.cold[:i+1] { // a bucket fits only in itself and in later ones
			if c.bucket.Fits(candidate.bucket) {
				saved += passes[j] * max(0, c.standInMillis-candidate.millis)
			}
		}
		if best == nil || saved > mostSaved {
			best = &q.cold[i]
			mostSaved = saved
		}
	}
	best.taken = true
	return best.bucket
}
