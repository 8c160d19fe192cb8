package atomicfile

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

// Locked runs update while no other process or goroutine does so for path. The lock is on a hidden
// file beside path, since a write replaces path itself. That file stays; a killed process leaves
// it unlocked.
func Locked(ctx context.Context, path string, update func() error) error {
	target, err := resolve(path)
	if err != nil {
		return explain(path, err)
	}
	dir, name := filepath.Split(target)
	lock := flock.New(dir+"."+name+".lock", flock.SetPermissions(0o666))
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); err != nil {
		if ctx.Err() != nil {
			return fmt.Errorf("wait for another process to finish with %s: %w", path, err)
		}
		return explain(path, err)
	}
	defer lock.Close() //nolint:errcheck // update's outcome stands, and the lock ends with the process
	return update()
}
