package gaudi

import (
	"bytes"
	"cmp"
	"regexp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllmserve"
)

// logReader holds what the rules remember of one log.
type logReader struct {
	missed  map[bucketing.Shape]bool
	warmups *warmupLines
	// batchOverridden means that the user has set where the decode batch sizes end.
	batchOverridden bool
}

func logFormat() enginelog.Format {
	r := &logReader{missed: map[bucketing.Shape]bool{}, warmups: newWarmupLines()}
	rules := []enginelog.Rule{
		enginelog.OnStep("[fwd] (", readForward),
		enginelog.On("was not warmed-up!", r.readMiss),
		enginelog.On("Generated ", r.readList),
		enginelog.On("[Warmup][", r.readWarmup),
		enginelog.On(" warmup processing: ", readBar),
		enginelog.On("Warmup finished in ", r.readWarmupEnd),
		enginelog.On("Skipping warmup", func(s *enginelog.State, line, _ []byte) {
			source := s.Process(line)
			source.StartWarmup() // no warmup ran, so any steps before this line were traffic
			source.EndWarmup()
		}),
		enginelog.On("Usable num_blocks: ", readKVBlocks),
		enginelog.On("# HPU blocks: ", readKVBlocks),
		enginelog.On("# hpu blocks: ", readKVBlocks),
		enginelog.On("use_contiguous_pa: ", func(s *enginelog.State, _, rest []byte) {
			s.Facts.Limits.ContiguousPA = bytes.HasPrefix(rest, []byte("True"))
		}),
		enginelog.On("VLLM_PROMPT_BS_BUCKET_MAX: ", func(s *enginelog.State, _, rest []byte) {
			s.Learn(bucketing.Limits{MaxPrefillBatch: logtext.Number(rest)})
		}),
		enginelog.On("Setting granitemoehybrid block_size to ", func(s *enginelog.State, _, rest []byte) {
			s.Learn(bucketing.Limits{BlockSize: logtext.Number(rest), SizeMultiple: graniteChunk})
		}),
		enginelog.On("GDN layers detected", func(s *enginelog.State, _, _ []byte) {
			s.Learn(bucketing.Limits{BlockSize: usualBlockSize, SizeMultiple: gatedDeltaChunk})
		}),
		enginelog.On("  hw: ", func(s *enginelog.State, _, rest []byte) {
			s.Facts.Device = string(wordPattern.Find(rest))
			// This opens the list of the engine's settings, which would name a file of buckets.
			s.Facts.ListIsOwn = true
			// From here on the log is whole, and it would name any other block size.
			s.Facts.Limits.BlockSize = cmp.Or(s.Facts.Limits.BlockSize, usualBlockSize)
		}),
		enginelog.On("VLLM_DECODE_BS_BUCKET_MAX: ", func(*enginelog.State, []byte, []byte) { r.batchOverridden = true }),
		enginelog.On("VLLM_BUCKETING_FROM_FILE: ", listIsNotOwn),
		enginelog.On(" spec decode buckets ", listIsNotOwn), // the list then has more than the seeds
		enginelog.On("were omitted during warmup", func(s *enginelog.State, _, _ []byte) {
			s.Note("vllm-gaudi omitted buckets of its file")
		}),
	}
	return enginelog.Format{Rules: slices.Concat(rules, vllmserve.LogRules), Warmups: r.warmups.list}
}

// The Mamba chunks of the two families of hybrid models, which the log does not show.
const (
	graniteChunk    = 256
	gatedDeltaChunk = 128
)

var wordPattern = regexp.MustCompile(`^\w{1,32}`)

func listIsNotOwn(s *enginelog.State, _, _ []byte) { s.Facts.ListIsOwn = false }

func readKVBlocks(s *enginelog.State, _, rest []byte) {
	s.Learn(bucketing.Limits{KVBlocks: logtext.Number(rest)})
}

func readForward(s *enginelog.State, line, rest []byte) bool {
	shape, ok := parseConfiguration(rest)
	if ok {
		s.Process(line).Count(shape, 1)
	}
	return ok
}

// readMiss counts a shape once, though every rank reports it.
func (r *logReader) readMiss(s *enginelog.State, line, _ []byte) {
	_, tuple, _ := bytes.Cut(line, []byte("Configuration: "))
	shape, ok := parseConfiguration(tuple)
	if !ok {
		s.Note("vllm-gaudi reported a shape of another kind than (phase, batch, query, blocks), " +
			"as unified attention does")
		return
	}
	if !r.missed[shape] && len(r.missed) < enginelog.MaxShapes {
		r.missed[shape] = true
		s.Misses[shape]++
	}
}

var phaseWords = []struct {
	word  []byte
	phase bucketing.Phase
}{
	{[]byte("decode"), bucketing.Decode},
	{[]byte("prompt"), bucketing.Prefill},
	{[]byte("prefill"), bucketing.Prefill},
}

// parseConfiguration reads the rest of a tuple in any of the forms that the plugin and the fork
// before it have logged: (phase, batch, query, blocks), or (phase, batch, query or blocks).
func parseConfiguration(tuple []byte) (bucketing.Shape, bool) {
	tuple, _, closed := bytes.Cut(tuple, []byte(")"))
	if !closed {
		return bucketing.Shape{}, false
	}
	for _, named := range phaseWords {
		_, numbers, found := bytes.Cut(tuple, named.word)
		if !found {
			continue
		}
		shape, ok := parseShape(named.phase, numbers)
		if ok && shape.Phase == bucketing.Prefill { // the tuple has the blocks of the whole batch
			shape.Blocks = bucketing.CeilDiv(shape.Blocks, shape.Batch)
		}
		return shape, ok
	}
	return bucketing.Shape{}, false
}

// parseShape reads the two or three numbers in text.
func parseShape(phase bucketing.Phase, text []byte) (shape bucketing.Shape, ok bool) {
	n := logtext.AppendNumbers(make([]int, 0, 4), text)
	switch {
	case len(n) != 2 && len(n) != 3:
		return shape, false
	case phase == bucketing.Decode:
		shape = bucketing.DecodeShape(n[0], n[len(n)-1])
	case len(n) == 2:
		shape = bucketing.PrefillShape(n[0], n[1], 0)
	default:
		shape = bucketing.PrefillShape(n[0], n[1], n[2])
	}
	return shape, shape.Validate() == nil
}

var listPattern = regexp.MustCompile(`^\d+ (prompt|decode) buckets[^:]*: \[`)

// readList reads "36 prompt buckets [bs, query, num_blocks]: [(1, 128, 0), ...]", which precedes warmup.
func (r *logReader) readList(s *enginelog.State, line, rest []byte) {
	match := listPattern.FindSubmatch(rest[:min(len(rest), 100)])
	if match == nil {
		return
	}
	s.Process(line).StartWarmup()
	phase, _ := bucketing.ParsePhase(string(match[1])) // the pattern has only valid names
	list, _, _ := bytes.Cut(rest[len(match[0]):], []byte("]"))
	var buckets []bucketing.Shape
	for tuple := range bytes.SplitSeq(list, []byte(")")) {
		if shape, ok := parseShape(phase, tuple); ok {
			buckets = append(buckets, shape)
		}
	}
	s.List(phase, buckets)
	// The log leaves out a default max_num_seqs, but the own list ends at it.
	if phase == bucketing.Decode && len(buckets) > 0 && s.Facts.ListIsOwn && !r.batchOverridden {
		s.Learn(bucketing.Limits{MaxNumSeqs: cmp.Or(s.Facts.Limits.MaxNumSeqs, buckets[len(buckets)-1].Batch)})
	}
}

func readBar(s *enginelog.State, line, rest []byte) {
	if logtext.Contains(line, "Prompt warmup") {
		s.Bar(bucketing.Prefill.String(), rest)
	} else {
		s.Bar(bucketing.Decode.String(), rest)
	}
}

func (r *logReader) readWarmup(s *enginelog.State, line, rest []byte) {
	source := s.Process(line)
	if !source.Warming() {
		source.EndWarmup() // what came before was warmup too
		source.StartWarmup()
	}
	if !source.Follower {
		r.warmups.read(s, source, line, rest)
	}
}

func (r *logReader) readWarmupEnd(s *enginelog.State, line, rest []byte) {
	source := s.Process(line)
	source.EndWarmup()
	r.warmups.end(source, line)
	vllmserve.ReadWarmupTotals(s, line, rest)
}
