package supervisor

import (
	"context"
	"io"
	"slices"
	"time"
)

// Impatient returns a writer to w that drops a write, in place of blocking, once the grace period
// after stopped is over. So a reader that has stopped cannot keep a process that logs to it from
// exiting. Each write takes a goroutine, which suits a log but not an engine's output.
func Impatient(stopped context.Context, w io.Writer, grace time.Duration) io.Writer {
	expired := make(chan struct{})
	context.AfterFunc(stopped, func() {
		time.AfterFunc(grace, func() { close(expired) })
	})
	return impatient{w, expired}
}

type impatient struct {
	w       io.Writer
	expired <-chan struct{}
}

// Write reports no error for a write that it drops, since a logger would tell that to the same reader.
func (i impatient) Write(text []byte) (int, error) {
	text = slices.Clone(text) // the write may outlast this call
	var err error
	written := make(chan struct{})
	go func() {
		defer close(written)
		_, err = i.w.Write(text)
	}()
	if !await(written, i.expired, holdTime) {
		return len(text), nil
	}
	return len(text), err
}

// await waits for done, but no longer than patience after giveUp. It reports whether done came.
func await(done, giveUp <-chan struct{}, patience time.Duration) bool {
	select {
	case <-done:
		return true
	case <-giveUp:
	}
	select {
	case <-done:
		return true
	case <-time.After(patience):
		return false
	}
}
