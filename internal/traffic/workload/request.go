// Package workload makes the requests that are sent to a server or replayed in the simulator: it
// reads traces, and draws lengths, arrivals and prompts from a seed.
package workload

import "time"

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
