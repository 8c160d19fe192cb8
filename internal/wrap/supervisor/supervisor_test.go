package supervisor

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// TestMain lets a test run a supervisor as a process of its own.
func TestMain(m *testing.M) {
	if script := os.Getenv("SUPERVISE"); script != "" {
		child, err := Start(Command{Args: []string{"sh", "-c", script}, Env: os.Environ(), Stdout: os.Stdout, Init: true})
		if err != nil {
			panic(err)
		}
		fmt.Println(os.Getpid()) // the guard is in place
		os.Exit(child.Wait().Code)
	}
	// Tests that were started in the background ignore SIGINT, and so would their children.
	if signal.Ignored(os.Interrupt) {
		signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	}
	os.Exit(m.Run())
}

// shell starts a script, and returns the lines of its output as they come.
func shell(t *testing.T, script string, cmd Command) (*Child, <-chan string) {
	t.Helper()
	lines := make(chan string, 100)
	cmd.Args, cmd.Env = []string{"sh", "-c", script}, os.Environ()
	if cmd.Watch == nil {
		cmd.Watch = func(line []byte) bool { lines <- string(line); return false }
	}
	child, err := Start(cmd)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { child.Stop(syscall.SIGKILL); child.Wait() })
	return child, lines
}

// awaitGone takes a zombie for gone, since a test's own parent need not reap.
func awaitGone(t *testing.T, pid string) {
	t.Helper()
	id, err := strconv.Atoi(pid)
	if err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		stat, _ := os.ReadFile("/proc/" + pid + "/stat")
		if syscall.Kill(id, 0) != nil || bytes.Contains(stat, []byte(") Z ")) {
			return
		}
	}
	t.Errorf("process %s was left behind", pid)
}

func TestExitCodes(t *testing.T) {
	for script, want := range map[string]Exit{
		"exit 0": {}, "exit 7": {Code: 7}, "kill -s USR1 $$": {128 + int(syscall.SIGUSR1), syscall.SIGUSR1},
	} {
		if child, _ := shell(t, script, Command{}); child.Wait() != want {
			t.Errorf("%s: got %v, want %v", script, child.Wait(), want)
		}
	}
	for program, want := range map[string]int{"no-such-engine": 127, "./no-such-engine": 127, "./supervisor.go": 126} {
		_, err := Start(Command{Args: []string{program}})
		if failed, ok := errors.AsType[*StartError](err); !ok || failed.Code != want {
			t.Errorf("%s: got %v, want code %d", program, err, want)
		}
	}
}

func TestOutputIsPassedOnLessTheHiddenLines(t *testing.T) {
	var stdout, stderr bytes.Buffer
	child, _ := shell(t, `printf 'a\nstep\n\377b'; printf '\r10%%\r20%%' >&2`, Command{
		Stdout: &stdout, Stderr: &stderr, Watch: func(line []byte) bool { return string(line) == "step" },
	})
	if child.Wait(); stdout.String() != "a\n\377b" || stderr.String() != "\r10%\r20%" {
		t.Errorf("got %q and %q", stdout.String(), stderr.String())
	}
}

func TestAProgressBarIsNotKeptBack(t *testing.T) {
	r, w := io.Pipe()
	shell(t, `printf 50%%; exec sleep 600`, Command{Stdout: w})
	got := make([]byte, 3)
	if _, err := io.ReadFull(r, got); err != nil || string(got) != "50%" {
		t.Errorf("got %q, %v", got, err)
	}
}

type counter struct {
	bytes int
	err   error
}

func (c *counter) Write(p []byte) (int, error) { c.bytes += len(p); return len(p), c.err }

func TestAFloodIsDrainedEvenIfOurOutputIsBroken(t *testing.T) {
	for _, err := range []error{nil, syscall.EPIPE} {
		out := &counter{err: err}
		child, _ := shell(t, `yes 0123456789012345678901234567890123456789 | head -c 30000000; echo; echo last words`,
			Command{Stdout: out, Watch: func([]byte) bool { return false }})
		if exit := child.Wait(); exit.Code != 0 || out.bytes != 30000012 || !strings.HasSuffix(child.Tail(), "\nlast words") {
			t.Errorf("%v after %d bytes, ending in %q", exit, out.bytes, child.Tail())
		}
	}
}

// server drains on TERM or INT, and says whether its worker lived through that. The worker prints
// both pids, since just after its fork it cannot yet be told from a command in the foreground.
const server = `drain() { sleep 0.3; grep -qs '^State:.[^Z]' /proc/$!/status && echo drained; kill $!; exit 0; }
trap drain TERM INT
sh -c 'echo $PPID $$; exec sleep 600' &
while :; do wait; done`

func TestAnEngineDrainsWithItsWorkersHoweverItIsStarted(t *testing.T) {
	if len(listProcesses()) == 0 {
		t.Skip("needs /proc")
	}
	t.Setenv("SERVER", server)
	const engine = `sh -c "$SERVER"`
	for name, c := range map[string]struct {
		script string
		signal syscall.Signal
	}{
		"alone":                   {"exec " + engine, syscall.SIGTERM},
		"behind a shell":          {engine + "; true", syscall.SIGTERM},
		"behind two shells":       {`sh -c '` + engine + `; true'; true`, syscall.SIGTERM},
		"through filters":         {engine + " 2>&1 | cat | tee /dev/null", syscall.SIGTERM},
		"interrupted":             {engine + " 2>&1 | tee /dev/null", syscall.SIGINT},
		"behind a deferred trap":  {"trap exit TERM; " + engine + "; true", syscall.SIGTERM},
		"in the background":       {engine + " | cat & wait", syscall.SIGTERM},
		"in a loop that restarts": {"while :; do " + engine + "; done", syscall.SIGTERM},
	} {
		t.Run(name, func(t *testing.T) {
			child, lines := shell(t, c.script, Command{Grace: time.Hour})
			pids := strings.Fields(<-lines)
			child.Stop(c.signal)
			child.Wait()
			if strings.Count(child.Tail(), "drained") != 1 {
				t.Errorf("got the output %q", child.Tail())
			}
			for _, pid := range pids {
				awaitGone(t, pid)
			}
		})
	}
}

func TestAScriptThatStopsItsEngineItselfIsLeftToDoSo(t *testing.T) {
	const script = `sh -c 'echo up; exec sleep 600' & engine=$!
trap 'sleep 0.3; kill -s USR1 $engine; wait $engine; exit $?' TERM; echo up; wait`
	child, lines := shell(t, script, Command{Grace: time.Hour})
	<-lines
	<-lines
	child.Stop(syscall.SIGTERM)
	if exit := child.Wait(); exit.Code != 128+int(syscall.SIGUSR1) {
		t.Errorf("got %v", exit)
	}
}

func TestAReaderThatHasStoppedDoesNotHoldUpTheEnd(t *testing.T) {
	reader, stuck := io.Pipe()
	defer reader.Close() //nolint:errcheck // this only frees the pump
	child, lines := shell(t, `echo up; exec sleep 600`, Command{Stdout: stuck, Grace: 50 * time.Millisecond})
	<-lines
	child.Stop(syscall.SIGTERM)
	if exit := child.Wait(); exit.Signal == 0 {
		t.Errorf("got %v", exit)
	}
}

func TestADeafGroupIsKilledAfterTheGrace(t *testing.T) {
	child, lines := shell(t, `trap '' TERM; sleep 600 & echo $!; wait`, Command{Grace: 50 * time.Millisecond})
	worker := <-lines
	if child.Stop(syscall.SIGTERM); child.Wait().Code != 137 {
		t.Errorf("got %v", child.Wait())
	}
	awaitGone(t, worker)
}

func TestWorkersDoNotOutliveACrash(t *testing.T) {
	child, lines := shell(t, `trap '' TERM; sleep 600 & echo $!; exit 3`, Command{Grace: 50 * time.Millisecond})
	if child.Wait().Code != 3 {
		t.Errorf("got %v", child.Wait())
	}
	awaitGone(t, <-lines)
}

func TestADaemonThatKeepsThePipeDoesNotHoldUpTheEnd(t *testing.T) {
	if _, err := exec.LookPath("setsid"); err != nil {
		t.Skip("needs setsid")
	}
	// It leaves the group before the engine exits, and ends when the pipe closes.
	child, _ := shell(t, `setsid yes & sleep 0.2`, Command{Watch: func([]byte) bool { return true }})
	if child.Wait().Code != 0 {
		t.Errorf("got %v", child.Wait())
	}
}

func supervise(t *testing.T, script string) (*exec.Cmd, *bufio.Scanner) {
	t.Helper()
	run := exec.Command(os.Args[0])
	run.Env = append(os.Environ(), "SUPERVISE="+script)
	stdout, err := run.StdoutPipe()
	if err := errors.Join(err, run.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = run.Process.Kill(), run.Wait() })
	return run, bufio.NewScanner(stdout)
}

func TestNoWorkerSurvivesOurBeingKilled(t *testing.T) {
	run, out := supervise(t, `trap '' TERM; sleep 600 & echo $$ $!; wait`)
	var pids []string
	for len(pids) < 3 && out.Scan() { // those of the supervisor, the engine and its worker
		pids = append(pids, strings.Fields(out.Text())...)
	}
	if len(pids) != 3 {
		t.Fatalf("got the processes %v", pids)
	}
	if err := run.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	for _, pid := range pids {
		awaitGone(t, pid)
	}
}

func TestOrphansAreReapedWithoutLosingTheExitCode(t *testing.T) {
	if _, err := exec.LookPath("setsid"); err != nil {
		t.Skip("needs setsid")
	}
	// kill -0 succeeds on a zombie, so the loop ends only once the orphan has been reaped.
	run, _ := supervise(t, `orphan=$(setsid sleep 0.1 >/dev/null & echo $!)
while kill -0 $orphan 2>/dev/null; do sleep 0.02; done; exit 9`)
	if err := run.Wait(); fmt.Sprint(err) != "exit status 9" {
		t.Errorf("got %v", err)
	}
}

func TestAnOrphanThatHasLeftTheGroupIsEndedToo(t *testing.T) {
	if _, err := exec.LookPath("setsid"); err != nil {
		t.Skip("needs setsid")
	}
	_, out := supervise(t, `echo $(setsid sh -c 'echo $$; exec sleep 600 >/dev/null' &)`)
	for out.Scan() { // the lines have the pids of the supervisor and of the orphan
		awaitGone(t, out.Text())
	}
}
