package enginelog

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// serverRules read the lines of vLLM's server, on any device.
var serverRules = []rule{
	on("non-default args: {", func(l *Log, _, rest []byte) {
		l.facts.ListedArgs = true
		l.learn(bucketing.Limits{
			MaxNumSeqs:          numberAfter(rest, "'max_num_seqs': "),
			MaxNumBatchedTokens: numberAfter(rest, "'max_num_batched_tokens': "),
			MaxModelLen:         numberAfter(rest, "'max_model_len': "),
			BlockSize:           numberAfter(rest, "'block_size': "),
		})
	}),
	on("Using max model len ", func(l *Log, _, rest []byte) { l.learn(bucketing.Limits{MaxModelLen: number(rest)}) }),
	on("enabled with max_num_batched_tokens=", func(l *Log, _, rest []byte) {
		l.learn(bucketing.Limits{MaxNumBatchedTokens: number(rest)})
	}),
	on("with config: model=", func(l *Log, _, rest []byte) {
		model, _ := between(rest, "'", "'")
		l.facts.Model = ModelName(string(model))
		l.learn(bucketing.Limits{MaxModelLen: numberAfter(rest, " max_seq_len="), SpeculativeTokens: numberAfter(rest, "num_spec_tokens=")})
		// The last range that is compiled ends at the token limit.
		if ends, found := between(rest, "'compile_ranges_endpoints': [", "]"); found {
			l.learn(bucketing.Limits{MaxNumBatchedTokens: slices.Max(appendNumbers([]int{0}, ends))})
		}
	}),
	on("Application startup complete", func(l *Log, _, _ []byte) { l.facts.Ready = true }),
	on("error: unrecognized arguments", rejected),
}

var kvTokensPattern = regexp.MustCompile(`^[\d,]+`)

var vllmRules = []rule{
	onStep("Iteration(", vllmStep),
	on("with config: model=", func(l *Log, _, rest []byte) {
		sizes, found := between(rest, "'cudagraph_capture_sizes': [", "]")
		if !found {
			sizes, found = between(rest, `"cudagraph_capture_sizes":[`, "]")
		}
		if found {
			l.list(bucketing.Prefill, sized(bucketing.Prefill, sizes))
		}
	}),
	on("GPU KV cache size: ", func(l *Log, _, rest []byte) {
		l.facts.KVTokens = number(bytes.ReplaceAll(kvTokensPattern.Find(rest), []byte(","), nil))
	}),
	on("Capturing CUDA graphs (", func(l *Log, _, rest []byte) {
		if contains(rest, "FULL)") {
			l.facts.FullGraphs = cmp.Or(l.bar("full", rest), l.facts.FullGraphs)
		} else {
			l.bar("piecewise", rest)
		}
	}),
	on("Graph capturing finished in ", totals),
	on("; setting cudagraph_mode=", func(l *Log, _, rest []byte) {
		l.note(fmt.Sprintf("vLLM lowered cudagraph_mode to %.20s", bytes.TrimSpace(rest)))
	}),
	on("Capping cudagraph capture sizes from max ", func(l *Log, _, rest []byte) {
		most := numberAfter(rest, " to ")
		l.list(bucketing.Prefill, slices.DeleteFunc(slices.Clone(l.facts.Listed), func(b bucketing.Shape) bool { return b.Query > most }))
	}),
	on("disabling stats logging", func(l *Log, _, _ []byte) { l.facts.Silenced = true }),
}

// sized makes the buckets of a CUDA engine's list of sizes.
func sized(phase bucketing.Phase, list []byte) []bucketing.Shape {
	var buckets []bucketing.Shape
	for _, size := range appendNumbers(nil, list) {
		if phase == bucketing.Decode {
			buckets = append(buckets, bucketing.DecodeShape(size, 0))
		} else {
			buckets = append(buckets, bucketing.PrefillShape(1, size, 0))
		}
	}
	return buckets
}

var stepWords = [...][]byte{
	[]byte("): "), []byte(" context requests, "), []byte(" context tokens, "), []byte(" generation requests, "), []byte(" generation tokens"),
}

// vllmStep reads "7): 1 context requests, 5 context tokens, 2 generation requests, 2 generation tokens".
func vllmStep(l *Log, _, rest []byte) bool {
	var n [len(stepWords)]int
	for i, words := range stepWords {
		var ok bool
		n[i], rest = leadingNumber(rest)
		if rest, ok = bytes.CutPrefix(rest, words); !ok {
			return false
		}
	}
	requests, tokens := n[1]+n[3], n[2]+n[4]
	shape := bucketing.PrefillShape(1, tokens, 0)
	// vLLM dispatches on the counts alone, so a prompt's last token is a decode like any other.
	if width := 1 + cmp.Or(l.options.SpeculativeTokens, l.facts.Limits.SpeculativeTokens); tokens == requests*width && (n[1] == 0 || width == 1) {
		shape = bucketing.DecodeShape(requests, 0)
	}
	if shape.Validate() == nil && !contains(rest, "(dummy)") {
		l.usage[shape]++
	}
	return true
}
