package scheduler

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

// Schedule chooses the next step and gives its sequences their blocks. Unless the scheduler is
// idle, the step has work.
func (s *Scheduler) Schedule() *Step {
	step := &s.step
	*step = Step{Decodes: step.Decodes[:0], Prefills: step.Prefills[:0], Preempted: step.Preempted[:0]}
	if s.policy == PrefillFirst {
		s.schedulePromptsFirst()
	} else {
		s.scheduleRunningFirst()
	}
	step.UsedBlocks = s.limits.KVBlocks - 1 - s.pool.free
	return step
}

func (s *Scheduler) scheduleRunningFirst() {
	s.advance(0)
	// A step that had to preempt has no room for more.
	if len(s.step.Preempted) == 0 {
		s.admit()
	}
}

func (s *Scheduler) schedulePromptsFirst() {
	// Only the newest sequence can be in the middle of its prompt.
	newest := len(s.running) - 1
	if newest >= 0 && !s.running[newest].decoding() {
		s.advance(newest)
	}
	s.admit()
	if s.step.Tokens == 0 {
		s.advance(0)
	}
}

// budget is how many more tokens the step can take.
func (s *Scheduler) budget() int { return s.limits.MaxNumBatchedTokens - s.step.Tokens }

// advance schedules the running sequences, from the one at index first on.
func (s *Scheduler) advance(first int) {
	for i := s.decodeInPlace(first); i < len(s.running) && s.budget() > 0; i = s.decodeInPlace(i + 1) {
		seq := s.running[i]
		tokens := min(seq.length-seq.computed, s.budget())
		end := seq.computed + tokens
		if end > len(seq.blocks)*s.limits.BlockSize {
			survived := s.makeRoom(seq, s.blocksFor(end)-len(seq.blocks))
			if !survived {
				return
			}
			s.grow(seq, end)
		}
		if seq.decoding() {
			s.decode(seq)
		} else {
			s.prefill(seq, tokens)
		}
	}
}

// decodeInPlace is the fast path of advance, which nearly every token takes. It schedules running
// sequences for as long as they decode and need no new block, and returns the index where it stopped.
func (s *Scheduler) decodeInPlace(first int) int {
	batch := s.running[first:min(len(s.running), first+s.budget())]
	blockSize := s.limits.BlockSize
	blocks := 0
	for i, seq := range batch {
		if !seq.decoding() || seq.length > len(seq.blocks)*blockSize {
			batch = batch[:i]
			break
		}
		blocks += len(seq.blocks)
	}
	s.step.Decodes = append(s.step.Decodes, batch...)
	s.step.DecodeBlocks += blocks
	s.step.Tokens += len(batch)
	return first + len(batch)
}

// makeRoom preempts the newest sequences until that many blocks are free for seq. It returns false
// if it had to preempt seq itself.
func (s *Scheduler) makeRoom(seq *Sequence, blocks int) bool {
	for blocks > s.pool.free {
		newest := len(s.running) - 1
		victim := s.running[newest]
		s.running = s.running[:newest]
		s.release(victim)
		victim.computed = 0
		s.waiting.pushFront(victim)
		s.step.Preempted = append(s.step.Preempted, victim)
		if victim == seq {
			return false
		}
	}
	return true
}

// admit starts sequences from the front of the queue, until one does not fit.
func (s *Scheduler) admit() {
	for s.waiting.size > 0 && s.budget() > 0 && len(s.running) < s.limits.MaxNumSeqs {
		seq := s.waiting.front
		hits, freeHits := s.cachedPrefix(seq)
		computed := seq.computed + hits*s.limits.BlockSize
		tokens := min(seq.length-computed, s.budget())
		if s.policy == PrefillFirst && computed+tokens < seq.length && s.step.Tokens > 0 {
			return // the prompt waits for a step of its own, where it may fit whole
		}
		mustFit := seq.length
		if s.policy == Greedy {
			mustFit = computed + tokens
		}
		if s.blocksFor(mustFit)-hits+freeHits > s.pool.free {
			return
		}

		s.waiting.remove(seq)
		s.running = append(s.running, seq)
		for _, hash := range seq.Hashes[:hits] {
			seq.blocks = append(seq.blocks, s.pool.share(hash))
		}
		s.step.CachedTokens += computed - seq.computed
		seq.computed = computed
		s.grow(seq, computed+tokens)
		switch {
		case !seq.decoding():
			s.prefill(seq, tokens)
		case s.policy != PrefillFirst: // under that policy it waits for the next step of decodes
			s.decode(seq)
		}
	}
}

// cachedPrefix counts the leading blocks of seq that are cached, and those of them that nobody
// holds, which therefore count as free. It leaves at least one token to compute, for its logits.
func (s *Scheduler) cachedPrefix(seq *Sequence) (hits, freeHits int) {
	if seq.computed > 0 {
		return 0, 0
	}
	usable := min(len(seq.Hashes), (seq.length-1)/s.limits.BlockSize)
	for _, hash := range seq.Hashes[:usable] {
		id, ok := s.pool.cached[hash]
		if !ok {
			break
		}
		hits++
		if s.pool.blocks[id].holders == 0 {
			freeHits++
		}
	}
	return hits, freeHits
}

// grow gives seq blocks until it has room for that many tokens. They must be free.
func (s *Scheduler) grow(seq *Sequence, tokens int) {
	for len(seq.blocks)*s.limits.BlockSize < tokens {
		seq.blocks = append(seq.blocks, s.pool.take())
	}
}

func (s *Scheduler) decode(seq *Sequence) {
	s.step.Decodes = append(s.step.Decodes, seq)
	s.step.DecodeBlocks += len(seq.blocks)
	s.step.Tokens++
}

// prefill adds a chunk to the step. As vLLM does, it publishes at once the blocks that the chunk
// will fill, so that a later prompt of the same step can share them.
func (s *Scheduler) prefill(seq *Sequence, tokens int) {
	s.step.Prefills = append(s.step.Prefills, Chunk{seq, tokens})
	s.step.Tokens += tokens
	first := seq.computed / s.limits.BlockSize
	end := min(len(seq.Hashes), (seq.computed+tokens)/s.limits.BlockSize)
	for i := first; i < end; i++ {
		s.pool.publish(seq.blocks[i], seq.Hashes[i])
	}
}
