// Package guard keeps a command's output from replacing what cannot be made again: recorded
// traffic, a file that a person wrote or edited, or a file of another kind.
//
// Every output goes through [Target.Replace], which takes the file's lock and then asks whether the
// old file may go. Package configfiles answers that for buckets, usage and costs. The other outputs
// are each a [Kind] here.
package guard

import (
	"context"
	"errors"
	"fmt"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// ErrRefused is wrapped by every refusal to replace a file.
var ErrRefused = errors.New("write to another path, or give --force to replace it")

// Target is a file that is about to be replaced.
type Target struct {
	Path string
	// Lock is the path whose lock the writers of this file share.
	Lock string
	// Force replaces the file whatever it holds.
	Force bool
	// Objection says why the file at Path must stay, in words that follow its name, or returns "".
	// It is asked only of a file that is not empty.
	Objection func() string
}

// Check reports now what would later stop [Target.Replace], so that no long work is done in vain.
func (t Target) Check() error {
	if err := atomicfile.CheckWritable(t.Path); err != nil {
		return err
	}
	return t.admit()
}

// Replace calls write, under the lock, unless the old file must stay.
func (t Target) Replace(ctx context.Context, write func() error) error {
	// Asking first gives an error that names the output, and not its lock.
	if err := atomicfile.CheckWritable(t.Path); err != nil {
		return err
	}
	return atomicfile.Locked(ctx, t.Lock, func() error {
		if err := t.admit(); err != nil {
			return err
		}
		return write()
	})
}

func (t Target) admit() error {
	if t.Force || atomicfile.IsStream(t.Path) || atomicfile.IsBlank(t.Path) {
		return nil
	}
	if objection := t.Objection(); objection != "" {
		return fmt.Errorf("%s %s: %w", t.Path, objection, ErrRefused)
	}
	return nil
}
