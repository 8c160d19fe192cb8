package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// SamePath reports whether two paths mean one file, through any links. The file need not exist yet.
// The empty path means no file.
func SamePath(a, b string) bool {
	if a == "" || b == "" {
		return false
	}
	if sameFile(a, b) {
		return true
	}
	a, errA := Resolve(a)
	b, errB := Resolve(b)
	dirA, nameA := filepath.Split(a)
	dirB, nameB := filepath.Split(b)
	if errA != nil || errB != nil || nameA != nameB {
		return false
	}
	return sameFile(dirA+".", dirB+".") || filepath.Clean(dirA) == filepath.Clean(dirB)
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// Resolve follows symbolic links to the file that path means, which need not exist yet.
func Resolve(path string) (string, error) {
	const maxLinks = 40
	for range maxLinks {
		target, err := os.Readlink(path)
		if err != nil {
			return path, nil // It is not a link. Any other trouble shows when the file is opened.
		}
		if !filepath.IsAbs(target) {
			dir, _ := filepath.Split(path)
			dir, err = filepath.EvalSymlinks(dir + ".")
			if err != nil {
				return "", err
			}
			target = filepath.Join(dir, target)
		}
		path = target
	}
	return "", syscall.ELOOP
}

// IsStream reports whether path is a device, a pipe or a descriptor, which a write appends to. A
// descriptor counts even if it leads to a regular file, since the shell may be appending to that.
func IsStream(path string) bool {
	if path == "/dev/stdout" || path == "/dev/stderr" || filepath.Dir(path) == "/dev/fd" {
		return true
	}
	info, err := os.Stat(path)
	return err == nil && info.Mode()&(fs.ModeCharDevice|fs.ModeNamedPipe) != 0
}

// IsBlank reports whether a write to path would replace nothing: there is no file, or an empty one.
func IsBlank(path string) bool {
	info, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0
}
