package gaudi

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"math"
	"slices"
	"time"

	"github.com/buger/jsonparser"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

const (
	// maxEventBytes is far more than any event's length.
	maxEventBytes = 64 << 10
	// openingPasses is how many passes tell one group of ranks from another.
	openingPasses = 16
	// ranksBeginWithin is how far apart the ranks of one group may run their first pass.
	ranksBeginWithin = 5 * time.Second
)

// newProfileReader reads the server_events_*.json files of the engine's profiler.
func newProfileReader() engines.ProfileReader {
	var earlier []*profile
	return func(file io.Reader, limits bucketing.Limits, timed engines.StepTimer) (engines.Profile, error) {
		p := &profile{
			limits: bucketing.Limits{BlockSize: limits.BlockSize, ContiguousPA: limits.ContiguousPA},
			split:  1,
			usage:  bucketing.Usage{},
			clock:  passClock{timed: timed},
		}
		events := bufio.NewScanner(file)
		events.Buffer(make([]byte, 2*maxEventBytes), 2*maxEventBytes)
		events.Split(splitEvents)
		for events.Scan() {
			p.read(events.Bytes())
		}
		repeat := slices.ContainsFunc(earlier, p.repeats)
		earlier = append(earlier, p)
		return engines.Profile{Limits: p.limits, Usage: p.usage, Repeat: repeat}, events.Err()
	}
}

// eventKey is the first key of every event.
var eventKey = []byte(`"pid"`)

// splitEvents is a [bufio.SplitFunc] that cuts a file where each event begins. A file is never valid
// JSON as a whole: its array is not closed, and a kill or a rotation can cut an event in two.
func splitEvents(data []byte, atEOF bool) (advance int, event []byte, err error) {
	switch end := nextEvent(data); {
	case end > 0:
		return end, data[:end], nil
	case len(data) > maxEventBytes:
		return len(data), nil, nil
	case atEOF && len(data) > 0:
		return len(data), data, nil
	}
	return 0, nil, nil
}

// nextEvent returns where the first event begins that is not at the start of data, or 0.
func nextEvent(data []byte) int {
	for from := 1; from < len(data); from++ {
		brace := bytes.IndexByte(data[from:], '{')
		if brace < 0 {
			break
		}
		from += brace
		if bytes.HasPrefix(bytes.TrimLeft(data[from+1:], " \t\r\n"), eventKey) {
			return from
		}
	}
	return 0
}

// profile is what one file has shown so far.
type profile struct {
	limits bucketing.Limits
	// split is how many of the blocks that buckets count make one block of the cache.
	split int
	usage bucketing.Usage
	clock passClock

	// paddedBlocks is that of the last forward pass.
	paddedBlocks int
	// opening has the first passes of traffic, and began is when they did.
	opening []bucketing.Shape
	began   time.Duration
}

// repeats reports whether p began with the same passes as other and at the same time, as the stages
// of a pipeline do.
func (p *profile) repeats(other *profile) bool {
	n := min(len(p.opening), len(other.opening))
	return n > 0 && (p.began-other.began).Abs() < ranksBeginWithin && slices.Equal(p.opening[:n], other.opening[:n])
}

// counterName is the name of the event that follows each pass. Every other event is a span.
const counterName = "utils"

// header is what an event has before its args.
type header struct {
	name, micros []byte
	// end is how far into the event it has been read.
	end int
}

// errHeaderRead stops the parser, so that it goes through the long args only once.
var errHeaderRead = errors.New("the header has been read")

func (h *header) read(key, value []byte, _ jsonparser.ValueType, end int) error {
	switch string(key) {
	case "name":
		h.name = value
		if string(value) != counterName {
			return errHeaderRead
		}
	case "ts":
		h.micros, h.end = value, end
		return errHeaderRead
	}
	return nil
}

// read ignores an event that is not whole.
func (p *profile) read(event []byte) {
	if !bytes.HasPrefix(event, []byte("{")) {
		return
	}
	var h header
	if !errors.Is(jsonparser.ObjectEach(event, h.read), errHeaderRead) {
		return
	}
	switch name := h.name; {
	case string(name) == counterName:
		if args := bytes.IndexByte(event[h.end:], '{'); args >= 0 {
			p.readPass(h.micros, event[h.end+args:])
		}
	case bytes.HasPrefix(name, []byte("model_forward_")):
		p.paddedBlocks = logtext.NumberAfter(name, "_ctx")
	case string(name) == "warmup": // a span is written when it ends, so all before it was warmup
		clear(p.usage)
		p.opening = nil
	}
}

// counters are the figures of one forward pass. Those that a release may lack start at -1.
type counters struct {
	phase                         bucketing.Phase
	batch, paddedBatch            int
	longest, paddedQuery          int
	context, blocks, paddedBlocks int
	// utilization is the real tokens as a share of the padded ones, as a JSON number.
	utilization []byte
	// These are only in a file's first pass.
	cacheBlockSize, cacheBlocks int
}

func (c *counters) read(key, value []byte, _ jsonparser.ValueType, _ int) error {
	if name, ok := bytes.CutPrefix(key, []byte("decode_")); ok {
		c.phase, key = bucketing.Decode, name
	}
	switch string(bytes.TrimPrefix(key, []byte("prompt_"))) {
	case "batch_size":
		c.batch = logtext.Number(value)
	case "bucket_batch_size":
		c.paddedBatch = logtext.Number(value)
	case "seq_len":
		c.longest = logtext.Number(value)
	case "bucket_seq_len":
		c.paddedQuery = logtext.Number(value)
	case "ctx_len":
		c.context = logtext.Number(value)
	case "bucket_ctx_blocks":
		c.paddedBlocks = logtext.Number(value)
	case "batch_token_utilization":
		c.utilization = value
	case "cache_num_blocks_used":
		c.blocks = logtext.Number(value)
	case "const_block_size":
		c.cacheBlockSize = logtext.Number(value)
	case "const_cache_num_blocks":
		c.cacheBlocks = logtext.Number(value)
	}
	return nil
}

func (p *profile) readPass(timestamp, args []byte) {
	c := counters{context: -1, blocks: -1, paddedBlocks: -1}
	whole, _, _ := bytes.Cut(timestamp, []byte("."))
	micros, errTime := jsonparser.ParseInt(whole)
	if errTime != nil || jsonparser.ObjectEach(args, c.read) != nil {
		return
	}
	if c.paddedBlocks < 0 { // before 0.19, only the span before the counters has it
		c.paddedBlocks = p.paddedBlocks
	}
	if c.phase == bucketing.Prefill { // it counts the blocks of the whole batch
		c.paddedBlocks = bucketing.CeilDiv(c.paddedBlocks, max(1, c.paddedBatch))
	}
	p.learnCache(c.cacheBlockSize, c.cacheBlocks)
	shape := p.shape(&c)
	if shape.Validate() != nil {
		return
	}
	at := time.Duration(micros) * time.Microsecond
	p.usage[shape]++
	p.clock.add(shape, tuple{c.paddedBatch, c.paddedQuery, c.paddedBlocks}.shape(c.phase), at)
	if len(p.opening) == 0 {
		p.began = at
	}
	if len(p.opening) < openingPasses {
		p.opening = append(p.opening, shape)
	}
}

// learnCache takes the size of the cache. Some hybrid models split its blocks into smaller ones for
// their buckets, whose size a log or a flag has then given already.
func (p *profile) learnCache(blockSize, blocks int) {
	if blockSize == 0 {
		return
	}
	split := 1
	if known := p.limits.BlockSize; known > 0 && blockSize%known == 0 {
		split = blockSize / known
	}
	limits := bucketing.Limits{BlockSize: blockSize / split, KVBlocks: blocks * split}
	if limits.Validate() == nil {
		p.limits, p.split = limits.Or(p.limits), split
	}
}

// shape is the key that the engine looked up. Where the counters do not give it exactly, its blocks
// are the most that they allow.
func (p *profile) shape(c *counters) bucketing.Shape {
	blockSize := cmp.Or(p.limits.BlockSize, usualBlockSize)
	switch {
	case c.phase == bucketing.Prefill && c.context >= 0:
		return bucketing.PrefillShape(c.batch, c.longest, bucketing.CeilDiv(c.context, blockSize))
	case c.phase == bucketing.Prefill:
		return bucketing.PrefillShape(c.batch, c.longest, c.paddedBlocks)
	case p.limits.ContiguousPA && c.paddedBlocks > 0: // the highest block id is reported only padded
		return bucketing.DecodeShape(c.batch, c.paddedBlocks)
	case c.blocks >= 0 && p.split == 1:
		return bucketing.DecodeShape(c.batch, c.blocks)
	}
	// The longest sequence is known. Each of the others may waste all but one token of a block.
	longest := bucketing.CeilDiv(c.longest, blockSize)
	blocks := c.batch * longest
	utilization, _ := jsonparser.ParseFloat(c.utilization) // 0 if it is absent
	tokens := math.Round(utilization * float64(c.paddedBatch*c.paddedQuery))
	if tokens >= float64(c.longest) && tokens < math.MaxInt32 {
		others := int(tokens) - c.longest + (c.batch-1)*(blockSize-1)
		blocks = min(blocks, longest+others/blockSize)
	}
	if c.paddedBlocks > 0 {
		blocks = min(blocks, c.paddedBlocks)
	}
	return bucketing.DecodeShape(c.batch, blocks)
}
