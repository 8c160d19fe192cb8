package atomicfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

const lockRetry = 5 * time.Millisecond

// Locked runs update while no other process or goroutine does so for path. The lock is on a hidden
// file beside path, since a write replaces path itself. That file is removed afterwards, unless it
// was there before. A killed process leaves it unlocked.
//
// A device or pipe is never replaced, and so needs no lock.
func Locked(ctx context.Context, path string, update func() error) error {
	if IsStream(path) {
		return update()
	}
	name, err := lockPath(path)
	if err != nil {
		return explain(path, err)
	}
	_, err = os.Stat(name)
	temporary := errors.Is(err, fs.ErrNotExist)

	lock, err := acquire(ctx, name)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("wait for another process to finish with %s: %w", path, err)
	}
	if err != nil {
		return explain(path, err)
	}
	defer lock.Close() //nolint:errcheck // update's outcome stands, and the lock ends with the process
	if temporary {
		defer os.Remove(name) //nolint:errcheck // at worst a hidden file is left
	}
	return update()
}

// KeepLock creates the lock file of path, so that [Locked] leaves it in place. It is for a path that
// is written all the time, perhaps from several hosts.
func KeepLock(path string) error {
	name, err := lockPath(path)
	if err != nil {
		return explain(path, err)
	}
	file, err := os.OpenFile(name, os.O_CREATE|os.O_RDONLY, 0o666)
	if err != nil {
		return explain(path, err)
	}
	return file.Close()
}

func lockPath(path string) (string, error) {
	target, err := Resolve(path)
	dir, name := filepath.Split(target)
	return dir + "." + name + ".lock", err
}

// acquire locks the file called name. If the last holder removed that file, a lock on it excludes
// nobody, so acquire starts again.
func acquire(ctx context.Context, name string) (*flock.Flock, error) {
	for {
		lock := flock.New(name, flock.SetPermissions(0o666))
		if _, err := lock.TryLockContext(ctx, lockRetry); err != nil {
			return nil, err
		}
		held, heldErr := lock.Stat()
		named, namedErr := os.Stat(name)
		if heldErr == nil && namedErr == nil && os.SameFile(held, named) {
			return lock, nil
		}
		if err := lock.Close(); err != nil {
			return nil, err
		}
	}
}
