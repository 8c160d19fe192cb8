package workload

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat/distuv"
)

const (
	// MaxTokens is the longest request, prompt and output together, that any workload keeps.
	MaxTokens = 1 << 24
	// maxLoaded bounds the requests that are held in memory at once.
	maxLoaded = 10_000_000
	// maxArrival keeps sums of times far from overflow.
	maxArrival = 100 * 365 * 24 * time.Hour
)

// Skipped counts the rows of a trace that became no request.
type Skipped struct {
	Failed  int `json:"failed"` // they have no prompt or no output
	TooLong int `json:"too_long"`
}

// Workload streams the requests of a [Spec]. A trace that has arrival times takes constant memory.
type Workload struct {
	spec Spec
	err  error

	// These describe the requests yielded so far.
	Skipped   Skipped
	Estimated bool // lengths were estimated from text
}

// New returns the workload of spec. Nothing is read before [Workload.All].
func New(spec Spec) *Workload { return &Workload{spec: spec} }

// Err is what ended the last iteration early, if anything did. An empty workload is an error.
func (w *Workload) Err() error { return w.err }

// All yields the requests; check Err afterwards. They are the same each time, but a trace from a
// pipe can be read again only after [Spec.Hold].
func (w *Workload) All() iter.Seq[Request] {
	return func(yield func(Request) bool) {
		*w = Workload{spec: w.spec}
		w.err = w.generate(yield)
	}
}

// Load returns all the requests.
func (w *Workload) Load() ([]Request, error) {
	if w.spec.Endless() {
		return nil, errors.New("--duration with --concurrency does not fix the number of requests: give --requests")
	}
	tooMany := fmt.Errorf("more than the limit of %d requests: give a lower --requests", maxLoaded)
	if w.spec.Requests > maxLoaded {
		return nil, tooMany
	}
	var requests []Request
	for request := range w.All() {
		if len(requests) == maxLoaded {
			return nil, tooMany
		}
		requests = append(requests, request)
	}
	return requests, w.err
}

// generate turns the rows of the trace into requests, going round the trace as often as it takes.
func (w *Workload) generate(yield func(Request) bool) error {
	spec := w.spec
	if err := spec.Validate(); err != nil {
		return err
	}
	rows := newSource(spec)
	clock := newArrivalClock(spec)
	lengths := spec.random(lengthStream)
	mix := spec.random(mixStream)

	yielded := 0
	for round := 0; ; round++ {
		yieldedBefore := yielded
		for request := range rows.round() {
			kept := w.setLengths(&request, lengths)
			if !kept {
				continue
			}
			nanos := clock.next(request.Arrival)
			if spec.Duration > 0 && nanos >= float64(spec.Duration) {
				return nil
			}
			if nanos > float64(maxArrival) {
				return errors.New("the workload lasts over a hundred years: raise --speed or --request-rate")
			}
			request.ID = yielded
			request.Arrival = time.Duration(nanos)
			request.Samples, request.Beam = spec.Mix.draw(mix)
			request.Prefix = prefixInRound(request.Prefix, round)
			if spec.SharedPrefix > 0 {
				request.Prefix = []uint64{0}
				request.PrefixTokens = spec.SharedPrefix
			}
			yielded++
			if !yield(request) || yielded == spec.Requests {
				return nil
			}
		}
		switch {
		case rows.err != nil:
			return rows.err
		case yielded == 0:
			return w.emptyError()
		case yielded == yieldedBefore || !spec.repeats():
			return nil
		}
	}
}

// setLengths gives a row the lengths that the spec asks for, and reports whether it is kept.
func (w *Workload) setLengths(row *Request, random *rand.Rand) (kept bool) {
	around := func(length int) int {
		spread := int(float64(length) * w.spec.RangeRatio)
		return length - spread + random.IntN(2*spread+1)
	}
	w.Estimated = w.Estimated || row.Text != ""
	failed := row.Input == 0 || row.Output == 0
	if w.spec.Input > 0 {
		row.Input = w.spec.SharedPrefix + around(w.spec.Input)
		row.Text = ""
	}
	if w.spec.Output > 0 {
		row.Output = around(w.spec.Output)
	}
	switch {
	case failed:
		w.Skipped.Failed++
		return false
	case row.Input+row.Output > w.spec.longest():
		w.Skipped.TooLong++
		return false
	}
	return true
}

func (w *Workload) emptyError() error {
	name := cmp.Or(w.spec.Trace, "the built-in trace")
	if w.Skipped == (Skipped{}) {
		return fmt.Errorf("%s has no rows", name)
	}
	return fmt.Errorf("%s has no request to send: %d rows have no prompt or no output, and %d are longer than %d tokens",
		name, w.Skipped.Failed, w.Skipped.TooLong, w.spec.longest())
}

// prefixInRound renames the start of a prefix when the trace repeats, so that a prompt shares
// nothing with those of the rounds before.
func prefixInRound(prefix []uint64, round int) []uint64 {
	if round == 0 || len(prefix) == 0 {
		return prefix
	}
	const aboveTracedNames = 40 // bits
	renamed := slices.Clone(prefix)
	renamed[0] ^= uint64(round) << aboveTracedNames
	return renamed
}

// arrivalClock gives each request in turn its arrival.
type arrivalClock struct {
	rate  float64 // of drawn arrivals; zero keeps the trace's own
	speed float64
	gaps  distuv.Gamma // of mean 1

	started bool
	origin  time.Duration // the first arrival in the trace
	nanos   float64       // the latest arrival, before the speed is applied
}

func newArrivalClock(spec Spec) *arrivalClock {
	shape := cmp.Or(spec.Burstiness, 1)
	return &arrivalClock{
		rate:  spec.drawnRate(),
		speed: cmp.Or(spec.Speed, 1),
		gaps:  distuv.Gamma{Alpha: shape, Beta: shape, Src: spec.random(arrivalStream)},
	}
}

// next returns the nanoseconds from the first request to the one that the trace has at traced. They
// are a float, since they may be past the range of a Duration.
func (c *arrivalClock) next(traced time.Duration) float64 {
	switch {
	case !c.started:
		c.started = true
		c.origin = traced
	case c.rate == 0:
		c.nanos = float64(traced - c.origin)
	default:
		c.nanos += c.gaps.Rand() * float64(time.Second) / c.rate
	}
	return c.nanos / c.speed
}
