package atomicfile

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// Content is what a file is to hold. In [Replace], nil Data removes the file.
type Content struct {
	Path string
	Data []byte
}

// Replace writes files that belong together. All are on the disk before the first takes its place,
// so a full disk changes nothing. They then take their places in order, and a path may come twice.
// A file that is already right is not touched. The caller holds the lock that the writers of these
// files share.
func Replace(contents ...Content) error {
	for _, content := range contents {
		ClearLeftovers(content.Path)
	}
	var commits []func() error
	latest := map[string][]byte{} // what the earlier contents put at each path
	for _, content := range contents {
		earlier, repeated := latest[content.Path]
		latest[content.Path] = content.Data
		switch {
		case content.Data == nil:
			commits = append(commits, content.remove)
		case repeated && bytes.Equal(earlier, content.Data), !repeated && content.InPlace():
		default:
			staged, err := stage(content.Path, content.write)
			if err != nil {
				return err
			}
			defer staged.discard()
			commits = append(commits, staged.commit)
		}
	}
	for _, commit := range commits {
		if err := commit(); err != nil {
			return err
		}
	}
	return nil
}

func (c Content) remove() error {
	err := os.Remove(c.Path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return explain(c.Path, err)
}

func (c Content) write(w io.Writer) error {
	_, err := w.Write(c.Data)
	return err
}

// InPlace reports whether the file already holds the data.
func (c Content) InPlace() bool {
	info, err := os.Stat(c.Path)
	if err != nil || !info.Mode().IsRegular() || info.Size() != int64(len(c.Data)) {
		return false
	}
	old, err := os.ReadFile(c.Path)
	return err == nil && bytes.Equal(old, c.Data)
}

// randomSuffix ends the name of a temporary file: a random number of 63 bits. Shorter numbers are
// left alone, since a person may have put a date there.
var randomSuffix = regexp.MustCompile(`^[0-9]{15,19}$`)

// ClearLeftovers removes the temporary files that killed writers of path left beside it. The caller
// holds the lock of path, so that no living writer has one.
func ClearLeftovers(path string) {
	target, err := Resolve(path)
	if err != nil {
		return // The write that follows reports it.
	}
	dir, name := filepath.Split(target)
	entries, _ := os.ReadDir(dir + ".") // A folder that cannot be listed can still be written to.
	for _, entry := range entries {
		suffix, found := strings.CutPrefix(entry.Name(), "."+name)
		if found && randomSuffix.MatchString(suffix) {
			_ = os.Remove(dir + entry.Name()) // At worst a hidden file is left.
		}
	}
}
