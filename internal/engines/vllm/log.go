package vllm

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllmserve"
)

var kvTokensPattern = regexp.MustCompile(`^[\d,]+`)

var logRules = []enginelog.Rule{
	enginelog.OnStep("Iteration(", vllmStep),
	enginelog.On("with config: model=", func(l *enginelog.State, _, rest []byte) {
		sizes, found := logtext.Between(rest, "'cudagraph_capture_sizes': [", "]")
		if !found {
			sizes, found = logtext.Between(rest, `"cudagraph_capture_sizes":[`, "]")
		}
		if found {
			l.List(bucketing.Prefill, enginelog.Sized(bucketing.Prefill, sizes))
		}
	}),
	enginelog.On("GPU KV cache size: ", func(l *enginelog.State, _, rest []byte) {
		l.Facts.KVTokens = logtext.Number(bytes.ReplaceAll(kvTokensPattern.Find(rest), []byte(","), nil))
	}),
	enginelog.On("Capturing CUDA graphs (", func(l *enginelog.State, _, rest []byte) {
		if logtext.Contains(rest, "FULL)") {
			l.Facts.FullGraphs = cmp.Or(l.Bar("full", rest), l.Facts.FullGraphs)
		} else {
			l.Bar("piecewise", rest)
		}
	}),
	enginelog.On("Graph capturing finished in ", vllmserve.ReadWarmupTotals),
	enginelog.On("; setting cudagraph_mode=", func(l *enginelog.State, _, rest []byte) {
		l.Note(fmt.Sprintf("vLLM lowered cudagraph_mode to %.20s", bytes.TrimSpace(rest)))
	}),
	enginelog.On("Capping cudagraph capture sizes from max ", func(l *enginelog.State, _, rest []byte) {
		most := logtext.NumberAfter(rest, " to ")
		l.List(bucketing.Prefill, slices.DeleteFunc(slices.Clone(l.Facts.Listed), func(b bucketing.Shape) bool { return b.Query > most }))
	}),
	enginelog.On("disabling stats logging", func(l *enginelog.State, _, _ []byte) {
		l.Facts.Silenced = "vLLM has turned off its log of steps: give it --api-server-count 1"
	}),
}

var stepWords = [...][]byte{
	[]byte("): "), []byte(" context requests, "), []byte(" context tokens, "), []byte(" generation requests, "), []byte(" generation tokens"),
}

// vllmStep reads "7): 1 context requests, 5 context tokens, 2 generation requests, 2 generation tokens".
func vllmStep(l *enginelog.State, _, rest []byte) bool {
	var n [len(stepWords)]int
	for i, words := range stepWords {
		var ok bool
		n[i], rest = logtext.LeadingNumber(rest)
		if rest, ok = bytes.CutPrefix(rest, words); !ok {
			return false
		}
	}
	requests, tokens := n[1]+n[3], n[2]+n[4]
	shape := bucketing.PrefillShape(1, tokens, 0)
	// vLLM dispatches on the counts alone, so a prompt's last token is a decode like any other.
	if width := 1 + cmp.Or(l.Options.SpeculativeTokens, l.Facts.Limits.SpeculativeTokens); tokens == requests*width && (n[1] == 0 || width == 1) {
		shape = bucketing.DecodeShape(requests, 0)
	}
	if shape.Validate() == nil && !logtext.Contains(rest, "(dummy)") {
		l.Usage[shape]++
	}
	return true
}
