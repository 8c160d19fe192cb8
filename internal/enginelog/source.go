package enginelog

import (
	"bytes"
	"regexp"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A source is one process of one replica. A log may interleave many, each at its own stage.
type source struct {
	// follower is a rank that repeats the steps of the first rank of its group.
	follower bool
	stage    stage
	// unsure holds the steps from before the log showed the stage, as when its start is cut off.
	unsure bucketing.Usage
}

type stage uint8

const (
	unknown stage = iota
	warming
	serving
)

// count adds steps of a shape, unless they are warmup or a repeat.
func (l *Log) count(s *source, shape bucketing.Shape, steps int) {
	switch {
	case s.follower || s.stage == warming || shape.Validate() != nil:
	case s.stage == serving:
		l.usage[shape] += int64(steps)
	default:
		s.unsure[shape] += int64(steps)
	}
}

// keep takes the unsure steps for traffic.
func (s *source) keep(usage bucketing.Usage) {
	usage.Add(s.unsure)
	clear(s.unsure)
}

// startWarmup keeps the steps before it, which are an earlier run's.
func (l *Log) startWarmup(s *source) {
	s.keep(l.usage)
	s.stage = warming
}

func (s *source) endWarmup() {
	clear(s.unsure)
	s.stage = serving
}

// laterRank matches the tag of any rank but the first of its tensor and pipeline group. The
// fork's first rank has no tag.
var laterRank = regexp.MustCompile(`(?:TP|PP|CP|rank=)[1-9]|VllmWorkerProcess`)

// process is the source of a line from vLLM: its replica, and its tag such as (Worker_TP1 pid=7).
func (l *Log) process(line []byte) *source {
	var tag []byte
	head := line[:min(len(line), 400)]
	for from := 0; ; {
		i := bytes.IndexByte(head[from:], '=') // far rarer than the space that " pid=" starts with
		if i < 0 {
			break
		}
		from += i + 1
		if end := bytes.IndexByte(head[from:], ')'); end >= 0 && bytes.HasSuffix(head[:from], []byte(" pid=")) {
			tag = head[bytes.LastIndexByte(head[:from], '(')+1 : from+end]
		}
	}
	return l.source(replica(line), tag)
}

func (l *Log) source(replica, tag []byte) *source {
	key := append(append(make([]byte, 0, 256), replica...), tag...)
	if s := l.sources[string(key)]; s != nil {
		return s
	}
	s := &source{follower: laterRank.Match(tag), unsure: bucketing.Usage{}}
	if contains(tag, "RayWorkerWrapper") { // its tag has no rank, so the first to speak leads
		s.follower = l.sawRay
		l.sawRay = true
	}
	if len(l.sources) < maxSources {
		l.sources[string(key)] = s
	}
	return s
}

// replica is the prefix that kubectl logs --prefix or docker compose logs gives a line, if any.
func replica(line []byte) []byte {
	word, rest, _ := bytes.Cut(line[:min(len(line), 400)], []byte(" "))
	if bytes.HasPrefix(word, []byte("[pod/")) || bytes.HasPrefix(bytes.TrimLeft(rest, " "), []byte("| ")) {
		return word
	}
	return nil
}
