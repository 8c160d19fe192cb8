package simulate

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// instance is one simulated engine and its clock.
type instance struct {
	Config
	scheduler   *scheduler.Scheduler
	graphs      *graphCache // nil without Rules
	prefillOnly bool
	// onDone is given each job as it ends, and must not keep it. failure is empty if it succeeded.
	onDone func(j *job, now time.Duration, failure string)

	now       time.Duration
	inFlight  int // jobs
	slots     []*slot
	lastToken []time.Duration // of each slot; a list of its own, since every token reads it
	freeSlots freeList[slot]
	freeJobs  freeList[job]

	stats      results.Simulation
	busy       time.Duration
	peakBlocks int
	blockNanos float64 // the sum over all steps of the blocks in use times the step's length
}

func newInstance(config Config) (*instance, error) {
	if config.Rules == nil && config.StepMillis == nil {
		return nil, errors.New("a simulation needs an engine's rules or a step time")
	}
	config = config.withDefaults()
	if config.Limits.SpeculativeTokens > 0 {
		return nil, fmt.Errorf("speculative decoding is not simulated, so record real traffic: %w", errors.ErrUnsupported)
	}
	sched, err := scheduler.New(scheduler.Config{Limits: config.Limits, Policy: config.Policy})
	if err != nil {
		return nil, err
	}
	in := &instance{Config: config, scheduler: sched}
	in.onDone = in.record
	if config.Rules != nil {
		in.graphs = newGraphCache(config, &in.stats)
	}
	return in, nil
}

// submit runs the steps that start before ready, and then queues a job.
func (in *instance) submit(arrived job, ready time.Duration) {
	for in.now < ready && !in.scheduler.Idle() {
		in.step()
	}
	in.now = max(in.now, ready)

	j, _ := in.freeJobs.get()
	arrived.hashes = j.hashes[:0]
	arrived.unfinished = arrived.Sequences()
	*j = arrived
	in.inFlight++
	if err := scheduler.Check(in.Limits, j.Input, j.Output); err != nil {
		in.finish(j, in.refusal(err))
		return
	}
	if !j.prefilled {
		j.firstToken = noToken
	}
	if in.PrefixCaching && (len(j.Prefix) > 0 || j.Sequences() > 1) {
		j.hashBlocks(in.Limits.BlockSize)
	}
	for range j.Sequences() {
		in.addSequence(j)
	}
}

// addSequence queues one sequence of a job that has passed [scheduler.Check].
func (in *instance) addSequence(j *job) {
	s, isNew := in.freeSlots.get()
	if isNew {
		s.ID = len(in.slots)
		in.slots = append(in.slots, s)
		in.lastToken = append(in.lastToken, 0)
	}
	s.job = j
	s.Prompt = j.Input
	s.Output = j.Output
	s.Prefilled = j.prefilled
	s.Hashes = j.hashes
	if in.prefillOnly {
		s.Output = 1
	}
	in.lastToken[s.ID] = j.firstToken
	_ = in.scheduler.Add(&s.Sequence) // it refuses only what Check does
}

// refusal words a failure without the request's own lengths, so that all such count as one cause.
func (in *instance) refusal(err error) string {
	if !errors.Is(err, scheduler.ErrTooLong) {
		return "no prompt or no output"
	}
	longest := scheduler.Longest(in.Limits)
	return fmt.Sprintf("longer than the %d tokens that max_model_len and the KV cache allow", longest)
}

// step runs one step of the scheduler, and moves the clock to its end.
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
	in.timeDecodes(step.Decodes, took)
	in.timePrefills(step.Prefills)

	for _, seq := range in.scheduler.Complete() {
		s := in.slots[seq.ID]
		in.freeSlots.put(s)
		s.job.unfinished--
		if s.job.unfinished == 0 {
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
	in.peakBlocks = max(in.peakBlocks, step.UsedBlocks)
	in.busy += took
	in.blockNanos += float64(step.UsedBlocks) * float64(took)
}

// timeDecodes notes the gaps before the tokens that a step has just decoded. Most follow a token of
// the step before, so their gap is the step's own time, and they are counted all at once.
func (in *instance) timeDecodes(decodes []*scheduler.Sequence, took time.Duration) {
	now := in.now
	lastToken := in.lastToken
	backToBack := 0
	for _, seq := range decodes {
		gap := now - lastToken[seq.ID]
		if gap == took {
			backToBack++
		} else {
			in.Collector.AddITL(gap, 1)
		}
		lastToken[seq.ID] = now
	}
	in.Collector.AddITL(took, backToBack)
}

// timePrefills notes the tokens that follow the prompts which a step has just ended.
func (in *instance) timePrefills(chunks []scheduler.Chunk) {
	for _, chunk := range chunks {
		if !chunk.Samples() {
			continue
		}
		j := in.slots[chunk.ID].job
		switch {
		case j.firstToken == noToken:
			j.firstToken = in.now
		case chunk.Generated() > 0: // it was preempted, and has been computed again
			in.Collector.AddITL(in.now-in.lastToken[chunk.ID], 1)
		}
		in.lastToken[chunk.ID] = in.now
	}
}

func (in *instance) finish(j *job, failure string) {
	in.inFlight--
	in.onDone(j, in.now, failure)
	in.freeJobs.put(j)
}

// record adds a job that ended at now to the results.
func (in *instance) record(j *job, now time.Duration, failure string) {
	r := results.Record{ID: j.ID, Start: j.Arrival, InputTokens: j.Input, Samples: j.Samples, Error: failure}
	if failure == "" {
		r.TTFT = j.firstToken - j.Arrival
		r.Latency = now - j.Arrival
		r.OutputTokens = j.Output * j.Sequences()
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
	stats := in.stats
	usableBlocks := float64(in.Limits.KVBlocks - 1)
	stats.BusyPct = 100 * float64(in.busy) / float64(max(in.now, 1))
	stats.PeakKVPct = 100 * float64(in.peakBlocks) / usableBlocks
	stats.MeanKVPct = 100 * in.blockNanos / float64(max(in.busy, 1)) / usableBlocks
	usage := bucketing.Usage{}
	if in.graphs != nil {
		stats.PaddingPct = in.graphs.paddingPct()
		usage = in.graphs.usage()
	}
	return Result{Summary: in.Collector.Summary(), Simulation: stats, Usage: usage}
}
