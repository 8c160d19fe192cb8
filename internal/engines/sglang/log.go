package sglang

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// defaultDecodeLogInterval is how many decode steps SGLang runs for each that it logs.
const defaultDecodeLogInterval = 40

// logReader is the state of one log.
type logReader struct{ decodeInterval, decodeLines int }

func logFormat() enginelog.Format {
	r := &logReader{}
	return enginelog.Format{Rules: []enginelog.Rule{
		enginelog.OnStep("Decode batch", r.decode),
		enginelog.OnStep("Prefill batch", func(l *enginelog.State, line, rest []byte) bool {
			l.Replica(line).Count(bucketing.PrefillShape(1, fieldValue(rest, "#new-token: "), 0), 1)
			return false // SGLang logs these unasked
		}),
		enginelog.On("server_args=", func(l *enginelog.State, line, rest []byte) {
			l.Replica(line).StartWarmup()
			model, _ := logtext.Between(rest, "model_path='", "'")
			l.Facts.Model = enginelog.ModelName(string(model))
			r.decodeInterval = logtext.NumberAfter(rest, "decode_log_interval=")
			l.Learn(bucketing.Limits{BlockSize: logtext.NumberAfter(rest, " page_size=")})
		}),
		enginelog.On("KV Cache is allocated", func(l *enginelog.State, _, rest []byte) {
			l.Facts.Starting = true // SGLang answers before its trial request has run
			l.Facts.KVTokens = cmp.Or(logtext.NumberAfter(rest, "#tokens: "), l.Facts.KVTokens)
		}),
		enginelog.On("max_total_num_tokens=", func(l *enginelog.State, line, rest []byte) {
			l.Replica(line).StartWarmup()
			l.Facts.Starting = true // SGLang answers before its trial request has run
			l.Facts.KVTokens = cmp.Or(logtext.Number(rest), l.Facts.KVTokens)
			l.Learn(bucketing.Limits{
				MaxNumSeqs:          logtext.NumberAfter(rest, "max_running_requests="),
				MaxNumBatchedTokens: cmp.Or(logtext.NumberAfter(rest, "chunked_prefill_size="), logtext.NumberAfter(rest, "max_prefill_tokens=")),
				MaxModelLen:         logtext.NumberAfter(rest, "context_len="),
			})
		}),
		enginelog.On("Capture ", func(l *enginelog.State, _, rest []byte) {
			for _, form := range captureForms {
				if sizes, found := logtext.Between(rest, form.list, "]"); found && bytes.HasPrefix(rest, []byte(form.start)) {
					l.List(form.phase, enginelog.Sized(form.phase, sizes))
				}
			}
		}),
		enginelog.On("Capturing batches", func(l *enginelog.State, _, rest []byte) { l.Bar("decode", rest) }),
		enginelog.On("Capturing num tokens", func(l *enginelog.State, _, rest []byte) { l.Bar("prefill", rest) }),
		// Before this line, the steps are those of the server's own trial request.
		enginelog.On("The server is fired up", func(l *enginelog.State, line, _ []byte) {
			l.Replica(line).EndWarmup()
			l.Facts.Ready = true
		}),
		enginelog.RejectedFlags,
	}}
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

func (r *logReader) decode(l *enginelog.State, line, rest []byte) bool {
	shape := bucketing.DecodeShape(fieldValue(rest, "#running-req: "), 0)
	if shape.Validate() != nil {
		return false
	}
	s, steps := l.Replica(line), cmp.Or(l.Options.DecodeLogInterval, r.decodeInterval, defaultDecodeLogInterval)
	s.Count(shape, steps)
	if !s.Warming() && logtext.Contains(rest, " graph: False") {
		l.Misses[shape] += int64(steps)
	}
	if r.decodeLines == 0 && l.Options.DecodeLogInterval == 0 && r.decodeInterval == 0 {
		l.Caveat(fmt.Sprintf("does not show SGLang's --decode-log-interval, so each decode line counts as its default "+
			"of %d steps: give --decode-log-interval if it was another", defaultDecodeLogInterval))
	}
	r.decodeLines++
	return l.Options.ShowDecodeEvery == 0 || r.decodeLines%l.Options.ShowDecodeEvery != 0
}

// fieldValue is the number after key, or 0 if the line is cut off within it.
func fieldValue(text []byte, key string) int {
	value, found := logtext.Between(text, key, ",")
	if !found {
		return 0
	}
	return logtext.Number(value)
}
