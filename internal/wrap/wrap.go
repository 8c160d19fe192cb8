// Package wrap runs an unmodified engine under bucketwarm's variables: it applies a bucket file,
// records the traffic, and reports what the engine does with both.
//
// A [Run] starts the engine and watches its log. How a list gets into the engine, and its steps out,
// is the job of a driver: flags.go has the one for an [engines.ByFlags], and probed.go the one for an
// [engines.ByProbe].
package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

// Options describe a run.
type Options struct {
	// Engine is the engine's name, or empty to tell it from Command.
	Engine  string
	Command cmdline.Command
	// Env says what to apply and what to record. Command.Env is not read for that.
	Env configfiles.Env
	// Auto has the preference and the budgets for plans under [configfiles.Env.AutoDir].
	Auto plan.Options
	// Strict makes an error of every fall-back to the engine's own list, and of a failure to record.
	Strict bool
	// ShowSteps passes on the lines that were switched on for recording.
	ShowSteps bool
	// Unwatched says that nobody will ask whether the engine is ready. If there is also nothing to
	// apply or record, the engine then writes straight to Stdout and Stderr.
	Unwatched bool
	Log       zerolog.Logger

	// These are as in [supervisor.Command].
	Stdin          *os.File
	Stdout, Stderr io.Writer
	Grace          time.Duration
	Init           bool
}

// Run is a running engine. It implements [admin.Source].
type Run struct {
	options Options
	log     zerolog.Logger
	// engine has no name if the command is only supervised.
	engine   engines.Definition
	settings engines.Settings
	// command starts the engine on its own list, unrecorded.
	command cmdline.Command
	driver  driver
	// watched is false if nothing depends on the engine's state.
	watched bool

	config calibrate.Config
	file   *configfiles.File // nil if there is none to apply
	saver  *calibrate.Saver  // nil if nothing is recorded

	// stopping is done once the engine has been asked to stop, or has ended for good.
	stopping context.Context
	stop     context.CancelFunc
	warm     chan struct{} // closed when the engine has started, and its list has been checked
	done     chan struct{}
	exit     supervisor.Exit
	err      error

	mu         sync.Mutex
	current    *attempt
	status     admin.Status
	eagerSteps int64
	recording  bool
	refusal    error
}

// Start starts the engine, or says why it should not be started. ctx bounds only the preparation.
// The caller must call [Run.Wait] or [Run.Close].
func Start(ctx context.Context, options Options) (*Run, error) {
	r := &Run{options: options, log: options.Log, warm: make(chan struct{}), done: make(chan struct{})}
	r.stopping, r.stop = context.WithCancel(context.Background())
	first, err := r.prepare(ctx)
	if err == nil {
		err = ctx.Err()
	}
	if err == nil {
		err = r.launch(first)
	}
	if err != nil {
		return nil, errors.Join(err, r.release())
	}
	go r.supervise()
	return r, nil
}

// release ends the driver, and saves what was recorded.
func (r *Run) release() error {
	r.stop()
	var errs []error
	if r.driver != nil {
		errs = append(errs, r.driver.close())
	}
	if r.saver != nil {
		errs = append(errs, r.saver.Close())
	}
	return errors.Join(errs...)
}

// URL is where the engine listens, without a path. It is empty if its command does not show that.
func (r *Run) URL() string { return r.settings.URL }

// Engine is the engine's name, as in bucket files.
func (r *Run) Engine() string { return r.engine.Name }

func (r *Run) attempt() *attempt {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.current
}

// WaitReady returns once the engine answers requests, or with the end of its output if it exits first.
func (r *Run) WaitReady(ctx context.Context) error {
	if err := r.attempt().health.unusable; err != nil {
		return err
	}
	if err := r.await(ctx, r.warm); err != nil {
		return err
	}
	return r.await(ctx, r.attempt().health.answered)
}

func (r *Run) await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-r.done:
		tail := r.attempt().child.Tail()
		return cmp.Or(r.err, fmt.Errorf("the engine ended with %v before it was ready; its last output:\n%s", r.exit, tail))
	case <-ctx.Done():
		return context.Cause(ctx)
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

// Ready implements [admin.Source].
func (r *Run) Ready() error {
	switch {
	case closed(r.done) || closed(r.warm) && closed(r.attempt().child.Done()):
		return errors.New("the engine has exited")
	case r.stopping.Err() != nil:
		return errors.New("draining")
	case !closed(r.warm):
		return errors.New("the engine is starting")
	}
	return nil
}

// Status implements [admin.Source]. It lags the engine by a fraction of a second, and is final
// after [Run.Wait].
func (r *Run) Status() admin.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	status := r.status
	status.Graphs = status.Warmed + status.Misses
	if r.saver != nil {
		status.RestartGain = r.saver.RestartGain()
	}
	return status
}

// update changes the status under its lock.
func (r *Run) update(change func(*admin.Status)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.status)
}

// EagerSteps is how many decode steps the engine is known to have run without a graph.
func (r *Run) EagerSteps() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.eagerSteps
}

// Recording implements [admin.Source].
func (r *Run) Recording() (configfiles.Recording, bool) {
	if r.saver == nil {
		return configfiles.Recording{}, false
	}
	return r.saver.Recording()
}

// Signal passes sig to the engine.
func (r *Run) Signal(sig syscall.Signal) { r.attempt().child.Signal(sig) }

// Stop marks the engine as draining, passes sig on, and kills it after the grace period.
func (r *Run) Stop(sig syscall.Signal) {
	r.stop()
	r.attempt().child.Stop(sig)
}

// refuse stops the engine, since the run cannot do what it must. It does nothing if cause is nil.
func (r *Run) refuse(cause error) {
	if cause == nil || errors.Is(cause, context.Canceled) {
		return
	}
	r.mu.Lock()
	first := r.refusal == nil
	r.refusal = cmp.Or(r.refusal, cause)
	r.mu.Unlock()
	if first {
		r.Stop(syscall.SIGTERM)
	}
}

// Refused reports whether the run has stopped the engine itself, for the error that [Run.Wait] gives.
func (r *Run) Refused() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refusal != nil
}

// Done is closed when [Run.Wait] would return.
func (r *Run) Done() <-chan struct{} { return r.done }

// Wait returns how the engine ended, once the recording is saved. The error is ours, not the engine's.
func (r *Run) Wait() (supervisor.Exit, error) {
	<-r.done
	return r.exit, r.err
}

// Close stops the engine and waits for it. It may be called more than once.
func (r *Run) Close() error {
	r.Stop(syscall.SIGTERM)
	_, err := r.Wait()
	return err
}
