package place

import (
	"math"
	"slices"
	"time"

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
	maxRequests = 1 << 16
	// idleConcurrency is a load so light that a lower rate cannot improve any latency.
	idleConcurrency = 0.01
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

// judge holds the records of a replay at rate against the targets.
func (p *Problem) judge(records []results.Record, rate float64) Trial {
	ttfts := make([]float64, len(records))
	tpots := make([]float64, len(records))
	metBoth := 0
	for i, record := range records {
		ttfts[i] = results.Millis(record.TTFT)
		tpots[i] = results.Millis(record.TPOT())
		if p.SLO.Met(record) {
			metBoth++
		}
	}
	percentile := func(values []float64) float64 {
		slices.Sort(values)
		return stat.Quantile(p.AttainmentPct/100, stat.Empirical, values, nil)
	}
	trial := Trial{
		Rate:          rate,
		AttainmentPct: 100 * float64(metBoth) / float64(len(records)),
		TTFTMillis:    percentile(ttfts),
		TPOTMillis:    percentile(tpots),
		Requests:      len(records),
		concurrency:   rate * meanLatencySeconds(records),
	}
	if p.Separately {
		trial.met = trial.TTFTMillis <= results.Millis(p.SLO.TTFT) && trial.TPOTMillis <= results.Millis(p.SLO.TPOT)
	} else {
		trial.met = trial.AttainmentPct >= p.AttainmentPct
	}
	return trial
}

func meanLatencySeconds(records []results.Record) float64 {
	var sum float64
	for _, record := range records {
		sum += record.Latency.Seconds()
	}
	return sum / float64(len(records))
}

// arrivals repeats the workload up to count requests, with time stretched so that they come at rate.
func (p *Problem) arrivals(count int, rate float64) []workload.Request {
	size := len(p.Requests)
	first := p.Requests[0].Arrival
	meanGap := (p.Requests[size-1].Arrival - first).Seconds() / float64(size-1)
	requests := make([]workload.Request, count)
	for i := range requests {
		request := p.Requests[i%size]
		inEarlierRounds := i - i%size
		gaps := (request.Arrival-first).Seconds()/meanGap + float64(inEarlierRounds)
		request.ID = i
		request.Arrival = fromMillis(1000 * gaps / rate)
		if inEarlierRounds > 0 {
			request.Prefix = nil // or a repeat would find its whole prompt in the cache
		}
		requests[i] = request
	}
	return requests
}

// goodput finds the highest rate at which a placement meets the targets. If there is none, the
// trial has the rate 0 and the latencies of an idle placement.
//
// prefillLimit gives what [Problem.prefillLimit] does for the placement's prefill instance.
func (p *Problem) goodput(placement Placement, prefillLimit func() (Trial, error)) (Trial, error) {
	search := rateSearch{
		Problem: p,
		replay:  func(requests []workload.Request) ([]results.Record, error) { return p.replay(placement, requests) },
		width:   placement.Decode.Pipeline * p.Limits.MaxNumSeqs,
	}
	if placement.Apart {
		// The placement cannot do better than its prefill instance, and it often does as well.
		limit, err := prefillLimit()
		if err != nil {
			return Trial{}, err
		}
		if limit.Rate > 0 {
			return search.highest(limit.Rate, limit.Rate)
		}
	}
	return search.highest(float64(placement.Devices()), math.Inf(1))
}

// prefillLimit is the goodput of a prefill instance alone, which takes far less time to simulate.
func (p *Problem) prefillLimit(prefill Parallel) (Trial, error) {
	search := rateSearch{
		Problem: p,
		replay:  func(requests []workload.Request) ([]results.Record, error) { return p.replayPrefill(prefill, requests) },
		width:   p.Limits.MaxNumSeqs,
	}
	return search.highest(float64(prefill.devices()), math.Inf(1))
}

// rateSearch looks for the highest rate at which a replay meets the targets.
type rateSearch struct {
	*Problem
	replay func([]workload.Request) ([]results.Record, error)
	width  int // the most sequences that run at once
	// capacity is the most requests a second that are served at any latency, or 0 until it is needed.
	capacity float64
}

// highest starts at rate, and tries none beyond tooFast. It doubles or divides the rate until the
// answer is bracketed, and then bisects.
func (s *rateSearch) highest(rate, tooFast float64) (Trial, error) {
	var best Trial
	divisor := 2.0
	for tooFast > best.Rate*(1+precision) {
		trial, err := s.try(rate)
		switch {
		case err != nil:
			return Trial{}, err
		case trial.met && trial.concurrency > float64(trial.Requests):
			return trial, nil // the requests all but arrive together, so they cannot show the limit
		case trial.met:
			best = trial
		case best.Rate == 0 && trial.concurrency < idleConcurrency:
			trial.Rate = 0
			return trial, nil
		default:
			tooFast = rate
		}

		switch {
		case s.capacity > 0 && s.capacity < tooFast:
			// Loose targets are met right up to the capacity, so that is the rate to try next.
			tooFast = s.capacity
			rate = s.capacity
		case best.Rate == 0:
			rate /= divisor
			divisor *= 2
		case math.IsInf(tooFast, 1):
			rate *= 2
		default:
			rate = math.Sqrt(best.Rate * tooFast)
		}
	}
	return best, nil
}

// try replays the workload at rate, and more of it if the targets are met by too short a run.
//
// In an overload the queue grows for ever, but it takes a very long run to grow past a loose
// target. So a rate above the capacity fails without that run.
func (s *rateSearch) try(rate float64) (Trial, error) {
	count := len(s.Requests)
	for {
		records, err := s.replay(s.arrivals(count, rate))
		if err != nil {
			return Trial{}, err
		}
		trial := s.judge(records, rate)
		if !trial.met || s.Exact {
			return trial, nil
		}
		if s.capacity == 0 && (!trial.steady() || latencyGrows(records)) {
			s.capacity, err = s.measureCapacity()
			if err != nil {
				return Trial{}, err
			}
		}
		if s.capacity > 0 && rate > s.capacity {
			trial.met = false
			return trial, nil
		}
		if trial.steady() || count >= maxRequests {
			return trial, nil
		}
		// A longer run tends to have longer latencies too, so this asks for half as many again.
		count = min(maxRequests, int(1.5*steadyLatencies*trial.concurrency))
	}
}

// latencyGrows reports whether the later half of the requests took clearly longer than the earlier
// half, as they do behind a queue that keeps growing.
func latencyGrows(records []results.Record) bool {
	const clearly = 1.25
	half := len(records) / 2
	return meanLatencySeconds(records[half:]) > clearly*meanLatencySeconds(records[:half])
}

// measureCapacity sends requests all at once, and returns the rate at which they end. It leaves out
// the first and the last to end, as many as run at once, since the instances were not full then.
func (s *rateSearch) measureCapacity() (float64, error) {
	const minWidths = 4 // how many times over the timed requests must fill the instances
	// They are whole rounds of the workload, so that they have its mean lengths.
	timed := len(s.Requests)
	for timed < minWidths*s.width && timed < maxRequests {
		timed += len(s.Requests)
	}
	margin := min(s.width, timed)
	records, err := s.replay(s.arrivals(timed+2*margin, math.Inf(1)))
	if err != nil {
		return 0, err
	}
	ends := make([]time.Duration, len(records))
	for i, record := range records {
		ends[i] = record.Latency
	}
	slices.Sort(ends)
	return float64(timed) / (ends[margin+timed-1] - ends[margin-1]).Seconds(), nil
}
