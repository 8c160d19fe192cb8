// Package atomicfile replaces files so that a reader, or a crash, finds the old content or the new
// and never a part.
package atomicfile

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
)

// Write replaces the file at path with data. It keeps the file's mode and follows symbolic links.
// After an error the old file is whole. A device or pipe, such as /dev/stdout, is simply written to.
func Write(path string, data []byte) error {
	return WriteFunc(path, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// WriteFunc is [Write] for content that fill streams to a buffered writer.
func WriteFunc(path string, fill func(io.Writer) error) error {
	if isStream(path) {
		stream, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
		if err != nil {
			return explain(path, err)
		}
		return explain(path, errors.Join(fillFile(stream, fill), stream.Close()))
	}
	pending, err := Stage(path, fill)
	if err != nil {
		return err
	}
	return pending.Commit()
}

// Pending is new content that is on the disk and has not yet replaced its file. Stage several files
// before committing any, and a full disk changes none of them.
type Pending struct {
	path string
	file *renameio.PendingFile
}

// Stage writes the next content of path beside it. The caller commits or discards the result.
func Stage(path string, fill func(io.Writer) error) (*Pending, error) {
	target, err := resolve(path)
	if err != nil {
		return nil, explain(path, err)
	}
	if info, err := os.Stat(target); err == nil && !info.Mode().IsRegular() {
		return nil, explain(path, errors.New("not a regular file"))
	}
	file, err := renameio.NewPendingFile(target,
		renameio.WithTempDir(filepath.Dir(target)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return nil, explain(path, err)
	}
	pending := &Pending{path, file}
	if err = fillFile(file.File, fill); err == nil {
		err = file.Sync()
	}
	if err != nil {
		pending.Discard()
		return nil, explain(path, err)
	}
	return pending, nil
}

// Commit puts the content in place.
func (p *Pending) Commit() error {
	defer p.Discard()
	if err := p.file.CloseAtomicallyReplace(); err != nil {
		return explain(p.path, err)
	}
	// The file is in place, so this must not be reported as a failed write: a caller would add its
	// counts again. Some file systems cannot sync a folder at all.
	if dir, err := os.Open(filepath.Dir(p.file.Name())); err == nil {
		_, _ = dir.Sync(), dir.Close()
	}
	return nil
}

// Discard removes content that was not committed.
func (p *Pending) Discard() { _ = p.file.Cleanup() } // at worst a hidden file is left

// CheckWritable reports now what would later stop a [Write] to path. It changes nothing.
func CheckWritable(path string) error {
	if isStream(path) {
		return nil
	}
	pending, err := Stage(path, func(io.Writer) error { return nil })
	if err != nil {
		return err
	}
	pending.Discard()
	if isMountPoint(path) {
		return explain(path, syscall.EBUSY)
	}
	return nil
}

// resolve follows symbolic links to the file that path means, which need not exist yet.
func resolve(path string) (string, error) {
	const maxLinks = 40
	for range maxLinks {
		target, err := os.Readlink(path)
		if err != nil {
			return path, nil // not a link; any other trouble shows when the file is opened
		}
		if !filepath.IsAbs(target) {
			dir, _ := filepath.Split(path)
			if dir, err = filepath.EvalSymlinks(dir + "."); err != nil {
				return "", err
			}
			target = filepath.Join(dir, target)
		}
		path = target
	}
	return "", syscall.ELOOP
}

// isStream also holds for a descriptor that leads to a regular file, which the shell may be appending to.
func isStream(path string) bool {
	if path == "/dev/stdout" || path == "/dev/stderr" || filepath.Dir(path) == "/dev/fd" {
		return true
	}
	info, err := os.Stat(path)
	return err == nil && info.Mode()&(fs.ModeCharDevice|fs.ModeNamedPipe) != 0
}

func fillFile(file *os.File, fill func(io.Writer) error) error {
	buffered := bufio.NewWriterSize(file, 64<<10)
	if err := fill(buffered); err != nil {
		return err
	}
	return buffered.Flush()
}

// explain names path in place of the temporary file, and says what to do.
func explain(path string, err error) error {
	errno, ok := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil:
		return nil
	case !ok:
		return fmt.Errorf("write %s: %w", path, err)
	}
	return fmt.Errorf("write %s: %w%s", path, errno, hints[errno])
}

var hints = map[syscall.Errno]string{
	syscall.EBUSY:  "; a file that is mounted by itself cannot be replaced, so mount its folder",
	syscall.ENOENT: "; create its folder first",
	syscall.EACCES: "; its folder must be writable",
	syscall.EROFS:  "; choose a path on a writable volume",
	syscall.ENOSPC: "; free some space, the old file is unchanged",
}
