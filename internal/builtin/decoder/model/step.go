package model

import "github.com/bucketwarm/bucketwarm/bucketing"

// Sequence is one request's part in a step.
type Sequence struct {
	// Tokens are the new tokens: a chunk of the prompt, or the one token of a decode.
	Tokens []int32
	// Cached is how many tokens before them are already in the KV cache.
	Cached int
	// Blocks is the block table: the token at position p is cached in Blocks[p/BlockSize].
	// It has room for the new tokens, and may have more.
	Blocks []int32
}

// Len is the length of the sequence after the step.
func (s Sequence) Len() int { return s.Cached + len(s.Tokens) }

// Padding is the position of a row that holds no token.
const Padding = -1

// Step is a batch padded up to a bucket. Sequence i has the rows from i*Bucket.Query on.
type Step struct {
	Bucket    bucketing.Shape
	Sequences []Sequence

	Tokens, Positions []int32 // for each row
	Last              []int32 // for each of the bucket's sequences, the row of its last token
}

// NewStep pads sequences, which must fit bucket.
func NewStep(bucket bucketing.Shape, sequences []Sequence) *Step {
	rows := bucket.Batch * bucket.Query
	s := &Step{
		Bucket:    bucket,
		Sequences: sequences,
		Tokens:    make([]int32, rows),
		Positions: make([]int32, rows),
		Last:      make([]int32, bucket.Batch),
	}
	for i := range bucket.Batch {
		var sequence Sequence // an empty one is all padding
		if i < len(sequences) {
			sequence = sequences[i]
		}
		first := i * bucket.Query
		copy(s.Tokens[first:], sequence.Tokens)
		s.Last[i] = int32(first + max(len(sequence.Tokens)-1, 0))
		for j := range bucket.Query {
			s.Positions[first+j] = Padding
			if j < len(sequence.Tokens) {
				s.Positions[first+j] = int32(sequence.Cached + j)
			}
		}
	}
	return s
}
