package enginelog

import (
	"bytes"
	"cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// DefaultDecodeLogInterval is how many decode steps SGLang runs for each that it logs.
const DefaultDecodeLogInterval = 40

var sglangRules = []rule{
	onStep("Decode batch", sglangDecode),
	onStep("Prefill batch", func(l *Log, line, rest []byte) bool {
		l.count(l.server(line), bucketing.PrefillShape(1, fieldValue(rest, "#new-token: "), 0), 1)
		return false // SGLang logs these unasked
	}),
	on("server_args=", func(l *Log, line, rest []byte) {
		l.startWarmup(l.server(line))
		model, _ := between(rest, "model_path='", "'")
		l.facts.Model = ModelName(string(model))
		l.decodeInterval = numberAfter(rest, "decode_log_interval=")
		l.learn(bucketing.Limits{BlockSize: numberAfter(rest, " page_size=")})
	}),
	on("KV Cache is allocated", func(l *Log, _, rest []byte) {
		l.facts.KVTokens = cmp.Or(numberAfter(rest, "#tokens: "), l.facts.KVTokens)
	}),
	on("max_total_num_tokens=", func(l *Log, line, rest []byte) {
		l.startWarmup(l.server(line))
		l.facts.KVTokens = cmp.Or(number(rest), l.facts.KVTokens)
		l.learn(bucketing.Limits{
			MaxNumSeqs:          numberAfter(rest, "max_running_requests="),
			MaxNumBatchedTokens: cmp.Or(numberAfter(rest, "chunked_prefill_size="), numberAfter(rest, "max_prefill_tokens=")),
			MaxModelLen:         numberAfter(rest, "context_len="),
		})
	}),
	on("Capture ", func(l *Log, _, rest []byte) {
		for _, form := range captureForms {
			if sizes, found := between(rest, form.list, "]"); found && bytes.HasPrefix(rest, []byte(form.start)) {
				l.list(form.phase, sized(form.phase, sizes))
			}
		}
	}),
	on("Capturing batches", func(l *Log, _, rest []byte) { l.bar("decode", rest) }),
	on("Capturing num tokens", func(l *Log, _, rest []byte) { l.bar("prefill", rest) }),
	// Before this line, the steps are those of the server's own trial request.
	on("The server is fired up", func(l *Log, line, _ []byte) {
		l.server(line).endWarmup()
		l.facts.Ready = true
	}),
	on("error: unrecognized arguments", rejected),
}

// captureForms are the lines that list what SGLang captures, since June 2026 and before.
var captureForms = []struct {
	start, list string
	phase       bucketing.Phase
}{
	{"target decode", " bs=[", bucketing.Decode},
	{"target verify", " bs=[", bucketing.Decode},
	{"target prefill", " num_tokens=[", bucketing.Prefill},
	{"cuda graph bs", " [", bucketing.Decode},
	{"cuda graph num tokens", " [", bucketing.Prefill},
}

// server is the source of a line from SGLang, of which only one rank of a group logs steps.
func (l *Log) server(line []byte) *source { return l.source(replica(line), nil) }

func sglangDecode(l *Log, line, rest []byte) bool {
	shape := bucketing.DecodeShape(fieldValue(rest, "#running-req: "), 0)
	if shape.Validate() != nil {
		return false
	}
	s, steps := l.server(line), cmp.Or(l.options.DecodeLogInterval, l.decodeInterval, DefaultDecodeLogInterval)
	l.count(s, shape, steps)
	if s.stage != warming && contains(rest, " graph: False") {
		l.misses[shape] += int64(steps)
	}
	l.decodeLines++
	return l.options.ShowDecodeEvery == 0 || l.decodeLines%l.options.ShowDecodeEvery != 0
}

// fieldValue is the number after key, or 0 if the line is cut off within it.
func fieldValue(text []byte, key string) int {
	value, found := between(text, key, ",")
	if !found {
		return 0
	}
	return number(value)
}
