package simulate

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// job is a request on its way through an instance.
type job struct {
	workload.Request
	prefilled  bool
	firstToken time.Duration // negative until there is one
	unfinished int           // sequences
	hashes     []uint64
}

// slot is one sequence of a job. Its ID is its index in instance.slots.
type slot struct {
	scheduler.Sequence
	job *job
}

// instance is one engine and its clock.
type instance struct {
	Config
	scheduler   *scheduler.Scheduler
	graphs      *graphs // nil without Rules
	prefillOnly bool
	done        func(j *job, failure string)

	now       time.Duration
	inFlight  int // jobs
	slots     []*slot
	lastToken []time.Duration // of each slot
	spare     []*slot
	spareJobs []*job

	stats     results.Engine
	busy      time.Duration
	peakKV    int
	blockTime float64 // used blocks × nanoseconds
}

func newInstance(config Config) (*instance, error) {
	in := &instance{Config: config}
	in.done = in.record
	if in.Rules != nil {
		in.Limits = in.Limits.Or(in.Rules.Limits())
		in.Policy = cmp.Or(in.Policy, scheduler.PolicyOf(in.Rules.Engine()))
	} else if in.StepMillis == nil {
		return nil, errors.New("a simulation needs an engine's rules or a step time")
	}
	in.Limits = WithCache(in.Limits)
	if in.Limits.SpeculativeTokens > 0 {
		return nil, fmt.Errorf("speculative decoding is not simulated, so record real traffic: %w", errors.ErrUnsupported)
	}
	if in.Collector == nil {
		in.Collector = new(results.Collector)
	}
	var err error
	if in.scheduler, err = scheduler.New(scheduler.Config{Limits: in.Limits, Policy: in.Policy}); err != nil {
		return nil, err
	}
	if in.Rules != nil {
		in.graphs = newGraphs(in.Config, &in.stats)
	}
	return in, nil
}

// WithCache fills in the limits that a scheduler needs and the rules of CUDA engines do not.
func WithCache(limits bucketing.Limits) bucketing.Limits {
	limits = limits.Or(bucketing.Limits{BlockSize: 16, KVBlocks: 1 << 16})
	return limits.Or(bucketing.Limits{MaxModelLen: min(limits.KVBlocks*limits.BlockSize, bucketing.MaxBlocks)})
}

// Longest is the most tokens, prompt and output together, that a simulated request can have.
func Longest(limits bucketing.Limits) int {
	limits = WithCache(limits)
	return min(limits.MaxModelLen, (limits.KVBlocks-1)*limits.BlockSize+1)
}

// submit runs the steps that start before ready, and then queues j.
func (in *instance) submit(arrived job, ready time.Duration) {
	for in.now < ready && !in.scheduler.Idle() {
		in.step()
	}
	in.now = max(in.now, ready)

	j := pop(&in.spareJobs)
	arrived.hashes, arrived.unfinished = j.hashes[:0], arrived.Sequences()
	*j = arrived
	in.inFlight++
	if err := scheduler.Check(in.Limits, j.Input, j.Output); err != nil {
		in.finish(j, in.refusal(err))
		return
	}
	if !j.prefilled {
		j.firstToken = -1
	}
	if in.PrefixCaching && (len(j.Prefix) > 0 || j.unfinished > 1) {
		j.hashBlocks(in.Limits.BlockSize)
	}
	for range j.unfinished {
		s := pop(&in.spare)
		if s.job == nil {
			s.ID = len(in.slots)
			in.slots, in.lastToken = append(in.slots, s), append(in.lastToken, 0)
		}
		s.job, s.Prompt, s.Output, s.Prefilled, s.Hashes = j, j.Input, j.Output, j.prefilled, j.hashes
		if in.prefillOnly {
			s.Output = 1
		}
		in.lastToken[s.ID] = j.firstToken
		_ = in.scheduler.Add(&s.Sequence) // it passed Check
	}
}

// refusal words a failure so that requests of any length count as one cause.
func (in *instance) refusal(err error) string {
	if errors.Is(err, scheduler.ErrTooLong) {
		return fmt.Sprintf("longer than the %d tokens that max_model_len and the KV cache allow", Longest(in.Limits))
	}
	return "no prompt or no output"
}

func pop[T any](spare *[]*T) *T {
	last := len(*spare) - 1
	if last < 0 {
		return new(T)
	}
	value := (*spare)[last]
	*spare = (*spare)[:last]
	return value
}

// hashBlocks names each full block of the prompt by the runs of the trace's prefix that reach
// into it. What lies past the prefix is the request's own.
func (j *job) hashBlocks(size int) {
	var hash uint64
	runs := 0
	for end := size; end <= j.Input; end += size {
		for ; runs < len(j.Prefix) && runs*j.PrefixTokens < end; runs++ {
			hash = scheduler.ChainHash(hash, j.Prefix[runs])
		}
		own := uint64(0)
		if end > runs*j.PrefixTokens {
			own = ^uint64(j.ID)
		}
		hash = scheduler.ChainHash(hash, own)
		j.hashes = append(j.hashes, hash)
	}
}

func (in *instance) step() {
	step := in.scheduler.Schedule()
	var millis float64
	if in.graphs != nil {
		millis = in.graphs.run(step)
	}
	if in.StepMillis != nil {
		millis = in.StepMillis(step)
	}
	took := time.Duration(math.Round(millis * float64(time.Millisecond)))
	in.now += took
	in.count(step, took)
	in.timeTokens(step, took)

	for _, q := range in.scheduler.Complete() {
		s := in.slots[q.ID]
		in.spare = append(in.spare, s)
		if s.job.unfinished--; s.job.unfinished == 0 {
			in.finish(s.job, "")
		}
	}
}

func (in *instance) count(step *scheduler.Step, took time.Duration) {
	in.stats.Steps++
	in.stats.Preemptions += len(step.Preempted)
	in.stats.CachedTokens += step.CachedTokens
	in.stats.PeakRunning = max(in.stats.PeakRunning, in.scheduler.Running())
	in.stats.PeakWaiting = max(in.stats.PeakWaiting, in.scheduler.Waiting())
	in.peakKV = max(in.peakKV, step.UsedBlocks)
	in.busy += took
	in.blockTime += float64(step.UsedBlocks) * float64(took)
}

// timeTokens notes the tokens that a step has just sampled. Most follow one from the step before.
func (in *instance) timeTokens(step *scheduler.Step, took time.Duration) {
	now, lastToken, steady := in.now, in.lastToken, 0
	for _, q := range step.Decodes {
		if gap := now - lastToken[q.ID]; gap == took {
			steady++
		} else {
			in.Collector.AddITL(gap, 1)
		}
		lastToken[q.ID] = now
	}
	in.Collector.AddITL(took, steady)
	for _, chunk := range step.Prefills {
		if !chunk.Samples() {
			continue
		}
		if j := in.slots[chunk.ID].job; j.firstToken < 0 {
			j.firstToken = now
		} else if chunk.Generated() > 0 {
			in.Collector.AddITL(now-lastToken[chunk.ID], 1)
		}
		lastToken[chunk.ID] = now
	}
}

func (in *instance) finish(j *job, failure string) {
	in.inFlight--
	in.done(j, failure)
	in.spareJobs = append(in.spareJobs, j)
}

func (in *instance) record(j *job, failure string) {
	r := results.Record{ID: j.ID, Start: j.Arrival, InputTokens: j.Input, Samples: j.Samples, Error: failure}
	if failure == "" {
		r.TTFT, r.Latency, r.OutputTokens = j.firstToken-j.Arrival, in.now-j.Arrival, j.Output*j.Sequences()
	}
	in.Collector.Add(r)
	if in.OnRecord != nil {
		in.OnRecord(r)
	}
}

// drain runs until every request has ended.
func (in *instance) drain() Result {
	for !in.scheduler.Idle() {
		in.step()
	}
	result := Result{Summary: in.Collector.Summary(), Usage: bucketing.Usage{}}
	if in.graphs != nil {
		result.Usage = in.graphs.finish()
	}
	result.Engine = in.stats
	usable := float64(in.Limits.KVBlocks - 1)
	result.Engine.BusyPct = 100 * float64(in.busy) / float64(max(in.now, 1))
	result.Engine.PeakKVPct = 100 * float64(in.peakKV) / usable
	result.Engine.MeanKVPct = 100 * in.blockTime / float64(max(in.busy, 1)) / usable
	return result
}
