package sglangserve

import (
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// stepTimer works out the time of steps from the gaps between decodes, which is all that the log
// shows of time. A gap also holds any prefill or wait that came between.
//
// The scheduler logs a prefill when it picks it, and a decode when its result arrives, which may be
// after it has picked the next step. So only the third decode line in a row is sure to follow a decode.
type stepTimer struct {
	decodesInRow int
	// pending is a prefill that ran alone between decodes, and whose gap has not been logged yet.
	// Its Batch is 0 if there is none.
	pending bucketing.Shape
	// decodeTook has the latest time of a decode of each size.
	decodeTook map[int]time.Duration
}

// forget is for a line after which the order of the steps is unknown.
func (t *stepTimer) forget() {
	t.decodesInRow = 0
	t.pending = bucketing.Shape{}
}

// prefill notes the line of a prefill.
func (t *stepTimer) prefill(shape bucketing.Shape, canBeTimed bool) {
	followsDecode := t.decodesInRow >= 2
	t.forget()
	if canBeTimed && followsDecode {
		t.pending = shape
	}
}

// decode notes the line of a decode, and reports any time that it settles. lag is [Reader.PrefillLag].
func (t *stepTimer) decode(s *enginelog.State, shape bucketing.Shape, gap time.Duration, lag int) {
	t.decodesInRow++
	switch {
	case gap == 0:
	case t.decodesInRow >= 3:
		if t.decodeTook == nil {
			t.decodeTook = map[int]time.Duration{}
		}
		t.decodeTook[shape.Batch] = gap
		s.Time(shape, gap)
	case t.decodesInRow == lag && t.pending.Batch > 0:
		if alone, known := t.decodeTook[shape.Batch]; known {
			s.Time(t.pending, gap-alone)
		}
	}
}

// sinceLastDecode is the gap before a decode of so many requests, or 0 if its line does not show it.
// The line has it as a throughput with two decimals, which is too coarse below one token a second.
func sinceLastDecode(batch []byte, requests int) time.Duration {
	throughput := logtext.DecimalAfter(batch, "gen throughput (token/s): ")
	if throughput < 1 {
		return 0
	}
	return time.Duration(float64(requests) / throughput * float64(time.Second))
}
