package workload

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"math"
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

// Spec describes a workload. The zero Spec is the built-in trace.
type Spec struct {
	// Trace is the path of a trace or a table of lengths. Empty means the built-in trace.
	Trace string
	// Requests and Duration end the workload, whichever comes first. If either is set and the
	// arrivals are not the trace's own, the trace repeats as often as it takes.
	Requests int
	Duration time.Duration

	Speed  float64       // divides every arrival time; zero means 1
	Jitter time.Duration // the most that a trace's own arrivals are put off, at random
	// Rate replaces the arrivals by random ones, this many a second. Infinity is all at once.
	Rate float64
	// Burstiness is the shape of the gamma distribution of their gaps. One or zero is Poisson, and
	// less than one is burstier.
	Burstiness float64
	// Concurrency bounds the requests in flight. Without a finite Rate it replaces the arrivals.
	Concurrency int

	// Input and Output replace the lengths, give or take RangeRatio of them.
	Input, Output int
	RangeRatio    float64
	Mix           Mix
	// MaxModelLen leaves out the requests that are longer.
	MaxModelLen int
	Seed        uint64
}

// Pace is the part of a workload's timing that depends on when requests end, so that whoever
// sends them has to apply it.
type Pace struct {
	Concurrency int // the most requests in flight; zero means any number
	// Closed makes each request due as soon as there is room for it, until Duration if that is set.
	Closed   bool
	Duration time.Duration
}

// Pace returns what the requests' arrival times leave out.
func (s Spec) Pace() Pace {
	if s.Concurrency > 0 && (s.Rate == 0 || math.IsInf(s.Rate, 1)) {
		return Pace{s.Concurrency, true, s.Duration}
	}
	return Pace{Concurrency: s.Concurrency}
}

func (s Spec) drawnRate() float64 {
	switch {
	case s.Pace().Closed:
		return math.Inf(1)
	case s.Trace == "":
		return cmp.Or(s.Rate, builtinRate)
	}
	return s.Rate
}

// ArrivalRate is the mean of the arrivals a second, or zero if they are a trace's own.
func (s Spec) ArrivalRate() float64 { return s.drawnRate() * cmp.Or(s.Speed, 1) }

// Endless reports whether only its [Pace] ends the workload, so that it cannot be loaded.
func (s Spec) Endless() bool { return s.Pace().Closed && s.Duration > 0 && s.Requests == 0 }

func (s Spec) validate() error {
	finite := func(x float64) bool { return x >= 0 && !math.IsInf(x, 1) }
	switch {
	case !finite(s.Speed):
		return fmt.Errorf("--speed %v: want a number above 0", s.Speed)
	case s.Rate < 0 || math.IsNaN(s.Rate):
		return fmt.Errorf("--request-rate %v: want a number above 0, or inf", s.Rate)
	case !finite(s.Burstiness) || s.Burstiness > 0 && s.Burstiness < 0.001:
		return fmt.Errorf("--burstiness %v: want a number from 0.001 up", s.Burstiness)
	case s.Burstiness != 0 && s.Burstiness != 1 && s.Rate == 0 && s.Trace != "":
		return errors.New("--burstiness shapes random arrivals: give --request-rate too")
	case !finite(s.RangeRatio) || s.RangeRatio >= 1:
		return fmt.Errorf("--random-range-ratio %v: want at least 0 and less than 1", s.RangeRatio)
	case s.Duration < 0 || s.Jitter < 0 || s.Jitter > time.Hour:
		return errors.New("--duration and --jitter cannot be negative, nor --jitter above an hour")
	case math.IsInf(s.Rate, 1) && s.Duration > 0 && s.Requests == 0 && s.Concurrency == 0:
		return errors.New("--request-rate inf never reaches --duration: give --requests or --concurrency")
	}
	return nil
}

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

// All yields the requests, the same ones each time. Check Err afterwards.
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

// Each kind of draw has its own stream, so that changing one setting leaves the rest as it was.
const (
	rowStream = iota
	arrivalStream
	lengthStream
	mixStream
)

func (s Spec) random(stream uint64) *rand.Rand { return rand.New(rand.NewPCG(s.Seed, stream)) }

func (w *Workload) generate(yield func(Request) bool) error {
	s := w.spec
	if err := s.validate(); err != nil {
		return err
	}
	s.Rate = s.drawnRate()
	rows := source{spec: s, random: s.random(rowStream)}
	arrival, lengths, mix := s.arrivals(), s.random(lengthStream), s.random(mixStream)
	longest := min(cmp.Or(s.MaxModelLen, MaxTokens), MaxTokens)

	for id, round := 0, uint64(0); ; round++ {
		first := id
		for r := range rows.round() {
			w.Estimated = w.Estimated || r.Text != ""
			failed := r.Input == 0 || r.Output == 0
			if s.resize(&r, lengths); failed {
				w.Skipped.Failed++
				continue
			} else if r.Input+r.Output > longest {
				w.Skipped.TooLong++
				continue
			}
			at := arrival(r.Arrival)
			if s.Duration > 0 && at >= float64(s.Duration) {
				return nil
			} else if at > float64(maxArrival) {
				return errors.New("the workload lasts over a hundred years: raise --speed or --request-rate")
			}
			r.ID, r.Arrival = id, time.Duration(at)
			r.Samples, r.Beam = s.Mix.draw(mix)
			if round > 0 && len(r.Prefix) > 0 { // a repeat shares nothing with the rounds before
				r.Prefix = slices.Clone(r.Prefix)
				r.Prefix[0] ^= round << 40
			}
			if id++; !yield(r) || id == s.Requests {
				return nil
			}
		}
		switch {
		case rows.err != nil:
			return rows.err
		case id == 0 && w.Skipped == Skipped{}:
			return fmt.Errorf("%s has no rows", s.Trace)
		case id == 0:
			return fmt.Errorf("%s has no request to send: %d rows have no prompt or no output, and %d are longer than %d tokens",
				cmp.Or(s.Trace, "the built-in trace"), w.Skipped.Failed, w.Skipped.TooLong, longest)
		case id == first || s.Rate == 0 || s.Requests == 0 && s.Duration == 0:
			return nil
		}
	}
}

// arrivals returns the function that gives each request in turn its arrival, in nanoseconds from
// the first.
func (s Spec) arrivals() func(traced time.Duration) float64 {
	shape := cmp.Or(s.Burstiness, 1)
	gaps := distuv.Gamma{Alpha: shape, Beta: shape, Src: s.random(arrivalStream)} // of mean 1
	var origin time.Duration
	var now float64
	started := false
	return func(traced time.Duration) float64 {
		switch {
		case !started:
			started, origin = true, traced
		case s.Rate == 0:
			now = float64(traced - origin)
		default:
			now += gaps.Rand() * float64(time.Second) / s.Rate
		}
		return now / cmp.Or(s.Speed, 1)
	}
}

func (s Spec) resize(r *Request, random *rand.Rand) {
	around := func(length int) int {
		spread := int(float64(length) * s.RangeRatio)
		return length - spread + random.IntN(2*spread+1)
	}
	if s.Input > 0 {
		r.Input, r.Text = around(s.Input), ""
	}
	if s.Output > 0 {
		r.Output = around(s.Output)
	}
}
