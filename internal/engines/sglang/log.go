package sglang

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglangserve"
)

func logFormat() enginelog.Format {
	server := &sglangserve.Reader{}
	warmups := &sglangserve.Warmups{}
	rules := append(server.Rules(),
		enginelog.On("KV Cache is allocated", func(s *enginelog.State, _, rest []byte) {
			s.Facts.Starting = true // SGLang answers /health before its trial request has run
			s.Facts.KVTokens = cmp.Or(logtext.NumberAfter(rest, "#tokens: "), s.Facts.KVTokens)
		}),
		enginelog.On("max_total_num_tokens=", readLimits),
		enginelog.On("Capture ", func(s *enginelog.State, _, rest []byte) { readCapture(s, warmups, rest) }),
		enginelog.On("Capturing batches", func(s *enginelog.State, _, rest []byte) { s.Bar("decode", rest) }),
		enginelog.On("Capturing num tokens", func(s *enginelog.State, _, rest []byte) { s.Bar("prefill", rest) }),
		enginelog.On("The server is fired up", func(s *enginelog.State, _, _ []byte) { learnFromLists(s) }),
	)
	return enginelog.Format{Rules: rules, Warmups: warmups.List}
}

func readLimits(s *enginelog.State, line, rest []byte) {
	s.Replica(line).StartWarmup()
	s.Facts.Starting = true
	s.Facts.KVTokens = cmp.Or(logtext.Number(rest), s.Facts.KVTokens)
	chunk := logtext.NumberAfter(rest, "chunked_prefill_size=")
	s.Learn(bucketing.Limits{
		MaxNumSeqs:          logtext.NumberAfter(rest, "max_running_requests="),
		MaxNumBatchedTokens: cmp.Or(chunk, logtext.NumberAfter(rest, "max_prefill_tokens=")),
		MaxModelLen:         logtext.NumberAfter(rest, "context_len="),
	})
}

// captureLines are what follows "Capture " in the lines about each list: since June 2026, and before.
var captureLines = []struct {
	start string
	phase bucketing.Phase
	// sizes and seconds are what comes before the list or the time, on the lines that have one.
	sizes, seconds string
}{
	{"target decode", bucketing.Decode, " bs=[", " elapsed="},
	{"target verify", bucketing.Decode, " bs=[", " elapsed="},
	{"target prefill", bucketing.Prefill, " num_tokens=[", " elapsed="},
	{"cuda graph bs", bucketing.Decode, " [", " elapsed="},
	{"cuda graph end", bucketing.Decode, " bs=[", " elapsed: "},
	{"cuda graph num tokens", bucketing.Prefill, " [", " elapsed="},
}

func readCapture(s *enginelog.State, warmups *sglangserve.Warmups, rest []byte) {
	for _, form := range captureLines {
		if !bytes.HasPrefix(rest, []byte(form.start)) {
			continue
		}
		if sizes, found := logtext.Between(rest, form.sizes, "]"); found {
			s.List(form.phase, enginelog.Sized(form.phase, sizes))
		}
		if seconds := logtext.DecimalAfter(rest, form.seconds); seconds > 0 {
			warmups.Finish(s, form.phase, seconds)
		}
	}
}

// learnFromLists takes from the lists what no line says: whether prefills have graphs, and what
// decode sizes must be multiples of.
func learnFromLists(s *enginelog.State) {
	decodes := s.Facts.Listed.Sizes(bucketing.Decode)
	if len(decodes) == 0 {
		return
	}
	if len(s.Facts.Listed.Phase(bucketing.Prefill)) == 0 {
		s.Learn(bucketing.Limits{GraphMode: bucketing.DecodeGraphs})
	}

	// If the list is SGLang's usual one less the sizes that some number does not divide, then SGLang
	// has filtered it by that number. Any other list was given to it, and shows nothing.
	usual := s.Facts.Limits
	usual.MaxCaptureSize = slices.Max(decodes)
	usual.SizeMultiple = 0
	for _, size := range decodes {
		usual.SizeMultiple = gcd(usual.SizeMultiple, size)
	}
	rules, err := listrules.New(usual, bucketing.Defaults{})
	s.Facts.ListIsOwn = err == nil && slices.Equal(rules.Default().Sizes(bucketing.Decode), decodes)
	if s.Facts.ListIsOwn && usual.SizeMultiple > 1 && len(decodes) > 1 {
		s.Learn(bucketing.Limits{SizeMultiple: usual.SizeMultiple})
	}
}
