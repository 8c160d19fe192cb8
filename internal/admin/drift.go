package admin

import (
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
)

// costOf returns the best account of the engine's step times: the one fitted to this run, or else the
// one that came with the bucket file. If known is false there is neither, and the cost is a guess.
func costOf(status Status, times bucketing.Times) (cost *bucketing.CostModel, known bool) {
	fitted := costfit.FromTimes(times, status.Rules.Limits().BlockSize)
	if len(fitted.Measured) > 0 {
		return fitted, true
	}
	if given := status.Cost; given != nil && (!given.Assumed || len(given.Measured) > 0) {
		return bucketing.Criteria{Cost: given}.For(status.Rules).Cost, true
	}
	return fitted, false
}

// stepSeconds is the time that some steps take in three ways.
type stepSeconds struct {
	unpadded, padded, onOwnList float64
}

// drift adds up the time of an engine's steps, on its buckets and on its own list.
//
// The cost changes as more is measured, and the buckets can change too. Each step is therefore priced
// once, at the first scrape that sees it. Pricing them all anew could lower a counter, which Prometheus
// would take for a restart.
type drift struct {
	mu     sync.Mutex
	priced bucketing.Usage
	total  stepSeconds
}

// advance prices the steps of usage that it has not seen before, and returns the totals.
func (d *drift) advance(status Status, cost bucketing.Cost, usage bucketing.Usage) stepSeconds {
	inForce := bucketing.NewRouter(status.Rules, status.Buckets)
	ownList := bucketing.NewRouter(status.Rules, status.Rules.Default())

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.priced == nil {
		d.priced = bucketing.Usage{}
	}
	for shape, count := range usage {
		if count <= d.priced[shape] {
			continue
		}
		steps := float64(count - d.priced[shape])
		d.priced[shape] = count
		d.total.unpadded += steps * bucketing.UnpaddedMillis(status.Rules, cost, shape) / 1000
		d.total.padded += steps * inForce.Route(shape).Millis(cost) / 1000
		d.total.onOwnList += steps * ownList.Route(shape).Millis(cost) / 1000
	}
	return d.total
}
