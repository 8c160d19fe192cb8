package gaudi

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

const ms = time.Millisecond

// decodeStep runs in a bucket of the given batch size, which also numbers it.
func decodeStep(batch int, began, handedAt time.Duration) step {
	return step{Number: batch, Decodes: []lookup{{{batch, 9}, {batch, 1, 64}}}, At: [2]time.Duration{began, handedAt}}
}

func sampled(s step) step {
	s.Sampled = true
	return s
}

// deferred adds the wait, if it has an end, for the step before s.
func deferred(s step, waitBegan, waitEnded time.Duration) step {
	s.Deferred = true
	if waitEnded > 0 {
		s.Waits = [][3]int64{{int64(s.Number - 1), int64(waitBegan), int64(waitEnded)}}
	}
	return s
}

// late moves each wait on by one step, as when the host prepares a step before it waits for the last.
func late(steps ...step) []step {
	for i := len(steps) - 1; i > 0; i-- {
		steps[i].Waits = steps[i-1].Waits
	}
	return steps
}

func took(duration time.Duration, batches ...int) timedStep {
	timed := timedStep{Took: duration}
	for _, batch := range batches {
		timed.Buckets = append(timed.Buckets, bucketing.DecodeShape(batch, 64))
	}
	return timed
}

func TestStepTimes(t *testing.T) {
	for name, c := range map[string]struct {
		steps []step
		want  []timedStep
	}{
		"idle time is left out": {
			[]step{sampled(decodeStep(1, 0, 10*ms)), sampled(decodeStep(2, 500*ms, 520*ms))},
			[]timedStep{took(10*ms, 1), took(20*ms, 2)},
		},
		"a step that waited for nothing is timed with the next": {
			[]step{decodeStep(1, 0, ms), sampled(decodeStep(2, 2*ms, 50*ms))},
			[]timedStep{took(50*ms, 1, 2)},
		},
		"unless the engine was idle between them": {
			[]step{decodeStep(1, 0, ms), sampled(decodeStep(2, 900*ms, 950*ms))},
			nil,
		},
		"a busy device ends one step as it begins the next": {
			late(
				deferred(decodeStep(1, 0, ms), 0, 0),
				deferred(decodeStep(2, ms, 2*ms), 2*ms, 10*ms),
				deferred(decodeStep(3, 10*ms, 11*ms), 11*ms, 40*ms),
				deferred(decodeStep(4, 40*ms, 41*ms), 0, 0)),
			[]timedStep{took(10*ms, 1), took(30*ms, 2)},
		},
		"a call that blocks is not charged to the step before it": {
			late(
				deferred(decodeStep(1, 0, 10*ms), 0, 0),
				deferred(decodeStep(2, 10*ms, 40*ms), 40*ms, 40*ms+1),
				deferred(decodeStep(3, 41*ms, 46*ms), 46*ms, 46*ms+1),
				deferred(decodeStep(4, 47*ms, 48*ms), 0, 0)),
			[]timedStep{took(10*ms, 1), took(30*ms, 2)},
		},
	} {
		host := newHost(nil)
		reader := stepReader{replica: host}
		for _, s := range c.steps {
			if err := reader.read(s); err != nil {
				t.Fatal(err)
			}
		}
		if diff := cmp.Diff(c.want, host.timed); diff != "" || host.usage.Steps() != int64(len(c.steps)) {
			t.Errorf("%s: counted %d steps (-want +got):\n%s", name, host.usage.Steps(), diff)
		}
	}
}
