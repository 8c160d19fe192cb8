package sglangjax

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglangserve"
)

// logReader is the state of one log.
type logReader struct {
	server  sglangserve.Reader
	warmups sglangserve.Warmups
	// mixesChunks means that the running requests each decode a token in every prefill.
	mixesChunks bool
}

func logFormat() enginelog.Format {
	r := &logReader{}
	r.server = sglangserve.Reader{PrefillTokens: r.prefillTokens, DecodeRequests: decodeRequests}
	rules := []enginelog.Rule{
		enginelog.On("server_args=", r.readArguments),
		enginelog.On("final max_total_num_tokens: ", func(s *enginelog.State, _, rest []byte) {
			s.Facts.KVTokens = logtext.Number(rest)
		}),
		enginelog.On("Final max_running_requests: ", func(s *enginelog.State, _, rest []byte) {
			s.Learn(bucketing.Limits{MaxNumSeqs: logtext.Number(rest)})
		}),
		enginelog.On("Adjusted max_running_requests from ", func(s *enginelog.State, _, rest []byte) {
			s.Learn(bucketing.Limits{MaxNumSeqs: logtext.NumberAfter(rest, " to ")})
		}),
		enginelog.On("(context_len=", func(s *enginelog.State, _, rest []byte) {
			s.Learn(bucketing.Limits{MaxModelLen: logtext.Number(rest)})
		}),
	}
	return enginelog.Format{
		Rules: slices.Concat(r.server.Rules(), rules,
			r.precompileRules("[EXTEND]", bucketing.Prefill, "token_paddings=["),
			r.precompileRules("[DECODE]", bucketing.Decode, "bs_paddings=[")),
		Warmups: r.warmups.List,
	}
}

func (r *logReader) readArguments(s *enginelog.State, _, arguments []byte) {
	s.Facts.Starting = true // the engine answers /health before its trial request has run
	device, _ := logtext.Between(arguments, " device='", "'")
	s.Facts.Device = string(device)
	s.Facts.ListIsOwn = logtext.Contains(arguments, " precompile_token_paddings=None, precompile_bs_paddings=None")

	ranks := max(1, logtext.NumberAfter(arguments, " dp_size="))
	chunk := logtext.NumberAfter(arguments, " chunked_prefill_size=")
	maxPrefill := logtext.NumberAfter(arguments, " max_prefill_tokens=")
	limits := bucketing.Limits{MaxNumBatchedTokens: stepTokens(chunk, maxPrefill, ranks)}
	if ranks > 1 {
		limits.SizeMultiple = ranks
	}
	s.Learn(limits)

	r.mixesChunks = logtext.Contains(arguments, " enable_mixed_chunk=True")
	// When the scheduler works a step ahead, it logs one more decode before the prefill runs.
	r.server.PrefillLag = 2
	if logtext.Contains(arguments, " disable_overlap_schedule=True") {
		r.server.PrefillLag = 1
	}
}

// precompileRules read the list of one phase, its progress and its time. tag starts those lines.
func (r *logReader) precompileRules(tag string, phase bucketing.Phase, listKey string) []enginelog.Rule {
	return []enginelog.Rule{
		enginelog.On(tag+" Begin to precompile", func(s *enginelog.State, _, rest []byte) {
			if sizes, found := logtext.Between(rest, listKey, "]"); found {
				s.List(phase, enginelog.Sized(phase, sizes))
			}
		}),
		enginelog.On(tag+" PRECOMPILE:", func(s *enginelog.State, _, rest []byte) { s.Bar(tag, rest) }),
		enginelog.On(tag+" Precompile finished in ", func(s *enginelog.State, _, rest []byte) {
			r.warmups.Finish(s, phase, float64(logtext.Number(rest)))
		}),
	}
}

// decodeRequests is the size of a decode: every rank is padded to the busiest.
func decodeRequests(batch []byte, logged int) int {
	perRank := rankCounts(batch, "#running-req per DP: [")
	if len(perRank) == 0 {
		return logged
	}
	return len(perRank) * slices.Max(perRank)
}

// prefillTokens is the size of a prefill. Its line rounds each prompt up to whole pages, and with
// several ranks it does not say how the tokens fall among them.
func (r *logReader) prefillTokens(s *enginelog.State, batch []byte, logged int) (tokens int, exact bool) {
	limits := s.Facts.Limits
	prompts := sglangserve.Field(batch, "#new-seq: ")
	tokens = logged
	if r.mixesChunks {
		tokens += sglangserve.Field(batch, "#running-req: ")
	}
	fewest := tokens - prompts*max(0, limits.BlockSize-1)
	exact = !slices.ContainsFunc(s.Facts.Listed.Phase(bucketing.Prefill), func(bucket bucketing.Shape) bool {
		return fewest <= bucket.Query && bucket.Query < tokens
	})

	// The busiest rank is taken to have the same share of the tokens as of the prompts.
	if perRank := rankCounts(batch, "#prefill per DP: ["); len(perRank) > 0 && prompts > 0 {
		busiest := min(prompts, slices.Max(perRank))
		tokens = len(perRank) * bucketing.CeilDiv(tokens*busiest, prompts)
		exact = prompts == 1 && limits.BlockSize <= 1 && !r.mixesChunks
	}
	if limits.MaxNumBatchedTokens > 0 {
		tokens = min(tokens, limits.MaxNumBatchedTokens)
	}
	return tokens, exact
}

func rankCounts(batch []byte, key string) []int {
	list, _ := logtext.Between(batch, key, "]")
	return logtext.AppendNumbers(nil, list)
}
