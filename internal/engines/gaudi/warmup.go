package gaudi

import (
	"cmp"
	"maps"
	"math"
	"regexp"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// A mark is a [Warmup] line, which is logged just before a bucket is warmed.
type mark struct {
	pass        string // such as Prompt or Graph/Decode
	index, last int
	bucket      bucketing.Shape
	at          time.Time
	freeBytes   float64
}

type bucketInPass struct {
	pass   string
	bucket bucketing.Shape
}

// warmupLines takes each bucket's time and memory from the differences between marks.
type warmupLines struct {
	open   map[*enginelog.Source]mark
	seen   map[bucketInPass]bool
	passes map[string][]enginelog.Warmup // in the order of the log
}

func newWarmupLines() *warmupLines {
	return &warmupLines{
		open:   map[*enginelog.Source]mark{},
		seen:   map[bucketInPass]bool{},
		passes: map[string][]enginelog.Warmup{},
	}
}

var markPattern = regexp.MustCompile(
	`^((?:Graph/)?(?i:(Prompt|Decode)))\]\[(\d+)/(\d+)\] batch_size:(\d+) (.*)free_mem:(\S+) ([KMGT]?)i?B`)

func (w *warmupLines) read(s *enginelog.State, source *enginelog.Source, line, rest []byte) {
	match := markPattern.FindSubmatch(rest)
	if match == nil {
		return
	}
	phase, _ := bucketing.ParsePhase(string(match[2])) // the pattern has only valid names
	next := mark{
		pass:      string(match[1]),
		index:     logtext.Number(match[3]),
		last:      logtext.Number(match[4]),
		bucket:    markedBucket(phase, logtext.Number(match[5]), match[6], s.Facts.Limits.BlockSize),
		at:        logtext.Time(line),
		freeBytes: logtext.ByteSize(match[7], match[8]),
	}
	if next.bucket.Validate() != nil {
		return
	}
	s.Progress(phase.String(), next.index-1)
	w.close(source, next)
	if len(w.open) < enginelog.MaxSources {
		w.open[source] = next
	}
}

// markedBucket reads the sizes that follow a mark's batch size.
func markedBucket(phase bucketing.Phase, batch int, sizes []byte, blockSize int) bucketing.Shape {
	query := max(logtext.NumberAfter(sizes, "query_len:"), logtext.NumberAfter(sizes, "seq_len:"))
	blocks := logtext.NumberAfter(sizes, "num_blocks:")
	switch {
	case phase == bucketing.Decode && blocks == 0: // the oldest form has the length of each sequence
		return bucketing.DecodeShape(batch, batch*bucketing.CeilDiv(query, cmp.Or(blockSize, usualBlockSize)))
	case phase == bucketing.Decode:
		return bucketing.DecodeShape(batch, blocks)
	case query == 0: // some versions of the fork label the length as blocks
		return bucketing.PrefillShape(batch, blocks, 0)
	}
	return bucketing.PrefillShape(batch, query, blocks)
}

// end closes the last mark at the line that ends warmup, which has a time but no free memory.
func (w *warmupLines) end(source *enginelog.Source, line []byte) {
	w.close(source, mark{index: 1, at: logtext.Time(line), freeBytes: math.NaN()})
	delete(w.open, source)
}

// close measures the open mark if next follows it directly, so that a cut log does no harm.
func (w *warmupLines) close(source *enginelog.Source, next mark) {
	open, ok := w.open[source]
	continuesPass := next.pass == open.pass && next.index == open.index+1
	startsPass := next.index == 1 && open.index == open.last
	// Only a bucket's first run in a pass counts: by the second it has been compiled.
	key := bucketInPass{open.pass, open.bucket}
	if !ok || !continuesPass && !startsPass || w.seen[key] || len(w.seen) >= enginelog.MaxShapes {
		return
	}
	w.seen[key] = true
	cost := enginelog.Warmup{Bucket: open.bucket, Seconds: math.NaN(), Bytes: max(0, open.freeBytes-next.freeBytes)}
	if !open.at.IsZero() && !next.at.IsZero() && !next.at.Before(open.at) {
		cost.Seconds = next.at.Sub(open.at).Seconds()
	}
	w.passes[open.pass] = append(w.passes[open.pass], cost)
}

// list gives the buckets in order. Where the fork compiles a bucket and captures it in separate
// passes, they are added up.
func (w *warmupLines) list() []enginelog.Warmup {
	totals := map[bucketing.Shape]enginelog.Warmup{}
	for _, pass := range w.passes {
		pass = slices.Clone(pass)
		spread(pass, func(w *enginelog.Warmup) *float64 { return &w.Seconds })
		spread(pass, func(w *enginelog.Warmup) *float64 { return &w.Bytes })
		for _, cost := range pass {
			cost.Seconds += totals[cost.Bucket].Seconds
			cost.Bytes += totals[cost.Bucket].Bytes
			totals[cost.Bucket] = cost
		}
	}
	return slices.SortedFunc(maps.Values(totals), func(a, b enginelog.Warmup) int { return a.Bucket.Compare(b.Bucket) })
}

// spread shares each difference with the buckets beside it that showed none. The log has whole
// seconds and four digits of memory, so a bucket that seems free has only been rounded away.
func spread(pass []enginelog.Warmup, field func(*enginelog.Warmup) *float64) {
	var groups [][]*float64
	var group []*float64
	for i := range pass {
		value := field(&pass[i])
		if math.IsNaN(*value) {
			continue
		}
		group = append(group, value)
		if *value > 0 {
			groups = append(groups, group)
			group = nil
		}
	}
	if last := len(groups) - 1; last >= 0 {
		groups[last] = append(groups[last], group...)
	}
	for _, group := range groups {
		var sum float64
		for _, value := range group {
			sum += *value
		}
		for _, value := range group {
			*value = sum / float64(len(group))
		}
	}
}
