package supervisor

import (
	"cmp"
	"errors"
	"syscall"
	"time"
)

const (
	// leftoverGrace is how long workers get to follow an engine that exited by itself, and how long
	// a killed process gets to die. One that is stuck in a driver never does.
	leftoverGrace = 2 * time.Second
	// sweepInterval is how often the processes that outlive the first are looked at.
	sweepInterval = 50 * time.Millisecond
)

// Signal passes sig to the engine. Its workers do not get it: they are the engine's to stop.
func (c *Child) Signal(sig syscall.Signal) { c.signal(sig) }

// signal returns the processes that it has reached.
func (c *Child) signal(sig syscall.Signal) []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if closed(c.done) { // its pids may be another's by now
		return nil
	}
	members := c.family()
	first := []int{c.pid}
	if c.exited {
		first = members.orphans()
	}
	var recipients []int
	for _, pid := range first {
		recipients = append(recipients, members.recipients(pid)...)
	}
	for _, pid := range recipients {
		_ = syscall.Kill(pid, sig) // fails only if it has just ended
	}
	return recipients
}

// Stop passes sig on, and kills whatever is left after the grace period. It does not wait.
func (c *Child) Stop(sig syscall.Signal) {
	c.stopping.Lock()
	defer c.stopping.Unlock()
	if c.deadline == nil {
		c.deadline = time.AfterFunc(c.grace, func() {
			close(c.expired)
			c.signal(syscall.SIGKILL)
		})
	}
	for _, pid := range c.signal(sig) {
		c.asked[pid] = true
	}
}

// wait is the only waiter for the engine. It returns when its first process has ended.
func (c *Child) wait() {
	which := c.reapable()
	for {
		pid, status, err := reap(which, 0)
		if err != nil && which != c.pid {
			which = c.pid // it has left its group
			continue
		}
		if pid != c.pid && err == nil {
			continue
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.exited = true
		c.exit = Exit{Code: status.ExitStatus()}
		if status.Signaled() {
			c.exit = Exit{Code: 128 + int(status.Signal()), Signal: status.Signal()}
		}
		return
	}
}

// reapable selects the children that are ours to reap, as the first argument of wait4 does.
func (c *Child) reapable() int {
	if c.init {
		return -1
	}
	return -c.pid
}

func reap(which, options int) (pid int, status syscall.WaitStatus, err error) {
	for {
		pid, err = syscall.Wait4(which, &status, options, nil)
		if !errors.Is(err, syscall.EINTR) {
			return pid, status, err
		}
	}
}

// sweep ends the processes that have outlived the first. If that was a shell or a launcher, the
// engine is among them, and must still be allowed to drain. So only orphans are asked to stop, and
// each gets to stop its own children.
func (c *Child) sweep() {
	c.stopping.Lock()
	stopped := c.deadline != nil
	c.stopping.Unlock()
	ended := time.Now()
	var killedAt time.Time
	for ; ; time.Sleep(sweepInterval) {
		left := c.family()
		c.reapEnded()
		if len(left) == 0 || !killedAt.IsZero() && time.Since(killedAt) > leftoverGrace {
			break
		}
		if !closed(c.expired) && (stopped || time.Since(ended) < min(c.grace, leftoverGrace)) {
			c.askOrphans(left)
			continue
		}
		killedAt = cmp.Or(killedAt, time.Now())
		for _, p := range left {
			_ = syscall.Kill(p.pid, syscall.SIGKILL) // fails only if it has just ended
		}
	}
	_ = syscall.Kill(-c.pid, syscall.SIGKILL) // for any member that /proc did not show
}

func (c *Child) reapEnded() {
	for {
		if pid, _, err := reap(c.reapable(), syscall.WNOHANG); pid == 0 || err != nil {
			return
		}
	}
}

// askOrphans sends SIGTERM to each orphan that has not been asked to stop yet.
func (c *Child) askOrphans(left family) {
	c.stopping.Lock()
	defer c.stopping.Unlock()
	for _, orphan := range left.orphans() {
		for _, pid := range left.recipients(orphan) {
			if !c.asked[pid] {
				c.asked[pid] = true
				_ = syscall.Kill(pid, syscall.SIGTERM) // fails only if it has just ended
			}
		}
	}
}

func closed(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}
