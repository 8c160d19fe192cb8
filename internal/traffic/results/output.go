package results

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/guard"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Output is a file to save a run in, as one line of JSON.
type Output struct {
	Path string
	// Simulated says that the run will be a simulation, which never replaces a measured run.
	Simulated bool
	// Append keeps the runs that the file has, and adds this one after them.
	Append bool
	// Force replaces the file whatever it holds. With Append it has no effect.
	Force bool
}

// Check reports now what would later stop [Output.Write], and so lose the results of a long run.
func (o Output) Check() error {
	if err := o.kind().Check(o.Path, o.Force || o.Append); err != nil {
		return err
	}
	_, err := o.kept()
	return err
}

// Write saves run, with its records.
func (o Output) Write(ctx context.Context, run Run) error {
	// Appending loses nothing, so the guard need not object. kept refuses any other kind of file.
	return o.kind().Write(ctx, o.Path, o.Force || o.Append, func(w io.Writer) error {
		earlier, err := o.kept()
		if err != nil {
			return err
		}
		if _, err := w.Write(earlier); err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(run)
	})
}

func (o Output) kind() guard.Kind {
	if o.Simulated {
		return guard.SimulatedResults
	}
	return guard.MeasuredResults
}

// kept returns the text of the earlier runs that stay in the file, if any, up to a line's end.
func (o Output) kept() ([]byte, error) {
	if !o.Append || atomicfile.IsStream(o.Path) {
		return nil, nil
	}
	text, err := table.ReadText(o.Path, maxFileBytes)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, nil
	}
	if _, err := parseRuns(o.Path, text); err != nil {
		return nil, fmt.Errorf("cannot append: %w", err)
	}
	return append(bytes.TrimSpace(text), '\n'), nil
}
