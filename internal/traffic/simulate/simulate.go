// Package simulate replays a workload through the scheduler that the built-in server uses, with a
// cost model in place of the device. It gives the shapes that the engine would run and the latency
// of each request. The same input always gives the same result.
//
// [Replay] takes a workload's description and returns a run that is ready to print or save. [Run] is
// the simulation alone, for callers that have the requests. [RunApart] simulates one instance that
// prefills and another that decodes.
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
// assumption: real graphs take from 0.4 to 45 s.
const DefaultCompileSeconds = 5

// The KV cache that is assumed for an engine whose rules do not need to know it.
const (
	assumedBlockSize = 16
	assumedKVBlocks  = 1 << 16
)

// Config describes one instance of an engine. It needs Rules, or else Limits and StepMillis.
type Config struct {
	Rules   bucketing.Rules
	Buckets bucketing.Set  // warm at the start; nil means the engine's own list
	Cost    bucketing.Cost // of a pass, padded to its bucket; nil means the reference cost
	// CompileSeconds is how long a pass stalls for a compile. Zero means what Cost says, if it is a
	// [bucketing.CostModel] that knows, and otherwise [DefaultCompileSeconds].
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

// withDefaults returns c with all that it leaves open filled in.
func (c Config) withDefaults() Config {
	if c.Rules != nil {
		c.Limits = c.Limits.Or(c.Rules.Limits())
		c.Policy = cmp.Or(c.Policy, scheduler.PolicyOf(c.Rules))
	}
	c.Limits = withCache(c.Limits)
	if c.Cost == nil {
		c.Cost = bucketing.ReferenceCost(c.Limits.BlockSize)
	}
	if c.Collector == nil {
		c.Collector = new(results.Collector)
	}
	return c
}

// compileTime returns how long bucket takes to compile, and whether that is only an assumption.
func (c Config) compileTime(bucket bucketing.Shape) (seconds float64, assumed bool) {
	if c.CompileSeconds > 0 {
		return c.CompileSeconds, false
	}
	if model, ok := c.Cost.(*bucketing.CostModel); ok && model.Compile.Known() {
		return model.CompileSeconds(bucket), false
	}
	return DefaultCompileSeconds, true
}

// withCache fills in the limits that a scheduler needs and that rules without blocks may lack.
func withCache(limits bucketing.Limits) bucketing.Limits {
	limits.BlockSize = cmp.Or(limits.BlockSize, assumedBlockSize)
	limits.KVBlocks = cmp.Or(limits.KVBlocks, assumedKVBlocks)
	limits.MaxModelLen = cmp.Or(limits.MaxModelLen, bucketing.MaxBlocks) // so the cache is the only bound
	return limits
}

// Result is what an instance did. Its size does not grow with the number of requests.
type Result struct {
	Summary    results.Summary
	Simulation results.Simulation
	Usage      bucketing.Usage // empty without Rules
}

// Run replays requests, which must be in order of arrival. A request that the limits rule out
// counts as failed.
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
			if pace.Duration > 0 && in.now >= pace.Duration {
				break
			}
			request.Arrival = in.now
		}
		in.submit(job{Request: request}, request.Arrival)
	}
	return in.drain(), nil
}

// RunApart replays requests on one instance that only prefills and one that only decodes. A
// request gets its first token from the first, and joins the second once its KV cache has had the
// time to transfer. Whole requests are in the summary and records of decode; those of prefill are empty.
func RunApart(
	requests iter.Seq[workload.Request], prefill, decode Config, transfer func(workload.Request) time.Duration,
) (prefilled, decoded Result, err error) {
	prefiller, err := newInstance(prefill)
	if err != nil {
		return Result{}, Result{}, err
	}
	decoder, err := newInstance(decode)
	if err != nil {
		return Result{}, Result{}, err
	}

	// The decoder never holds up the prefiller, so the prefiller can run to its end first.
	type handover struct {
		job   job
		ready time.Duration
	}
	var handovers []handover
	prefiller.prefillOnly = true
	prefiller.onDone = func(j *job, now time.Duration, failure string) {
		if failure != "" || j.Output == 1 {
			decoder.record(j, now, failure)
			return
		}
		handovers = append(handovers, handover{
			job:   job{Request: j.Request, firstToken: j.firstToken, prefilled: true},
			ready: now + transfer(j.Request),
		})
	}
	for request := range requests {
		prefiller.submit(job{Request: request}, request.Arrival)
	}
	prefilled = prefiller.drain()

	slices.SortStableFunc(handovers, func(a, b handover) int { return cmp.Compare(a.ready, b.ready) })
	for _, h := range handovers {
		decoder.submit(h.job, h.ready)
	}
	return prefilled, decoder.drain(), nil
}
