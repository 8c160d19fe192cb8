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

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// ErrUntimed is wrapped by the error for a table of lengths that is given no rate.
var ErrUntimed = errors.New("has no arrival times")

// The built-in trace is synthetic. Its lengths are log-normal, as those of chat services roughly
// are, and fit a model length of 8,192.
const (
	builtinRequests = 1000
	builtinRate     = 5
)

func builtinRow(random *rand.Rand) Request {
	length := func(median, sigma, most float64) int {
		return int(math.Ceil(min(most, median*math.Exp(sigma*random.NormFloat64()))))
	}
	return Request{Input: length(400, 0.9, 6000), Output: length(100, 0.7, 1000)}
}

// sortWindow is how far from its place in time a row may lie. It bounds the memory of a stream.
const sortWindow = 4096

// source yields the rows of a workload as they are recorded, with arrivals from any origin.
type source struct {
	spec   Spec
	random *rand.Rand
	held   []Request // all the rows, if they have no arrivals or may have to repeat
	err    error
}

// round yields every row once: in order of arrival, or shuffled if they have none.
func (s *source) round() iter.Seq[Request] {
	return func(yield func(Request) bool) {
		if s.spec.Trace == "" {
			for range builtinRequests {
				if !yield(builtinRow(s.random)) {
					break
				}
			}
			return
		}
		if s.held == nil {
			s.err = s.read(yield)
		}
		if s.err == nil {
			slices.Values(s.held)(yield)
		}
	}
}

// read streams the trace if its own arrivals are wanted, and otherwise fills held.
func (s *source) read(yield func(Request) bool) (err error) {
	t, err := openTrace(s.spec.Trace)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.Close()) }()

	var rows []Request
	sorted := time.Duration(math.MinInt64) // the rows up to this time have been yielded
	for r, ok := t.next(); ok; r, ok = t.next() {
		switch {
		case s.spec.Rate == 0 && !t.timed():
			return fmt.Errorf("%s %w: give --request-rate or --concurrency", s.spec.Trace, ErrUntimed)
		case r.Arrival < sorted:
			t.Fail(fmt.Errorf("the row is more than %d rows from its place in time: sort the trace by arrival", sortWindow))
		case len(rows) == maxLoaded:
			t.Fail(fmt.Errorf("more than the limit of %d rows, when the arrivals are not the trace's own", maxLoaded))
		}
		if s.spec.Jitter > 0 {
			r.Arrival += time.Duration(s.random.Int64N(int64(s.spec.Jitter)))
		}
		if rows = append(rows, r); s.spec.Rate == 0 && len(rows) == 2*sortWindow && t.Err() == nil {
			sortByArrival(rows)
			for _, r := range rows[:sortWindow] {
				if !yield(r) {
					return nil
				}
			}
			sorted = rows[sortWindow-1].Arrival
			rows = slices.Delete(rows, 0, sortWindow)
		}
	}
	if s.held = rows; t.timed() {
		sortByArrival(rows)
	} else {
		s.random.Shuffle(len(rows), func(i, j int) { rows[i], rows[j] = rows[j], rows[i] })
	}
	return t.Err()
}

func sortByArrival(rows []Request) {
	byArrival := func(a, b Request) int { return cmp.Compare(a.Arrival, b.Arrival) }
	if !slices.IsSortedFunc(rows, byArrival) {
		slices.SortStableFunc(rows, byArrival)
	}
}

// rowReader reads one format of trace. Its first error sticks, and ends the rows.
type rowReader interface {
	next() (Request, bool)
	// timed reports whether the rows have arrivals. It is known once one has been read.
	timed() bool
	Fail(error)
	Err() error
}

type trace struct {
	rowReader
	*table.TextFile
}

func openTrace(path string) (trace, error) {
	file, err := table.OpenText(path, 0)
	if err != nil {
		return trace{}, err
	}
	if rows, ok := newJSONRows(file.Reader, path); ok {
		return trace{rows, file}, nil
	}
	rows, err := newTableRows(file, path)
	if err != nil {
		return trace{}, errors.Join(err, file.Close())
	}
	return trace{rows, file}, nil
}

// sinceEpoch converts a number of units to a time.
func sinceEpoch(value float64, unit time.Duration) (time.Duration, error) {
	nanos := math.Round(value * float64(unit))
	if nanos > float64(maxArrival) {
		return 0, fmt.Errorf("arrival %v is too large for a time in units of %v", value, unit)
	}
	return time.Duration(nanos), nil
}
