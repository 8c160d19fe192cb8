package bucketing

import (
	"cmp"
	"fmt"
	"strings"
)

// Phase is the kind of a forward pass.
type Phase uint8

// The phases, in sort order.
const (
	Prefill Phase = iota
	Decode
)

// ParsePhase reads "prefill", its alias "prompt", or "decode", in any letter case.
func ParsePhase(name string) (Phase, error) {
	switch strings.ToLower(name) {
	case "prefill", "prompt":
		return Prefill, nil
	case "decode":
		return Decode, nil
	}
	return 0, fmt.Errorf("unknown phase %q: want prefill or decode", name)
}

func (p Phase) String() string {
	if p == Prefill {
		return "prefill"
	}
	return "decode"
}

// MarshalText writes the phase's name.
func (p Phase) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what [ParsePhase] does.
func (p *Phase) UnmarshalText(text []byte) (err error) {
	*p, err = ParsePhase(string(text))
	return err
}

// The largest valid dimensions of a shape. Together with the phase they fill 64 bits.
const (
	MaxBatch  = 1<<16 - 1
	MaxQuery  = 1<<23 - 1
	MaxBlocks = 1<<24 - 1
)

// Shape is what one forward pass needs. A bucket is a Shape that has a graph.
type Shape struct {
	Phase Phase `json:"phase"`
	// Batch is the number of sequences.
	Batch int `json:"batch_size"`
	// Query is the longest chunk of a prefill, and 1 in decode. On an engine that counts no
	// blocks, a prefill has Batch 1 and the tokens of the whole step here.
	Query int `json:"query_len"`
	// Blocks is the longest cached context of a prefill, or the KV blocks of a whole decode
	// batch. It is 0 on engines that do not bucket it.
	Blocks int `json:"blocks"`
}

// PrefillShape is batch chunks of up to query tokens, each after up to contextBlocks of cache.
func PrefillShape(batch, query, contextBlocks int) Shape {
	return Shape{Phase: Prefill, Batch: batch, Query: query, Blocks: contextBlocks}
}

// DecodeShape is one new token for each of batch sequences that hold blocks in all.
func DecodeShape(batch, blocks int) Shape {
	return Shape{Phase: Decode, Batch: batch, Query: 1, Blocks: blocks}
}

// Fits reports whether s can be padded up to bucket.
func (s Shape) Fits(bucket Shape) bool {
	return s.Phase == bucket.Phase && s.Batch <= bucket.Batch && s.Query <= bucket.Query && s.Blocks <= bucket.Blocks
}

// Compare orders shapes by phase, batch, query and blocks.
func (s Shape) Compare(t Shape) int {
	// This is the inner loop of every sort, and cmp.Or would work out all four differences each time.
	switch {
	case s.Phase != t.Phase:
		return cmp.Compare(s.Phase, t.Phase)
	case s.Batch != t.Batch:
		return s.Batch - t.Batch
	case s.Query != t.Query:
		return s.Query - t.Query
	}
	return s.Blocks - t.Blocks
}

// Validate says which dimension, if any, no forward pass could have.
func (s Shape) Validate() error {
	switch {
	case s.Phase > Decode:
		return fmt.Errorf("unknown phase %d", s.Phase)
	case s.Batch < 1 || s.Batch > MaxBatch:
		return fmt.Errorf("batch size %d is outside 1 to %d", s.Batch, MaxBatch)
	case s.Query < 1 || s.Query > MaxQuery:
		return fmt.Errorf("query length %d is outside 1 to %d", s.Query, MaxQuery)
	case s.Phase == Decode && s.Query != 1:
		return fmt.Errorf("query length %d in decode, where it is always 1", s.Query)
	case s.Blocks < 0 || s.Blocks > MaxBlocks:
		return fmt.Errorf("block count %d is outside 0 to %d", s.Blocks, MaxBlocks)
	}
	return nil
}

// String gives "(decode, batch, blocks)" or "(prefill, batch, query)", the latter with its
// context blocks last if it has any.
func (s Shape) String() string {
	switch {
	case s.Phase == Decode:
		return fmt.Sprintf("(decode, %d, %d)", s.Batch, s.Blocks)
	case s.Blocks == 0:
		return fmt.Sprintf("(prefill, %d, %d)", s.Batch, s.Query)
	}
	return fmt.Sprintf("(prefill, %d, %d, %d)", s.Batch, s.Query, s.Blocks)
}

// CeilDiv is n/d rounded up: the blocks of size d that n tokens take.
func CeilDiv(n, d int) int { return (n + d - 1) / d }

// RoundUp is the smallest multiple of step that is at least n.
func RoundUp(n, step int) int { return CeilDiv(n, step) * step }
