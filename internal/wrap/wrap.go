// Package wrap runs an unmodified engine under bucketwarm's variables: it applies a bucket file,
// records the traffic, and reports what the engine does with both.
package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/adapter"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

// Options describe a run.
type Options struct {
	// Engine is the engine's name, or empty to tell it from Command.
	Engine  string
	Command adapter.Command
	// Env says what to apply and what to record. Command.Env is not read for that.
	Env configfiles.Env
	// Strict makes an error of every fall-back to the default buckets.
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
	engine  *adapter.Engine
	config  calibrate.Config
	saver   *calibrate.Saver // nil if nothing is recorded
	scratch string
	health  *health

	started chan struct{} // closed when the engine is warm
	done    chan struct{}
	exit    supervisor.Exit
	err     error

	mu       sync.Mutex
	child    *supervisor.Child
	draining bool
	report   report
}

// report is what the watcher has found so far.
type report struct {
	admin.Status
	eagerSteps int64
}

// Start starts the engine, or says why it should not be started. ctx bounds only the preparation.
// The caller must call [Run.Wait] or [Run.Close].
func Start(ctx context.Context, options Options) (*Run, error) {
	engine, err := inspect(options)
	if err != nil {
		return nil, err
	}
	r := &Run{
		options: options, engine: engine, started: make(chan struct{}), done: make(chan struct{}),
		config: calibrate.Config{Env: options.Env, Model: engine.Model, Strict: options.Strict, Log: options.Log},
	}
	l, err := r.prepare(ctx)
	if err == nil {
		err = ctx.Err()
	}
	var w *watcher
	if err == nil {
		r.health = newHealth(ctx, engine.URL, !options.Unwatched || engine.Name != "" && hasWork(options.Env), options.Log)
		w, err = r.launch(l)
	}
	if err != nil {
		return nil, errors.Join(err, r.release())
	}
	go r.supervise(w)
	return r, nil
}

// launch starts the engine, unless the run is being stopped.
func (r *Run) launch(l launch) (*watcher, error) {
	l.Log.HideSteps = l.Log.HideSteps && !r.options.ShowSteps
	l.Log.SpeculativeTokens = r.engine.Limits.SpeculativeTokens
	w := newWatcher(r, l)
	cmd := supervisor.Command{
		Args: l.Command.Args, Env: l.Command.Env, Stdin: r.options.Stdin, Stdout: r.options.Stdout, Stderr: r.options.Stderr,
		Grace: r.options.Grace, Init: r.options.Init,
	}
	if r.health.wanted {
		cmd.Watch = w.log.Line
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.draining {
		return nil, errors.New("stopped before the engine could start again")
	}
	var err error
	if w.child, err = supervisor.Start(cmd); err != nil {
		return nil, err
	}
	r.child, r.report = w.child, w.report
	return w, nil
}

func (r *Run) supervise(w *watcher) {
	defer close(r.done)
	ctx, cancel := context.WithCancel(context.Background())
	var polling sync.WaitGroup
	polling.Go(func() { r.health.poll(ctx, r.warm) })

	err := w.watch()
	if again, cause := r.afterRejection(w); cause != nil {
		err = errors.Join(err, cause)
	} else if again != nil {
		w, err = again, errors.Join(err, again.watch())
	}
	cancel()
	polling.Wait()
	r.exit, r.err = w.child.Wait(), errors.Join(err, r.release())
}

// afterRejection starts the engine once more, as it was given, if it has exited over a flag of
// ours. That is how an old version shows when its files could not be found beforehand.
func (r *Run) afterRejection(w *watcher) (*watcher, error) {
	ours := slices.DeleteFunc(slices.Clone(w.log.Facts().Rejected), func(flag string) bool {
		return !slices.Contains(w.Command.Args, flag) || slices.Contains(r.engine.Command.Args, flag)
	})
	if len(ours) == 0 || w.child.Wait().Code == 0 || r.warm() {
		return nil, nil
	}
	cause := fmt.Errorf("this %s is too old to take %s", r.engine.Name, strings.Join(ours, " and "))
	var err error
	if w.records {
		err = r.cannotRecord(cause)
	}
	if w.file != nil && err == nil {
		err = r.config.FallBack(cause)
	}
	if err != nil {
		return nil, err
	}
	return r.launch(r.plain())
}

// release saves what was recorded, and removes the scratch files.
func (r *Run) release() (err error) {
	if r.saver != nil {
		err = r.saver.Close()
	}
	if r.scratch != "" {
		err = errors.Join(err, os.RemoveAll(r.scratch))
	}
	return err
}

// URL is where the engine listens, without a path. It is empty if its command does not show that.
func (r *Run) URL() string { return r.engine.URL }

// Engine is the engine's name, as in bucket files.
func (r *Run) Engine() string { return r.engine.Name }

// WaitReady returns once the engine answers requests, or with the end of its output if it exits first.
func (r *Run) WaitReady(ctx context.Context) error {
	if r.health.unusable != nil {
		return r.health.unusable
	}
	for _, event := range []<-chan struct{}{r.health.answered, r.started} {
		select {
		case <-event:
		case <-r.done:
			return cmp.Or(r.err, fmt.Errorf("the engine ended with %v before it was ready; its last output:\n%s", r.exit, r.child.Tail()))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (r *Run) warm() bool { return closed(r.started) }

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
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case closed(r.child.Done()):
		return errors.New("the engine has exited")
	case r.draining:
		return errors.New("draining")
	case !r.warm():
		return errors.New("the engine is starting")
	}
	return nil
}

// Status implements [admin.Source]. It lags the engine by a fraction of a second, and is final
// after [Run.Wait].
func (r *Run) Status() admin.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.report.Status
}

// EagerSteps is how many decode steps a CUDA engine is known to have run without a graph.
func (r *Run) EagerSteps() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.report.eagerSteps
}

// Recording implements [admin.Source].
func (r *Run) Recording() (configfiles.Recording, bool) {
	if r.saver == nil {
		return configfiles.Recording{}, false
	}
	return r.saver.Recording()
}

// Signal passes sig to the engine's process group.
func (r *Run) Signal(sig syscall.Signal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.child.Signal(sig)
}

// Stop marks the engine as draining, passes sig on, and kills it after the grace period.
func (r *Run) Stop(sig syscall.Signal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.draining = true
	r.child.Stop(sig)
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
