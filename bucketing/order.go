package bucketing

// GraphOrder says which graphs of a phase are kept first when memory is short. It is the value of
// VLLM_GRAPH_PROMPT_STRATEGY or VLLM_GRAPH_DECODE_STRATEGY.
type GraphOrder string

// The orders.
const (
	FewestTokens GraphOrder = "min_tokens" // the least work first
	WidestBatch  GraphOrder = "max_bs"     // the largest batch first, and within it the least work
)
