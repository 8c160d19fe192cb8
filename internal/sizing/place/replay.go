package place

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Instance is one engine of a placement, and the shapes that it runs.
type Instance struct {
	Role     string // prefill, decode or together
	Parallel Parallel
	Rules    bucketing.Rules
	Usage    bucketing.Usage
}

// replay is one simulation of a placement.
type replay struct {
	*Problem
	placement Placement
	// firstTokens stops a placement that is apart after its prefill, which takes far less time.
	firstTokens bool

	requests []workload.Request // each ID is its index
	records  []results.Record   // by ID
	// instances, if it is not nil, gains the shapes of each. The records then mean nothing.
	instances []Instance
}

func (r *replay) run() error {
	r.records = make([]results.Record, len(r.requests))
	if r.placement.Apart {
		if err := r.prefill(); err != nil || r.firstTokens {
			return err
		}
		return r.decode()
	}
	requests, config, err := r.instance("together", r.placement.Prefill, r.placement.Prefill.Pipeline, r.requests)
	if err != nil {
		return err
	}
	config.OnRecord = func(record results.Record) { r.records[record.ID] = record }
	return r.count(simulate.Run(requests, config))
}

// limits are the settings of an instance.
func (p *Problem) limits(parallel Parallel) bucketing.Limits {
	limits := p.Limits
	// No cache needs more than every sequence at its longest, and the simulator keeps each block.
	most := min(parallel.Pipeline*limits.MaxNumSeqs*bucketing.CeilDiv(limits.MaxModelLen, limits.BlockSize)+1, bucketing.MaxBlocks)
	limits.KVBlocks = min(p.Cluster.kvTokens(p.Model, parallel)/limits.BlockSize, most)
	return limits
}

// instance sets up the simulation of an instance that has some batches in flight; see [pricer].
func (r *replay) instance(role string, parallel Parallel, batches int, requests []workload.Request) (_ iter.Seq[workload.Request], config simulate.Config, err error) {
	config = simulate.Config{Limits: r.limits(parallel), Policy: r.Policy, PrefixCaching: r.PrefixCaching}
	stride := 1
	if r.instances != nil {
		// A round is not a forward pass. For the shapes, follow one batch with its share of the load.
		if config.Rules, err = known.NewRules(r.Engine, config.Limits, bucketing.Defaults{}); err != nil {
			return nil, config, err
		}
		r.instances = append(r.instances, Instance{Role: role, Parallel: parallel, Rules: config.Rules})
		config.Limits.KVBlocks = max(config.Limits.KVBlocks/batches, r.blocksForOne())
		stride, batches = batches, 1
	}
	config.Limits.MaxNumSeqs = min(batches*config.Limits.MaxNumSeqs, bucketing.MaxBatch)
	config.Limits.MaxNumBatchedTokens = min(batches*config.Limits.MaxNumBatchedTokens, bucketing.MaxQuery)
	needed := r.blocksForOne()
	for _, request := range requests {
		needed += request.Sequences() * bucketing.CeilDiv(request.Input+request.Output, r.Limits.BlockSize)
	}
	config.Limits.KVBlocks = min(config.Limits.KVBlocks, needed) // setting up a block takes time
	config.StepMillis = newPricer(r.Costs[parallel.Tensor].Step, r.onePass, parallel.Pipeline, batches).stepMillis
	return func(yield func(workload.Request) bool) {
		for i := 0; i < len(requests) && yield(requests[i]); {
			i += stride
		}
	}, config, nil
}

// blocksForOne is the smallest cache that holds any one sequence.
func (p *Problem) blocksForOne() int {
	return bucketing.CeilDiv(p.Limits.MaxModelLen, p.Limits.BlockSize) + 1
}

// count keeps the shapes of the latest instance.
func (r *replay) count(result simulate.Result, err error) error {
	if r.instances != nil {
		r.instances[len(r.instances)-1].Usage = result.Usage
	}
	return err
}

// prefill records each request's first token. The simulator runs the first stage of the pipeline;
// at each later one a batch waits for the batch before it, which is where bubbles come from.
func (r *replay) prefill() error {
	stages := r.placement.Prefill.Pipeline
	requests, config, err := r.instance("prefill", r.placement.Prefill, 1, r.requests)
	if err != nil {
		return err
	}
	var pending []float64 // the milliseconds, on one stage, of the steps since the last record
	whole := config.StepMillis
	free := make([]time.Duration, stages) // when each stage finishes its latest batch
	config.StepMillis = func(step *scheduler.Step) float64 {
		pending = append(pending, whole(step)/float64(stages))
		return pending[len(pending)-1]
	}
	config.OnRecord = func(record results.Record) {
		// A request ends with a step, and the steps of a prompt run back to back, so this tells
		// when all the steps since the last record left the first stage.
		free[0] = record.Start + record.Latency
		for _, millis := range pending {
			free[0] -= duration(millis)
		}
		for _, millis := range pending {
			free[0] += duration(millis)
			for stage := 1; stage < stages; stage++ {
				free[stage] = max(free[stage], free[stage-1]) + duration(millis)
			}
		}
		pending = pending[:0]
		record.TTFT = free[stages-1] - record.Start
		record.Latency = record.TTFT
		r.records[record.ID] = record
	}
	return r.count(simulate.Run(func(yield func(workload.Request) bool) {
		for request := range requests {
			if request.Output, request.Samples = 1, 1; !yield(request) {
				return
			}
		}
	}, config))
}

func duration(millis float64) time.Duration { return time.Duration(millis * float64(time.Millisecond)) }

// decode completes the records that prefill began.
func (r *replay) decode() error {
	// Each request arrives anew with its first token, and so needs no more time to prefill.
	prefilled := slices.Clone(r.requests)
	for i := range prefilled {
		prefilled[i].Arrival += r.records[i].TTFT
	}
	slices.SortStableFunc(prefilled, func(a, b workload.Request) int { return cmp.Compare(a.Arrival, b.Arrival) })
	instant := simulate.Config{Limits: r.Limits, StepMillis: func(*scheduler.Step) float64 { return 0 }}
	instant.Limits.BlockSize, instant.Limits.KVBlocks = 1<<12, bucketing.CeilDiv(r.Limits.MaxModelLen, 1<<12)+1 // few blocks are quick

	// Every device sends or receives its own share at once, so the larger share sets the time.
	rate := r.Cluster.LinkRate
	if _, overNetwork := r.Cluster.pack(r.placement); overNetwork {
		rate = r.Cluster.NetworkRate
	}
	millisPerToken := 1000 * max(r.Model.kvShare(r.placement.Prefill), r.Model.kvShare(r.placement.Decode)) / rate
	transfer := func(request workload.Request) time.Duration { return duration(millisPerToken * float64(request.Input)) }

	requests, config, err := r.instance("decode", r.placement.Decode, r.placement.Decode.Pipeline, prefilled)
	if err != nil {
		return err
	}
	config.OnRecord = func(rest results.Record) {
		record := &r.records[rest.ID]
		record.Latency += rest.Latency
		record.OutputTokens, record.Samples, record.Error = rest.OutputTokens, rest.Samples, rest.Error
	}
	_, result, err := simulate.RunApart(requests, instant, config, transfer)
	return r.count(result, err)
}
