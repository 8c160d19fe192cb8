//go:build cgo

package xla

import (
	"errors"
	"testing"

	"github.com/bucketwarm/bucketwarm/device"
)

func TestOnlyExhaustionIsOutOfMemory(t *testing.T) {
	for message, want := range map[string]bool{
		"PJRT error (code=8): Out of memory allocating 8589934592 bytes.": true,
		"PJRT error (code=3): Executable expected 8 arguments":            false,
	} {
		if err := deviceError("run the step", errors.New(message)); errors.Is(err, device.ErrOutOfMemory) != want {
			t.Errorf("got %v", err)
		}
	}
}
