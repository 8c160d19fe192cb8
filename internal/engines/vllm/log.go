package vllm

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllmserve"
)

// modeSetting is the entry of [enginelog.Facts.Settings] that has the cudagraph_mode in force.
const modeSetting = "cudagraph_mode"

func logFormat() enginelog.Format {
	var warmups []enginelog.Warmup
	rules := []enginelog.Rule{
		enginelog.OnStep("Iteration(", readStep),
		enginelog.On("non-default args: {", readArguments),
		enginelog.On("with config: model=", readConfig),
		enginelog.On("; setting cudagraph_mode=", readLoweredMode),
		enginelog.On("Capping cudagraph capture sizes from max ", readCap),
		enginelog.On("GPU KV cache size: ", readKVCache),
		enginelog.On("Capturing CUDA graphs (", readProgress),
		enginelog.On("Graph capturing finished in ", func(s *enginelog.State, line, rest []byte) {
			vllmserve.ReadWarmupTotals(s, line, rest)
			warmups = graphWarmups(s.Facts)
		}),
		enginelog.On("disabling stats logging", func(s *enginelog.State, _, _ []byte) {
			s.Facts.Silenced = "vLLM has turned off its log of steps: give it --api-server-count 1"
		}),
		// vLLM says these of a list that a script or a file contradicts, and of a key that it lacks.
		enginelog.On("cudagraph_capture_sizes are mutually exclusive", refuseList),
		enginelog.On("should be consistent with the max value of", refuseList),
		enginelog.On("Unexpected keyword argument", refuseList),
	}
	return enginelog.Format{
		Rules:   slices.Concat(rules, vllmserve.LogRules),
		Warmups: func() []enginelog.Warmup { return warmups },
	}
}

func refuseList(s *enginelog.State, _, _ []byte) { s.Facts.RefusedList = true }

// readArguments sees the user's settings also where a script hides them from the command line.
func readArguments(s *enginelog.State, _, arguments []byte) {
	s.Facts.ListIsOwn = true
	for _, key := range []string{sizesKey, listrules.PrefillListKey, listrules.DecodeListKey} {
		if _, given := listAfter(arguments, key); given {
			s.Facts.ListIsOwn = false
		}
	}
	if s.Facts.ListIsOwn {
		s.Learn(bucketing.Limits{MaxCaptureSize: logtext.NumberAfter(arguments, "'"+maxSizeKey+"': ")})
	}
}

var (
	versionPattern = regexp.MustCompile(`engine \(v(\d[\w.+-]{0,60})\)`)
	modePattern    = regexp.MustCompile(`'cudagraph_mode': <CUDAGraphMode\.(\w{1,30})`)
	wordPattern    = regexp.MustCompile(`^\w{1,30}`)
	numberPattern  = regexp.MustCompile(`^[\d,]+`)
)

// readConfig reads the settings as vLLM has resolved them, before its workers change any.
func readConfig(s *enginelog.State, line, config []byte) {
	if match := versionPattern.FindSubmatch(line); match != nil {
		s.Facts.Version = string(match[1])
	}
	if match := modePattern.FindSubmatch(config); match != nil {
		setMode(s, string(match[1]))
	}
	ranks := logtext.NumberAfter(config, " tensor_parallel_size=")
	if ranks > 1 && logtext.Contains(config, "'enable_sp': True") {
		s.Learn(bucketing.Limits{SizeMultiple: ranks})
	}

	// With a list for each phase, the old key has the sizes of both together.
	requests, separate := listAfter(config, listrules.DecodeListKey)
	tokensKey := sizesKey
	if separate && s.Facts.Limits.GraphMode != bucketing.MixedGraphs {
		tokensKey = listrules.PrefillListKey
		s.List(bucketing.Decode, enginelog.Sized(bucketing.Decode, requests))
	}
	if tokens, found := listAfter(config, tokensKey); found {
		s.List(bucketing.Prefill, enginelog.Sized(bucketing.Prefill, tokens))
	}
}

// listAfter finds the list of a key in a Python dictionary, or in the JSON of older releases.
func listAfter(text []byte, key string) (list []byte, found bool) {
	if list, found := logtext.Between(text, "'"+key+"': [", "]"); found {
		return list, true
	}
	return logtext.Between(text, `"`+key+`":[`, "]")
}

func setMode(s *enginelog.State, name string) {
	s.Set(modeSetting, name)
	s.Facts.Limits.GraphMode, _ = graphMode(name) // capturedGraphs reports one that is not modelled
}

// readLoweredMode reads what a worker says when its attention backend lacks some kind of graph.
func readLoweredMode(s *enginelog.State, _, rest []byte) {
	name := string(wordPattern.Find(rest))
	setMode(s, name)
	s.Note(fmt.Sprintf("vLLM lowered cudagraph_mode to %s", name))
	if s.Facts.Limits.GraphMode == bucketing.MixedGraphs {
		s.List(bucketing.Decode, nil)
	}
}

// readCap reads how far a hybrid model's cache lets vLLM capture.
func readCap(s *enginelog.State, _, rest []byte) {
	most := logtext.NumberAfter(rest, " to ")
	tooLarge := func(bucket bucketing.Shape) bool { return bucket.Size() > most }
	s.Facts.Listed = slices.DeleteFunc(slices.Clone(s.Facts.Listed), tooLarge)
}

func readKVCache(s *enginelog.State, _, rest []byte) {
	s.Facts.KVTokens = logtext.Number(bytes.ReplaceAll(numberPattern.Find(rest), []byte(","), nil))
}

func readProgress(s *enginelog.State, _, bar []byte) {
	if logtext.Contains(bar, "FULL)") {
		s.Facts.FullGraphs = cmp.Or(s.Bar("full", bar), s.Facts.FullGraphs)
	} else {
		s.Bar("piecewise", bar)
	}
}

// graphWarmups shares the time of the capture among its graphs, if the log shows which they are.
func graphWarmups(facts enginelog.Facts) []enginelog.Warmup {
	graphs, err := capturedGraphs(facts, withUsualSequences(facts.Limits, facts.FullGraphs))
	if err != nil {
		return nil
	}
	if facts.Limits.GraphMode == bucketing.MixedGraphs {
		graphs = graphs.Phase(bucketing.Prefill)
	}
	return enginelog.ShareEvenly(graphs, facts.WarmupSeconds)
}

// stepWords are what follows each number in the line of a step.
var stepWords = [...][]byte{
	[]byte("): "),
	[]byte(" context requests, "),
	[]byte(" context tokens, "),
	[]byte(" generation requests, "),
	[]byte(" generation tokens"),
}

// readStep reads "7): 1 context requests, 5 context tokens, 2 generation requests, 2 generation tokens".
// The time that follows is only the wait for a result, which may be ready already, so it is not used.
func readStep(s *enginelog.State, _, rest []byte) (hide bool) {
	var numbers [len(stepWords)]int
	for i, words := range stepWords {
		var found bool
		numbers[i], rest = logtext.LeadingNumber(rest)
		rest, found = bytes.CutPrefix(rest, words)
		if !found {
			return false
		}
	}
	prompts := numbers[1]
	requests := prompts + numbers[3]
	tokens := numbers[2] + numbers[4]

	shape := bucketing.PrefillShape(1, tokens, 0)
	// vLLM dispatches on the counts alone, so a prompt's last token is a decode like any other.
	width := 1 + cmp.Or(s.Options.SpeculativeTokens, s.Facts.Limits.SpeculativeTokens)
	if tokens == requests*width && (prompts == 0 || width == 1) {
		shape = bucketing.DecodeShape(requests, 0)
	}
	if shape.Validate() == nil && !logtext.Contains(rest, "(dummy)") {
		s.Usage[shape]++
	}
	return true
}
