package decoder

import (
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// Sequence is one request's part in a step: its new Tokens, how many are Cached before them, and
// its table of Blocks, which has room for both.
type Sequence = model.Sequence

// Batch is the input of a step. The empty batch is all padding, and leaves the cache as it is.
// A step keeps no reference to its batch.
type Batch []Sequence

// Logits has, for each sequence of a batch, the scores of the token that follows it. They belong
// to the caller.
type Logits [][]float32

// Shape is what the batch needs of a bucket. The phase is the caller's to say, since a prefill
// chunk can be one token long.
func (b Batch) Shape(phase bucketing.Phase, blockSize int) bucketing.Shape {
	shape := bucketing.Shape{Phase: phase, Batch: len(b)}
	for _, sequence := range b {
		shape.Query = max(shape.Query, len(sequence.Tokens))
		if phase == bucketing.Decode {
			shape.Blocks += bucketing.CeilDiv(sequence.Len(), blockSize)
		} else {
			shape.Blocks = max(shape.Blocks, bucketing.CeilDiv(sequence.Cached, blockSize))
		}
	}
	return shape
}

// validate refuses what would make a backend read or write out of bounds.
func (b Batch) validate(bucket bucketing.Shape, limits bucketing.Limits, vocab int) error {
	for i, s := range b {
		blocks := bucketing.CeilDiv(s.Len(), limits.BlockSize)
		switch {
		case len(s.Tokens) == 0 || s.Cached < 0 || s.Len() > limits.MaxModelLen:
			return fmt.Errorf("sequence %d has %d new tokens after %d cached: want some, and at most %d in all",
				i, len(s.Tokens), s.Cached, limits.MaxModelLen)
		case len(s.Blocks) < blocks:
			return fmt.Errorf("sequence %d has %d blocks, and its %d tokens need %d", i, len(s.Blocks), s.Len(), blocks)
		case !allBelow(limits.KVBlocks, s.Blocks[:blocks]):
			return fmt.Errorf("sequence %d has a block outside the cache of %d", i, limits.KVBlocks)
		case !allBelow(vocab, s.Tokens):
			return fmt.Errorf("sequence %d has a token outside the vocabulary of %d", i, vocab)
		}
	}
	shape := b.Shape(bucket.Phase, limits.BlockSize)
	if !shape.Fits(bucket) {
		return fmt.Errorf("a batch of %d with up to %d new tokens and %d blocks does not fit bucket %v",
			shape.Batch, shape.Query, shape.Blocks, bucket)
	}
	return nil
}

// allBelow reports whether every id is an index into a list of count things.
func allBelow(count int, ids []int32) bool {
	return !slices.ContainsFunc(ids, func(id int32) bool { return id < 0 || int(id) >= count })
}

// Fill returns the largest batch that fits bucket under limits, as a load for timing. Its
// sequences share blocks when the cache is too small for them, so their logits mean nothing.
func Fill(bucket bucketing.Shape, limits bucketing.Limits) Batch {
	sequences := bucket.Batch
	if bucket.Phase == bucketing.Decode {
		sequences = min(sequences, bucket.Blocks) // each needs a block
	}
	batch := make(Batch, sequences)
	nextBlock := 0
	for i := range batch {
		s := &batch[i]
		s.Tokens = make([]int32, min(bucket.Query, limits.MaxModelLen))
		s.Cached = bucket.Blocks * limits.BlockSize
		if bucket.Phase == bucketing.Decode {
			// The sequences divide the blocks evenly, and each one's new token fills its last block.
			ownBlocks := (bucket.Blocks + i) / sequences
			s.Cached = ownBlocks*limits.BlockSize - 1
		}
		s.Cached = min(s.Cached, limits.MaxModelLen-len(s.Tokens))
		for range bucketing.CeilDiv(s.Len(), limits.BlockSize) {
			s.Blocks = append(s.Blocks, int32(nextBlock%limits.KVBlocks))
			nextBlock++
		}
	}
	return batch
}
