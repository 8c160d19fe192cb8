package configfiles

import (
	"bytes"
	"errors"
	"io"
	"os"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// output is the next content of a file. Nil data removes the file.
type output struct {
	path string
	data []byte
}

// replace puts every output on the disk before it lets the first take its file's place, so a full
// disk changes nothing. They then take their places in order. A file that is already right is not
// touched.
func replace(outputs ...output) error {
	var commits []func() error
	for _, out := range outputs {
		switch {
		case out.data == nil:
			commits = append(commits, func() error { return ignoreMissing(os.Remove(out.path)) })
		case !out.inPlace():
			pending, err := atomicfile.Stage(out.path, func(w io.Writer) error {
				_, err := w.Write(out.data)
				return err
			})
			if err != nil {
				return err
			}
			defer pending.Discard()
			commits = append(commits, pending.Commit)
		}
	}
	for _, commit := range commits {
		if err := commit(); err != nil {
			return err
		}
	}
	return nil
}

func (o output) inPlace() bool {
	if info, err := os.Stat(o.path); err != nil || info.Size() != int64(len(o.data)) {
		return false
	}
	old, err := os.ReadFile(o.path)
	return err == nil && bytes.Equal(old, o.data)
}

func ignoreMissing(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
