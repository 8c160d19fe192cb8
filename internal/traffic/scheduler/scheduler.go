// Package scheduler is continuous batching over a paged KV cache, by the rules of vLLM's V1
// scheduler. It knows nothing of HTTP, tensors or time, so the server and the simulator share it.
//
// The caller adds sequences, and repeats: [Scheduler.Schedule], run the step, [Scheduler.Complete].
// Neither allocates. A Scheduler is not safe for concurrent use.
package scheduler

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
)

// Policy is how prompts and running sequences share the steps.
type Policy string

const (
	// Chunked serves the running sequences first and fills the step with pieces of prompts. It
	// admits a prompt only if all of it fits in the cache. It is vLLM's default, and ours.
	Chunked Policy = "chunked"
	// Greedy is Chunked, but admits a prompt if its first piece fits, as vLLM 0.10 does.
	Greedy Policy = "greedy"
	// PrefillFirst runs whole prompts whenever it can admit one, and decodes only otherwise. A
	// prompt is cut only if it is longer than a step.
	PrefillFirst Policy = "prefill-first"
)

// PolicyOf is the default policy of the named engine.
func PolicyOf(engine string) Policy {
	if engine == sglang.Name {
		return PrefillFirst
	}
	return Chunked
}

// ErrTooLong is wrapped by the error for a sequence that could never finish under the limits.
var ErrTooLong = errors.New("too long")

// Config sets up a [Scheduler].
type Config struct {
	// Limits must have the five main limits. Block 0 is never handed out, so padding can use it.
	Limits bucketing.Limits
	Policy Policy // empty means Chunked
}

// Sequence is one prompt and its continuation. The caller sets the fields, and leaves them alone
// from [Scheduler.Add] until the sequence has finished or is removed. It may then be added again.
type Sequence struct {
	ID     int // the caller's own
	Prompt int // tokens
	Output int // the most tokens to generate; 1 on an instance that only prefills
	// Prefilled means that another instance computed the prompt and the first token.
	Prefilled bool
	// Hashes turns on prefix caching. Entry i identifies the prompt up to the end of its full
	// block i; see [ChainHash].
	Hashes []uint64

	length   int // prompt and generated tokens
	computed int
	blocks   []int32
	next     *Sequence // in the waiting queue
}

// Computed is how many tokens are in the KV cache: the context of a step, until it is completed.
func (q *Sequence) Computed() int { return q.computed }

// Generated is how many tokens have been sampled.
func (q *Sequence) Generated() int { return q.length - q.Prompt }

// Blocks is the block table, with room for the tokens of the scheduled step.
func (q *Sequence) Blocks() []int32 { return q.blocks }

func (q *Sequence) decoding() bool { return q.computed+1 == q.length && q.computed >= q.Prompt }
func (q *Sequence) finished() bool { return q.length == q.Prompt+q.Output }

// Chunk is the piece of a prompt that one step computes. After a preemption, the prompt includes
// what had been generated.
type Chunk struct {
	*Sequence
	Tokens int
}

// Samples reports whether the chunk ends its prompt, and so yields a token. Ask before the step
// is completed.
func (c Chunk) Samples() bool { return c.computed+c.Tokens == c.length }

// Step is the work of one iteration. It is valid until the next [Scheduler.Schedule].
type Step struct {
	Decodes []*Sequence // each computes one token and samples the next
	// Prefills must run in order: one may read cached blocks that an earlier one writes.
	Prefills  []Chunk
	Preempted []*Sequence // lost their blocks, and wait to be computed again

	Tokens       int // computed by the whole step
	CachedTokens int // that newly admitted prompts found in the cache
	DecodeBlocks int // held by Decodes, a shared block counting once for each
	UsedBlocks   int // in the whole cache
}

// Scheduler decides what each step runs, first come first served.
type Scheduler struct {
	limits   bucketing.Limits
	policy   Policy
	pool     pool
	waiting  queue
	running  []*Sequence // in order of admission
	finished []*Sequence
	step     Step
}

// New returns an idle scheduler.
func New(config Config) (*Scheduler, error) {
	l, policy := config.Limits, cmp.Or(config.Policy, Chunked)
	if err := l.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size", "kv_blocks"); err != nil {
		return nil, err
	}
	if policy != Chunked && policy != Greedy && policy != PrefillFirst {
		return nil, fmt.Errorf("unknown policy %q: want %s, %s or %s", policy, Chunked, Greedy, PrefillFirst)
	}
	if l.KVBlocks < 2 {
		return nil, errors.New("kv_blocks must be at least 2: one block is set aside for padding")
	}
	list := func() []*Sequence { return make([]*Sequence, 0, l.MaxNumSeqs) }
	return &Scheduler{
		limits: l, policy: policy, pool: newPool(l.KVBlocks), running: list(), finished: list(),
		step: Step{Decodes: list(), Preempted: list(), Prefills: make([]Chunk, 0, l.MaxNumSeqs)},
	}, nil
}

// Check says why limits rule out a sequence of prompt and output tokens, if they do.
func Check(limits bucketing.Limits, prompt, output int) error {
	room := (limits.KVBlocks - 1) * limits.BlockSize
	switch {
	case prompt < 1 || output < 1:
		return fmt.Errorf("%d prompt and %d output tokens: want at least one of each", prompt, output)
	case output > limits.MaxModelLen-prompt:
		return fmt.Errorf("%w: %d prompt and %d output tokens exceed max_model_len %d", ErrTooLong, prompt, output, limits.MaxModelLen)
	case prompt+output-1 > room: // the last token is never computed
		return fmt.Errorf("%w: %d prompt and %d output tokens exceed the KV cache of %d", ErrTooLong, prompt, output, room)
	}
	return nil
}

// Add puts q at the back of the queue, unless [Check] rules it out.
func (s *Scheduler) Add(q *Sequence) error {
	if err := Check(s.limits, q.Prompt, q.Output); err != nil {
		return err
	}
	q.length, q.computed = q.Prompt, 0
	if q.Prefilled {
		if q.Output == 1 {
			return errors.New("a prefilled sequence of one output token has nothing left to compute")
		}
		q.length, q.computed = q.Prompt+1, q.Prompt
	}
	q.blocks = slices.Grow(q.blocks[:0], s.blocksFor(q.Prompt+q.Output))
	if len(q.Hashes) > 0 {
		s.pool.enableCache()
	}
	s.waiting.pushBack(q)
	return nil
}

// Remove ends q early and frees its blocks: its client has left, or it sampled a stop token. It
// does nothing if q has finished. Do not call it between Schedule and Complete.
func (s *Scheduler) Remove(q *Sequence) {
	if i := slices.Index(s.running, q); i >= 0 {
		s.running = slices.Delete(s.running, i, i+1)
		s.release(q)
		return
	}
	s.waiting.remove(q)
}

// Running is the number of sequences that hold blocks.
func (s *Scheduler) Running() int { return len(s.running) }

// Waiting is the number of sequences in the queue.
func (s *Scheduler) Waiting() int { return s.waiting.size }

// Idle reports whether there is nothing to schedule.
func (s *Scheduler) Idle() bool { return len(s.running) == 0 && s.waiting.size == 0 }

// FreeBlocks is the number of blocks that no sequence holds, cached or not.
func (s *Scheduler) FreeBlocks() int { return s.pool.free }

// Complete records that the scheduled step has run. It returns the sequences that reached their
// Output, whose blocks it has freed; the list is valid until the next call.
func (s *Scheduler) Complete() []*Sequence {
	s.finished = s.finished[:0]
	for _, q := range s.step.Decodes {
		q.computed++
		s.sample(q)
	}
	for _, chunk := range s.step.Prefills {
		if chunk.computed += chunk.Tokens; chunk.computed == chunk.length {
			s.sample(chunk.Sequence)
		}
	}
	if len(s.finished) > 0 {
		for _, q := range s.finished {
			s.release(q)
		}
		s.running = slices.DeleteFunc(s.running, (*Sequence).finished)
	}
	return s.finished
}

func (s *Scheduler) sample(q *Sequence) {
	if q.length++; q.finished() {
		s.finished = append(s.finished, q)
	}
}

// release frees the tail first, so that the cache forgets the end of a prefix before its start.
func (s *Scheduler) release(q *Sequence) {
	for _, id := range slices.Backward(q.blocks) {
		s.pool.release(id)
	}
	q.blocks = q.blocks[:0]
}

func (s *Scheduler) blocksFor(tokens int) int { return bucketing.CeilDiv(tokens, s.limits.BlockSize) }
