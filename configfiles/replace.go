package configfiles

import (
	"bytes"
	"errors"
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
	var contents []atomicfile.Content
	for _, out := range outputs {
		if out.data != nil {
			contents = append(contents, atomicfile.Content{Path: out.path, Data: out.data})
		} else if err := ignoreMissing(os.Remove(out.path)); err != nil {
			return err
		}
	}
	return atomicfile.Replace(contents...)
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
