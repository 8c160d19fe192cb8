// Package supervisor runs an engine as a child process: it passes the output on, stops the engine as
// an orchestrator would, and leaves no process behind.
//
// A server drains its requests from its first process, and needs its workers until it has. So a
// signal goes to that process alone, or through a shell to the command that the shell waits for.
// Any other process is asked to stop only once its parent has gone.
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
	// meanwhile. Without it only the engine's process group is reaped, and an orphan that has left
	// the group is not followed.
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

// Child is a running engine and the processes that it has started.
type Child struct {
	pid   int
	grace time.Duration
	init  bool
	// strangers are the children of this process that are not the engine's.
	strangers []int
	output    *output
	expired   chan struct{} // closed when the grace period is over
	done      chan struct{}

	mu     sync.Mutex
	exited bool
	exit   Exit

	stopping sync.Mutex
	deadline *time.Timer  // set once the engine has been asked to stop
	asked    map[int]bool // the processes that have been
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
	c := &Child{
		grace:   cmp.Or(cmd.Grace, DefaultGrace),
		init:    cmd.Init,
		output:  out,
		expired: make(chan struct{}),
		done:    make(chan struct{}),
		asked:   map[int]bool{},
	}
	started := make(chan error)
	go c.run(cmd, started)
	if err := <-started; err != nil {
		return nil, err
	}
	return c, nil
}

// run starts the engine, says how that went, and follows it to its end.
func (c *Child) run(cmd Command, started chan<- error) {
	// The kernel kills the engine when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if c.init {
		c.strangers = ownChildren()
	}
	process, err := spawn(cmd, c.output)
	c.output.closeChildEnds()
	if err != nil {
		c.output.finish(nil)
		started <- err
		return
	}
	c.pid = process.Pid
	guardPID, dismissGuard := guard(c.pid)
	c.strangers = append(c.strangers, guardPID)
	started <- nil

	c.wait()
	_ = process.Release() // cannot fail on Unix
	c.sweep()
	dismissGuard()
	c.output.finish(c.expired)
	close(c.done)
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
func guard(group int) (pid int, dismiss func()) {
	shell := exec.Command("/bin/sh", "-c", fmt.Sprintf("read dismissed || kill -s KILL -- -%d", group))
	shell.Env = []string{}
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdin, err := shell.StdinPipe()
	if err != nil || shell.Start() != nil {
		return 0, func() {}
	}
	return shell.Process.Pid, func() {
		// Both fail only if the shell is gone already.
		_, _ = io.WriteString(stdin, "\n")
		_ = shell.Wait()
	}
}

// Done is closed when every process of the engine has ended, and its output has been passed on. A
// reader that has stopped holds that up only until the grace period is over.
func (c *Child) Done() <-chan struct{} { return c.done }

// Wait waits for [Child.Done].
func (c *Child) Wait() Exit {
	<-c.done
	return c.exit
}

// Tail is the last of the output, for a message about a failure. It is empty if the engine wrote
// straight to files.
func (c *Child) Tail() string { return c.output.tail.String() }
