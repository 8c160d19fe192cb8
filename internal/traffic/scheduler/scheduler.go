// Package scheduler decides what each step of an LLM engine computes. It is continuous batching
// over a paged KV cache, by the rules of vLLM's V1 scheduler. It knows nothing of HTTP, tensors or
// time, so the built-in server and the simulator share it.
//
// The caller adds sequences, and then repeats three things: [Scheduler.Schedule] chooses a step, the
// caller runs it, and [Scheduler.Complete] records that it ran. A [Splitter] cuts a step into the
// forward passes that an engine runs for it. None of these allocates, and none is safe for
// concurrent use.
package scheduler

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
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

// PolicyOf returns the policy that the engine of rules schedules by.
func PolicyOf(rules bucketing.Rules) Policy {
	if bucketing.TraitsOf(rules).PrefillFirst {
		return PrefillFirst
	}
	return Chunked
}

// Config sets up a [Scheduler].
type Config struct {
	// Limits must give MaxNumSeqs, MaxNumBatchedTokens, MaxModelLen, BlockSize and KVBlocks. Block 0
	// is never handed out, so that padding can use it.
	Limits bucketing.Limits
	Policy Policy // empty means Chunked
}

// Scheduler decides what each step runs, first come first served.
type Scheduler struct {
	limits   bucketing.Limits
	policy   Policy
	pool     pool
	waiting  queue
	running  []*Sequence // in order of admission
	finished []*Sequence // by the latest step
	step     Step        // the latest, whose lists are reused
}

// New returns an idle scheduler.
func New(config Config) (*Scheduler, error) {
	limits := config.Limits
	err := limits.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size", "kv_blocks")
	if err != nil {
		return nil, err
	}
	if limits.KVBlocks < 2 {
		return nil, errors.New("kv_blocks must be at least 2: one block is set aside for padding")
	}
	policy := cmp.Or(config.Policy, Chunked)
	if policy != Chunked && policy != Greedy && policy != PrefillFirst {
		return nil, fmt.Errorf("unknown policy %q: want %s, %s or %s", policy, Chunked, Greedy, PrefillFirst)
	}
	return &Scheduler{
		limits:   limits,
		policy:   policy,
		pool:     newPool(limits.KVBlocks),
		running:  make([]*Sequence, 0, limits.MaxNumSeqs),
		finished: make([]*Sequence, 0, limits.MaxNumSeqs),
		step: Step{
			Decodes:   make([]*Sequence, 0, limits.MaxNumSeqs),
			Prefills:  make([]Chunk, 0, limits.MaxNumSeqs),
			Preempted: make([]*Sequence, 0, limits.MaxNumSeqs),
		},
	}, nil
}

// Longest returns the most tokens, prompt and output together, that a request can have.
//
// As in vLLM, that is max_model_len, unless the KV cache is too small for it. One block of the
// cache is set aside, and the last token of a request needs no room, since it is never computed.
// A limit that is unknown sets no bound.
func Longest(limits bucketing.Limits) int {
	longest := cmp.Or(limits.MaxModelLen, math.MaxInt)
	if limits.KVBlocks == 0 || limits.BlockSize == 0 {
		return longest
	}
	cacheTokens := (limits.KVBlocks - 1) * limits.BlockSize
	return min(longest, cacheTokens+1)
}

// ErrTooLong is wrapped by the error for a request that is longer than [Longest].
var ErrTooLong = errors.New("too long")

// Check says why limits rule out a sequence of prompt and output tokens, if they do.
func Check(limits bucketing.Limits, prompt, output int) error {
	if prompt < 1 || output < 1 {
		return fmt.Errorf("%d prompt and %d output tokens: want at least one of each", prompt, output)
	}
	longest := Longest(limits)
	if output <= longest-prompt { // not a sum, which a client's numbers could overflow
		return nil
	}
	limit := fmt.Sprintf("max_model_len %d", longest)
	if longest != limits.MaxModelLen {
		limit = fmt.Sprintf("the %d that the KV cache allows", longest)
	}
	return fmt.Errorf("%w: %d prompt and %d output tokens exceed %s", ErrTooLong, prompt, output, limit)
}

// Add puts seq at the back of the queue, unless [Check] rules it out.
func (s *Scheduler) Add(seq *Sequence) error {
	if err := Check(s.limits, seq.Prompt, seq.Output); err != nil {
		return err
	}
	seq.length = seq.Prompt
	seq.computed = 0
	if seq.Prefilled {
		if seq.Output == 1 {
			return errors.New("a prefilled sequence of one output token has nothing left to compute")
		}
		seq.length = seq.Prompt + 1
		seq.computed = seq.Prompt
	}
	// The block table gets its full size now, so that no step has to allocate.
	seq.blocks = slices.Grow(seq.blocks[:0], s.blocksFor(seq.Prompt+seq.Output))
	if len(seq.Hashes) > 0 {
		s.pool.enableCache()
	}
	s.waiting.pushBack(seq)
	return nil
}

// Remove ends seq early and frees its blocks: its client has left, or it sampled a stop token. It
// does nothing if seq has finished. Do not call it between Schedule and Complete.
func (s *Scheduler) Remove(seq *Sequence) {
	i := slices.Index(s.running, seq)
	if i < 0 {
		s.waiting.remove(seq)
		return
	}
	s.running = slices.Delete(s.running, i, i+1)
	s.release(seq)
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
// Output, whose blocks it has freed. The list is valid until the next call.
func (s *Scheduler) Complete() []*Sequence {
	s.finished = s.finished[:0]
	for _, seq := range s.step.Decodes {
		seq.computed++
		s.sample(seq)
	}
	for _, chunk := range s.step.Prefills {
		chunk.computed += chunk.Tokens
		if chunk.computed == chunk.length {
			s.sample(chunk.Sequence)
		}
	}
	if len(s.finished) > 0 {
		for _, seq := range s.finished {
			s.release(seq)
		}
		s.running = slices.DeleteFunc(s.running, (*Sequence).finished)
	}
	return s.finished
}

// sample adds the token that a step has yielded to seq.
func (s *Scheduler) sample(seq *Sequence) {
	seq.length++
	if seq.finished() {
		s.finished = append(s.finished, seq)
	}
}

// release frees the last block first, so that the cache forgets the end of a prefix before its start.
func (s *Scheduler) release(seq *Sequence) {
	for _, id := range slices.Backward(seq.blocks) {
		s.pool.release(id)
	}
	seq.blocks = seq.blocks[:0]
}

func (s *Scheduler) blocksFor(tokens int) int { return bucketing.CeilDiv(tokens, s.limits.BlockSize) }
