// Package profile measures what forward passes of different shapes cost, for package fit to model.
package profile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// Probe measures one shape, and sets only the measured values of its result. If its error wraps
// [device.ErrOutOfMemory] or errSkipped, the sweep goes on.
type Probe func(context.Context, bucketing.Shape) (fit.Measurement, error)

var errSkipped = errors.New("cannot be measured")

// Rounds says how often a probe runs each shape.
type Rounds struct{ Warmup, Measured int }

// Sweep measures shapes into a table.
type Sweep struct {
	// Path is the table. Its rows stay, whichever group they are of.
	Path      string
	Group     fit.Group
	BlockSize int
	Shapes    bucketing.Set
	// OnShape, if set, is told as each of Shapes is dealt with. Its error says why one was skipped.
	OnShape func(done int, m fit.Measurement, skipped error)
}

// Summary counts each of a sweep's shapes once.
type Summary struct {
	Measured int `json:"measured"`
	// Resumed shapes were in the table already.
	Resumed     int `json:"resumed"`
	OutOfMemory int `json:"out_of_memory"`
	// Skipped shapes are larger than one that ran out of memory, or out of the probe's reach.
	Skipped int `json:"skipped"`
}

// Run measures the shapes that the table lacks, and saves it after each.
func (s Sweep) Run(ctx context.Context, probe Probe) (summary Summary, err error) {
	known, err := readTable(s.Path)
	if err = errors.Join(err, atomicfile.CheckWritable(s.Path)); err != nil {
		return summary, err
	}
	known = slices.DeleteFunc(known, func(m fit.Measurement) bool { return m.Group != s.Group || m.BlockSize != s.BlockSize })
	// A set is sorted, so every shape comes after those that fit in it.
	for i, shape := range s.Shapes {
		if slices.ContainsFunc(known, func(m fit.Measurement) bool { return m.Shape == shape }) {
			summary.Resumed++
			continue
		}
		m, err := measure(ctx, probe, shape, known)
		m.Group, m.Shape, m.BlockSize = s.Group, shape, s.BlockSize
		switch {
		case ctx.Err() != nil:
			return summary, ctx.Err()
		case err == nil:
			summary.Measured++
		case errors.Is(err, device.ErrOutOfMemory):
			summary.OutOfMemory++
			m.OutOfMemory = true
		case errors.Is(err, errSkipped):
			summary.Skipped++
		default:
			return summary, fmt.Errorf("measure %v: %w", shape, err)
		}
		if !errors.Is(err, errSkipped) {
			known = append(known, m)
			if err := appendRow(ctx, s.Path, m); err != nil {
				return summary, err
			}
		}
		if s.OnShape != nil {
			s.OnShape(i+1, m, err)
		}
	}
	return summary, nil
}

func measure(ctx context.Context, probe Probe, shape bucketing.Shape, known []fit.Measurement) (fit.Measurement, error) {
	for _, m := range known {
		if m.OutOfMemory && m.Shape.Fits(shape) {
			return fit.Measurement{}, fmt.Errorf("%w: the smaller %v ran out of memory", errSkipped, m.Shape)
		}
	}
	return probe(ctx, shape)
}

func readTable(path string) ([]fit.Measurement, error) {
	// Package fit also reads others' tables, which would lose columns if they were written back.
	rows, err := table.Open(path, table.Options{Headers: []table.Header{{Required: []string{"phase"}}}, AllowUnknown: true})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("%w; only a table that profile wrote can be added to, so name another file", err)
	}
	measurements, err := fit.ReadFile(path)
	return measurements, errors.Join(err, rows.Close())
}

// appendRow reads the table afresh, so that sweeps of several devices can share it.
func appendRow(ctx context.Context, path string, m fit.Measurement) error {
	return atomicfile.Locked(ctx, path, func() error {
		all, err := readTable(path)
		if err != nil {
			return err
		}
		return atomicfile.WriteFunc(path, func(w io.Writer) error { return fit.Write(w, append(all, m)) })
	})
}
