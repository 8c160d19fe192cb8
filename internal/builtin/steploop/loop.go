// Package steploop is the heart of the built-in engine. A [Loop] takes requests from any goroutine,
// and repeats one step: it asks the scheduler what to run, runs each forward pass through the graph
// cache, and samples a token for every sequence that is due one. The tokens reach each caller through
// a [Stream]. It knows nothing of HTTP.
package steploop

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// The errors of a request that is sound, but cannot be served now.
var (
	ErrQueueFull = errors.New("the queue is full; try again shortly")
	ErrStopped   = errors.New("the server is shutting down")
)

// Step runs the forward passes of one step, and times them as a whole.
type Step = warmup.Step[decoder.Batch, decoder.Logits]

// Graphs is the graph cache that the steps run in.
type Graphs interface {
	BeginStep() *Step
}

// Config describes a [Loop].
type Config struct {
	Rules bucketing.Rules
	Model decoder.Description
	// MaxQueue is how many sequences may wait, beyond those that one step can hold.
	MaxQueue int
}

// Loop takes requests from any goroutine, and serves them in [Loop.Run].
type Loop struct {
	config Config
	wake   wakeup

	mu        sync.Mutex
	arrived   []*sequence
	abandoned []*sequence
	load      Load
	stopped   bool

	// The rest belongs to Run.
	scheduler *scheduler.Scheduler
	splitter  *scheduler.Splitter
	active    map[*scheduler.Sequence]*sequence
	batch     decoder.Batch
	rows      []row       // of batch
	ended     []*sequence // in this step
	sampler   sampler
}

// row is one sequence's part in a pass.
type row struct {
	sequence *sequence
	// samples is false for a chunk that does not reach the end of its prompt.
	samples bool
}

// Load is how busy a loop is.
type Load struct {
	// Sequences have been accepted and have not ended; Running of them hold blocks.
	Sequences, Running int
	FreeBlocks         int
}

// New returns a loop that has no requests.
func New(config Config) (*Loop, error) {
	s, err := scheduler.New(scheduler.Config{Limits: config.Rules.Limits()})
	if err != nil {
		return nil, err
	}
	return &Loop{
		config:    config,
		wake:      newWakeup(),
		load:      Load{FreeBlocks: s.FreeBlocks()},
		scheduler: s,
		splitter:  scheduler.NewSplitter(config.Rules),
		active:    map[*scheduler.Sequence]*sequence{},
	}, nil
}

// Load is up to one step old.
func (l *Loop) Load() Load {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.load
}

// Submit queues a request, whose stream the caller must close. An error other than [ErrQueueFull]
// and [ErrStopped] says what is wrong with the request.
func (l *Loop) Submit(request Request) (*Stream, error) {
	limits := l.config.Rules.Limits()
	capacity := limits.MaxNumSeqs + l.config.MaxQueue
	if err := request.validate(limits, l.config.Model.Vocab, min(capacity, MaxChoices)); err != nil {
		return nil, err
	}
	stream := newStream(l, request)

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		return nil, ErrStopped
	}
	if l.load.Sequences+len(stream.sequences) > capacity {
		return nil, ErrQueueFull
	}
	l.load.Sequences += len(stream.sequences)
	l.arrived = append(l.arrived, stream.sequences...)
	l.wake.signal()
	return stream, nil
}

// abandon ends sequences after the step in progress, because nobody waits for them any more.
func (l *Loop) abandon(sequences []*sequence) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.abandoned = append(l.abandoned, sequences...)
	l.wake.signal()
}

// Run serves until ctx ends, and then fails the requests that are left with [ErrStopped]. A pass
// that fails ends only the requests in it.
func (l *Loop) Run(ctx context.Context, graphs Graphs) {
	for ctx.Err() == nil {
		l.updateScheduler()
		if !l.scheduler.Idle() {
			l.runStep(ctx, graphs)
			continue
		}
		select {
		case <-l.wake:
		case <-ctx.Done():
		}
	}

	l.mu.Lock()
	l.stopped = true
	l.mu.Unlock()
	l.updateScheduler()
	for _, seq := range l.active {
		seq.stream.fail(ErrStopped)
	}
}

// updateScheduler gives the scheduler the sequences that have arrived, and takes away those that have
// ended. That is allowed only between steps.
func (l *Loop) updateScheduler() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, seq := range l.arrived {
		l.active[&seq.Sequence] = seq
		if err := l.scheduler.Add(&seq.Sequence); err != nil {
			l.fail(seq, err)
		}
	}
	for _, seq := range slices.Concat(l.ended, l.abandoned) {
		l.scheduler.Remove(&seq.Sequence)
		delete(l.active, &seq.Sequence)
	}
	l.arrived = nil
	l.ended = nil
	l.abandoned = nil
	l.load = Load{Sequences: len(l.active), Running: l.scheduler.Running(), FreeBlocks: l.scheduler.FreeBlocks()}
}

// runStep runs one step. Its time includes scheduling and sampling, as that of a real engine does.
func (l *Loop) runStep(ctx context.Context, graphs Graphs) {
	step := graphs.BeginStep()
	defer step.End()
	for _, pass := range l.splitter.Split(l.scheduler.Schedule()) {
		l.runPass(ctx, step, pass)
	}
	l.scheduler.Complete()
}

func (l *Loop) runPass(ctx context.Context, step *Step, pass scheduler.Pass) {
	l.batch = l.batch[:0]
	l.rows = l.rows[:0]
	for _, decoding := range pass.Decodes {
		l.addRow(scheduler.Chunk{Sequence: decoding, Tokens: 1})
	}
	for _, chunk := range pass.Prefills {
		l.addRow(chunk)
	}

	logits, err := step.Run(ctx, pass.Shape, l.batch)
	if err != nil && ctx.Err() != nil {
		return // Run tells the requests that the server is stopping
	}
	for i, row := range l.rows {
		switch {
		case err != nil:
			l.fail(row.sequence, err)
		case row.samples:
			l.sample(row.sequence, logits[i])
		}
	}
}

func (l *Loop) addRow(chunk scheduler.Chunk) {
	seq := l.active[chunk.Sequence]
	cached := chunk.Computed()
	l.batch = append(l.batch, decoder.Sequence{
		Tokens: seq.tokens[cached : cached+chunk.Tokens],
		Cached: cached,
		Blocks: chunk.Blocks(),
	})
	l.rows = append(l.rows, row{sequence: seq, samples: chunk.Samples()})
}

// sample draws the next token of a sequence, and sends it.
func (l *Loop) sample(seq *sequence, logits []float32) {
	request := &seq.stream.request
	token := Token{Choice: seq.ID, ID: l.sampler.sample(logits, request.Sampling, seq.random)}
	seq.tokens = append(seq.tokens, token.ID)
	switch {
	case !request.IgnoreEOS && slices.Contains(l.config.Model.EOS, token.ID):
		token.Finish = Stop
	case len(seq.tokens) == seq.Prompt+seq.Output:
		token.Finish = Length
	}
	if token.Finish != "" {
		l.finish(seq)
	}
	seq.stream.send(token)
}

// finish gives up a sequence's place in the queue. That must happen before its client hears, since the
// client may send another request while the step still has passes to run.
func (l *Loop) finish(seq *sequence) {
	l.ended = append(l.ended, seq)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.load.Sequences--
}

func (l *Loop) fail(seq *sequence, err error) {
	seq.stream.fail(fmt.Errorf("the step failed: %w", err))
	l.ended = append(l.ended, seq)
}

// wakeup wakes one goroutine that receives from it, now or when it next looks.
type wakeup chan struct{}

func newWakeup() wakeup { return make(wakeup, 1) }

func (w wakeup) signal() {
	select {
	case w <- struct{}{}:
	default:
	}
}
