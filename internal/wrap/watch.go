package wrap

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

// The log is looked at often while someone may be waiting for the start, and then less so.
const (
	startingInterval = 100 * time.Millisecond
	servingInterval  = 500 * time.Millisecond
)

// attempt is one start of the engine.
type attempt struct {
	child   *supervisor.Child
	log     *enginelog.Log
	health  *health
	began   time.Time
	checked bool
	notes   int // how many of the log's have been passed on
}

// launch starts the engine, unless the run is being stopped.
func (r *Run) launch(l launch) error {
	l.log.HideSteps = l.log.HideSteps && !r.options.ShowSteps
	l.log.SpeculativeTokens = r.settings.Limits.SpeculativeTokens
	next := &attempt{log: r.engine.NewLog(l.log), health: newHealth(r.settings.URL, r.watched, r.log), began: time.Now()}
	cmd := supervisor.Command{
		Args:   l.command.Args,
		Env:    l.command.Env,
		Stdin:  r.options.Stdin,
		Stdout: r.options.Stdout,
		Stderr: r.options.Stderr,
		Grace:  r.options.Grace,
		Init:   r.options.Init,
	}
	if r.watched {
		cmd.Watch = next.log.Line
	}

	// Under the lock, a Stop either comes first and is seen here, or reaches the new child.
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.stopping.Err(); err != nil {
		return err
	}
	child, err := supervisor.Start(cmd)
	if err != nil {
		return err
	}
	next.child = child
	r.current = next
	return nil
}

// supervise follows each start of the engine to its end. It runs apart from the engine's output, so
// nothing that it does can hold that up.
func (r *Run) supervise() {
	defer close(r.done)
	for {
		current := r.attempt()
		again := r.watch(current)
		r.exit = current.child.Wait()
		if again == nil {
			break
		}
		if err := r.launch(*again); err != nil {
			r.refuse(err)
			break
		}
	}
	released := r.release()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err = errors.Join(r.refusal, released)
}

// watch returns when the engine has ended and all that it reported has been taken in, or when it
// has been asked to end in favour of another start.
func (r *Run) watch(a *attempt) (again *launch) {
	if !r.watched {
		return nil
	}
	ctx, cancel := context.WithCancel(context.Background())
	var polling sync.WaitGroup
	polling.Go(func() { a.health.poll(ctx, func() bool { return closed(r.warm) }) })
	defer polling.Wait()
	defer cancel()

	for ended := false; !ended; {
		interval := startingInterval
		if closed(r.warm) {
			interval = servingInterval
		}
		select {
		case <-a.child.Done():
			ended = true
		case <-time.After(interval):
		}
		if again := r.look(a); again != nil {
			a.child.Stop(syscall.SIGTERM)
			return again
		}
	}
	if a.checked || r.stopping.Err() != nil {
		return nil
	}
	again, err := r.driver.failed(a.log.Facts(), a.child.Wait().Code)
	r.refuse(err)
	return again
}

// look acts on what the engine has logged. It returns a start that must replace this one, if any.
func (r *Run) look(a *attempt) (again *launch) {
	facts := a.log.Facts()
	facts.Ready = facts.Ready || closed(a.health.answered) && !facts.Starting
	if !a.checked && facts.Ready {
		a.checked = true
		again, err := r.driver.check(facts)
		r.refuse(err)
		if again != nil {
			return again
		}
	}
	r.driver.look(a.log, facts)
	for _, note := range facts.Notes[a.notes:] {
		r.differs(note)
	}
	a.notes = len(facts.Notes)
	r.update(func(status *admin.Status) {
		status.WarmupSeconds = facts.WarmupSeconds
		status.GraphBytes = int64(facts.GraphBytes)
	})

	if facts.Ready && !closed(r.warm) && !r.Refused() {
		if _, supervised := r.driver.(bystander); r.hasWork() && !supervised {
			after := time.Since(a.began).Round(100 * time.Millisecond)
			r.log.Info().Int("graphs", r.Status().Graphs).Stringer("after", after).Msg("the engine is ready")
		}
		close(r.warm)
	}
	return nil
}

// differs reports a way in which the engine has departed from what it was given.
func (r *Run) differs(how string) {
	r.update(func(status *admin.Status) { status.Mismatches++ })
	r.log.Warn().Msg(how)
}
