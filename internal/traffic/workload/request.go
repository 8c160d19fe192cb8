// Package workload makes the requests that are sent to a server or replayed in the simulator.
//
// A [Spec] describes a workload: a trace to read, or none for a synthetic one, and how to reshape
// its lengths and arrivals. A [Workload] streams the requests of a Spec. Whatever is drawn at random
// follows from the Spec's seed, so the same Spec always gives the same requests.
package workload

import (
	"math/rand/v2"
	"time"
)

// Request is one call to a model. Workloads yield them in order of arrival.
type Request struct {
	ID      int           // its position in the workload
	Arrival time.Duration // since the start
	Input   int           // prompt tokens; an estimate if there is Text
	Output  int           // tokens to generate for each sample

	// Samples is the number of continuations, or the width of the search if Beam. Zero means one.
	Samples int
	Beam    bool

	// Prefix names each run of PrefixTokens tokens of the prompt. Two prompts are equal for as
	// long as their names are, and no further.
	Prefix       []uint64
	PrefixTokens int
	// Text is the prompt itself, if the workload has it.
	Text string
}

// Sequences is how many sequences the request decodes.
func (r Request) Sequences() int { return max(1, r.Samples) }

// Token ids run from 100 to 227: every vocabulary has them, and its special tokens lie elsewhere.
const (
	firstToken = 100
	tokenBits  = 7
)

// Tokens returns a prompt of exactly r.Input random token ids. It starts like another request's
// only as far as their Prefix says, or by chance for a token or two.
func (r Request) Tokens(seed uint64) []int {
	tokens := make([]int, 0, r.Input)
	fill := func(random *rand.PCG, end int) {
		for len(tokens) < min(end, r.Input) {
			tokens = append(tokens, firstToken+int(random.Uint64()>>(64-tokenBits)))
		}
	}
	for i, name := range r.Prefix {
		fill(rand.NewPCG(seed, name), (i+1)*r.PrefixTokens)
	}
	fill(rand.NewPCG(^seed, uint64(r.ID)), r.Input)
	return tokens
}
