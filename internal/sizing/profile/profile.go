// Package profile measures what forward passes of different shapes cost, for package fit to model.
//
// A [Target] is what is measured: a backend of the built-in engine, or a server from outside. A
// [Sweep] measures a set of shapes on it, and adds them to a table that a later sweep can resume.
package profile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/guard"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// Meter measures one shape, and sets only the measured values of its result. If its error wraps
// [device.ErrOutOfMemory] or errSkipped, the sweep goes on.
type Meter func(context.Context, bucketing.Shape) (fit.Measurement, error)

var errSkipped = errors.New("cannot be measured")

// Rounds says how often a meter runs each shape.
type Rounds struct{ Warmup, Measured int }

// Sweep measures shapes into a table.
type Sweep struct {
	// Path is the table. Its rows stay, whichever group they are of.
	Path string
	// Force replaces a file at Path that is not such a table.
	Force     bool
	Group     fit.Group
	BlockSize int
	Shapes    bucketing.Set
	// OnShape, if set, is told as each of Shapes is dealt with. Its error says why one has no time.
	OnShape func(done int, m fit.Measurement, unmeasured error)
}

// Summary counts each of a sweep's shapes once.
type Summary struct {
	Measured int `json:"measured"`
	// Resumed shapes were in the table already.
	Resumed     int `json:"resumed"`
	OutOfMemory int `json:"out_of_memory"`
	// Skipped shapes are larger than one that ran out of memory, or out of the meter's reach.
	Skipped int `json:"skipped"`
}

// Check reports now whether the table may be written, before a model is loaded in vain.
func (s Sweep) Check() error { return guard.Measurements.Check(s.Path, s.Force) }

// Run measures the shapes that the table lacks, and saves it after each. It is an error if no shape
// could be measured.
func (s Sweep) Run(ctx context.Context, meter Meter) (Summary, error) {
	summary, err := s.measureAll(ctx, meter)
	inTable := summary.Measured + summary.Resumed
	switch {
	case err != nil && inTable > 0:
		return summary, fmt.Errorf("%w; %s has the shapes so far, and the same command resumes", err, s.Path)
	case err == nil && inTable == 0:
		return summary, errors.New("no shape could be measured; the log says why")
	}
	return summary, err
}

func (s Sweep) measureAll(ctx context.Context, meter Meter) (Summary, error) {
	var summary Summary
	if err := s.Check(); err != nil {
		return summary, err
	}
	known, err := s.readTable()
	if err != nil {
		return summary, err
	}
	known = slices.DeleteFunc(known, func(m fit.Measurement) bool {
		return m.Group != s.Group || m.BlockSize != s.BlockSize
	})

	// A set is sorted, so every shape comes after those that fit in it.
	for i, shape := range s.Shapes {
		if slices.ContainsFunc(known, func(m fit.Measurement) bool { return m.Shape == shape }) {
			summary.Resumed++
			continue
		}
		m, unmeasured := s.measure(ctx, meter, shape, known)
		switch {
		case ctx.Err() != nil:
			return summary, ctx.Err()
		case unmeasured == nil:
			summary.Measured++
		case m.OutOfMemory:
			summary.OutOfMemory++
		case errors.Is(unmeasured, errSkipped):
			summary.Skipped++
		default:
			return summary, fmt.Errorf("measure %v: %w", shape, unmeasured)
		}
		if unmeasured == nil || m.OutOfMemory {
			known = append(known, m)
			if err := s.addRow(ctx, m); err != nil {
				return summary, err
			}
		}
		if s.OnShape != nil {
			s.OnShape(i+1, m, unmeasured)
		}
	}
	return summary, nil
}

// measure returns the row for shape, even with an error. It does not try a shape that is larger
// than one which is known to run out of memory.
func (s Sweep) measure(
	ctx context.Context, meter Meter, shape bucketing.Shape, known []fit.Measurement,
) (m fit.Measurement, err error) {
	smaller := slices.IndexFunc(known, func(m fit.Measurement) bool { return m.OutOfMemory && m.Shape.Fits(shape) })
	if smaller >= 0 {
		err = fmt.Errorf("%w: the smaller %v ran out of memory", errSkipped, known[smaller].Shape)
	} else {
		m, err = meter(ctx, shape)
	}
	m.Group = s.Group
	m.Shape = shape
	m.BlockSize = s.BlockSize
	m.OutOfMemory = errors.Is(err, device.ErrOutOfMemory)
	return m, err
}

// readTable returns the rows that stay in the table. With Force, a file of another kind has none.
func (s Sweep) readTable() ([]fit.Measurement, error) {
	if atomicfile.IsStream(s.Path) || atomicfile.IsBlank(s.Path) {
		return nil, nil
	}
	if s.Force && guard.Measurements.Check(s.Path, false) != nil {
		return nil, nil
	}
	return fit.ReadFile(s.Path)
}

// addRow reads the table afresh under its lock, so that sweeps of several devices can share it.
func (s Sweep) addRow(ctx context.Context, m fit.Measurement) error {
	return guard.Measurements.Write(ctx, s.Path, s.Force, func(w io.Writer) error {
		rows, err := s.readTable()
		if err != nil {
			return err
		}
		return fit.Write(w, append(rows, m))
	})
}
