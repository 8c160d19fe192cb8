package enginelog

import (
	"bytes"
	"regexp"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

var gaudiRules = []rule{
	onStep("[fwd] (", func(l *Log, line, rest []byte) bool {
		shape, ok := configuration(rest)
		if ok {
			l.count(l.process(line), shape, 1)
		}
		return ok
	}),
	on("was not warmed-up!", gaudiMiss),
	on("Generated ", gaudiList),
	on("[Warmup][", func(l *Log, line, rest []byte) {
		s := l.process(line)
		if s.stage != warming {
			s.endWarmup() // what came before was warmup too
			l.startWarmup(s)
		}
		l.warmupLine(s, line, rest)
	}),
	on(" warmup processing: ", func(l *Log, line, rest []byte) {
		if contains(line, "Prompt warmup") {
			l.bar("Prompt", rest)
		} else {
			l.bar("Decode", rest)
		}
	}),
	on("Warmup finished in ", func(l *Log, line, _ []byte) {
		s := l.process(line)
		s.endWarmup()
		l.warmups.end(s, line)
		l.facts.WarmupRan = true
	}),
	on("Warmup finished in ", totals),
	on("Skipping warmup", func(l *Log, line, _ []byte) {
		s := l.process(line)
		s.keep(l.usage)
		s.endWarmup()
		l.facts.WarmupSkipped = true
	}),
	on("Usable num_blocks: ", gaudiBlocks),
	on("# HPU blocks: ", gaudiBlocks),
	on("# hpu blocks: ", gaudiBlocks),
	on("use_contiguous_pa: ", func(l *Log, _, rest []byte) { l.facts.Limits.ContiguousPA = bytes.HasPrefix(rest, []byte("True")) }),
	on("VLLM_PROMPT_BS_BUCKET_MAX: ", func(l *Log, _, rest []byte) { l.learn(bucketing.Limits{MaxPrefillBatch: number(rest)}) }),
	on("were omitted during warmup", func(l *Log, _, _ []byte) { l.note("vllm-gaudi omitted buckets of its file") }),
	on("Profiler enabled for: ", func(l *Log, line, rest []byte) {
		if l.facts.Profilers == nil {
			l.facts.Profilers = map[string]bool{}
		}
		if id := profilerID.Find(rest); id != nil && len(l.facts.Profilers) < maxSources {
			l.facts.Profilers["server_events_"+string(id)+".json"] = !l.process(line).follower
		}
	}),
}

var profilerID = regexp.MustCompile(`^[\w.-]+`)

func gaudiBlocks(l *Log, _, rest []byte) { l.learn(bucketing.Limits{KVBlocks: number(rest)}) }

// configuration reads the rest of a tuple in any of the forms that the plugin and the fork have
// logged: (phase, batch, query, blocks), or (phase, batch, query or blocks).
func configuration(tuple []byte) (bucketing.Shape, bool) {
	tuple, _, closed := bytes.Cut(tuple, []byte(")"))
	for _, word := range [...]string{"decode", "prompt", "prefill"} {
		if _, fields, found := bytes.Cut(tuple, []byte(word)); found && closed {
			phase := bucketing.Prefill
			if word == "decode" {
				phase = bucketing.Decode
			}
			shape, ok := gaudiShape(phase, appendNumbers(make([]int, 0, 4), fields))
			if ok && phase == bucketing.Prefill { // the tuple has the blocks of the whole batch
				shape.Blocks = bucketing.CeilDiv(shape.Blocks, shape.Batch)
			}
			return shape, ok
		}
	}
	return bucketing.Shape{}, false
}

func gaudiShape(phase bucketing.Phase, n []int) (shape bucketing.Shape, ok bool) {
	switch {
	case len(n) != 2 && len(n) != 3:
	case phase == bucketing.Decode:
		shape = bucketing.DecodeShape(n[0], n[len(n)-1])
	case len(n) == 2:
		shape = bucketing.PrefillShape(n[0], n[1], 0)
	default:
		shape = bucketing.PrefillShape(n[0], n[1], n[2])
	}
	return shape, shape.Validate() == nil
}

// gaudiMiss counts a shape once, though every rank reports it.
func gaudiMiss(l *Log, line, _ []byte) {
	_, tuple, _ := bytes.Cut(line, []byte("Configuration: "))
	shape, ok := configuration(tuple)
	if !ok {
		l.note("vllm-gaudi reported a shape of another kind than (phase, batch, query, blocks), as unified attention does")
	} else if !l.missed[shape] && len(l.missed) < maxRemembered {
		l.missed[shape] = true
		l.misses[shape]++
	}
}

var listPattern = regexp.MustCompile(`^\d+ (prompt|decode) buckets[^:]*: \[`)

// gaudiList reads "36 prompt buckets [bs, query, num_blocks]: [(1, 128, 0), ...]", which precedes warmup.
func gaudiList(l *Log, line, rest []byte) {
	m := listPattern.FindSubmatch(rest[:min(len(rest), 100)])
	if m == nil {
		return
	}
	l.startWarmup(l.process(line))
	phase, _ := bucketing.ParsePhase(string(m[1]))
	var buckets []bucketing.Shape
	list, _, _ := bytes.Cut(rest[len(m[0]):], []byte("]"))
	for tuple := range bytes.SplitSeq(list, []byte(")")) {
		if shape, ok := gaudiShape(phase, appendNumbers(make([]int, 0, 4), tuple)); ok {
			buckets = append(buckets, shape)
		}
	}
	l.list(phase, buckets)
}
