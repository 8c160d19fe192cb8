package gaudi

import (
	"bytes"
	"cmp"
	"io"
	"math"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

const (
	// maxEvent is far more than any event's length.
	maxEvent = 64 << 10
	// openingSteps is how many steps tell one group of ranks from another.
	openingSteps = 16
)

// Profile is a writer that reads one of vllm-gaudi's profiler files. The file is a JSON array that
// is never closed, and may start or end within an event.
type profile struct {
	limits bucketing.Limits
	usage  bucketing.Usage
	// Warmed means that the end of warmup has been read, and the steps before it dropped.
	Warmed bool

	partial      []byte
	paddedBlocks int // of the last forward pass
	opening      []bucketing.Shape
	startMicros  float64
}

// newProfile uses the block size in limits until the file gives its own, and ContiguousPA.
func newProfile(limits bucketing.Limits) *profile {
	return &profile{limits: bucketing.Limits{BlockSize: limits.BlockSize, ContiguousPA: limits.ContiguousPA}, usage: bucketing.Usage{}}
}

// Limits has the block size and KV blocks, if the file gives them.
func (p *profile) Limits() bucketing.Limits { return p.limits }

// TakeUsage returns the steps since the last call. Until warmup is over, they may be its passes.
func (p *profile) TakeUsage() bucketing.Usage {
	usage := p.usage
	p.usage = bucketing.Usage{}
	return usage
}

// Repeats reports whether p began with the same steps as other and at the same time, as the
// stages of a pipeline do.
func (p *profile) Repeats(other *profile) bool {
	const togetherMicros = 5e6
	n := min(len(p.opening), len(other.opening))
	return n > 0 && math.Abs(p.startMicros-other.startMicros) < togetherMicros && slices.Equal(p.opening[:n], other.opening[:n])
}

// Write never fails. Every key that matters comes before an event's first closing brace, so the
// text is simply cut at those.
func (p *profile) Write(chunk []byte) (int, error) {
	for rest := chunk; len(rest) > 0; {
		text, after, closed := bytes.Cut(rest, []byte("}"))
		if !closed || len(p.partial) > 0 {
			p.partial = append(p.partial, text[:min(len(text), maxEvent-len(p.partial))]...)
			text = p.partial
		}
		if closed {
			p.event(text)
			p.partial = p.partial[:0]
		}
		rest = after
	}
	return len(chunk), nil
}

// counters are the figures of one forward pass. Those that a version lacks stay -1.
type counters struct {
	phase                    bucketing.Phase
	batch, paddedBatch       int
	longest, paddedQuery     int
	context, blocks          int
	paddedBlocks             int
	utilization, startMicros []byte
}

func (p *profile) event(text []byte) {
	c := counters{context: -1, blocks: -1, paddedBlocks: -1}
	for {
		var key []byte
		if key, text = nextKey(text); key == nil {
			break
		}
		if name, ok := bytes.CutPrefix(key, []byte("decode_")); ok {
			c.phase, key = bucketing.Decode, name
		} else if name, ok := bytes.CutPrefix(key, []byte("prompt_")); ok {
			key = name
		}
		switch string(key) {
		case "name":
			if !bytes.HasPrefix(text, []byte(`"utils"`)) {
				p.span(text)
				return
			}
		case "ts":
			c.startMicros = text
		case "batch_size":
			c.batch = logtext.Number(text)
		case "bucket_batch_size":
			c.paddedBatch = logtext.Number(text)
		case "seq_len":
			c.longest = logtext.Number(text)
		case "bucket_seq_len":
			c.paddedQuery = logtext.Number(text)
		case "ctx_len":
			c.context = logtext.Number(text)
		case "bucket_ctx_blocks":
			c.paddedBlocks = logtext.Number(text)
		case "batch_token_utilization":
			c.utilization = text
		case "cache_num_blocks_used":
			c.blocks = logtext.Number(text)
		case "const_block_size":
			p.learn(bucketing.Limits{BlockSize: logtext.Number(text)})
		case "const_cache_num_blocks":
			p.learn(bucketing.Limits{KVBlocks: logtext.Number(text)})
		}
	}
	// The time comes first, so an event without one has lost its start.
	if shape := p.shape(&c); c.startMicros != nil && shape.Validate() == nil {
		p.usage[shape]++
		if len(p.opening) == 0 {
			p.startMicros = decimal(c.startMicros)
		}
		if len(p.opening) < openingSteps {
			p.opening = append(p.opening, shape)
		}
	}
}

func (p *profile) learn(limits bucketing.Limits) {
	if limits.Validate() == nil {
		p.limits = limits.Or(p.limits)
	}
}

// nextKey returns the next key of a JSON object, and the text from its value on.
func nextKey(text []byte) (key, value []byte) {
	for {
		colon := bytes.IndexByte(text, ':')
		if colon < 0 {
			return nil, nil
		}
		before := text[:colon]
		for text = text[colon+1:]; len(text) > 0 && text[0] == ' '; {
			text = text[1:]
		}
		if open := bytes.IndexByte(before, '"'); open >= 0 && open < colon-1 {
			key = before[open+1 : colon-1]
			if bytes.IndexByte(key, '"') >= 0 { // the value before it was a string
				key = key[bytes.LastIndexByte(key, '"')+1:]
			}
			return key, text
		}
	}
}

// decimal reads the number that text starts with, or 0.
func decimal(text []byte) float64 {
	if end := bytes.IndexAny(text, ", \r\n"); end >= 0 {
		text = text[:end]
	}
	value, err := strconv.ParseFloat(string(text), 64)
	if err != nil {
		return 0
	}
	return value
}

// span reads an event that is written when it ends. text starts at its name.
func (p *profile) span(text []byte) {
	switch {
	case bytes.HasPrefix(text, []byte(`"model_forward_`)):
		p.paddedBlocks = logtext.NumberAfter(text, "_ctx")
	case bytes.HasPrefix(text, []byte(`"warmup"`)):
		clear(p.usage)
		p.Warmed, p.opening = true, nil
	}
}

// shape is the key that the engine looked up. Where the counters do not give it exactly, its
// blocks are the most that they allow.
func (p *profile) shape(c *counters) bucketing.Shape {
	blockSize := cmp.Or(p.limits.BlockSize, usualBlockSize)
	padded := c.paddedBlocks
	if padded < 0 { // before 0.19
		padded = p.paddedBlocks
	}
	switch {
	case c.phase == bucketing.Prefill && c.context >= 0:
		return bucketing.PrefillShape(c.batch, c.longest, bucketing.CeilDiv(c.context, blockSize))
	case c.phase == bucketing.Prefill:
		return bucketing.PrefillShape(c.batch, c.longest, bucketing.CeilDiv(padded, max(1, c.paddedBatch)))
	case p.limits.ContiguousPA && padded > 0: // the highest block id is reported only padded
		return bucketing.DecodeShape(c.batch, padded)
	case c.blocks >= 0:
		return bucketing.DecodeShape(c.batch, c.blocks)
	}
	// The longest sequence is known. Each of the others may waste all but one token of a block.
	longest := bucketing.CeilDiv(c.longest, blockSize)
	blocks := c.batch * longest
	if tokens := math.Round(decimal(c.utilization) * float64(c.paddedBatch*c.paddedQuery)); tokens >= float64(c.longest) && tokens < math.MaxInt32 {
		blocks = min(blocks, longest+(int(tokens)-c.longest+(c.batch-1)*(blockSize-1))/blockSize)
	}
	if padded > 0 {
		blocks = min(blocks, padded)
	}
	return bucketing.DecodeShape(c.batch, blocks)
}

func newProfileReader() engines.ProfileReader {
	var earlier []*profile
	return func(file io.Reader, limits bucketing.Limits) (engines.Profile, error) {
		p := newProfile(limits)
		_, err := io.Copy(p, file)
		repeat := slices.ContainsFunc(earlier, p.Repeats)
		earlier = append(earlier, p)
		return engines.Profile{Limits: p.limits, Usage: p.TakeUsage(), Repeat: repeat}, err
	}
}
