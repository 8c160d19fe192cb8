package gaudi

import (
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
)

const (
	// steadyPasses is how many decodes in one bucket must precede a pass for the host to be in step
	// with the device.
	steadyPasses = 2
	// longestStretch is the most passes that are timed together.
	longestStretch = 16
)

// passClock gets times from the moments at which the host began each pass, which is all that the
// profiler shows. The host may run a step ahead of the device, so a pass's cost can show in the gap
// after a later one. Among equal decodes that makes no difference. So the clock is read only there,
// and the passes between two readings are timed together.
type passClock struct {
	timed engines.StepTimer

	// stretch has the bucket of each pass since the clock was read, at began. It is empty if they
	// cannot be timed.
	stretch []bucketing.Shape
	began   time.Duration

	last    bucketing.Shape // the bucket of the last pass
	repeats int             // how many passes in a row ran in it
	prompts int             // how many have run since the last decode
}

func (c *passClock) add(shape, bucket bucketing.Shape, at time.Duration) {
	if bucket != c.last {
		c.last, c.repeats = bucket, 0
	}
	steady := shape.Phase == bucketing.Decode && c.repeats >= steadyPasses
	c.repeats++

	// A decode with no sequence but those of the prompts before it may follow an idle time.
	mayHaveIdled := shape.Phase == bucketing.Decode && shape.Batch <= c.prompts
	if shape.Phase == bucketing.Decode {
		c.prompts = 0
	} else {
		c.prompts += shape.Batch
	}

	switch {
	case bucket.Validate() != nil || mayHaveIdled:
		c.stretch = c.stretch[:0]
	case steady:
		if len(c.stretch) > 0 && at > c.began {
			c.timed(c.stretch, at-c.began)
		}
		c.stretch, c.began = append(c.stretch[:0], bucket), at
	case len(c.stretch) == longestStretch:
		c.stretch = c.stretch[:0]
	case len(c.stretch) > 0:
		c.stretch = append(c.stretch, bucket)
	}
}
