package enginelog

import (
	"bytes"
	"regexp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// A Source is one process of one replica. A log may interleave many, each at its own stage.
type Source struct {
	// Follower is true of a rank that repeats the steps of the first rank of its group.
	Follower bool

	state *State
	stage stage
	// unsure holds the steps from before the log showed the stage, as when its start is cut off.
	unsure bucketing.Usage
}

type stage uint8

const (
	unknown stage = iota
	warming
	serving
)

// Count adds steps of a shape to the usage, unless they are warmup or a repeat.
func (s *Source) Count(shape bucketing.Shape, steps int) {
	switch {
	case s.Follower || s.stage == warming || shape.Validate() != nil:
	case s.stage == serving:
		s.state.Usage[shape] += int64(steps)
	default:
		s.unsure[shape] += int64(steps)
	}
}

// keepUnsure takes the unsure steps for traffic.
func (s *Source) keepUnsure() {
	s.state.Usage.Add(s.unsure)
	clear(s.unsure)
}

// Warming reports whether the source is between the start and the end of its warmup.
func (s *Source) Warming() bool { return s.stage == warming }

// StartWarmup keeps the steps before it, which are an earlier run's.
func (s *Source) StartWarmup() {
	s.keepUnsure()
	s.stage = warming
}

// EndWarmup drops the steps of a warmup whose start the log did not show.
func (s *Source) EndWarmup() {
	clear(s.unsure)
	s.stage = serving
}

// prefixBytes is how far into a line its prefixes can reach.
const prefixBytes = 400

// Replica returns the source of a line from an engine of which only one process logs steps.
func (s *State) Replica(line []byte) *Source { return s.source(replicaPrefix(line), nil) }

// Process returns the source of a line by its replica and its tag, such as (Worker_TP1 pid=7).
func (s *State) Process(line []byte) *Source {
	var tag []byte
	head := line[:min(len(line), prefixBytes)]
	for from := 0; ; {
		// An equals sign is far rarer than the space that " pid=" starts with, so it is found faster.
		i := bytes.IndexByte(head[from:], '=')
		if i < 0 {
			break
		}
		from += i + 1
		end := bytes.IndexByte(head[from:], ')')
		if end >= 0 && bytes.HasSuffix(head[:from], []byte(" pid=")) {
			tag = head[bytes.LastIndexByte(head[:from], '(')+1 : from+end]
		}
	}
	return s.source(replicaPrefix(line), tag)
}

// laterRank matches the tag of any rank but the first of its tensor and pipeline group. In the
// oldest logs, the first rank has no tag and the others have no number.
var laterRank = regexp.MustCompile(`(?:TP|PP|CP|rank=)[1-9]|VllmWorkerProcess`)

func (s *State) source(replica, tag []byte) *Source {
	key := append(append(make([]byte, 0, 256), replica...), tag...)
	if source := s.sources[string(key)]; source != nil {
		return source
	}
	source := &Source{Follower: laterRank.Match(tag), state: s, unsure: bucketing.Usage{}}
	if logtext.Contains(tag, "RayWorkerWrapper") { // this tag has no rank, so the first to speak leads
		source.Follower = s.sawRayWorker
		s.sawRayWorker = true
	}
	if len(s.sources) < MaxSources {
		s.sources[string(key)] = source
	}
	return source
}

// replicaPrefix is what kubectl logs --prefix or docker compose logs puts before a line, if anything.
func replicaPrefix(line []byte) []byte {
	word, rest, _ := bytes.Cut(line[:min(len(line), prefixBytes)], []byte(" "))
	if bytes.HasPrefix(word, []byte("[pod/")) || bytes.HasPrefix(bytes.TrimLeft(rest, " "), []byte("| ")) {
		return word
	}
	return nil
}
