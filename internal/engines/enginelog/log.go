// Package enginelog reads what an engine writes about itself: the shapes of its steps, its limits
// and its warmup. Live output and saved files take the same path.
//
// Each engine supplies a [Format], whose rules pick lines by a marker and update a [State]. Nothing
// is anchored to the start of a line, so prefixes from kubectl, docker or Ray do no harm.
package enginelog

import (
	"bytes"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// Facts are what an engine has said about itself so far. A zero field has not been said.
type Facts struct {
	Model, Version, Device string
	Limits                 bucketing.Limits
	// KVTokens is the size of the cache, where the engine counts it in tokens.
	KVTokens int
	// Listed are the buckets that the engine says it holds.
	Listed bucketing.Set
	// ListIsOwn means that the log shows that the engine was given no list.
	ListIsOwn bool
	// RefusedList means that the engine has stopped over a list that it was given.
	RefusedList bool
	// FullGraphs is how many decode graphs it captured besides those of Listed.
	FullGraphs int
	// Warmed counts the graphs that have been warmed.
	Warmed int
	// WarmupSeconds and GraphBytes are what warmup took on one rank, by the engine's own account.
	WarmupSeconds, GraphBytes float64
	// Ready means that the server has finished starting.
	Ready bool
	// Starting means that the log will say when the server is ready, and that until then an answer
	// from /health does not count.
	Starting bool
	// Silenced says why the engine will log no steps, and what to do about it.
	Silenced string
	// Rejected are the flags that the engine did not know.
	Rejected []string
	// Notes say how the engine has departed from its settings.
	Notes []string
	// Caveats say what had to be assumed to read a saved log. Each continues the file's name.
	Caveats []string
	// Settings holds whatever else an engine's rules keep for that engine's own use.
	Settings map[string]string
}

// Options say what a log may leave unsaid, and what to do with its steps.
type Options struct {
	// SpeculativeTokens tells decode steps from mixed ones, where only tokens are logged.
	SpeculativeTokens int
	// DecodeLogInterval is how many steps each decode line stands for. Zero means what the log
	// says, or else the engine's default.
	DecodeLogInterval int
	// HideSteps makes [Log.Line] pick out the lines that were switched on for recording.
	HideSteps bool
	// ShowDecodeEvery exempts every so many decode lines, which the engine logs unasked.
	ShowDecodeEvery int
	// OnTime, if set, is told the time of each step whose line has one. It must not use the Log.
	OnTime func(shape bucketing.Shape, took time.Duration)
}

// Format is how to read the log of one engine. Its functions may share state, so each [Log] needs
// a Format of its own.
type Format struct {
	Rules []Rule
	// Warmups, if set, lists the buckets whose warmup the lines so far have shown.
	Warmups func() []Warmup
}

// Warmup is what it took to warm one bucket.
type Warmup struct {
	Bucket bucketing.Shape
	// Seconds is NaN if the lines have no time, and Bytes if they do not show the memory.
	Seconds, Bytes float64
}

// ShareEvenly divides the time that some buckets took together, for a log that has nothing finer. It
// leaves their memory unknown, since graphs share a pool.
func ShareEvenly(buckets bucketing.Set, seconds float64) []Warmup {
	var warmups []Warmup
	for _, bucket := range buckets {
		warmups = append(warmups, Warmup{Bucket: bucket, Seconds: seconds / float64(len(buckets)), Bytes: math.NaN()})
	}
	return warmups
}

// Known returns the time and the memory, with 0 for what is unknown.
func (w Warmup) Known() (took time.Duration, bytes int64) {
	if w.Seconds > 0 {
		took = time.Duration(w.Seconds * float64(time.Second))
	}
	if w.Bytes > 0 {
		bytes = int64(w.Bytes)
	}
	return took, bytes
}

// A Rule reads the lines that hold its marker. rest is what follows the marker.
type Rule struct {
	marker []byte
	// hint is the part of the marker that is quickest to search for.
	hint []byte
	read func(s *State, line, rest []byte)
	step func(s *State, line, rest []byte) (hide bool)
}

// On returns a rule. A line is read by every rule whose marker it holds.
func On(marker string, read func(s *State, line, rest []byte)) Rule {
	return Rule{marker: []byte(marker), hint: hintOf(marker), read: read}
}

// hintOf cuts a marker at its first byte that is rare in a log. A search stops at every byte that
// matches the first that it looks for, so one that starts with a space or a small letter is slow.
func hintOf(marker string) []byte {
	rare := strings.IndexFunc(marker, func(r rune) bool { return !unicode.IsLower(r) && r != ' ' && r != ':' })
	return []byte(marker[max(0, rare):])
}

// OnStep returns a rule for lines that come once a step, which no later rule sees. step reports
// whether the line is there only because recording switched it on.
func OnStep(marker string, step func(s *State, line, rest []byte) (hide bool)) Rule {
	return Rule{marker: []byte(marker), step: step}
}

// Log reads one engine's output. It is safe for concurrent use.
type Log struct {
	format Format

	mu    sync.Mutex
	state State
	plain []byte // the current line without its colours
}

// New returns a reader for a log in the given format.
func New(format Format, options Options) *Log {
	return &Log{format: format, state: newState(options)}
}

// Line reads one line, and reports whether it is one to hide.
func (l *Log) Line(line []byte) (hide bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if bytes.IndexByte(line, logtext.Escape) >= 0 {
		l.plain = logtext.AppendPlain(l.plain[:0], line)
		line = l.plain
	}
	for i := range l.format.Rules {
		rule := &l.format.Rules[i]
		if !bytes.Contains(line, rule.hint) {
			continue
		}
		_, rest, found := bytes.Cut(line, rule.marker)
		switch {
		case !found:
		case rule.step != nil:
			return rule.step(&l.state, line, rest) && l.state.Options.HideSteps
		default:
			rule.read(&l.state, line, rest)
		}
	}
	return false
}

// Facts returns a copy of what is known so far.
func (l *Log) Facts() Facts {
	l.mu.Lock()
	defer l.mu.Unlock()
	facts := l.state.Facts
	facts.Notes = slices.Clone(facts.Notes)
	facts.Caveats = slices.Clone(facts.Caveats)
	facts.Settings = maps.Clone(facts.Settings)
	for _, done := range l.state.bars {
		facts.Warmed += done
	}
	return facts
}

// TakeUsage returns the steps since the last call, without those of warmup.
func (l *Log) TakeUsage() bucketing.Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, source := range l.state.sources {
		source.keepUnsure()
	}
	usage := l.state.Usage
	l.state.Usage = bucketing.Usage{}
	return usage
}

// TakeMisses returns the shapes that the engine has reported as having no graph since the last call.
func (l *Log) TakeMisses() bucketing.Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	misses := l.state.Misses
	l.state.Misses = bucketing.Usage{}
	return misses
}

// Warmups lists, in order, the buckets whose warmup the log shows.
func (l *Log) Warmups() []Warmup {
	if l.format.Warmups == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.format.Warmups()
}
