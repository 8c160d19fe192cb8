// Package supervisor runs an engine as a child process: it passes the output on, delivers signals
// to the whole process group, and leaves no process behind.
package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// DefaultGrace leaves time to save a recording within the 30 s that Kubernetes gives a pod.
const DefaultGrace = 25 * time.Second

// leftoverGrace is how long workers get to follow an engine that exited by itself.
const leftoverGrace = 2 * time.Second

// Command says what to run.
type Command struct {
	// Args starts with the program. Env is the whole environment.
	Args, Env []string
	// Stdin, Stdout and Stderr are the null device if nil.
	Stdin          *os.File
	Stdout, Stderr io.Writer
	// Watch, if set, sees each line of both streams, one call at a time, and says whether to leave
	// it out. It must not block or keep the line.
	Watch func(line []byte) (hide bool)
	// Grace is the time between asking the engine to stop and killing it. Zero means DefaultGrace.
	Grace time.Duration
	// Init reaps every child of this process, as PID 1 must. Nothing else may wait for a child
	// meanwhile. Without it only the engine's process group is reaped.
	Init bool
}

// Exit is how an engine ended.
type Exit struct {
	// Code is what a shell would report: 128+N for signal N.
	Code int
	// Signal is the signal that ended it, or 0.
	Signal syscall.Signal
}

func (e Exit) String() string {
	if e.Signal != 0 {
		return fmt.Sprintf("signal %d (%v)", int(e.Signal), e.Signal)
	}
	return fmt.Sprintf("exit code %d", e.Code)
}

// StartError means that the program could not be run at all.
type StartError struct {
	// Code is what a shell would report: 127 if it was not found, else 126.
	Code int
	Err  error
}

func (e *StartError) Error() string { return "start the engine: " + e.Err.Error() }
func (e *StartError) Unwrap() error { return e.Err }

// Child is a running engine and its process group.
type Child struct {
	pid    int
	grace  time.Duration
	output *output
	done   chan struct{}
	exit   Exit

	mu       sync.Mutex
	deadline *time.Timer // set once the group has been asked to stop
	gone     bool        // the group is empty, so its id may be another's
	killed   chan struct{}
}

// Start runs cmd in a process group of its own. If the program cannot be run, the error is a
// [*StartError].
func Start(cmd Command) (*Child, error) {
	if len(cmd.Args) == 0 {
		return nil, errors.New("no engine command")
	}
	out, err := newOutput(cmd)
	if err != nil {
		return nil, err
	}
	c := &Child{grace: cmp.Or(cmd.Grace, DefaultGrace), output: out, done: make(chan struct{}), killed: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The kernel kills the engine when the thread that started it ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		process, err := spawn(cmd, out)
		out.closeChildEnds()
		if err != nil {
			out.finish()
			started <- err
			return
		}
		c.pid = process.Pid
		dismiss := guard(c.pid)
		started <- nil
		c.wait(cmd.Init)
		_ = process.Release() // cannot fail on Unix
		dismiss()
		out.finish()
		close(c.done)
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return c, nil
}

func spawn(cmd Command, out *output) (*os.Process, error) {
	adoptOrphans()
	run := exec.Command(cmd.Args[0], cmd.Args[1:]...)
	run.Env = append([]string{}, cmd.Env...)
	run.Stdout, run.Stderr = out.stdout, out.stderr
	if cmd.Stdin != nil {
		run.Stdin = cmd.Stdin
	}
	run.SysProcAttr = childAttributes()
	if err := run.Start(); err != nil {
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return nil, &StartError{127, err}
		}
		return nil, &StartError{126, err}
	}
	return run.Process, nil
}

// guard starts a shell that kills a process group when its standard input closes, which happens
// however this process dies. The kernel's own parent-death signal reaches the engine but not its
// workers; where there is no shell, that is all there is.
func guard(group int) (dismiss func()) {
	shell := exec.Command("/bin/sh", "-c", fmt.Sprintf("read dismissed || kill -s KILL -- -%d", group))
	shell.Env = []string{}
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdin, err := shell.StdinPipe()
	if err != nil || shell.Start() != nil {
		return func() {}
	}
	return func() {
		// Both fail only if the shell is gone already.
		_, _ = io.WriteString(stdin, "\n")
		_ = shell.Wait()
	}
}

// wait is the only waiter for the engine. It returns when the group is empty.
func (c *Child) wait(everyChild bool) {
	which := -c.pid
	if everyChild {
		which = -1
	}
	for {
		pid, status, err := reap(which)
		if err != nil && which != c.pid {
			which = c.pid // it has left its group
			continue
		}
		if pid == c.pid || err != nil {
			c.exit = Exit{Code: status.ExitStatus()}
			if status.Signaled() {
				c.exit = Exit{Code: 128 + int(status.Signal()), Signal: status.Signal()}
			}
			break
		}
	}
	c.stop(syscall.SIGTERM, min(c.grace, leftoverGrace), false)
	empty := make(chan struct{})
	go func() {
		defer close(empty)
		for {
			if _, _, err := reap(-c.pid); err != nil {
				return
			}
		}
	}()
	select {
	case <-empty:
	case <-c.killed:
		select {
		case <-empty:
		case <-time.After(leftoverGrace): // a worker that is stuck in a driver cannot die
		}
	}
	c.Signal(syscall.SIGKILL) // for members that are not our children
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gone = true
	c.deadline.Stop()
}

func reap(which int) (pid int, status syscall.WaitStatus, err error) {
	for {
		if pid, err = syscall.Wait4(which, &status, 0, nil); !errors.Is(err, syscall.EINTR) {
			return pid, status, err
		}
	}
}

// Signal sends sig to the engine's process group.
func (c *Child) Signal(sig syscall.Signal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.gone {
		_ = syscall.Kill(-c.pid, sig) // fails only if the group has just ended
	}
}

// Stop sends sig to the group, and kills what is left of it after the grace period. It does not wait.
func (c *Child) Stop(sig syscall.Signal) { c.stop(sig, c.grace, true) }

func (c *Child) stop(sig syscall.Signal, grace time.Duration, repeat bool) {
	c.mu.Lock()
	first := c.deadline == nil
	if first {
		c.deadline = time.AfterFunc(grace, func() {
			c.Signal(syscall.SIGKILL)
			close(c.killed)
		})
	}
	c.mu.Unlock()
	if first || repeat {
		c.Signal(sig)
	}
}

// Done is closed when the group has ended and all of its output has been passed on.
func (c *Child) Done() <-chan struct{} { return c.done }

// Wait waits for [Child.Done].
func (c *Child) Wait() Exit {
	<-c.done
	return c.exit
}

// Tail is the last of the output, for a message about a failure. It is empty if the engine wrote
// straight to files.
func (c *Child) Tail() string { return c.output.tail.String() }
