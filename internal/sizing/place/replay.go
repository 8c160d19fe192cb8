package place

import (
	"cmp"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// replay simulates a placement. The ID of each request is its index, and that of its record.
func (p *Problem) replay(placement Placement, requests []workload.Request) ([]results.Record, error) {
	if !placement.Apart {
		records := make([]results.Record, len(requests))
		config := p.instanceConfig(placement.Prefill, placement.Prefill.Pipeline, requests)
		config.OnRecord = func(record results.Record) { records[record.ID] = record }
		_, err := simulate.Run(slices.Values(requests), config)
		return records, err
	}

	records, err := p.replayPrefill(placement.Prefill, requests)
	if err != nil {
		return nil, err
	}
	config := p.instanceConfig(placement.Decode, placement.Decode.Pipeline, requests)
	if placement.Decode.Pipeline > 1 {
		config.StepMillis = p.newDecodePipeline(placement.Decode).stepMillis
	}
	config.OnRecord = func(decoded results.Record) {
		record := &records[decoded.ID]
		record.Latency += decoded.Latency
		record.OutputTokens = decoded.OutputTokens
		record.Samples = decoded.Samples
		record.Error = decoded.Error
	}
	_, err = p.runDecode(placement, afterPrefill(requests, records), config)
	return records, err
}

// instanceConfig sets up the simulation of an instance that has some batches in flight. One step of its
// scheduler is a round of all those batches; see [pricer].
func (p *Problem) instanceConfig(parallel Parallel, batches int, requests []workload.Request) simulate.Config {
	limits := p.limits(parallel)
	limits.MaxNumSeqs = min(batches*limits.MaxNumSeqs, bucketing.MaxBatch)
	limits.MaxNumBatchedTokens = min(batches*limits.MaxNumBatchedTokens, bucketing.MaxQuery)

	// Each block takes time to set up, so the cache is no larger than these requests could fill.
	fillable := bucketing.CeilDiv(limits.MaxModelLen, limits.BlockSize) + 1
	for _, request := range requests {
		fillable += request.Sequences() * bucketing.CeilDiv(request.Input+request.Output, limits.BlockSize)
	}
	limits.KVBlocks = min(limits.KVBlocks, fillable)

	return simulate.Config{
		Limits:        limits,
		Policy:        p.Policy,
		PrefixCaching: p.PrefixCaching,
		StepMillis:    p.newPricer(parallel, batches).stepMillis,
	}
}

// replayPrefill simulates an instance that only prefills. Its records end at the first token.
func (p *Problem) replayPrefill(parallel Parallel, requests []workload.Request) ([]results.Record, error) {
	records := make([]results.Record, len(requests))
	config := p.instanceConfig(parallel, 1, requests)
	if !slices.ContainsFunc(requests, func(r workload.Request) bool { return len(r.Prefix) > 0 }) {
		config.Limits.KVBlocks = min(config.Limits.KVBlocks, prefillBlocks(config.Limits))
	}
	stages := newPrefillPipeline(parallel, config.StepMillis)
	config.StepMillis = stages.firstStageMillis
	config.OnRecord = func(record results.Record) {
		record.TTFT = stages.drain(record.Start+record.Latency) - record.Start
		record.Latency = record.TTFT
		records[record.ID] = record
	}
	_, err := runPrefill(requests, config)
	return records, err
}

// prefillBlocks is the most blocks that an instance which only prefills can need at once: for the
// tokens of a step, a prompt that it ends and one that it begins, with a part block for each prompt.
// Unless prompts share prefixes, a larger cache changes nothing and only takes time to set up.
func prefillBlocks(limits bucketing.Limits) int {
	return bucketing.CeilDiv(limits.MaxNumBatchedTokens+2*limits.MaxModelLen, limits.BlockSize) + limits.MaxNumSeqs + 1
}

// runPrefill simulates requests up to their first token.
func runPrefill(requests []workload.Request, config simulate.Config) (simulate.Result, error) {
	prompts := func(yield func(workload.Request) bool) {
		for _, request := range requests {
			request.Output = 1
			request.Samples = 1
			if !yield(request) {
				return
			}
		}
	}
	return simulate.Run(prompts, config)
}

// prefillPipeline follows batches of prompts through the stages of a pipeline. The simulator runs
// the first stage. At each later one a batch waits for the batch before it, which is where the
// pipeline's bubbles come from.
type prefillPipeline struct {
	wholeModelMillis func(*scheduler.Step) float64
	pending          []time.Duration // what each step since the last drain takes on one stage
	freeAt           []time.Duration // when each stage finishes its latest batch
}

func newPrefillPipeline(parallel Parallel, wholeModelMillis func(*scheduler.Step) float64) *prefillPipeline {
	return &prefillPipeline{wholeModelMillis: wholeModelMillis, freeAt: make([]time.Duration, parallel.Pipeline)}
}

func (p *prefillPipeline) firstStageMillis(step *scheduler.Step) float64 {
	millis := p.wholeModelMillis(step) / float64(len(p.freeAt))
	p.pending = append(p.pending, fromMillis(millis))
	return millis
}

// drain takes the pending steps through the later stages, and returns when the last one leaves the
// pipeline. It left the first stage at end.
func (p *prefillPipeline) drain(end time.Duration) time.Duration {
	// The first stage is never idle before a prompt ends, so the pending steps ran back to back.
	p.freeAt[0] = end
	for _, took := range p.pending {
		p.freeAt[0] -= took
	}
	for _, took := range p.pending {
		p.freeAt[0] += took
		for stage := 1; stage < len(p.freeAt); stage++ {
			p.freeAt[stage] = max(p.freeAt[stage], p.freeAt[stage-1]) + took
		}
	}
	p.pending = p.pending[:0]
	return p.freeAt[len(p.freeAt)-1]
}

// afterPrefill returns the requests as they leave the prefill instance, each with its first token.
func afterPrefill(requests []workload.Request, prefills []results.Record) []workload.Request {
	prefilled := slices.Clone(requests)
	for i := range prefilled {
		prefilled[i].Arrival += prefills[i].TTFT
	}
	slices.SortStableFunc(prefilled, func(a, b workload.Request) int { return cmp.Compare(a.Arrival, b.Arrival) })
	return prefilled
}

// runDecode simulates the decode instance of a placement, on requests that arrive as their prefill ends.
func (p *Problem) runDecode(
	placement Placement, prefilled []workload.Request, config simulate.Config,
) (simulate.Result, error) {
	rate := p.Cluster.LinkRate
	if _, overNetwork := p.Cluster.pack(placement); overNetwork {
		rate = p.Cluster.NetworkRate
	}
	// Every device sends or receives its own share at once, so the larger share sets the time.
	millisPerToken := 1000 * max(p.Model.kvShare(placement.Prefill), p.Model.kvShare(placement.Decode)) / rate
	transfer := func(request workload.Request) time.Duration {
		return fromMillis(millisPerToken * float64(request.Input))
	}

	// The prefill has had its time already, so here it takes none. A few large blocks keep it quick.
	const largeBlock = 1 << 12
	instant := simulate.Config{Limits: p.Limits, StepMillis: func(*scheduler.Step) float64 { return 0 }}
	instant.Limits.BlockSize = largeBlock
	instant.Limits.KVBlocks = bucketing.CeilDiv(p.Limits.MaxModelLen, largeBlock) + 1

	_, result, err := simulate.RunApart(slices.Values(prefilled), instant, config, transfer)
	return result, err
}

func fromMillis(millis float64) time.Duration {
	return time.Duration(millis * float64(time.Millisecond))
}
