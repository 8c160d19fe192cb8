package scheduler

import "github.com/bucketwarm/bucketwarm/bucketing"

// Pass is one forward pass of a step. On an engine that does not count blocks, it can have both
// kinds of work.
type Pass struct {
	Shape    bucketing.Shape // unpadded
	Decodes  []*Sequence
	Prefills []Chunk
}

// Splitter cuts steps into the forward passes that an engine runs for them.
type Splitter struct {
	limits       bucketing.Limits
	countsBlocks bool
	// longestQuery gives, for each number of prompts that may share a pass, how long they may be.
	longestQuery map[int]int
	passes       []Pass
}

// NewSplitter returns the splitter for the engine of rules.
func NewSplitter(rules bucketing.Rules) *Splitter {
	s := &Splitter{
		limits:       rules.Limits(),
		countsBlocks: bucketing.CountsBlocks(rules),
		longestQuery: map[int]int{},
		passes:       make([]Pass, 0, rules.Limits().MaxNumSeqs),
	}
	for _, region := range rules.Admissible() {
		largest := region.Largest()
		if largest.Phase == bucketing.Prefill && largest.Batch > 1 {
			s.longestQuery[largest.Batch] = largest.Query
		}
	}
	return s
}

// Split lists the passes of a step that is not yet completed, in the order to run them. The list
// is valid until the next call.
//
// An engine that counts blocks runs the decodes in one pass and each chunk in its own, except that
// neighbouring chunks without context share a pass while its shape is admissible. Any other engine
// runs the whole step as one pass.
func (s *Splitter) Split(step *Step) []Pass {
	s.passes = s.passes[:0]
	if !s.countsBlocks && len(step.Prefills) > 0 {
		shape := bucketing.SizeBucket(bucketing.Prefill, step.Tokens)
		s.passes = append(s.passes, Pass{Shape: shape, Decodes: step.Decodes, Prefills: step.Prefills})
		return s.passes
	}
	if len(step.Decodes) > 0 {
		s.passes = append(s.passes, Pass{Shape: s.decodeShape(step), Decodes: step.Decodes})
	}
	for chunks := step.Prefills; len(chunks) > 0; {
		shape := s.prefillShape(chunks)
		s.passes = append(s.passes, Pass{Shape: shape, Prefills: chunks[:shape.Batch]})
		chunks = chunks[shape.Batch:]
	}
	return s.passes
}

func (s *Splitter) decodeShape(step *Step) bucketing.Shape {
	batch := len(step.Decodes)
	switch {
	case !s.countsBlocks:
		return bucketing.DecodeShape(batch, 0)
	case s.limits.ContiguousPA:
		// The engine sees the highest block id plus one. This takes the cache to be defragmented.
		return bucketing.DecodeShape(batch, step.UsedBlocks+1)
	}
	return bucketing.DecodeShape(batch, step.DecodeBlocks)
}

// prefillShape returns the shape of the pass that runs the first of chunks, and as many of the
// following ones as can share it.
func (s *Splitter) prefillShape(chunks []Chunk) bucketing.Shape {
	first := chunks[0]
	shape := bucketing.PrefillShape(1, first.Tokens, bucketing.CeilDiv(first.computed, s.limits.BlockSize))
	if shape.Blocks > 0 {
		return shape
	}
	for _, next := range chunks[1:] {
		query := max(shape.Query, next.Tokens)
		if next.computed > 0 || query > s.longestQuery[shape.Batch+1] {
			break
		}
		shape = bucketing.PrefillShape(shape.Batch+1, query, 0)
	}
	return shape
}
