package scheduler

// Schedule chooses the next step and gives its sequences their blocks. Unless the scheduler is
// idle, the step has work.
func (s *Scheduler) Schedule() *Step {
	step := &s.step
	*step = Step{Decodes: step.Decodes[:0], Prefills: step.Prefills[:0], Preempted: step.Preempted[:0]}
	if s.policy == PrefillFirst {
		// Only the newest sequence can be in the middle of its prompt.
		if last := len(s.running) - 1; last >= 0 && !s.running[last].decoding() {
			s.advance(last)
		}
		s.admit()
		if step.Tokens == 0 {
			s.advance(0)
		}
	} else if s.advance(0); len(step.Preempted) == 0 {
		s.admit()
	}
	step.UsedBlocks = s.limits.KVBlocks - 1 - s.pool.free
	return step
}

// budget is how many more tokens the step can take.
func (s *Scheduler) budget() int { return s.limits.MaxNumBatchedTokens - s.step.Tokens }

// advance schedules the running sequences from the given one on.
func (s *Scheduler) advance(from int) {
	for i := s.decodeInPlace(from); i < len(s.running) && s.budget() > 0; i = s.decodeInPlace(i + 1) {
		q := s.running[i]
		tokens := min(q.length-q.computed, s.budget())
		if end := q.computed + tokens; end > len(q.blocks)*s.limits.BlockSize {
			if !s.makeRoom(q, s.blocksFor(end)-len(q.blocks)) {
				return
			}
			s.grow(q, end)
		}
		if q.decoding() {
			s.decode(q)
		} else {
			s.prefill(q, tokens)
		}
	}
}

// decodeInPlace schedules the running sequences from the given one on, for as long as they decode
// and need no new block. It returns where it stopped. Nearly every token passes through here.
func (s *Scheduler) decodeInPlace(from int) int {
	batch, size, blocks := s.running[from:min(len(s.running), from+s.budget())], s.limits.BlockSize, 0
	for i, q := range batch {
		if !q.decoding() || q.length > len(q.blocks)*size {
			batch = batch[:i]
			break
		}
		blocks += len(q.blocks)
	}
	s.step.Decodes = append(s.step.Decodes, batch...)
	s.step.DecodeBlocks += blocks
	s.step.Tokens += len(batch)
	return from + len(batch)
}

// makeRoom preempts the newest sequences until blocks are free. It fails if that reaches q.
func (s *Scheduler) makeRoom(q *Sequence, blocks int) bool {
	for blocks > s.pool.free {
		last := len(s.running) - 1
		victim := s.running[last]
		s.running = s.running[:last]
		s.release(victim)
		victim.computed = 0
		s.waiting.pushFront(victim)
		s.step.Preempted = append(s.step.Preempted, victim)
		if victim == q {
			return false
		}
	}
	return true
}

// admit starts sequences from the front of the queue, until one does not fit.
func (s *Scheduler) admit() {
	for s.waiting.size > 0 && s.budget() > 0 && len(s.running) < s.limits.MaxNumSeqs {
		q := s.waiting.front
		hits, unheld := s.cachedPrefix(q)
		computed := q.computed + hits*s.limits.BlockSize
		tokens := min(q.length-computed, s.budget())
		if s.policy == PrefillFirst && computed+tokens < q.length && s.step.Tokens > 0 {
			return
		}
		wanted := q.length
		if s.policy == Greedy {
			wanted = computed + tokens
		}
		if s.blocksFor(wanted)-hits+unheld > s.pool.free {
			return
		}

		s.waiting.remove(q)
		s.running = append(s.running, q)
		for _, hash := range q.Hashes[:hits] {
			q.blocks = append(q.blocks, s.pool.share(hash))
		}
		s.step.CachedTokens += computed - q.computed
		q.computed = computed
		s.grow(q, computed+tokens)
		if !q.decoding() {
			s.prefill(q, tokens)
		} else if s.policy != PrefillFirst { // there it waits for the next step of decodes
			s.decode(q)
		}
	}
}

// cachedPrefix counts the leading blocks of q that are cached, and those of them that are on the
// free list. It leaves at least one token to compute, for its logits.
func (s *Scheduler) cachedPrefix(q *Sequence) (hits, unheld int) {
	if q.computed > 0 {
		return 0, 0
	}
	for _, hash := range q.Hashes[:min(len(q.Hashes), (q.length-1)/s.limits.BlockSize)] {
		id, ok := s.pool.cached[hash]
		if !ok {
			break
		}
		hits++
		if s.pool.blocks[id].holders == 0 {
			unheld++
		}
	}
	return hits, unheld
}

func (s *Scheduler) grow(q *Sequence, tokens int) {
	for len(q.blocks)*s.limits.BlockSize < tokens {
		q.blocks = append(q.blocks, s.pool.take())
	}
}

func (s *Scheduler) decode(q *Sequence) {
	s.step.Decodes = append(s.step.Decodes, q)
	s.step.DecodeBlocks += len(q.blocks)
	s.step.Tokens++
}

// prefill publishes the blocks that the chunk fills at once, as vLLM does, so that a later prompt
// of the same step can share them.
func (s *Scheduler) prefill(q *Sequence, tokens int) {
	s.step.Prefills = append(s.step.Prefills, Chunk{q, tokens})
	s.step.Tokens += tokens
	size := s.limits.BlockSize
	for i := q.computed / size; i < min(len(q.Hashes), (q.computed+tokens)/size); i++ {
		s.pool.publish(q.blocks[i], q.Hashes[i])
	}
}

// queue is a list threaded through its sequences.
type queue struct {
	front, back *Sequence
	size        int
}

func (l *queue) pushBack(q *Sequence) {
	if l.size == 0 {
		l.pushFront(q)
		return
	}
	q.next, l.back.next = nil, q
	l.back = q
	l.size++
}

func (l *queue) pushFront(q *Sequence) {
	if l.size == 0 {
		l.back = q
	}
	q.next, l.front = l.front, q
	l.size++
}

func (l *queue) remove(q *Sequence) {
	var before *Sequence
	for link := &l.front; *link != nil; before, link = *link, &(*link).next {
		if *link == q {
			*link, q.next = q.next, nil
			if l.back == q {
				l.back = before
			}
			l.size--
			return
		}
	}
}
