// Package atomicfile replaces files so that a reader, or a crash, finds the old content or the new
// and never a part.
//
// [Write] replaces one file, and [Replace] several that belong together. Whoever reads a file in
// order to change it does both inside [Locked].
package atomicfile

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
)

// Write replaces the file at path with data. It keeps the file's mode and follows symbolic links.
// After an error the old file is whole. A device or pipe, such as /dev/stdout, is simply written to.
func Write(path string, data []byte) error {
	return WriteFunc(path, Content{path, data}.write)
}

// WriteFunc is [Write] for content that fill streams to a buffered writer.
func WriteFunc(path string, fill func(io.Writer) error) error {
	if IsStream(path) {
		stream, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
		if err != nil {
			return explain(path, err)
		}
		return explain(path, errors.Join(fillFile(stream, fill), stream.Close()))
	}
	staged, err := stage(path, fill)
	if err != nil {
		return err
	}
	return staged.commit()
}

// pending is new content that is on the disk and has not yet replaced its file.
type pending struct {
	path string
	file *renameio.PendingFile
}

// stage writes the next content of path beside it. The caller commits or discards the result.
func stage(path string, fill func(io.Writer) error) (*pending, error) {
	target, err := Resolve(path)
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
	staged := &pending{path, file}
	err = fillFile(file.File, fill)
	if err == nil {
		err = file.Sync()
	}
	if err != nil {
		staged.discard()
		return nil, explain(path, err)
	}
	return staged, nil
}

// commit puts the content in place.
func (p *pending) commit() error {
	defer p.discard()
	if err := p.file.CloseAtomicallyReplace(); err != nil {
		return explain(p.path, err)
	}
	// The file is in place, so this must not be reported as a failed write: a caller would add its
	// counts again. Some file systems cannot sync a folder at all.
	if dir, err := os.Open(filepath.Dir(p.file.Name())); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
	return nil
}

// discard removes content that was not committed.
func (p *pending) discard() { _ = p.file.Cleanup() } // at worst a hidden file is left

// CheckWritable reports now what would later stop a [Write] to path. It changes nothing.
func CheckWritable(path string) error {
	if IsStream(path) {
		return nil
	}
	staged, err := stage(path, func(io.Writer) error { return nil })
	if err != nil {
		return err
	}
	staged.discard()
	if isMountPoint(path) {
		return explain(path, syscall.EBUSY)
	}
	return nil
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
