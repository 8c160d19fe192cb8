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
)

// ErrUntimed is wrapped by the error for a table of lengths that is given no rate.
var ErrUntimed = errors.New("has no arrival times")

// The built-in trace is synthetic. Its lengths are log-normal, as those of chat services roughly
// are, and fit a model length of 8,192.
const (
	syntheticRequests = 1000
	syntheticRate     = 5
)

func syntheticRow(random *rand.Rand) Request {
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
	held   []Request // all the rows, once they have been read for drawn arrivals
	err    error
}

func newSource(spec Spec) *source { return &source{spec: spec, random: spec.random(rowStream)} }

// round yields every row once: in order of arrival, or shuffled if they have none.
func (s *source) round() iter.Seq[Request] {
	return func(yield func(Request) bool) {
		switch {
		case s.spec.Trace == "":
			for range syntheticRequests {
				if !yield(syntheticRow(s.random)) {
					return
				}
			}
		case s.held != nil:
			yieldAll(s.held, yield)
		default:
			s.err = s.read(yield)
		}
	}
}

// read streams the trace if its own arrivals are wanted. Otherwise it may have to be shuffled or
// repeated, so it is held.
func (s *source) read(yield func(Request) bool) (err error) {
	rows, file, err := openTrace(s.spec)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()

	if s.spec.drawnRate() == 0 {
		return s.stream(rows, yield)
	}
	if err := s.hold(rows); err != nil {
		return err
	}
	yieldAll(s.held, yield)
	return nil
}

// stream yields the rows in order of arrival. Each time that it has two windows of them, it sorts
// them and yields the earlier half.
func (s *source) stream(rows rowReader, yield func(Request) bool) error {
	var pending []Request
	yieldedUpTo := time.Duration(math.MinInt64)
	for row, ok := rows.next(); ok; row, ok = rows.next() {
		if !rows.timed() {
			return fmt.Errorf("%s %w: give --request-rate or --concurrency, or name their column with --trace-columns",
				s.spec.Trace, ErrUntimed)
		}
		if row.Arrival < yieldedUpTo {
			rows.Fail(fmt.Errorf("the row is more than %d rows from its place in time: sort the trace by arrival", sortWindow))
			break
		}
		pending = append(pending, s.jittered(row))
		if len(pending) < 2*sortWindow {
			continue
		}
		sortByArrival(pending)
		if !yieldAll(pending[:sortWindow], yield) {
			return nil
		}
		yieldedUpTo = pending[sortWindow-1].Arrival
		pending = slices.Delete(pending, 0, sortWindow)
	}
	if err := rows.Err(); err != nil {
		return err
	}
	sortByArrival(pending)
	yieldAll(pending, yield)
	return nil
}

// hold reads all the rows into held.
func (s *source) hold(rows rowReader) error {
	for row, ok := rows.next(); ok; row, ok = rows.next() {
		if len(s.held) == maxLoaded {
			rows.Fail(fmt.Errorf("more than the limit of %d rows, when the arrivals are not the trace's own", maxLoaded))
			break
		}
		s.held = append(s.held, s.jittered(row))
	}
	if rows.timed() {
		sortByArrival(s.held)
	} else {
		s.random.Shuffle(len(s.held), func(i, j int) { s.held[i], s.held[j] = s.held[j], s.held[i] })
	}
	return rows.Err()
}

func (s *source) jittered(row Request) Request {
	if s.spec.Jitter > 0 {
		row.Arrival += time.Duration(s.random.Int64N(int64(s.spec.Jitter)))
	}
	return row
}

// yieldAll reports whether more rows are wanted after these.
func yieldAll(rows []Request, yield func(Request) bool) bool {
	for _, row := range rows {
		if !yield(row) {
			return false
		}
	}
	return true
}

func sortByArrival(rows []Request) {
	byArrival := func(a, b Request) int { return cmp.Compare(a.Arrival, b.Arrival) }
	if !slices.IsSortedFunc(rows, byArrival) {
		slices.SortStableFunc(rows, byArrival)
	}
}
