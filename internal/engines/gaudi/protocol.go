package gaudi

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
)

// A message is one line from the probe. The first rank of each replica sends Hello and gets an
// [answer], sends Installed and gets an empty one, and then sends Warmed and Step without waiting.
// Any process may send Failed, on a connection of its own.
type message struct {
	Hello     *hello  `json:"hello"`
	Installed *lists  `json:"installed"`
	Cause     string  `json:"cause"` // why Installed is not the answer
	Warmed    *warmed `json:"warmed"`
	Step      *step   `json:"step"`
	Failed    string  `json:"failed"`
	// Dropped counts the messages that found no room, while we did not read.
	Dropped int `json:"dropped"`
}

type hello struct {
	Settings settings `json:"settings"`
	Own      lists    `json:"own"`
}

// answer has no Buckets if the engine is to keep its own list.
type answer struct {
	Buckets *lists `json:"buckets,omitempty"`
	// SamplerBatches are batch sizes to warm the sampler for, besides those of the decode buckets.
	SamplerBatches []int `json:"sampler_batches,omitempty"`
}

// tuple is the engine's (batch, query, blocks).
type tuple [3]int

func (t tuple) shape(phase bucketing.Phase) bucketing.Shape {
	return bucketing.Shape{Phase: phase, Batch: t[0], Query: t[1], Blocks: t[2]}
}

// lists are an engine's buckets. Under speculative decoding, Decode has the seeds.
type lists struct {
	Prompt []tuple `json:"prompt"`
	Decode []tuple `json:"decode"`
}

func listsOf(set bucketing.Set) *lists {
	var l lists
	for _, bucket := range set {
		t := tuple{bucket.Batch, bucket.Query, bucket.Blocks}
		if bucket.Phase == bucketing.Prefill {
			l.Prompt = append(l.Prompt, t)
		} else {
			l.Decode = append(l.Decode, t)
		}
	}
	return &l
}

func (l lists) set() bucketing.Set {
	var buckets []bucketing.Shape
	for _, t := range l.Prompt {
		buckets = append(buckets, t.shape(bucketing.Prefill))
	}
	for _, t := range l.Decode {
		buckets = append(buckets, t.shape(bucketing.Decode))
	}
	return bucketing.NewSet(buckets...)
}

// warmed is the warmup of one bucket.
type warmed struct {
	// Buckets has the bucket at the index of its phase, and zeros at the other.
	Buckets [2]tuple      `json:"buckets"`
	Took    time.Duration `json:"nanos"`
	Bytes   int64         `json:"bytes"`
}

const (
	// maxMessageBytes allows for an own list of some 400,000 buckets.
	maxMessageBytes = 8 << 20
	// gatherTime lets steps gather in the socket, since to wake for each would cost more than to read
	// it. The socket holds a few hundred, and the probe keeps any more.
	gatherTime = 100 * time.Millisecond
)

// conversation is our side of one connection.
type conversation struct {
	connection io.Reader
	host       engines.Host
	replies    *json.Encoder
	replica    engines.Replica // nil until Hello
	steps      stepReader
	// stepping means that the start is over, so the probe waits for no reply.
	stepping bool
}

// converse returns when the probe has closed the connection, or has broken the protocol.
func converse(connection io.ReadWriter, host engines.Host) {
	c := &conversation{connection: connection, host: host, replies: json.NewEncoder(connection)}
	lines := bufio.NewScanner(c)
	lines.Buffer(make([]byte, 256<<10), maxMessageBytes)
	lines.Split(wholeLines)
	var err error
	for err == nil && lines.Scan() {
		err = c.take(lines.Bytes())
	}
	err = cmp.Or(err, lines.Err())
	switch {
	case err == nil:
	case c.replica == nil:
		host.Failed(fmt.Errorf("hear the probe: %w", err))
	default:
		c.replica.Lost(fmt.Errorf("hear the probe: %w", err))
	}
}

// wholeLines is a [bufio.SplitFunc] that leaves out a last line which a kill has cut short.
func wholeLines(data []byte, _ bool) (advance int, line []byte, err error) {
	return bufio.ScanLines(data, false)
}

// Read reads from the probe, after a pause if it is only reporting steps.
func (c *conversation) Read(buffer []byte) (int, error) {
	if c.stepping {
		time.Sleep(gatherTime)
	}
	return c.connection.Read(buffer)
}

func (c *conversation) take(line []byte) error {
	var m message
	if err := json.Unmarshal(line, &m); err != nil {
		return err
	}
	switch {
	case m.Failed != "":
		c.host.Failed(fmt.Errorf("the probe does not work in this engine: %s", m.Failed))
		return nil
	case m.Hello != nil:
		return c.answer(*m.Hello)
	case c.replica == nil:
		return errors.New("it did not begin with its settings")
	case m.Dropped > 0:
		c.replica.Lost(fmt.Errorf("the probe dropped %d steps while bucketwarm was held up", m.Dropped))
	case m.Installed != nil:
		var cause error
		if m.Cause != "" {
			cause = errors.New(m.Cause)
		}
		c.replica.Installed(m.Installed.set(), cause)
		return c.replies.Encode(answer{})
	case m.Warmed != nil:
		for phase, t := range m.Warmed.Buckets {
			if bucket := t.shape(bucketing.Phase(phase)); bucket.Validate() == nil {
				c.replica.Warmed(bucket, m.Warmed.Took, max(0, m.Warmed.Bytes))
			}
		}
	case m.Step != nil:
		c.stepping = true
		return c.steps.read(*m.Step)
	}
	return nil
}

func (c *conversation) answer(h hello) error {
	report := h.Settings.report(h.Own.set())
	buckets, replica := c.host.Choose(report)
	c.replica = replica
	c.steps = stepReader{
		replica:    replica,
		contiguous: report.Limits.ContiguousPA,
		// The first stage of a pipeline does not see a step end.
		untimed: h.Settings.PipelineParallel > 1,
	}
	if buckets == nil {
		return c.replies.Encode(answer{})
	}
	return c.replies.Encode(answer{Buckets: listsOf(buckets), SamplerBatches: samplerBatches(report)})
}

// samplerBatches lists the sizes at which the own list warms the sampler for prompts that share a
// pass. Those are sampled at their real number, and a plan may have no decode bucket of that size.
func samplerBatches(report engines.Report) []int {
	var batches []int
	for _, bucket := range report.OwnList.Phase(bucketing.Decode) {
		if bucket.Batch > 1 && bucket.Batch <= report.Limits.MaxPrefillBatch {
			batches = append(batches, bucket.Batch)
		}
	}
	return slices.Compact(batches)
}
