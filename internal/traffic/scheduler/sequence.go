package scheduler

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
	computed int // tokens that are in the KV cache
	blocks   []int32
	next     *Sequence // in the waiting queue
}

// Computed is how many tokens are in the KV cache. Until a step is completed, that is its context.
func (s *Sequence) Computed() int { return s.computed }

// Generated is how many tokens have been sampled.
func (s *Sequence) Generated() int { return s.length - s.Prompt }

// Blocks is the block table, with room for the tokens of the scheduled step.
func (s *Sequence) Blocks() []int32 { return s.blocks }

// decoding reports whether all that is left to compute is the token that was sampled last.
func (s *Sequence) decoding() bool { return s.computed+1 == s.length && s.computed >= s.Prompt }

func (s *Sequence) finished() bool { return s.length == s.Prompt+s.Output }

// Chunk is the piece of a prompt that one step computes. After a preemption, the prompt includes
// what had been generated.
type Chunk struct {
	*Sequence
	Tokens int
}

// Samples reports whether the chunk ends its prompt, and so yields a token. Ask before the step
// is completed.
func (c Chunk) Samples() bool { return c.computed+c.Tokens == c.length }

// queue is a list that is linked through its sequences, so that it never allocates.
type queue struct {
	front, back *Sequence
	size        int
}

func (q *queue) pushBack(seq *Sequence) {
	if q.size == 0 {
		q.pushFront(seq)
		return
	}
	seq.next = nil
	q.back.next = seq
	q.back = seq
	q.size++
}

func (q *queue) pushFront(seq *Sequence) {
	if q.size == 0 {
		q.back = seq
	}
	seq.next = q.front
	q.front = seq
	q.size++
}

// remove takes seq out of the queue, if it is there.
func (q *queue) remove(seq *Sequence) {
	var previous *Sequence
	for current := q.front; current != seq; current = current.next {
		if current == nil {
			return
		}
		previous = current
	}
	if previous == nil {
		q.front = seq.next
	} else {
		previous.next = seq.next
	}
	if q.back == seq {
		q.back = previous
	}
	seq.next = nil
	q.size--
}
