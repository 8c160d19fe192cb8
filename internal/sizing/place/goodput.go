package place

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/stat"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const (
	// precision is the relative width at which the search for a rate stops.
	precision = 0.02
	// steadyLatencies is how many mean latencies a run must last. A shorter one is a burst, which
	// ends before queues and caches have filled, and so flatters a placement.
	steadyLatencies = 10
	// maxRequests bounds the workload that is repeated to make a run that long.
	maxRequests = 1 << 20
)

// Trial is how a placement serves the workload at one rate.
type Trial struct {
	// Rate is in requests a second, for one replica.
	Rate          float64 `json:"request_rate"`
	AttainmentPct float64 `json:"attainment_pct"` // of requests that meet both targets
	// The latencies at the percentile that the targets are for.
	TTFTMillis float64 `json:"ttft_ms"`
	TPOTMillis float64 `json:"tpot_ms"`
	Requests   int     `json:"requests"`

	met bool
	// concurrency is the mean number of requests in the system, by Little's law.
	concurrency float64
}

func (t Trial) steady() bool { return float64(t.Requests) >= steadyLatencies*t.concurrency }

// arrivals repeats the workload up to n requests, with time stretched so that they come at rate.
func (p *Problem) arrivals(n int, rate float64) []workload.Request {
	first, count := p.Requests[0].Arrival, len(p.Requests)
	meanGap := (p.Requests[count-1].Arrival - first).Seconds() / float64(count-1)
	requests := make([]workload.Request, n)
	for i := range requests {
		request := p.Requests[i%count]
		gaps := (request.Arrival-first).Seconds()/meanGap + float64(i-i%count)
		request.ID, request.Arrival = i, duration(1000*gaps/rate)
		if i >= count {
			request.Prefix = nil // or a repeat would find its whole prompt in the cache
		}
		requests[i] = request
	}
	return requests
}

// try simulates the workload at rate, and more of it if the targets are met by too short a run.
func (r replay) try(rate float64) (Trial, error) {
	for n := len(r.Requests); ; {
		r.requests = r.arrivals(n, rate)
		if err := r.run(); err != nil {
			return Trial{}, err
		}
		trial := r.judge(r.records, rate)
		if !trial.met || trial.steady() || r.Exact || n >= maxRequests {
			return trial, nil
		}
		n = min(maxRequests, int(1.5*steadyLatencies*trial.concurrency))
	}
}

func (p *Problem) judge(records []results.Record, rate float64) Trial {
	ttfts, tpots := make([]float64, len(records)), make([]float64, len(records))
	var met int
	var latency float64
	for i, record := range records {
		ttfts[i], tpots[i] = results.Millis(record.TTFT), results.Millis(record.TPOT())
		latency += record.Latency.Seconds()
		if p.SLO.Met(record) {
			met++
		}
	}
	percentile := func(values []float64) float64 {
		slices.Sort(values)
		return stat.Quantile(p.AttainmentPct/100, stat.Empirical, values, nil)
	}
	n := float64(len(records))
	trial := Trial{
		Rate: rate, AttainmentPct: 100 * float64(met) / n, TTFTMillis: percentile(ttfts), TPOTMillis: percentile(tpots),
		Requests: len(records), concurrency: rate * latency / n,
	}
	trial.met = trial.AttainmentPct >= p.AttainmentPct
	if p.Separately {

		trial.met = trial.TTFTMillis <= results.Millis(p.SLO.TTFT) && trial.TPOTMillis <= results.Millis(p.SLO.TPOT)
	}
	return trial
}

// goodput finds the highest rate at which a placement meets the targets. If there is none, the
// trial has the rate 0 and the latencies of an idle placement.
func (p *Problem) goodput(placement Placement) (Trial, error) {
	start, tooFast := float64(placement.Devices()), math.Inf(1)
	if placement.Apart {
		bound, err := p.prefillBound(placement.Prefill)
		if err != nil {
			return Trial{}, err
		}
		if bound.Rate > 0 {
			start, tooFast = bound.Rate, bound.Rate
		}
	}
	return replay{Problem: p, placement: placement}.highest(start, tooFast)
}

// prefillBound is the goodput of a prefill instance alone, which is often that of the placement.
func (p *Problem) prefillBound(prefill Parallel) (Trial, error) {
	if known, ok := p.bounds[prefill]; ok {
		return known()
	}
	return p.prefillAlone(prefill)
}

func (p *Problem) prefillAlone(prefill Parallel) (Trial, error) {
	r := replay{Problem: p, placement: Placement{Apart: true, Prefill: prefill}, firstTokens: true}
	return r.highest(float64(prefill.devices()), math.Inf(1))
}

// highest searches from rate, and not beyond tooFast.
func (r replay) highest(rate, tooFast float64) (best Trial, err error) {
	const idle = 0.01 // requests in the system
	for fall := 2.0; tooFast > best.Rate*(1+precision); {
		trial, err := r.try(rate)
		switch {
		case err != nil:
			return Trial{}, err
		case trial.met && trial.concurrency > float64(trial.Requests):
			return trial, nil // they all but arrive together, so this workload cannot find the limit
		case trial.met:
			best = trial
		case best.Rate == 0 && trial.concurrency < idle:
			trial.Rate = 0
			return trial, nil
		default:
			tooFast = rate
		}
		switch {
		case best.Rate == 0:
			rate, fall = rate/fall, 2*fall
		case math.IsInf(tooFast, 1):
			rate *= 2
		default:
			rate = math.Sqrt(best.Rate * tooFast)
		}
	}
	return best, nil
}
