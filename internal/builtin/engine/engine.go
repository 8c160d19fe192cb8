// Package engine is the step loop of the built-in engine: it schedules requests, runs each pass
// through the graphs, and samples the tokens. It knows nothing of HTTP.
package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// The errors of a request that is sound, but cannot be served now.
var (
	ErrQueueFull = errors.New("the queue is full; try again shortly")
	ErrStopped   = errors.New("the server is shutting down")
)

// Runner runs one forward pass of an unpadded shape.
type Runner interface {
	Run(ctx context.Context, shape bucketing.Shape, batch decoder.Batch) (decoder.Logits, error)
}

// Config describes an [Engine].
type Config struct {
	Rules bucketing.Rules
	Model decoder.Description
	// MaxQueue is how many sequences may wait, beyond those that one step can hold.
	MaxQueue int
}

// Engine takes requests from any goroutine, and serves them in [Engine.Run].
type Engine struct {
	config Config
	wake   chan struct{}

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
	sampling  []*sequence // for each row of batch, the sequence that takes a token from it, or nil
	ended     []*sequence // in this step
	sampler   sampler
}

// Load is how busy an engine is.
type Load struct {
	// Sequences have been accepted and have not ended; Running of them hold blocks.
	Sequences, Running int
	FreeBlocks         int
}

// New returns an engine that has no requests.
func New(config Config) (*Engine, error) {
	s, err := scheduler.New(scheduler.Config{Limits: config.Rules.Limits()})
	if err != nil {
		return nil, err
	}
	return &Engine{
		config: config, wake: make(chan struct{}, 1), load: Load{FreeBlocks: s.FreeBlocks()},
		scheduler: s, splitter: scheduler.NewSplitter(config.Rules), active: map[*scheduler.Sequence]*sequence{},
	}, nil
}

// Load is up to one step old.
func (e *Engine) Load() Load {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.load
}

// Submit queues a request, whose stream the caller must close. An error other than [ErrQueueFull]
// and [ErrStopped] says what is wrong with the request.
func (e *Engine) Submit(request Request) (*Stream, error) {
	limits := e.config.Rules.Limits()
	capacity := limits.MaxNumSeqs + e.config.MaxQueue
	if err := request.validate(limits, e.config.Model.Vocab, min(capacity, MaxChoices)); err != nil {
		return nil, err
	}
	stream := newStream(e, request)
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.stopped:
		return nil, ErrStopped
	case e.load.Sequences+len(stream.sequences) > capacity:
		return nil, ErrQueueFull
	}
	e.load.Sequences += len(stream.sequences)
	e.arrived = append(e.arrived, stream.sequences...)
	signal(e.wake)
	return stream, nil
}

func (e *Engine) abandon(sequences []*sequence) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.abandoned = append(e.abandoned, sequences...)
	signal(e.wake)
}

// signal wakes the reader of a channel with room for one, now or when it next looks.
func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// Run serves until ctx ends, and then fails the requests that are left with [ErrStopped]. A pass
// that fails ends only the requests in it.
func (e *Engine) Run(ctx context.Context, runner Runner) {
	for ctx.Err() == nil {
		if e.exchange(); e.scheduler.Idle() {
			select {
			case <-e.wake:
			case <-ctx.Done():
			}
			continue
		}
		for _, pass := range e.splitter.Split(e.scheduler.Schedule()) {
			e.runPass(ctx, runner, pass)
		}
		e.scheduler.Complete()
	}
	e.mu.Lock()
	e.stopped = true
	e.mu.Unlock()
	e.exchange()
	for _, q := range e.active {
		q.stream.fail(ErrStopped)
	}
}

// exchange brings the scheduler up to date between steps.
func (e *Engine) exchange() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, q := range e.arrived {
		e.active[&q.Sequence] = q
		if err := e.scheduler.Add(&q.Sequence); err != nil {
			e.fail(q, err)
		}
	}
	for _, list := range []*[]*sequence{&e.ended, &e.abandoned} {
		for _, q := range *list {
			e.scheduler.Remove(&q.Sequence)
			delete(e.active, &q.Sequence)
		}
		*list = nil
	}
	e.arrived = nil
	e.load = Load{Sequences: len(e.active), Running: e.scheduler.Running(), FreeBlocks: e.scheduler.FreeBlocks()}
}

func (e *Engine) runPass(ctx context.Context, runner Runner, pass scheduler.Pass) {
	e.batch, e.sampling = e.batch[:0], e.sampling[:0]
	for _, q := range pass.Decodes {
		e.addRow(scheduler.Chunk{Sequence: q, Tokens: 1})
	}
	for _, chunk := range pass.Prefills {
		e.addRow(chunk)
	}
	logits, err := runner.Run(ctx, pass.Shape, e.batch)
	if err != nil {
		if ctx.Err() != nil {
			return
		}
		for _, q := range pass.Decodes {
			e.fail(e.active[q], err)
		}
		for _, chunk := range pass.Prefills {
			e.fail(e.active[chunk.Sequence], err)
		}
		return
	}
	for row, q := range e.sampling {
		if q != nil {
			e.sample(q, logits[row])
		}
	}
}

func (e *Engine) addRow(chunk scheduler.Chunk) {
	q, cached := e.active[chunk.Sequence], chunk.Computed()
	e.batch = append(e.batch, decoder.Sequence{Tokens: q.tokens[cached : cached+chunk.Tokens], Cached: cached, Blocks: chunk.Blocks()})
	if !chunk.Samples() {
		q = nil
	}
	e.sampling = append(e.sampling, q)
}

func (e *Engine) sample(q *sequence, logits []float32) {
	request := &q.stream.request
	token := Token{Choice: q.ID, ID: e.sampler.sample(logits, request.Sampling, q.random)}
	q.tokens = append(q.tokens, token.ID)
	if !request.IgnoreEOS && slices.Contains(e.config.Model.EOS, token.ID) {
		token.Finish = Stop
	} else if len(q.tokens) == q.Prompt+q.Output {
		token.Finish = Length
	}
	if token.Finish != "" {
		e.end(q)
	}
	q.stream.send(token)
}

// end gives up the place of q in the queue before its client hears, since that may send another
// request while the step still has passes to run.
func (e *Engine) end(q *sequence) {
	e.ended = append(e.ended, q)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.load.Sequences--
}

func (e *Engine) fail(q *sequence, err error) {
	q.stream.fail(fmt.Errorf("the step failed: %w", err))
	e.ended = append(e.ended, q)
}
