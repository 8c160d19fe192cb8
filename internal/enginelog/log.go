// Package enginelog reads what vllm-gaudi, vLLM and SGLang write about themselves: the shapes of
// their steps, their limits and their warmup. Live output and saved files take the same path.
//
// Nothing is anchored to the start of a line, so prefixes from kubectl, docker or Ray do no harm.
package enginelog

import (
	"bytes"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	sglangrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	vllmrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

// Bounds on what a log can make us remember.
const (
	maxRemembered = 1 << 16
	maxSources    = 1 << 12
	maxNotes      = 32
)

// Facts are what an engine has said about itself so far. A zero field has not been said.
type Facts struct {
	Model  string
	Limits bucketing.Limits
	// KVTokens is the size of a CUDA engine's cache.
	KVTokens int
	// Listed are the buckets that the engine says it holds. Of vLLM's graphs they are the
	// piecewise ones, one for each size.
	Listed bucketing.Set
	// FullGraphs is how many decode graphs vLLM captured.
	FullGraphs int
	// Warmed counts the graphs that have been warmed.
	Warmed int
	// WarmupSeconds and GraphBytes are what warmup took on one rank, by the engine's own account.
	WarmupSeconds, GraphBytes float64
	// Ready means that the server has finished starting.
	Ready bool
	// Silenced means that the engine has said that it will log no steps.
	Silenced bool
	// Rejected are the flags that the engine did not know.
	Rejected []string
	// ListedArgs means that vLLM has logged its arguments, so a limit that it left out is a default.
	ListedArgs bool
	// Notes say how the engine has departed from its settings.
	Notes []string

	// WarmupRan and WarmupSkipped say how vllm-gaudi's warmup ended.
	WarmupRan, WarmupSkipped bool
	// Profilers maps the name of each of vllm-gaudi's profiler files to whether it belongs to the
	// first rank of a group.
	Profilers map[string]bool
}

// Options say what a log may leave unsaid.
type Options struct {
	// SpeculativeTokens tells vLLM's decode steps from mixed ones.
	SpeculativeTokens int
	// DecodeLogInterval is how many steps each of SGLang's decode lines stands for. Zero means
	// what the log says, or else SGLang's default.
	DecodeLogInterval int
	// HideSteps makes [Log.Line] pick out the lines that were switched on for recording.
	HideSteps bool
	// ShowDecodeEvery exempts every so many of SGLang's decode lines, which it logs unasked.
	ShowDecodeEvery int
}

// Log reads one engine's output. It is safe for concurrent use.
type Log struct {
	options Options
	rules   []rule

	mu      sync.Mutex
	facts   Facts
	usage   bucketing.Usage
	sources map[string]*source
	missed  map[bucketing.Shape]bool
	misses  bucketing.Usage
	bars    map[string]int // the progress of each warmup bar
	sawRay  bool
	plain   []byte

	decodeInterval, decodeLines int
	warmups                     warmups
}

// A rule reads the lines that hold its marker. rest is what follows the marker.
type rule struct {
	marker []byte
	read   func(l *Log, line, rest []byte)
	// step is set in place of read for lines that come once a step.
	step func(l *Log, line, rest []byte) (hide bool)
}

func on(marker string, read func(l *Log, line, rest []byte)) rule {
	return rule{marker: []byte(marker), read: read}
}

func onStep(marker string, step func(l *Log, line, rest []byte) bool) rule {
	return rule{marker: []byte(marker), step: step}
}

// New reads the output of the named engine. Under any other name it knows only the lines of
// vLLM's server that do not depend on the device.
func New(engine string, options Options) *Log {
	l := &Log{
		options: options, usage: bucketing.Usage{}, misses: bucketing.Usage{},
		sources: map[string]*source{}, missed: map[bucketing.Shape]bool{}, bars: map[string]int{},
	}
	switch engine {
	case gaudi.Name:
		l.rules = slices.Concat(gaudiRules, serverRules)
	case vllmrules.Name:
		l.rules = slices.Concat(vllmRules, serverRules)
	case sglangrules.Name:
		l.rules = sglangRules
	default:
		l.rules = serverRules
	}
	return l
}

// Line reads one line, and reports whether it is one to hide.
func (l *Log) Line(line []byte) (hide bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if bytes.IndexByte(line, escape) >= 0 {
		l.plain = appendPlain(l.plain[:0], line)
		line = l.plain
	}
	for i := range l.rules {
		r := &l.rules[i]
		switch _, rest, found := bytes.Cut(line, r.marker); {
		case found && r.step != nil:
			return r.step(l, line, rest) && l.options.HideSteps
		case found:
			r.read(l, line, rest)
		}
	}
	return false
}

// Facts returns a copy of what is known so far.
func (l *Log) Facts() Facts {
	l.mu.Lock()
	defer l.mu.Unlock()
	facts := l.facts
	facts.Notes, facts.Profilers = slices.Clone(facts.Notes), maps.Clone(facts.Profilers)
	for _, done := range l.bars {
		facts.Warmed += done
	}
	return facts
}

// TakeUsage returns the steps since the last call, without those of warmup. From vllm-gaudi's log
// they are padded already.
func (l *Log) TakeUsage() bucketing.Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.sources {
		s.keep(l.usage)
	}
	usage := l.usage
	l.usage = bucketing.Usage{}
	return usage
}

// TakeMisses returns the shapes that the engine has reported as having no graph since the last
// call. vllm-gaudi reports each shape once, SGLang each step.
func (l *Log) TakeMisses() bucketing.Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	misses := l.misses
	l.misses = bucketing.Usage{}
	return misses
}

func (l *Log) note(text string) {
	if len(l.facts.Notes) < maxNotes && !slices.Contains(l.facts.Notes, text) {
		l.facts.Notes = append(l.facts.Notes, text)
	}
}

// list replaces the listed buckets of a phase.
func (l *Log) list(phase bucketing.Phase, buckets []bucketing.Shape) {
	buckets = slices.DeleteFunc(buckets, func(b bucketing.Shape) bool { return b.Validate() != nil })
	l.facts.Listed = l.facts.Listed.Without(l.facts.Listed.Phase(phase)).Union(buckets)
}

// learn takes the limits that are given and in range.
func (l *Log) learn(limits bucketing.Limits) {
	for _, field := range limits.Fields() {
		if *field.Value > field.Max {
			*field.Value = 0
		}
	}
	l.facts.Limits = limits.Or(l.facts.Limits)
}

var barPattern = regexp.MustCompile(`\|\s*(\d+)/(\d+) \[`)

// bar reads a tqdm progress bar, and returns its total.
func (l *Log) bar(name string, rest []byte) int {
	m := barPattern.FindSubmatch(rest)
	if m == nil {
		return 0
	}
	l.bars[name] = max(l.bars[name], number(m[1]))
	return number(m[2])
}

var flagPattern = regexp.MustCompile(`--[\w-]+`)

func rejected(l *Log, _, rest []byte) {
	l.facts.Rejected = flagPattern.FindAllString(string(rest), maxNotes)
}

var totalsPattern = regexp.MustCompile(`^(\d+) secs, \w+ (\S+) ([KMGT]?)i?B`)

// totals reads "49 secs, allocated 14.19 GiB".
func totals(l *Log, _, rest []byte) {
	if m := totalsPattern.FindSubmatch(rest); m != nil {
		l.facts.WarmupSeconds = float64(number(m[1]))
		if size := byteSize(m[2], m[3]); size > 0 {
			l.facts.GraphBytes = size
		}
	}
}

var credentials = regexp.MustCompile(`^(\w+://)(?:[^/]*@)?([^?#]*).*`)

// ModelName is fit to be saved: a model that is given by URL loses its password and its signature.
func ModelName(model string) string {
	return credentials.ReplaceAllString(strings.ToValidUTF8(model, ""), "$1$2")
}

// NoStepsError explains a log or a run in which an engine reported no step.
func NoStepsError(engine string) error {
	advice := map[string]string{
		gaudi.Name:       "start the engine with VLLM_PROFILER_ENABLED=true and give its server_events_*.json files, or with VLLM_DEBUG=fwd and give its log",
		vllmrules.Name:   "start the engine with --enable-logging-iteration-details, at log level INFO, with one API server and without --disable-log-stats",
		sglangrules.Name: "start the engine with --decode-log-interval 1 at --log-level info, and save its standard error",
	}
	return fmt.Errorf("no steps of %s found: %s; then send it traffic", engine, advice[engine])
}
