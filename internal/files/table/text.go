package table

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxLineBytes is the longest line, or row of a table, that is sure to be read.
const MaxLineBytes = 1 << 20

const bufferBytes = 16 << 10

// Error is a fault in a file.
type Error struct {
	File string
	Line int // from 1; 0 if the fault is in no one line
	Err  error
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return fmt.Sprintf("%s: %v", e.File, e.Err)
	}
	return fmt.Sprintf("%s:%d: %v", e.File, e.Line, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// Text returns what r holds as UTF-8 without a byte-order mark, unpacked if it is gzip, and with LF
// for a lone CR. A read past maxBytes of text fails. Zero means no limit, for callers that stream.
func Text(r io.Reader, maxBytes int64) (*bufio.Reader, error) {
	raw := bufio.NewReaderSize(r, bufferBytes)
	r = raw
	if magic, _ := raw.Peek(2); string(magic) == "\x1f\x8b" {
		unpacked, err := gzip.NewReader(raw)
		if err != nil {
			return nil, fmt.Errorf("unpack: %w", err)
		}
		r = unpacked
	}
	r = transform.NewReader(r, unicode.BOMOverride(transform.Nop))
	if maxBytes > 0 {
		r = &allowance{r, maxBytes, errTooLarge(maxBytes)}
	}
	return bufio.NewReaderSize(lineEnds{bufio.NewReader(r)}, bufferBytes), nil
}

// lineEnds turns each CR that no LF follows into one.
type lineEnds struct{ r *bufio.Reader }

func (l lineEnds) Read(p []byte) (int, error) {
	n, err := l.r.Read(p)
	for rest := p[:n]; ; {
		i := bytes.IndexByte(rest, '\r')
		if i < 0 {
			return n, err
		}
		next := rest[i+1:]
		if len(next) == 0 && err == nil {
			next, err = l.r.Peek(1)
		}
		if len(next) == 0 || next[0] != '\n' {
			rest[i] = '\n'
		}
		rest = rest[i+1:]
	}
}

// ErrFolder is the fault of a folder that was given in place of a file.
var ErrFolder = errors.New("is a folder: name a file in it")

// OpenFile is [os.Open], but refuses without reading it a folder, or a file that is too large as it lies.
func OpenFile(path string, maxBytes int64) (*os.File, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil: // os.Open reports it
	case info.IsDir():
		return nil, &Error{File: path, Err: ErrFolder}
	case maxBytes > 0 && info.Size() > maxBytes:
		return nil, &Error{File: path, Err: errTooLarge(maxBytes)}
	}
	return os.Open(path)
}

func errTooLarge(maxBytes int64) error {
	return fmt.Errorf("larger than the limit of %g MiB", float64(maxBytes)/(1<<20))
}

// ReadText returns all that [Text] reads from the file at path.
func ReadText(path string, maxBytes int64) ([]byte, error) {
	file, err := OpenFile(path, maxBytes)
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // it was only read
	return ReadAll(file, path, maxBytes)
}

// ReadAll returns all that [Text] reads from source. Errors call it name.
func ReadAll(source io.Reader, name string, maxBytes int64) ([]byte, error) {
	reader, err := Text(source, maxBytes)
	if err != nil {
		return nil, &Error{File: name, Err: err}
	}
	text, err := io.ReadAll(reader)
	if err != nil {
		return nil, &Error{File: name, Err: err}
	}
	return text, nil
}

// allowance fails with err once r has given more than left bytes.
type allowance struct {
	r    io.Reader
	left int64
	err  error
}

func (a *allowance) Read(p []byte) (int, error) {
	if a.left < 0 {
		return 0, a.err
	}
	n, err := a.r.Read(p[:min(int64(len(p)), a.left+1)])
	a.left -= int64(n)
	if a.left < 0 {
		return n - 1, a.err
	}
	return n, err
}
