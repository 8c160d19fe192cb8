package scheduler

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

// Pass is one forward pass of a step. On a CUDA engine it can have both kinds of work.
type Pass struct {
	Shape    bucketing.Shape // unpadded
	Decodes  []*Sequence
	Prefills []Chunk
}

// Splitter cuts steps into the forward passes that an engine runs for them.
type Splitter struct {
	limits  bucketing.Limits
	onePass bool
	longest map[int]int // the longest prompts that merge, by how many they are
	passes  []Pass
}

// OnePass reports whether the named engine runs the prompts and decodes of a step in one pass.
func OnePass(engine string) bool { return engine == vllm.Name || engine == sglang.Name }

// NewSplitter returns the splitter for the engine of rules.
func NewSplitter(rules bucketing.Rules) *Splitter {
	s := &Splitter{
		limits:  rules.Limits(),
		onePass: OnePass(rules.Engine()),
		longest: map[int]int{},
		passes:  make([]Pass, 0, rules.Limits().MaxNumSeqs),
	}
	for _, region := range rules.Admissible() {
		if shape := region.Largest(); shape.Phase == bucketing.Prefill && shape.Batch > 1 {
			s.longest[shape.Batch] = shape.Query
		}
	}
	return s
}

// Split lists the passes of a step that is not yet completed, in the order to run them. The list
// is valid until the next call, which allocates nothing.
//
// A CUDA engine runs one pass. The others run the decodes in one and each chunk in its own, but
// merge neighbouring chunks that have no context while the shape stays admissible.
func (s *Splitter) Split(step *Step) []Pass {
	s.passes = s.passes[:0]
	if s.onePass && len(step.Prefills) > 0 {
		return append(s.passes, Pass{bucketing.PrefillShape(1, step.Tokens, 0), step.Decodes, step.Prefills})
	}
	if len(step.Decodes) > 0 {
		s.passes = append(s.passes, Pass{Shape: bucketing.DecodeShape(len(step.Decodes), s.decodeBlocks(step)), Decodes: step.Decodes})
	}
	for chunks := step.Prefills; len(chunks) > 0; {
		shape := bucketing.PrefillShape(1, chunks[0].Tokens, bucketing.CeilDiv(chunks[0].computed, s.limits.BlockSize))
		for _, next := range chunks[1:] {
			query := max(shape.Query, next.Tokens)
			if shape.Blocks > 0 || next.computed > 0 || query > s.longest[shape.Batch+1] {
				break
			}
			shape = bucketing.PrefillShape(shape.Batch+1, query, 0)
		}
		s.passes = append(s.passes, Pass{Shape: shape, Prefills: chunks[:shape.Batch]})
		chunks = chunks[shape.Batch:]
	}
	return s.passes
}

func (s *Splitter) decodeBlocks(step *Step) int {
	switch {
	case s.onePass:
		return 0
	case s.limits.ContiguousPA:
		// The key is the highest block id plus one. This takes the cache to be defragmented.
		return step.UsedBlocks + 1
	}
	return step.DecodeBlocks
}
