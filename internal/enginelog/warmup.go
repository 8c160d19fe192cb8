package enginelog

import (
	"cmp"
	"maps"
	"math"
	"regexp"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// DefaultGaudiBlockSize is vllm-gaudi's block size for all but hybrid models.
const DefaultGaudiBlockSize = 128

// Warmup is what it took vllm-gaudi to warm one bucket.
type Warmup struct {
	Bucket bucketing.Shape
	// Seconds is NaN if the lines have no time, and Bytes if they do not show the memory after.
	Seconds, Bytes float64
}

// A mark is a line that is logged just before a bucket is warmed.
type mark struct {
	pass        string // Prompt, Decode, Graph/Prompt or Graph/Decode
	index, last int
	bucket      bucketing.Shape
	at          time.Time
	freeBytes   float64
}

type passKey struct {
	pass   string
	bucket bucketing.Shape
}

// warmups takes each bucket's time and memory from the differences between marks.
type warmups struct {
	open   map[*source]mark
	seen   map[passKey]bool
	passes map[string][]Warmup // in the order of the log
}

var (
	markPattern = regexp.MustCompile(`^((?:Graph/)?(Prompt|Decode))\]\[(\d+)/(\d+)\] batch_size:(\d+) (.*)free_mem:(\S+) ([KMGT]?)i?B`)
	// Container runtimes stamp lines to the nanosecond; the engine itself, to the second.
	stampPattern = regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)`)
	clockPattern = regexp.MustCompile(`\d\d-\d\d \d\d:\d\d:\d\d`)
)

func lineTime(line []byte) time.Time {
	at, err := time.Parse(time.RFC3339Nano, string(stampPattern.Find(line)))
	if err != nil {
		at, _ = time.Parse("01-02 15:04:05", string(clockPattern.Find(line))) // zero if there is none
	}
	return at
}

func (l *Log) warmupLine(s *source, line, rest []byte) {
	m := markPattern.FindSubmatch(rest)
	if m == nil || s.follower {
		return
	}
	next := mark{pass: string(m[1]), index: number(m[3]), last: number(m[4]), at: lineTime(line), freeBytes: byteSize(m[7], m[8])}
	batch, query, blocks := number(m[5]), max(numberAfter(m[6], "query_len:"), numberAfter(m[6], "seq_len:")), numberAfter(m[6], "num_blocks:")
	switch decode := string(m[2]) == "Decode"; {
	case decode && blocks == 0: // the oldest form has the length of each sequence
		next.bucket = bucketing.DecodeShape(batch, batch*bucketing.CeilDiv(query, cmp.Or(l.facts.Limits.BlockSize, DefaultGaudiBlockSize)))
	case decode:
		next.bucket = bucketing.DecodeShape(batch, blocks)
	case query == 0: // some versions of the fork give the length this label
		next.bucket = bucketing.PrefillShape(batch, blocks, 0)
	default:
		next.bucket = bucketing.PrefillShape(batch, query, blocks)
	}
	if next.bucket.Validate() != nil {
		return
	}
	l.bars[string(m[2])] = max(l.bars[string(m[2])], next.index-1)
	l.warmups.close(s, next)
	if l.warmups.open == nil {
		l.warmups = warmups{map[*source]mark{}, map[passKey]bool{}, map[string][]Warmup{}}
	}
	if len(l.warmups.open) < maxSources {
		l.warmups.open[s] = next
	}
}

// end closes the last mark at the line that ends warmup, which has a time but no free memory.
func (w *warmups) end(s *source, line []byte) {
	w.close(s, mark{index: 1, at: lineTime(line), freeBytes: math.NaN()})
	delete(w.open, s)
}

// close measures the open mark if next follows it directly, so that a cut log does no harm.
func (w *warmups) close(s *source, next mark) {
	open, ok := w.open[s]
	follows := next.pass == open.pass && next.index == open.index+1 || next.index == 1 && open.index == open.last
	if !ok || !follows || len(w.seen) >= maxRemembered {
		return
	}
	cost := Warmup{open.bucket, math.NaN(), max(0, open.freeBytes-next.freeBytes)}
	if !open.at.IsZero() && !next.at.IsZero() && !next.at.Before(open.at) {
		cost.Seconds = next.at.Sub(open.at).Seconds()
	}
	// The first pass counts: a bucket that is run again has been compiled already.
	if key := (passKey{open.pass, open.bucket}); !w.seen[key] {
		w.seen[key] = true
		w.passes[open.pass] = append(w.passes[open.pass], cost)
	}
}

// Warmups lists the buckets whose warmup the log shows, in order. Where the fork compiles a bucket
// and captures it in separate passes, they are added up.
func (l *Log) Warmups() []Warmup {
	l.mu.Lock()
	defer l.mu.Unlock()
	total := map[bucketing.Shape]Warmup{}
	for _, pass := range l.warmups.passes {
		pass = slices.Clone(pass)
		spread(pass, func(w *Warmup) *float64 { return &w.Seconds })
		spread(pass, func(w *Warmup) *float64 { return &w.Bytes })
		for _, cost := range pass {
			sum := total[cost.Bucket]
			total[cost.Bucket] = Warmup{cost.Bucket, sum.Seconds + cost.Seconds, sum.Bytes + cost.Bytes}
		}
	}
	return slices.SortedFunc(maps.Values(total), func(a, b Warmup) int { return a.Bucket.Compare(b.Bucket) })
}

// spread shares each difference with the buckets beside it that showed none. The log has whole
// seconds and four digits of memory, so a bucket that seems free has only been rounded away.
func spread(pass []Warmup, field func(*Warmup) *float64) {
	var groups [][]*float64
	var group []*float64
	for i := range pass {
		if value := field(&pass[i]); !math.IsNaN(*value) {
			if group = append(group, value); *value > 0 {
				groups, group = append(groups, group), nil
			}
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
