// Package tune finds the max_num_seqs at which an engine serves the most sequences at once. More
// sequences need more working memory, which leaves fewer KV blocks to hold them.
//
// Only the engine knows how many blocks are left, so [Run] starts it several times, with values that
// a search chooses. Each such start is a [Probe], and is kept so that the same command resumes.
package tune

import (
	"cmp"
	"context"
	"math"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Outcome is how a probe ended.
type Outcome string

// The outcomes.
const (
	Started     Outcome = "started" // the engine logged its KV size
	OutOfMemory Outcome = "out of memory"
	Crashed     Outcome = "crashed"
	Hung        Outcome = "hung"
)

// Probe is one start of the engine.
type Probe struct {
	MaxNumSeqs int     `json:"max_num_seqs"`
	Outcome    Outcome `json:"outcome"`
	KVBlocks   int     `json:"kv_blocks,omitzero"`
	BlockSize  int     `json:"block_size,omitzero"`
	// StepTokens is max_num_batched_tokens, if it is known and bounds the sequences of a step.
	StepTokens int     `json:"max_num_batched_tokens,omitzero"`
	Seconds    float64 `json:"seconds"`
	Cached     bool    `json:"cached,omitzero"`
	// Detail is how a failed engine ended, and its last output. That can hold secrets, so it is
	// never stored.
	Detail string `json:"-"`
}

// prober starts the engine once. An error ends the search; an engine that fails is not one.
type prober func(ctx context.Context, maxNumSeqs int) (Probe, error)

// Goal is what to search for.
type Goal struct {
	// TokensPerSeq is what every sequence must have room for. Zero means one block.
	TokensPerSeq int
	// Max is the largest value to try. Zero means [bucketing.MaxBatch].
	Max int
}

// Result is the answer, and the probes that led to it.
type Result struct {
	// MaxNumSeqs is 0 if there is no room for even one sequence.
	MaxNumSeqs int `json:"max_num_seqs"`
	KVBlocks   int `json:"kv_blocks"`
	BlockSize  int `json:"block_size"`
	// LimitedBy is what stops one more sequence: "KV blocks", "max", "max_num_batched_tokens",
	// or the outcome of its probe.
	LimitedBy string  `json:"limited_by"`
	Probes    int     `json:"probes"`
	History   []Probe `json:"history"`
}

// firstProbeError means that the engine does not start even with one sequence, so that the fault
// is in the command or the machine and no search can help.
type firstProbeError struct{ probe Probe }

func (e *firstProbeError) Error() string {
	advice := map[Outcome]string{
		OutOfMemory: "the engine runs out of memory even with max_num_seqs 1: give it more memory or a shorter context",
		Crashed: "the engine ends before it logs its KV size, even with max_num_seqs 1: " +
			"check that the command runs by itself",
		Hung: "the engine logs no KV size in time, even with max_num_seqs 1: " +
			"check which engine it is and that it logs at INFO, or allow more time",
	}
	return advice[e.probe.Outcome] + "\n" + e.probe.Detail
}

// search looks for the largest max_num_seqs for which the cache holds that many sequences. If
// blocks never rise with max_num_seqs, that maximises the smaller of the two.
type search struct {
	goal Goal
	// fixedCache means that the cache is the same for any max_num_seqs, so one probe tells all.
	// Otherwise the answer is always a value that was probed.
	fixedCache bool

	probes []Probe
	widths []int // of the bracket after each probe
}

// run takes at most four probes if blocks fall in a straight line.
func (s *search) run(ctx context.Context, probe prober) (Result, error) {
	s.goal.Max = cmp.Or(s.goal.Max, bucketing.MaxBatch)
	for next := 1; next > 0; next = s.next() {
		p, err := probe(ctx, next)
		if err != nil {
			return Result{}, err
		}
		if next == 1 && p.Outcome != Started {
			return Result{}, &firstProbeError{p}
		}
		s.probes = append(s.probes, p)
		if s.fixedCache {
			return s.result(s.bracket().high), nil
		}
	}
	return s.result(s.bracket().best.MaxNumSeqs), nil
}

func (s *search) result(answer int) Result {
	b := s.bracket()
	shown := cmp.Or(b.best, s.probes[0])
	result := Result{
		KVBlocks:  shown.KVBlocks,
		BlockSize: shown.BlockSize,
		LimitedBy: "KV blocks",
		Probes:    len(s.probes),
		History:   s.probes,
	}
	if b.best.Outcome == Started {
		result.MaxNumSeqs = answer
	}
	switch {
	case b.failure.Outcome != "":
		result.LimitedBy = string(b.failure.Outcome)
	case result.MaxNumSeqs == s.goal.Max:
		result.LimitedBy = "max"
	case b.best.StepTokens > 0 && result.MaxNumSeqs >= b.best.StepTokens:
		result.LimitedBy = "max_num_batched_tokens"
	}
	return result
}

// room is how many sequences the cache of a started engine holds.
func (s *search) room(p Probe) float64 {
	if s.goal.TokensPerSeq == 0 {
		return float64(p.KVBlocks)
	}
	return float64(p.KVBlocks) / float64(bucketing.CeilDiv(s.goal.TokensPerSeq, max(1, p.BlockSize)))
}

// bracket is what the probes prove: that the answer is from low to high.
type bracket struct {
	best      Probe // the largest that has room for its sequences
	low, high int
	failure   Probe // the failure at high+1, if nothing else rules that value out
}

func (s *search) bracket() bracket {
	b := bracket{high: s.goal.Max}
	for _, p := range s.probes {
		hasRoom := p.Outcome == Started && int(s.room(p)) >= p.MaxNumSeqs
		if hasRoom && p.MaxNumSeqs > b.best.MaxNumSeqs {
			b.best = p
		}
	}
	b.low = b.best.MaxNumSeqs
	if b.low > 0 {
		b.high = min(b.high, int(s.room(b.best))) // more sequences leave no more room
	}
	if b.best.StepTokens > 0 {
		b.high = min(b.high, max(b.low, b.best.StepTokens)) // each takes a token of every step
	}

	// A larger value that started had too little room, and fewer sequences leave no less than it had.
	for _, p := range s.probes {
		if p.Outcome == Started && p.MaxNumSeqs > b.best.MaxNumSeqs {
			b.high = min(b.high, p.MaxNumSeqs-1)
			b.low = max(b.low, int(s.room(p)))
		}
	}
	for _, p := range s.probes {
		if p.Outcome != Started && p.MaxNumSeqs > b.best.MaxNumSeqs && p.MaxNumSeqs <= b.high {
			b.high = p.MaxNumSeqs - 1
			b.failure = p
		}
	}
	b.low = min(b.low, b.high)
	return b
}

// next is the value to probe next, or 0 if the search is over.
func (s *search) next() int {
	b := s.bracket()
	s.widths = append(s.widths, b.high-b.low)
	if b.best.MaxNumSeqs == b.high {
		// A crash or hang may be bad luck, so one that decides the answer has to happen twice.
		mayBeChance := b.failure.Outcome == Crashed || b.failure.Outcome == Hung
		if mayBeChance && s.tries(b.high+1) < 2 {
			return b.high + 1
		}
		return 0
	}

	low := max(b.low, b.best.MaxNumSeqs+1)
	guess := s.interpolate(b)
	pastFailure := b.failure.Outcome != "" && guess > b.high+1
	if s.stalled() || pastFailure {
		return int(math.Sqrt(float64(low) * float64(b.high))) // bisect the order of magnitude
	}
	return min(max(guess, low), b.high)
}

// stalled reports whether the last two probes failed to halve the bracket. The first four are
// spared: two set the line and two close in on it, and each of them may narrow the bracket little.
func (s *search) stalled() bool {
	count := len(s.widths)
	return count > 4 && 2*s.widths[count-1] > s.widths[count-3]
}

// tries is how often a value has been probed.
func (s *search) tries(maxNumSeqs int) int {
	count := 0
	for _, p := range s.probes {
		if p.MaxNumSeqs == maxNumSeqs {
			count++
		}
	}
	return count
}

// interpolate finds where room equals max_num_seqs on a line through the best probe and another:
// the nearest above it that started, or else the first. Rounding to the nearest makes the next probe
// one of the two that prove the answer, even if the line is nearly half a sequence off.
func (s *search) interpolate(b bracket) int {
	first := s.probes[0]
	other := first
	for _, p := range s.probes {
		isAbove := p.Outcome == Started && p.MaxNumSeqs > b.best.MaxNumSeqs
		if isAbove && (other == first || p.MaxNumSeqs < other.MaxNumSeqs) {
			other = p
		}
	}
	if other == b.best {
		return other.MaxNumSeqs + 1 // the one value that gives a slope and cannot overshoot
	}
	at := float64(b.best.MaxNumSeqs)
	slope := min(0, (s.room(other)-s.room(b.best))/(float64(other.MaxNumSeqs)-at))
	return int(math.Round(at + (s.room(b.best)-at)/(1-slope)))
}
