// Package lines cuts an engine's output into lines as it streams past.
package lines

import (
	"bytes"
	"io"
	"time"
)

// maxLine is how much of a line is looked at. The longest that matter, lists of buckets, are far
// shorter.
const maxLine = 1 << 20

// Filter is a writer that shows each line to a function, and passes on, byte for byte, all that
// the function does not hide. A line ends at "\n" or, as in a progress bar, at "\r".
type Filter struct {
	out   io.Writer
	visit func(line []byte) (hide bool)

	partial []byte    // the start of a line whose end has not come
	passed  int       // how much of that line has been passed on, after which it cannot be hidden
	since   time.Time // when the line began
	hidCR   bool      // the last byte was the "\r" of a hidden line
	kept    []byte    // what the next flush writes
}

// NewFilter writes to out. The lines that visit gets have no ending, and are valid only during
// the call.
func NewFilter(out io.Writer, visit func(line []byte) (hide bool)) *Filter {
	return &Filter{out: out, visit: visit}
}

// Write visits the lines that chunk completes, even if out fails.
func (f *Filter) Write(chunk []byte) (int, error) {
	for piece := range bytes.Lines(chunk) {
		for len(piece) > 0 {
			end := len(piece)
			if i := bytes.IndexByte(piece, '\r'); i >= 0 {
				end = i + 1
			}
			f.take(piece[:end])
			piece = piece[end:]
		}
	}
	return len(chunk), f.flush()
}

// take handles bytes of which at most the last ends a line.
func (f *Filter) take(piece []byte) {
	last := piece[len(piece)-1]
	afterHiddenCR := f.hidCR
	f.hidCR = false
	if afterHiddenCR && piece[0] == '\n' {
		return
	}
	ended := last == '\n' || last == '\r'
	if !ended && len(f.partial) == 0 {
		f.since = time.Now()
	}
	if !ended || len(f.partial) > 0 {
		if len(f.partial)+len(piece) > maxLine {
			f.release()
			f.kept = append(f.kept, piece...)
			if ended {
				f.finish(f.partial, f.partial)
			}
			return
		}
		f.partial = append(f.partial, piece...)
		piece = f.partial
	}
	if ended {
		hidden := f.finish(piece[:len(piece)-1], piece)
		f.hidCR = hidden && last == '\r'
	}
}

// finish visits a line, and keeps raw, the same line with its ending, unless it is hidden.
func (f *Filter) finish(line, raw []byte) (hidden bool) {
	if len(line) > 0 {
		hide := f.visit(line)
		hidden = hide && f.passed == 0
	}
	if !hidden && f.out != io.Discard {
		f.kept = append(f.kept, raw[f.passed:]...)
	}
	f.partial, f.passed = f.partial[:0], 0
	return hidden
}

// release gives up hiding the unfinished line, and keeps what it has so far.
func (f *Filter) release() {
	f.kept = append(f.kept, f.partial[f.passed:]...)
	f.passed = len(f.partial)
}

// flush writes what was kept.
func (f *Filter) flush() (err error) {
	if len(f.kept) > 0 {
		_, err = f.out.Write(f.kept)
		f.kept = f.kept[:0]
	}
	return err
}

// Release passes on an unfinished line that began at least age ago, such as a progress bar.
func (f *Filter) Release(age time.Duration) error {
	if f.passed < len(f.partial) && time.Since(f.since) >= age {
		f.release()
	}
	return f.flush()
}

// Close handles a last line that has no ending.
func (f *Filter) Close() error {
	f.finish(f.partial, f.partial)
	return f.flush()
}
