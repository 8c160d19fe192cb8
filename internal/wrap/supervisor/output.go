package supervisor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bucketwarm/bucketwarm/internal/files/lines"
)

const (
	// pipeBytes is what an engine can write before it has to wait for us.
	pipeBytes = 1 << 20
	// Up to trickleBytes of lines gather in the pipe for gatherTime. To wake for each line would cost
	// far more than to parse it.
	trickleBytes = 64 << 10
	gatherTime   = 100 * time.Millisecond
	// holdTime is how long an unfinished line is kept back, in case it is one to hide.
	holdTime = 100 * time.Millisecond
	// idleTime is how often a silent stream is checked for that, and for the engine's end.
	idleTime = 250 * time.Millisecond
	// lastWordsTime is how long the output of a killed engine gets to be passed on.
	lastWordsTime = time.Second
)

// output carries the engine's two streams to their writers.
type output struct {
	stdout, stderr *os.File // what the engine writes to
	childEnds      []*os.File
	watch          func([]byte) bool
	watching       sync.Mutex
	tail           tail
	ended          atomic.Bool
	pumps          sync.WaitGroup
}

func newOutput(cmd Command) (*output, error) {
	o := &output{watch: cmd.Watch}
	var err error
	o.stdout, err = o.connect(cmd.Stdout)
	if err != nil {
		return nil, err
	}
	// Streams that end in one place share a pipe, which keeps their lines in order.
	if samePlace(cmd.Stdout, cmd.Stderr) {
		o.stderr = o.stdout
		return o, nil
	}
	o.stderr, err = o.connect(cmd.Stderr)
	if err != nil {
		o.closeChildEnds()
		return nil, err
	}
	return o, nil
}

func samePlace(a, b io.Writer) bool {
	fileA, okA := a.(*os.File)
	fileB, okB := b.(*os.File)
	if !okA || !okB {
		return a == b
	}
	infoA, errA := fileA.Stat()
	infoB, errB := fileB.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// connect returns the file through which the engine's writes reach w.
func (o *output) connect(w io.Writer) (*os.File, error) {
	if file, ok := w.(*os.File); ok && o.watch == nil {
		return file, nil
	}
	// An os.Pipe would join the runtime's poller, which then wakes for every write.
	var ends [2]int
	syscall.ForkLock.RLock()
	err := unix.Pipe(ends[:])
	if err == nil {
		unix.CloseOnExec(ends[0])
		unix.CloseOnExec(ends[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, fmt.Errorf("make a pipe for the engine's output: %w", err)
	}
	widen(ends[0])
	childEnd := os.NewFile(uintptr(ends[1]), "engine output")
	o.childEnds = append(o.childEnds, childEnd)
	o.pumps.Go(func() { o.pump(ends[0], cmp.Or(w, io.Discard)) })
	return childEnd, nil
}

func (o *output) closeChildEnds() {
	for _, file := range o.childEnds {
		_ = file.Close() // we wrote nothing to it
	}
}

// finish waits until what the engine wrote has been passed on, or until shortly after giveUp is
// closed. A pump whose reader has stopped is then left behind.
func (o *output) finish(giveUp <-chan struct{}) {
	o.ended.Store(true)
	passed := make(chan struct{})
	go func() {
		o.pumps.Wait()
		close(passed)
	}()
	await(passed, giveUp, lastWordsTime)
}

// pump copies a pipe to w. It goes on reading when w fails, or the engine would block.
func (o *output) pump(fd int, w io.Writer) {
	filter := lines.NewFilter(io.MultiWriter(&o.tail, w), o.visit)
	defer func() { _, _ = filter.Close(), unix.Close(fd) }()
	buffer := make([]byte, 128<<10)
	var pace pacer
	// A daemon that has left the group may hold the pipe open, and write to it, for ever. So once
	// the engine has ended, no more is read than the pipe can have held.
	for left := pipeBytes; left > 0; {
		ended := o.ended.Load()
		n, err := readWithin(fd, buffer, idleTime)
		if err != nil || ended && n == 0 {
			return
		}
		_, _ = filter.Write(buffer[:n])
		_ = filter.Release(holdTime)
		if ended {
			left -= n
		} else if n > 0 {
			pace.after(n)
		}
	}
}

func (o *output) visit(line []byte) (hide bool) {
	o.watching.Lock()
	defer o.watching.Unlock()
	return o.watch != nil && o.watch(line)
}

// readWithin returns 0 and no error if nothing came in time.
func readWithin(fd int, buffer []byte, limit time.Duration) (int, error) {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(limit.Milliseconds()))
		if n > 0 {
			n, err = unix.Read(fd, buffer)
			if n == 0 {
				return 0, io.EOF
			}
		}
		if !errors.Is(err, unix.EINTR) {
			return max(n, 0), err
		}
	}
}

// pacer lets a trickle of lines gather in the pipe, and reads a flood without pause.
type pacer struct {
	start time.Time
	bytes int // read since start
}

func (p *pacer) after(bytes int) {
	p.bytes += bytes
	if p.bytes < trickleBytes {
		time.Sleep(gatherTime)
		p.start, p.bytes = time.Now(), 0
	} else if time.Since(p.start) > gatherTime { // forget the flood by degrees
		p.start, p.bytes = time.Now(), p.bytes/2
	}
}

const (
	tailBytes = 8 << 10
	tailLines = 20
)

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	last []byte
}

func (t *tail) Write(chunk []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last = append(t.last, chunk[max(0, len(chunk)-tailBytes):]...)
	t.last = t.last[:copy(t.last, t.last[max(0, len(t.last)-tailBytes):])]
	return len(chunk), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := strings.Split(string(bytes.TrimSpace(t.last)), "\n")
	return strings.Join(all[max(0, len(all)-tailLines):], "\n")
}
