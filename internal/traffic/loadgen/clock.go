package loadgen

import (
	"context"
	"sync"
	"time"
)

// Clock is the time of a run. Pausing it while an engine compiles keeps requests from piling up,
// and keeps the stall out of their latencies, so a measured run is never paused. The zero value is
// ready to use, and it is safe for concurrent use.
type Clock struct {
	mu      sync.Mutex
	elapsed time.Duration // up to since
	since   time.Time     // when the clock last started; zero until it is first read
	pauses  int
	resumed chan struct{} // closed when the pause ends; nil while the clock runs
}

// Pause stops the clock until each Pause has had its Resume.
func (c *Clock) Pause() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pauses == 0 {
		c.elapsed = c.nowLocked()
		c.resumed = make(chan struct{})
	}
	c.pauses++
}

// Resume undoes one Pause, if there is one.
func (c *Clock) Resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pauses == 1 {
		c.since = time.Now()
		close(c.resumed)
		c.resumed = nil
	}
	c.pauses = max(0, c.pauses-1)
}

func (c *Clock) nowLocked() time.Duration {
	if c.pauses > 0 {
		return c.elapsed
	}
	if c.since.IsZero() {
		c.since = time.Now()
	}
	return c.elapsed + time.Since(c.since)
}

func (c *Clock) now() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nowLocked()
}

// waitUntil returns when the clock is running and has reached due, or ctx is done.
func (c *Clock) waitUntil(ctx context.Context, due time.Duration) error {
	for ctx.Err() == nil {
		c.mu.Lock()
		left := due - c.nowLocked()
		resumed := c.resumed
		c.mu.Unlock()

		// Exactly one of timer and resumed is set, and a nil channel is never ready.
		var timer <-chan time.Time
		if resumed == nil {
			if left <= 0 {
				return nil
			}
			timer = time.After(left)
		}
		select {
		case <-timer:
		case <-resumed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
