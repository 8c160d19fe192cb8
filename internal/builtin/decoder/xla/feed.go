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
	bucket, blockSize := step.Bucket, limits.BlockSize
	f := &feed[[]int32]{tokens: step.Tokens, positions: step.Positions, last: step.Last}
	f.slots = make([]int32, 2*len(step.Positions))
	for row, position := range step.Positions {
		f.slots[2*row] = int32(limits.KVBlocks)
		if position != model.Padding {
			f.slots[2*row] = step.Sequences[row/bucket.Query].Blocks[int(position)/blockSize]
			f.slots[2*row+1] = position % int32(blockSize)
		}
	}

	if bucket.Phase == bucketing.Decode {
		f.blocks, f.owners, f.filled = make([]int32, bucket.Blocks), make([]int32, bucket.Blocks), make([]int32, bucket.Blocks)
		next := 0
		for owner, sequence := range step.Sequences {
			for i, block := range sequence.Blocks[:bucketing.CeilDiv(sequence.Len(), blockSize)] {
				f.blocks[next], f.owners[next], f.filled[next] = block, int32(owner), int32(min(sequence.Len()-i*blockSize, blockSize))
				next++
			}
		}
		return f
	}

	context := bucket.Blocks * blockSize
	f.blocks = make([]int32, bucket.Batch*bucket.Blocks)
	f.keyPositions = slices.Repeat([]int32{math.MaxInt32}, bucket.Batch*(context+bucket.Query))
	for i, sequence := range step.Sequences {
		copy(f.blocks[i*bucket.Blocks:], sequence.Blocks[:bucketing.CeilDiv(sequence.Cached, blockSize)])
		keys := f.keyPositions[i*(context+bucket.Query):]
		for position := range sequence.Cached {
			keys[position] = int32(position)
		}
		copy(keys[context:], step.Positions[i*bucket.Query:][:len(sequence.Tokens)])
	}
	return f
}
