package workload

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"
)

// Spec describes a workload. The zero Spec is the built-in trace.
type Spec struct {
	// Trace is the path of a trace or a table of lengths, or "-" for standard input. Empty means
	// the built-in trace.
	Trace string
	// Content, if it is not nil, is read in place of the file, which Trace then only names.
	Content []byte
	// Columns gives the trace's names for our columns, where they are not ones that we know.
	Columns Columns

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
	// SharedPrefix is the number of tokens, the same in all, that go before each of those prompts.
	SharedPrefix int
	Mix          Mix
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
		return Pace{Concurrency: s.Concurrency, Closed: true, Duration: s.Duration}
	}
	return Pace{Concurrency: s.Concurrency}
}

// drawnRate is the rate at which arrivals are drawn, or zero if they are a trace's own.
func (s Spec) drawnRate() float64 {
	switch {
	case s.Pace().Closed:
		return math.Inf(1)
	case s.Trace == "":
		return cmp.Or(s.Rate, syntheticRate)
	}
	return s.Rate
}

// ArrivalRate is the mean of the arrivals a second, or zero if they are a trace's own.
func (s Spec) ArrivalRate() float64 { return s.drawnRate() * cmp.Or(s.Speed, 1) }

// Endless reports whether only its [Pace] ends the workload, so that it cannot be loaded.
func (s Spec) Endless() bool { return s.Pace().Closed && s.Duration > 0 && s.Requests == 0 }

// repeats reports whether the trace starts again when it runs out.
func (s Spec) repeats() bool { return s.drawnRate() > 0 && (s.Requests > 0 || s.Duration > 0) }

// longest is the most tokens, prompt and output together, of a request that is kept.
func (s Spec) longest() int { return min(cmp.Or(s.MaxModelLen, MaxTokens), MaxTokens) }

// Validate names the flag of the first setting that makes no sense. It reads no file.
func (s Spec) Validate() error {
	isAmount := func(x float64) bool { return x >= 0 && !math.IsInf(x, 1) } // NaN fails the first test
	switch {
	case !isAmount(s.Speed):
		return fmt.Errorf("--speed %v: want a number above 0", s.Speed)
	case s.Rate < 0 || math.IsNaN(s.Rate):
		return fmt.Errorf("--request-rate %v: want a number above 0, or inf", s.Rate)
	case !isAmount(s.Burstiness) || (s.Burstiness > 0 && s.Burstiness < 0.001):
		return fmt.Errorf("--burstiness %v: want a number from 0.001 up", s.Burstiness)
	case s.Burstiness != 0 && s.Burstiness != 1 && s.Rate == 0 && s.Trace != "":
		return errors.New("--burstiness shapes random arrivals: give --request-rate too")
	case !isAmount(s.RangeRatio) || s.RangeRatio >= 1:
		return fmt.Errorf("--random-range-ratio %v: want at least 0 and less than 1", s.RangeRatio)
	case s.Duration < 0 || s.Jitter < 0 || s.Jitter > time.Hour:
		return errors.New("--duration and --jitter cannot be negative, nor --jitter above an hour")
	case math.IsInf(s.Rate, 1) && s.Duration > 0 && s.Requests == 0 && s.Concurrency == 0:
		return errors.New("--request-rate inf never reaches --duration: give --requests or --concurrency")
	case s.SharedPrefix > 0 && s.Input == 0:
		return errors.New("--random-prefix-len goes before a random prompt: give --random-input-len too")
	case s.Columns != Columns{} && s.Trace == "":
		return errors.New("--trace-columns names the columns of a trace: give --trace too")
	}
	return nil
}

// Each kind of draw has its own stream of random numbers, so that changing one setting leaves what
// the others draw as it was.
const (
	rowStream = iota
	arrivalStream
	lengthStream
	mixStream
)

func (s Spec) random(stream uint64) *rand.Rand { return rand.New(rand.NewPCG(s.Seed, stream)) }
