package bucketing

import "cmp"

// Defaults says where an engine's own list comes from: the buckets that it warms when it is left
// alone. The zero value asks for an estimate of the newest release's list on default settings.
type Defaults struct {
	// OwnList is the list as the engine reported it. If it is set, the other fields do not matter.
	OwnList Set
	// Version is the engine release whose list to estimate, such as "0.26". Engines whose list is
	// the same in every release ignore it.
	Version string

	// Strategy is the value of VLLM_BUCKETING_STRATEGY. It and the overrides below matter only to
	// engines that read those variables.
	Strategy Strategy
	// The overrides are the VLLM_{PROMPT,DECODE}_*_BUCKET_{MIN,STEP,MAX} variables, which
	// [Exponential] ignores.
	PromptBatch, PromptQuery, PromptContext Override
	DecodeBatch, DecodeBlocks               Override
}

// Strategy is a way to space the sizes of an engine's own list.
type Strategy string

// The strategies. The empty Strategy is Exponential.
const (
	Exponential  Strategy = "exp"
	Linear       Strategy = "lin"
	PaddingAware Strategy = "pad"
)

// Override replaces some values of a [Range]. A nil field leaves its value alone.
type Override struct{ Min, Step, Max *int }

// Apply returns r with the overridden values.
func (o Override) Apply(r Range) Range {
	return Range{
		Min:  *cmp.Or(o.Min, &r.Min),
		Step: *cmp.Or(o.Step, &r.Step),
		Max:  *cmp.Or(o.Max, &r.Max),
	}
}
