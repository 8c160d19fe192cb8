//go:build cgo

package xla

import (
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// feed is what a graph is told about a step: flat lists of integers, whose lengths depend on the
// bucket alone. A T is such a list, or the graph's parameter for it.
type feed[T any] struct {
	tokens, positions, last T // as in [model.Step]
	// slots has the block and the offset where each row is cached. For padding the block is past
	// the end of the cache, and XLA drops the write.
	slots T
	// blocks are read from the cache: each sequence's context in prefill, all of them in decode.
	blocks T

	// keyPositions, in prefill, has the position of each context token and then of each row, for
	// each sequence. Padding comes after every query.
	keyPositions T
	// owners and filled, in decode, have the sequence of each block and the tokens that it holds.
	owners, filled T
}

// fields lists the parts that bucket uses, in the order of the graph's parameters.
func (f *feed[T]) fields(bucket bucketing.Shape) []*T {
	fields := []*T{&f.tokens, &f.positions, &f.last, &f.slots}
	switch {
	case bucket.Phase == bucketing.Decode:
		return append(fields, &f.blocks, &f.owners, &f.filled)
	case bucket.Blocks > 0:
		return append(fields, &f.blocks, &f.keyPositions)
	}
	return append(fields, &f.keyPositions)
}

func newFeed(step *model.Step, limits bucketing.Limits) *feed[[]int32] {
	f := &feed[[]int32]{tokens: step.Tokens, positions: step.Positions, last: step.Last, slots: slotsOf(step, limits)}
	if step.Bucket.Phase == bucketing.Decode {
		f.blocks, f.owners, f.filled = decodeBlocks(step, limits.BlockSize)
	} else {
		f.blocks, f.keyPositions = promptContext(step, limits.BlockSize)
	}
	return f
}

func slotsOf(step *model.Step, limits bucketing.Limits) []int32 {
	slots := make([]int32, 0, 2*len(step.Positions))
	for row, position := range step.Positions {
		if position == model.Padding {
			slots = append(slots, int32(limits.KVBlocks), 0)
			continue
		}
		sequence := step.Sequences[row/step.Bucket.Query]
		block := sequence.Blocks[int(position)/limits.BlockSize]
		slots = append(slots, block, position%int32(limits.BlockSize))
	}
	return slots
}

// decodeBlocks lists the blocks of all sequences, one after another. Those left over hold no token.
func decodeBlocks(step *model.Step, blockSize int) (blocks, owners, filled []int32) {
	blocks = make([]int32, step.Bucket.Blocks)
	owners = make([]int32, step.Bucket.Blocks)
	filled = make([]int32, step.Bucket.Blocks)
	next := 0
	for owner, sequence := range step.Sequences {
		for i := range bucketing.CeilDiv(sequence.Len(), blockSize) {
			blocks[next] = sequence.Blocks[i]
			owners[next] = int32(owner)
			filled[next] = int32(min(sequence.Len()-i*blockSize, blockSize))
			next++
		}
	}
	return blocks, owners, filled
}

// promptContext gives each sequence the bucket's number of blocks, and the positions of all its keys.
func promptContext(step *model.Step, blockSize int) (blocks, keyPositions []int32) {
	bucket := step.Bucket
	contextTokens := bucket.Blocks * blockSize
	keysPerSequence := contextTokens + bucket.Query
	blocks = make([]int32, bucket.Batch*bucket.Blocks)
	keyPositions = slices.Repeat([]int32{math.MaxInt32}, bucket.Batch*keysPerSequence)
	for i, sequence := range step.Sequences {
		copy(blocks[i*bucket.Blocks:], sequence.Blocks[:bucketing.CeilDiv(sequence.Cached, blockSize)])
		keys := keyPositions[i*keysPerSequence:]
		for position := range sequence.Cached {
			keys[position] = int32(position)
		}
		copy(keys[contextTokens:], step.Positions[i*bucket.Query:][:len(sequence.Tokens)])
	}
	return blocks, keyPositions
}
