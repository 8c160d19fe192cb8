package gaudi

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
)

// step is what the probe saw of one engine step. Its times are on the engine's monotonic clock.
type step struct {
	Number int `json:"n"`
	// Prompts has the lookup of each prefill pass.
	Prompts []lookup `json:"prompts"`
	// Decodes are the lookups of the one decode pass, whose keys are (batch, blocks). The first
	// fixes the batch size, and the second the blocks. Any more are for attention windows.
	Decodes []lookup `json:"decodes"`
	// At is when the host began the step, and when it had handed all of it to the device.
	At [2]time.Duration `json:"at"`
	// Deferred means that the host waits for the device later, as it does under asynchronous
	// scheduling. Otherwise it has waited if it has Sampled a token.
	Deferred bool `json:"deferred"`
	Sampled  bool `json:"sampled"`
	// Waits has the number, start and end of each such wait for an earlier step.
	Waits [][3]int64 `json:"waits"`
}

// lookup is the key that the engine looked for, and the bucket that it found.
type lookup [2]tuple

const (
	// shortestWait is far more than it takes to fetch the result of a step that has ended already.
	shortestWait = 300 * time.Microsecond
	// longestGap is the most that the host can pause between two steps of a busy engine.
	longestGap = 100 * time.Millisecond
	// mostPending is far more steps than an engine ever has in flight.
	mostPending = 64
)

// stepReader counts the passes of each step, and works out how long the step took.
//
// A call to the device returns before its work ends, so a step ends only when the host has waited
// for it. It begins when the host begins it, or when the step before it ends if that is later. Idle
// time is thus never counted.
type stepReader struct {
	replica    engines.Replica
	contiguous bool
	untimed    bool

	// pending are the steps that the host has not waited for yet.
	pending []span
	lastEnd time.Duration
}

// span is a step, from when the host began it until the host had handed it over.
type span struct {
	number          int
	buckets         []bucketing.Shape
	began, handedAt time.Duration
}

func (r *stepReader) read(s step) error {
	current := span{number: s.Number, began: s.At[0], handedAt: s.At[1]}
	for _, pass := range r.passes(s) {
		if err := cmp.Or(pass.shape.Validate(), pass.bucket.Validate()); err != nil {
			return fmt.Errorf("a step that is not understood: %w", err)
		}
		r.replica.Ran(pass.shape)
		current.buckets = append(current.buckets, pass.bucket)
	}
	if r.untimed {
		return nil
	}
	for _, wait := range s.Waits {
		r.endDeferred(int(wait[0]), time.Duration(wait[1]), time.Duration(wait[2]))
	}
	if len(r.pending) == mostPending {
		r.pending = nil
	}
	r.pending = append(r.pending, current)
	if !s.Deferred && s.Sampled {
		r.endPending()
	}
	return nil
}

type pass struct{ shape, bucket bucketing.Shape }

func (r *stepReader) passes(s step) []pass {
	var passes []pass
	for _, prompt := range s.Prompts {
		passes = append(passes, pass{prompt[0].shape(bucketing.Prefill), prompt[1].shape(bucketing.Prefill)})
	}
	if len(s.Decodes) == 0 {
		return passes
	}
	key, found := s.Decodes[0][0], s.Decodes[0][1]
	decode := pass{bucketing.DecodeShape(key[0], key[1]), found.shape(bucketing.Decode)}
	if r.contiguous && len(s.Decodes) > 1 { // only the second lookup has the highest block id
		key, found = s.Decodes[1][0], s.Decodes[1][1]
		decode.shape.Blocks, decode.bucket.Blocks = key[1], found[2]
	}
	// Past its last bucket the engine keeps the real length.
	decode.bucket.Blocks = max(decode.bucket.Blocks, decode.shape.Blocks)
	return append(passes, decode)
}

// endDeferred ends the step that the host has waited for, from began until ended.
func (r *stepReader) endDeferred(number int, began, ended time.Duration) {
	i := slices.IndexFunc(r.pending, func(s span) bool { return s.number == number })
	if i < 0 {
		return
	}
	waited := r.pending[i]
	r.pending = slices.Delete(r.pending, 0, i+1)
	// The host prepares the next step before it waits. If it then had no need to wait, the device
	// had kept up with it, and the end of the wait would only show the time of that next step.
	if ended-began < shortestWait {
		ended = waited.handedAt
	}
	r.replica.Timed(waited.buckets, ended-max(waited.began, r.lastEnd))
	r.lastEnd = ended
}

// endPending ends the last step, which the host has waited for. Steps before it that sampled no
// token were still running on the device, so they are timed together with it.
func (r *stepReader) endPending() {
	steps := r.pending
	r.pending = nil
	var buckets []bucketing.Shape
	for i, s := range steps {
		if i > 0 && s.began-steps[i-1].handedAt > longestGap {
			return
		}
		buckets = append(buckets, s.buckets...)
	}
	r.replica.Timed(buckets, steps[len(steps)-1].handedAt-steps[0].began)
}
