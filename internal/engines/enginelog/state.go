package enginelog

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// These bound what a log can make its reader remember.
const (
	MaxShapes  = 1 << 16
	MaxSources = 1 << 12
	maxNotes   = 32
)

// State is what the rules of a [Format] write to. Only a rule may use it, while it is called.
type State struct {
	Options Options
	Facts   Facts
	// Usage and Misses are the steps, and those without a graph, that have not been taken yet. A
	// log that also shows the steps of warmup, or those of several ranks, uses [Source.Count].
	Usage, Misses bucketing.Usage

	sources      map[string]*Source
	bars         map[string]int // the progress of each warmup bar
	sawRayWorker bool
}

func newState(options Options) State {
	return State{
		Options: options,
		Usage:   bucketing.Usage{},
		Misses:  bucketing.Usage{},
		sources: map[string]*Source{},
		bars:    map[string]int{},
	}
}

// Time reports how long one step of traffic took.
func (s *State) Time(shape bucketing.Shape, took time.Duration) {
	if s.Options.OnTime != nil && took > 0 && shape.Validate() == nil {
		s.Options.OnTime(shape, took)
	}
}

// Note adds to [Facts.Notes], once.
func (s *State) Note(text string) { s.Facts.Notes = appendNew(s.Facts.Notes, text) }

// Caveat adds to [Facts.Caveats], once.
func (s *State) Caveat(text string) { s.Facts.Caveats = appendNew(s.Facts.Caveats, text) }

func appendNew(texts []string, text string) []string {
	if len(texts) >= maxNotes || slices.Contains(texts, text) {
		return texts
	}
	return append(texts, text)
}

// Set keeps a value in [Facts.Settings].
func (s *State) Set(name, value string) {
	if s.Facts.Settings == nil {
		s.Facts.Settings = map[string]string{}
	}
	s.Facts.Settings[name] = value
}

// List replaces the listed buckets of a phase with the valid ones among buckets.
func (s *State) List(phase bucketing.Phase, buckets []bucketing.Shape) {
	buckets = slices.DeleteFunc(buckets, func(bucket bucketing.Shape) bool { return bucket.Validate() != nil })
	listed := s.Facts.Listed
	s.Facts.Listed = listed.Without(listed.Phase(phase)).Union(buckets)
}

// Sized makes the buckets of a list of sizes, such as "1, 2, 4".
func Sized(phase bucketing.Phase, list []byte) []bucketing.Shape {
	var buckets []bucketing.Shape
	for _, size := range logtext.AppendNumbers(nil, list) {
		if phase == bucketing.Decode {
			buckets = append(buckets, bucketing.DecodeShape(size, 0))
		} else {
			buckets = append(buckets, bucketing.PrefillShape(1, size, 0))
		}
	}
	return buckets
}

// Learn takes the limits that are given and in range.
func (s *State) Learn(limits bucketing.Limits) {
	for _, field := range limits.Fields() {
		if *field.Value > field.Max {
			*field.Value = 0
		}
	}
	s.Facts.Limits = limits.Or(s.Facts.Limits)
}

// Progress notes that so many graphs of the named part of warmup are done.
func (s *State) Progress(name string, done int) { s.bars[name] = max(s.bars[name], done) }

var barPattern = regexp.MustCompile(`\|\s*(\d+)/(\d+) \[`)

// Bar is [State.Progress] for a tqdm progress bar. It returns the bar's total, or 0.
func (s *State) Bar(name string, text []byte) int {
	match := barPattern.FindSubmatch(text)
	if match == nil {
		return 0
	}
	s.Progress(name, logtext.Number(match[1]))
	return logtext.Number(match[2])
}

var flagPattern = regexp.MustCompile(`--[\w-]+`)

// RejectedFlags is the rule for what argparse says of flags that it does not know.
var RejectedFlags = On("error: unrecognized arguments", func(s *State, _, rest []byte) {
	s.Facts.Rejected = flagPattern.FindAllString(string(rest), maxNotes)
})

var credentials = regexp.MustCompile(`^(\w+://)(?:[^/]*@)?([^?#]*).*`)

// ModelName makes a model's name fit to be saved: a URL loses its password and its signature.
func ModelName(model string) string {
	return credentials.ReplaceAllString(strings.ToValidUTF8(model, ""), "$1$2")
}
