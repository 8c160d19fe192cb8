package bucketing

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Limits are the engine settings that bound shapes. A zero field is unknown or does not apply.
type Limits struct {
	// MaxNumSeqs and MaxNumBatchedTokens are the most sequences and the most tokens in a step.
	MaxNumSeqs          int `json:"max_num_seqs,omitzero"`
	MaxNumBatchedTokens int `json:"max_num_batched_tokens,omitzero"`
	// MaxModelLen is the most tokens in a sequence.
	MaxModelLen int `json:"max_model_len,omitzero"`
	// The KV cache has KVBlocks blocks of BlockSize tokens.
	BlockSize int `json:"block_size,omitzero"`
	KVBlocks  int `json:"kv_blocks,omitzero"`

	// MaxPrefillBatch is how many prompts may share a prefill. Zero means one.
	MaxPrefillBatch int `json:"max_prefill_batch,omitzero"`
	// ContiguousPA makes a decode's blocks the highest block id in use, and not a sum.
	ContiguousPA bool `json:"contiguous_pa,omitzero"`
	// SpeculativeTokens is the number of draft tokens in each decode step.
	SpeculativeTokens int `json:"speculative_tokens,omitzero"`
	// MaxCaptureSize is the largest step that may have a device graph. Each engine's rules say in
	// what unit. Zero means that nobody has set such a ceiling.
	MaxCaptureSize int `json:"max_capture_size,omitzero"`
	// MaxPrefillCaptureSize is that ceiling for prefills, in tokens, on an engine that has a list
	// for each phase. MaxCaptureSize is then for decodes alone.
	MaxPrefillCaptureSize int `json:"max_prefill_capture_size,omitzero"`
	// GraphMode says which steps get device graphs, on an engine that can run a step without one.
	GraphMode GraphMode `json:"graph_mode,omitzero"`
	// SizeMultiple is what the model or its parallel layout needs sizes to be multiples of. Each
	// engine's rules say which sizes.
	SizeMultiple int `json:"size_multiple,omitzero"`
}

// GraphMode says which kinds of device graph an engine captures. The empty GraphMode is the usual
// one, in which decodes have graphs of their own and other steps have others.
type GraphMode string

const (
	// MixedGraphs are one graph for each size, which decodes share with all other steps.
	MixedGraphs GraphMode = "mixed"
	// DecodeGraphs are for decodes only. Every other step runs without a graph.
	DecodeGraphs GraphMode = "decode-only"
)

// LimitField is one whole-number field of [Limits], for code that treats them all alike.
type LimitField struct {
	Name  string // as in files; the flag has dashes
	Help  string // for the flag
	Max   int    // the largest valid value
	Value *int   // the field itself
}

// Fields lists the whole-number fields of l, which is all but ContiguousPA and GraphMode.
func (l *Limits) Fields() []LimitField {
	return []LimitField{
		{"max_num_seqs", "most sequences in a step", MaxBatch, &l.MaxNumSeqs},
		{"max_num_batched_tokens", "most tokens in a step", MaxQuery, &l.MaxNumBatchedTokens},
		{"max_model_len", "most tokens in a sequence", MaxBlocks, &l.MaxModelLen},
		{"block_size", "tokens in a KV block", MaxBatch, &l.BlockSize},
		{"kv_blocks", "blocks in the KV cache", MaxBlocks / 3, &l.KVBlocks},
		{"max_prefill_batch", "most prompts in one prefill", 1024, &l.MaxPrefillBatch},
		{"speculative_tokens", "draft tokens in a decode step", 255, &l.SpeculativeTokens},
		{"max_capture_size", "largest step that may have a device graph", MaxQuery, &l.MaxCaptureSize},
		{"max_prefill_capture_size", "most tokens in a graph of the prefill list", MaxQuery, &l.MaxPrefillCaptureSize},
		{"size_multiple", "what graph sizes or query lengths must be multiples of", 4096, &l.SizeMultiple},
	}
}

// Or returns l with each zero field taken from fallback.
func (l Limits) Or(fallback Limits) Limits {
	others := fallback.Fields()
	for i, field := range l.Fields() {
		*field.Value = cmp.Or(*field.Value, *others[i].Value)
	}
	l.ContiguousPA = l.ContiguousPA || fallback.ContiguousPA
	l.GraphMode = cmp.Or(l.GraphMode, fallback.GraphMode)
	return l
}

// Validate names the first field that is out of range. Zero is always in range.
func (l Limits) Validate() error {
	for _, field := range l.Fields() {
		if *field.Value < 0 || *field.Value > field.Max {
			return fmt.Errorf("%s %d is outside 1 to %d", field.Name, *field.Value, field.Max)
		}
	}
	if !slices.Contains([]GraphMode{"", MixedGraphs, DecodeGraphs}, l.GraphMode) {
		return fmt.Errorf("unknown graph_mode %q: want %s or %s, or leave it out", l.GraphMode, MixedGraphs, DecodeGraphs)
	}
	return nil
}

// Require validates l, and returns a [*MissingLimitsError] if any of the named fields is zero.
func (l Limits) Require(names ...string) error {
	var missing []string
	for _, field := range l.Fields() {
		if *field.Value == 0 && slices.Contains(names, field.Name) {
			missing = append(missing, field.Name)
		}
	}
	if missing != nil {
		return &MissingLimitsError{missing}
	}
	return l.Validate()
}

// MissingLimitsError lists the limits that an engine's rules need and were not given.
type MissingLimitsError struct{ Names []string }

func (e *MissingLimitsError) Error() string { return "unknown limits: " + strings.Join(e.Names, ", ") }
