// Package simulate replays a workload through the scheduler that the server uses, with a cost
// model in place of the device. The same input always gives the same result.
package simulate

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// DefaultCompileSeconds is charged for a compile if the cost model has no time for it. It is an
// assumption: a Gaudi graph takes from 0.4 to 45 s.
const DefaultCompileSeconds = 5

// Config describes one engine instance. It needs Rules, or else Limits and StepMillis.
type Config struct {
	Rules   bucketing.Rules
	Buckets bucketing.Set  // warm at the start; nil means the default set
	Cost    bucketing.Cost // of a pass, padded to its bucket; nil means the reference cost
	// CompileSeconds is how long a pass without a warm bucket stalls. Zero means what Cost says, if
	// it is a [bucketing.CostModel] that knows, and otherwise [DefaultCompileSeconds].
	CompileSeconds float64

	// StepMillis prices a whole step by the lengths of its sequences, in place of buckets and Cost.
	StepMillis func(*scheduler.Step) float64
	// Limits override those of Rules. A cache that neither describes has 65,536 blocks of 16 tokens.
	Limits bucketing.Limits

	Policy        scheduler.Policy // empty means the engine's own
	PrefixCaching bool
	Pace          workload.Pace // [RunApart] ignores it

	// Collector, if set, makes the summary, with its SLO and percentiles.
	Collector *results.Collector
	// OnRecord, if set, is called as each request ends.
	OnRecord func(results.Record)
}

// Result is what an instance did. Its memory does not grow with the number of requests.
type Result struct {
	Summary results.Summary
	Engine  results.Engine
	Usage   bucketing.Usage // empty without Rules
}

// Run replays requests, which must be in order of arrival. One that the limits rule out is a
// counted failure.
func Run(requests iter.Seq[workload.Request], config Config) (Result, error) {
	in, err := newInstance(config)
	if err != nil {
		return Result{}, err
	}
	pace := config.Pace
	for request := range requests {
		for pace.Concurrency > 0 && in.inFlight >= pace.Concurrency {
			in.step()
		}
		if pace.Closed {
			if request.Arrival = in.now; pace.Duration > 0 && in.now >= pace.Duration {
				break
			}
		}
		in.submit(job{Request: request}, request.Arrival)
	}
	return in.drain(), nil
}

// RunApart replays requests on one instance that only prefills and one that only decodes. The first
// token comes from the first; the request joins the second after its KV cache's transfer time.
// Whole requests are in the summary and records of decode, and those of prefill are empty.
func RunApart(requests iter.Seq[workload.Request], prefill, decode Config, transfer func(workload.Request) time.Duration) (prefilled, decoded Result, err error) {
	first, err := newInstance(prefill)
	if err != nil {
		return Result{}, Result{}, err
	}
	second, err := newInstance(decode)
	if err != nil {
		return Result{}, Result{}, err
	}
	type handover struct {
		job
		ready time.Duration
	}
	var handovers []handover
	first.prefillOnly = true
	first.done = func(j *job, failure string) {
		if failure != "" || j.Output == 1 {
			second.now = first.now
			second.record(j, failure)
			return
		}
		handovers = append(handovers, handover{job{Request: j.Request, firstToken: j.firstToken, prefilled: true}, first.now + transfer(j.Request)})
	}
	for request := range requests {
		first.submit(job{Request: request}, request.Arrival)
	}
	prefilled = first.drain()

	second.now = 0
	slices.SortStableFunc(handovers, func(a, b handover) int { return cmp.Compare(a.ready, b.ready) })
	for _, h := range handovers {
		second.submit(h.job, h.ready)
	}
	return prefilled, second.drain(), nil
}
