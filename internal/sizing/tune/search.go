// Package tune finds the max_num_seqs at which an engine serves the most sequences at once. More
// sequences need more working memory, which leaves fewer KV blocks to hold them.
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

// Prober starts the engine once. An error ends the search; an engine that fails is not one.
type Prober func(ctx context.Context, maxNumSeqs int) (Probe, error)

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

// FirstProbeError means that the engine does not start even with one sequence, so that the fault
// is in the command or the machine and no search can help.
type FirstProbeError struct{ Probe Probe }

func (e *FirstProbeError) Error() string {
	advice := map[Outcome]string{
		OutOfMemory: "the engine runs out of memory even with max_num_seqs 1: give it more memory or a shorter context",
		Crashed:     "the engine ends before it logs its KV size, even with max_num_seqs 1: check that the command runs by itself",
		Hung:        "the engine logs no KV size in time, even with max_num_seqs 1: check which engine it is and that it logs at INFO, or allow more time",
	}
	return advice[e.Probe.Outcome] + "\n" + e.Probe.Detail
}

// Search returns the largest max_num_seqs for which the cache holds that many sequences. If blocks
// never rise with max_num_seqs, that maximises the smaller of the two. The answer is always a value
// that was probed. It takes at most four probes if blocks fall in a straight line.
func Search(ctx context.Context, probe Prober, goal Goal) (Result, error) {
	s := search{goal: goal}
	s.goal.Max = cmp.Or(goal.Max, bucketing.MaxBatch)
	for next := 1; next > 0; next = s.next() {
		p, err := probe(ctx, next)
		switch {
		case err != nil:
			return Result{}, err
		case next == 1 && p.Outcome != Started:
			return Result{}, &FirstProbeError{p}
		}
		s.probes = append(s.probes, p)
	}
	b := s.bracket()
	result := Result{MaxNumSeqs: b.best.MaxNumSeqs, LimitedBy: "KV blocks", Probes: len(s.probes), History: s.probes}
	shown := cmp.Or(b.best, s.probes[0])
	result.KVBlocks, result.BlockSize = shown.KVBlocks, shown.BlockSize
	if b.failure.Outcome != "" {
		result.LimitedBy = string(b.failure.Outcome)
	} else if result.MaxNumSeqs == s.goal.Max {
		result.LimitedBy = "max"
	} else if b.best.StepTokens > 0 && result.MaxNumSeqs >= b.best.StepTokens {
		result.LimitedBy = "max_num_batched_tokens"
	}
	return result, nil
}

type search struct {
	goal   Goal
	probes []Probe
	widths []int // of the bracket after each probe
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
		if p.Outcome == Started && int(s.room(p)) >= p.MaxNumSeqs && p.MaxNumSeqs > b.best.MaxNumSeqs {
			b.best = p
		}
	}
	b.low = b.best.MaxNumSeqs
	if b.low > 0 {
		// More sequences leave no more room, and each takes a token of every step.
		b.high = min(b.high, int(s.room(b.best)), max(b.low, cmp.Or(b.best.StepTokens, b.high)))
	}
	for _, p := range s.probes {
		if p.Outcome == Started && p.MaxNumSeqs > b.best.MaxNumSeqs {
			b.high = min(b.high, p.MaxNumSeqs-1)
			b.low = max(b.low, int(s.room(p))) // and fewer leave no less
		}
	}
	for _, p := range s.probes {
		if p.Outcome != Started && p.MaxNumSeqs > b.best.MaxNumSeqs && p.MaxNumSeqs <= b.high {
			b.high, b.failure = p.MaxNumSeqs-1, p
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
		if (b.failure.Outcome == Crashed || b.failure.Outcome == Hung) && s.tries(b.high+1) < 2 {
			return b.high + 1
		}
		return 0
	}
	low, n := max(b.low, b.best.MaxNumSeqs+1), len(s.widths)
	guess := s.interpolate(b)
	// Two probes to set the line and two to close in on it may each narrow the bracket little.
	stalled := n > 4 && 2*s.widths[n-1] > s.widths[n-3]
	if stalled || guess > b.high+1 && b.failure.Outcome != "" {
		return int(math.Sqrt(float64(low) * float64(b.high)))
	}
	return min(max(guess, low), b.high)
}

func (s *search) tries(maxNumSeqs int) (n int) {
	for _, p := range s.probes {
		if p.MaxNumSeqs == maxNumSeqs {
			n++
		}
	}
	return n
}

// interpolate finds where room equals max_num_seqs on the line through the two probes on either
// side of that, or else through the best and the first. Rounding to the nearest makes the next
// probe one of the two that prove the answer, even if the line is nearly half a sequence off.
func (s *search) interpolate(b bracket) int {
	other := s.probes[0]
	for _, p := range s.probes {
		if p.Outcome == Started && p.MaxNumSeqs > b.best.MaxNumSeqs && (other == s.probes[0] || p.MaxNumSeqs < other.MaxNumSeqs) {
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
