package workload

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxHeldBytes bounds a trace that is read from a pipe and kept in memory.
const maxHeldBytes = 1 << 30

// Hold returns a spec whose trace can be read any number of times. A pipe gives its bytes only
// once, so Hold reads it into Content. A regular file is left where it is.
func (s Spec) Hold() (Spec, error) {
	if s.Trace == "" || s.Content != nil || isRegularFile(s.Trace) {
		return s, nil
	}
	file, err := s.open()
	if err != nil {
		return s, err
	}
	content, err := io.ReadAll(io.LimitReader(file, maxHeldBytes+1))
	if len(content) > maxHeldBytes {
		err = fmt.Errorf("more than the limit of %d MiB for a pipe: save it as a file", maxHeldBytes>>20)
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return s, &table.Error{File: s.Trace, Err: err}
	}
	s.Content = content
	return s, nil
}

func isRegularFile(path string) bool {
	info, err := os.Stat(path)
	return path != "-" && err == nil && info.Mode().IsRegular()
}

// open returns the bytes of the trace.
func (s Spec) open() (io.ReadCloser, error) {
	switch {
	case s.Content != nil:
		return io.NopCloser(bytes.NewReader(s.Content)), nil
	case s.Trace == "-":
		return io.NopCloser(os.Stdin), nil
	}
	return table.OpenFile(s.Trace, 0)
}

// rowReader reads one format of trace. Its first error sticks, and ends the rows.
type rowReader interface {
	next() (Request, bool)
	// timed reports whether the rows have arrivals. It is known once one has been read.
	timed() bool
	// Fail records an error at the current row.
	Fail(error)
	Err() error
}

// openTrace returns the rows of a trace in any format, and the file for the caller to close.
func openTrace(spec Spec) (rowReader, io.Closer, error) {
	file, err := spec.open()
	if err != nil {
		return nil, nil, err
	}
	rows, err := newRowReader(file, spec)
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return rows, file, nil
}

func newRowReader(file io.Reader, spec Spec) (rowReader, error) {
	text, err := table.Text(file, 0)
	if err != nil {
		return nil, &table.Error{File: spec.Trace, Err: err}
	}
	if startsAsJSON(text) {
		return newJSONRows(text, spec.Trace, spec.Columns), nil
	}
	return newCSVRows(text, spec.Trace, spec.Columns)
}
