package sglangserve

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// usualDecodeLogInterval is how many decodes the server runs for each that it logs, by default.
const usualDecodeLogInterval = 40

// lineEndBytes is how much of a decode's line to search for its last field.
const lineEndBytes = 64

// Reader reads the lines that both engines write: their arguments, their batches and the end of
// their start. Each log needs a Reader of its own.
type Reader struct {
	// PrefillTokens, if set, returns the size that the engine looks up for a prefill whose line shows
	// some tokens, and whether that is certain to fall in the same bucket as the true size.
	PrefillTokens func(s *enginelog.State, batch []byte, logged int) (tokens int, exact bool)
	// DecodeRequests, if set, returns the size that the engine looks up for a decode.
	DecodeRequests func(batch []byte, logged int) int
	// PrefillLag is which decode line after a prefill's line covers the time of that prefill,
	// counting from 1. Zero means that this is not known.
	PrefillLag int

	interval    int // as the log's own arguments give it
	speculative bool
	decodeLines int
	replicas    map[*enginelog.Source]*replica
	latest      *replica
}

// replica is what is remembered of one server's recent lines.
type replica struct {
	stepTimer
	source *enginelog.Source
	// justStarted means that the server has said that it is ready, and logged no batch since.
	justStarted bool
}

// Rules returns the rules for those lines.
func (r *Reader) Rules() []enginelog.Rule {
	r.replicas = map[*enginelog.Source]*replica{}
	return []enginelog.Rule{
		enginelog.OnStep("Decode batch", r.readDecode),
		enginelog.OnStep("Prefill batch", r.readPrefill),
		enginelog.On("server_args=", r.readArguments),
		enginelog.On("The server is fired up", r.readReady),
		enginelog.RejectedFlags,
	}
}

func (r *Reader) replicaOf(source *enginelog.Source) *replica {
	if r.latest != nil && r.latest.source == source { // most logs are of one server
		return r.latest
	}
	found := r.replicas[source]
	if found == nil {
		found = &replica{source: source}
		if len(r.replicas) < enginelog.MaxSources {
			r.replicas[source] = found
		}
	}
	r.latest = found
	return found
}

func (r *Reader) readArguments(s *enginelog.State, line, arguments []byte) {
	s.Replica(line).StartWarmup()
	model, _ := logtext.Between(arguments, "model_path='", "'")
	s.Facts.Model = enginelog.ModelName(string(model))
	s.Learn(bucketing.Limits{BlockSize: logtext.NumberAfter(arguments, " page_size=")})
	r.interval = logtext.NumberAfter(arguments, "decode_log_interval=")
	r.speculative = logtext.Contains(arguments, " speculative_algorithm='")
	if r.speculative {
		drafts := logtext.NumberAfter(arguments, " speculative_num_draft_tokens=")
		s.Learn(bucketing.Limits{SpeculativeTokens: cmp.Or(drafts, 1)})
	}
}

// readReady ends the warmup. The steps before this line are those of the server's own trial request.
func (r *Reader) readReady(s *enginelog.State, line, _ []byte) {
	source := s.Replica(line)
	source.EndWarmup()
	*r.replicaOf(source) = replica{source: source, justStarted: true}
	s.Facts.Ready = true
}

func (r *Reader) readPrefill(s *enginelog.State, line, batch []byte) (hide bool) {
	source := s.Replica(line)
	recent := r.replicaOf(source)
	tokens := Field(batch, "#new-token: ")
	if tokens == 0 { // this line reports a compile, or was cut off
		recent.forget()
		return false
	}
	exact := true
	if r.PrefillTokens != nil {
		tokens, exact = r.PrefillTokens(s, batch, tokens)
	}
	shape := bucketing.PrefillShape(1, tokens, 0)
	source.Count(shape, 1)
	recent.justStarted = false
	// With nothing running, the time up to the next decode includes the wait for this request.
	recent.prefill(shape, exact && Field(batch, "#running-req: ") > 0)
	return false // the server logs every prefill unasked
}

func (r *Reader) readDecode(s *enginelog.State, line, batch []byte) (hide bool) {
	requests := Field(batch, "#running-req: ")
	shape := bucketing.DecodeShape(requests, 0)
	if r.DecodeRequests != nil {
		shape.Batch = r.DecodeRequests(batch, requests)
	}
	if shape.Validate() != nil {
		return false
	}
	source := s.Replica(line)
	recent := r.replicaOf(source)
	// A decode that compiled is logged out of turn, so its line stands for no others.
	compiled := logtext.Contains(batch[max(0, len(batch)-lineEndBytes):], "#cache_miss")
	steps := 1
	if !compiled {
		steps = r.stepsPerLine(s)
	}

	// The scheduler runs one step ahead, so the trial request has a last decode after it has ended.
	endsTrial := recent.justStarted && logtext.Contains(batch, "#token: 0,")
	recent.justStarted = false
	if !endsTrial {
		source.Count(shape, steps)
	}
	if !source.Warming() && logtext.Contains(batch, " graph: False") {
		s.Misses[shape] += int64(steps)
	}

	switch {
	case s.Options.OnTime == nil:
	case steps > 1 || compiled || r.speculative || source.Warming() || sharesSteps(line, batch):
		recent.forget()
	default:
		recent.decode(s, shape, sinceLastDecode(batch, requests), r.PrefillLag)
	}

	r.decodeLines++
	shown := s.Options.ShowDecodeEvery > 0 && r.decodeLines%s.Options.ShowDecodeEvery == 0
	return !shown && !compiled
}

func (r *Reader) stepsPerLine(s *enginelog.State) int {
	steps := cmp.Or(s.Options.DecodeLogInterval, r.interval)
	if steps == 0 && r.decodeLines == 0 {
		s.Caveat(fmt.Sprintf("does not show SGLang's --decode-log-interval, so each decode line counts as its default "+
			"of %d steps: give --decode-log-interval if it was another", usualDecodeLogInterval))
	}
	return cmp.Or(steps, usualDecodeLogInterval)
}

// sharesSteps reports whether a line is from one of several data-parallel groups. Their lines are
// interleaved, and each may wait for another's prefill.
func sharesSteps(line, batch []byte) bool {
	return logtext.Contains(line[:len(line)-len(batch)], " DP")
}

// Field is the number after key in a batch's line, or 0 if the line is cut off within it.
func Field(batch []byte, key string) int {
	value, found := logtext.Between(batch, key, ",")
	if !found {
		return 0
	}
	return logtext.Number(value)
}

// Warmups collects the time of a warmup that the log gives only for a whole list.
type Warmups struct {
	byPhase [2][]enginelog.Warmup
}

// Finish notes that the listed buckets of a phase took so long together.
func (w *Warmups) Finish(s *enginelog.State, phase bucketing.Phase, seconds float64) {
	w.byPhase[phase] = enginelog.ShareEvenly(s.Facts.Listed.Phase(phase), seconds)
	s.Facts.WarmupSeconds = 0
	for _, warmup := range w.List() {
		s.Facts.WarmupSeconds += warmup.Seconds
	}
}

// List serves [enginelog.Format.Warmups].
func (w *Warmups) List() []enginelog.Warmup { return slices.Concat(w.byPhase[:]...) }
