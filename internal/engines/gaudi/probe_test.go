package gaudi

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/testkit/standin"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	chosen  = bucketing.NewSet(prefill(1, 2048, 0), prefill(1, 2048, 16), decode(8, 128))
)

const holdsChosen = "holds [(1, 2048, 0), (1, 2048, 16), (8, 1, 128)] up to 128 blocks"

// fakeHost answers with the same buckets, and keeps what it hears.
type fakeHost struct {
	answer bucketing.Set
	// If stall is set, the first step waits for it to be closed.
	stall chan struct{}

	mu       sync.Mutex
	reports  []engines.Report
	held     bucketing.Set
	warmed   bucketing.Set
	usage    bucketing.Usage
	timed    []timedStep
	troubles []error
}

type timedStep struct {
	Buckets []bucketing.Shape
	Took    time.Duration
}

func newHost(answer bucketing.Set) *fakeHost {
	return &fakeHost{answer: answer, usage: bucketing.Usage{}}
}

func (h *fakeHost) Choose(report engines.Report) (bucketing.Set, engines.Replica) {
	h.reports = append(h.reports, report)
	return h.answer, h
}

func (h *fakeHost) Failed(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.troubles = append(h.troubles, cause)
}

func (h *fakeHost) Lost(cause error) { h.Failed(cause) }

func (h *fakeHost) Installed(held bucketing.Set, cause error) {
	h.held = held
	h.Failed(cause)
}

func (h *fakeHost) Warmed(bucket bucketing.Shape, took time.Duration, bytes int64) {
	if took > 0 && bytes == 4096 { // the stand-in's memory grows by that at each look
		h.warmed = h.warmed.Union(bucketing.Set{bucket})
	}
}

func (h *fakeHost) Ran(shape bucketing.Shape) {
	if h.stall != nil {
		<-h.stall
	}
	h.usage[shape]++
}

func (h *fakeHost) Timed(buckets []bucketing.Shape, took time.Duration) {
	h.timed = append(h.timed, timedStep{buckets, took})
}

func (h *fakeHost) trouble() string { return fmt.Sprint(errors.Join(h.troubles...)) }

func standinCommand(t testing.TB, variables ...string) cmdline.Command {
	args := append(standin.GaudiArgs(t), "--max-num-seqs", "8")
	return cmdline.Command{Args: args, Env: os.Environ()}.WithEnv("STANDIN_STEPS=20").WithEnv(variables...)
}

// serve runs the stand-in to its end, and fails unless it has run its steps.
func serve(t testing.TB, cmd cmdline.Command) string {
	t.Helper()
	engine := exec.Command(cmd.Args[0], cmd.Args[1:]...)
	engine.Env = cmd.Env
	output, err := engine.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "ran "+cmd.Getenv("STANDIN_STEPS")+" steps") {
		t.Fatalf("the engine did not serve: %v\n%s", err, output)
	}
	return string(output)
}

// probed runs the stand-in with the probe, and returns its output once host has heard all.
func probed(t testing.TB, host *fakeHost, cmd cmdline.Command) string {
	t.Helper()
	// The folder's path is too long for a socket.
	cmd, listener, err := deployment{}.Attach(cmd, filepath.Join(t.TempDir(), strings.Repeat("x", 120)), host)
	if err != nil {
		t.Fatal(err)
	}
	output := serve(t, cmd)
	if host.stall != nil {
		close(host.stall)
	}
	if err := listener.Close(); err != nil {
		t.Fatal(err)
	}
	return output
}

// heldLists has what each rank holds, without the rank's prefix.
func heldLists(output string) []string {
	return regexp.MustCompile(`holds \[.*`).FindAllString(output, -1)
}

func TestTheProbeReportsInstallsAndRecords(t *testing.T) {
	t.Parallel()
	host := newHost(chosen)
	output := probed(t, host, standinCommand(t, "VLLM_PLUGINS=hpu", "PYTHONPATH=/mine"))
	if len(host.reports) != 1 || errors.Join(host.troubles...) != nil {
		t.Fatalf("got the reports %v and the trouble %s", host.reports, host.trouble())
	}
	report := host.reports[0]
	limits := bucketing.Limits{
		MaxNumSeqs: 8, MaxNumBatchedTokens: 2048, MaxModelLen: 2048, BlockSize: 128, KVBlocks: 400, MaxPrefillBatch: 1,
	}
	if report.Limits != limits || len(report.OwnList) != 32 || report.Version != "0.26.0" || report.Device != "gaudi2" {
		t.Errorf("got %+v", report)
	}
	if !strings.Contains(output, holdsChosen) || !slices.Equal(host.held, chosen) || !slices.Equal(host.warmed, chosen) {
		t.Errorf("it holds %v and warmed %v:\n%s", host.held, host.warmed, output)
	}
	if host.usage.Steps() != 20 || host.usage[prefill(1, 110, 0)] != 1 || host.usage[decode(2, 9)] != 1 {
		t.Errorf("got the usage %v", host.usage)
	}
	// The wait for a step comes with the next one.
	if len(host.timed) != 19 || !slices.Equal(host.timed[1].Buckets, []bucketing.Shape{decode(8, 128)}) {
		t.Errorf("got the times %v", host.timed)
	}
}

func TestAttachKeepsTheUsersSettingsAndItsFolderPrivate(t *testing.T) {
	dir := t.TempDir()
	given := cmdline.Command{Args: []string{"vllm"}, Env: []string{"PYTHONPATH=/mine", "VLLM_PLUGINS=hpu"}}
	cmd, listener, err := deployment{}.Attach(given, dir, newHost(nil))
	if err != nil {
		t.Skip(err)
	}
	folder, kept := strings.CutPrefix(cmd.Getenv("PYTHONPATH"), "/mine:")
	info, err := os.Stat(folder)
	if err != nil || !kept || info.Mode().Perm() != 0o700 || cmd.Getenv("VLLM_PLUGINS") != "hpu,bucketwarm" {
		t.Errorf("got %v and %v, %v", cmd.Env, info, err)
	}
	err = listener.Close()
	if left, _ := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left %v behind: %v", left, err)
	}
}

func TestWhatDependsOnTheListFollowsIt(t *testing.T) {
	t.Parallel()
	cmd := standinCommand(t, `STANDIN_SET={"max_prefill_batch_size":4}`).WithArgs("--spec-tokens", "3")
	host := newHost(chosen)
	output := probed(t, host, cmd)
	for _, want := range []string{"(8, 1, 128), (32, 1, 512)] up to 512 blocks", "sampler batches [2, 4, 8, 32]"} {
		if !strings.Contains(output, want) {
			t.Errorf("no %q in\n%s", want, output)
		}
	}
	if own := host.reports[0].OwnList; own[len(own)-1] != decode(8, 128) || !slices.Equal(host.held, chosen) {
		t.Errorf("the seeds were not reported: %v, then %v", own, host.held)
	}
}

func TestContiguousAttentionRecordsTheHighestBlock(t *testing.T) {
	t.Parallel()
	host := newHost(nil)
	probed(t, host, standinCommand(t, `STANDIN_SET={"use_contiguous_pa":true}`))
	if host.usage[decode(2, 51)] != 1 {
		t.Errorf("got %v", host.usage)
	}
}

func TestRanksHoldTheSameList(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		variables []string
		installs  bool
		trouble   string
	}{
		"all have the probe":  {nil, true, "<nil>"},
		"twice, if no warmup": {[]string{"VLLM_SKIP_WARMUP=true"}, true, "<nil>"},
		"the last has none":   {[]string{"STANDIN_BARE=2", "STANDIN_HURRY=3"}, false, "rank"},
		"the first has none":  {[]string{"STANDIN_BARE=0", "STANDIN_HURRY=0.2"}, false, "<nil>"},
		"a hook is renamed":   {[]string{"STANDIN_RENAME=1"}, false, "_form_prefill_batch"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host := newHost(chosen)
			held := heldLists(probed(t, host, standinCommand(t, append(c.variables, "STANDIN_RANKS=3")...)))
			if len(held) < 3 || len(slices.Compact(held)) != 1 || (held[0] == holdsChosen) != c.installs {
				t.Errorf("the ranks hold %q", held)
			}
			if slices.Equal(host.held, chosen) != c.installs || !strings.Contains(host.trouble(), c.trouble) {
				t.Errorf("the host heard of %v, and of the trouble %s", host.held, host.trouble())
			}
		})
	}
}

func TestTheEngineServesWhateverBecomesOfBucketwarm(t *testing.T) {
	t.Parallel()
	const buckets = `{"buckets":{"prompt":[[1,2048,0],[1,2048,16]],"decode":[[8,1,128]]}}` + "\n"
	for name, c := range map[string]struct {
		// replies are sent for each line that is read. Then the connection is closed, unless it hangs.
		replies         []string
		hangs, installs bool
	}{
		"gone at once":        {},
		"silent":              {hangs: true},
		"cut short":           {replies: []string{buckets[:20]}},
		"nonsense":            {replies: []string{`{"buckets":{"prompt":[],"decode":[]}}` + "\n", "\n"}},
		"gone after choosing": {replies: []string{buckets}, installs: true},
		"gone while it runs":  {replies: []string{buckets, "\n"}, installs: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := standinCommand(t, "STANDIN_STEPS=2000")
			folder, errWrite := writeProbe(t.TempDir())
			socket, errListen := listenIn(folder)
			if err := errors.Join(errWrite, errListen); err != nil {
				t.Fatal(err)
			}
			defer socket.Close() //nolint:errcheck // nothing is left to send
			if c.hangs {
				cmd = cmd.WithEnv("STANDIN_HURRY=0.2")
			} else {
				go replyAndLeave(socket, c.replies)
			}
			held := heldLists(serve(t, cmd.WithEnv("PYTHONPATH="+folder)))
			if (held[0] == holdsChosen) != c.installs || !c.installs && !strings.Contains(held[0], "(1, 128, 0)") {
				t.Errorf("it %s", held[0])
			}
		})
	}
}

func replyAndLeave(socket net.Listener, replies []string) {
	connection, err := socket.Accept()
	if err != nil {
		return
	}
	defer connection.Close() //nolint:errcheck // that is the point
	lines := bufio.NewScanner(connection)
	for _, reply := range replies {
		lines.Scan()
		_, _ = io.WriteString(connection, reply)
	}
}

func TestAStepNeverWaitsForBucketwarm(t *testing.T) {
	t.Parallel()
	host := newHost(nil)
	host.stall = make(chan struct{})
	probed(t, host, standinCommand(t, "STANDIN_STEPS=20000"))
	if steps := host.usage.Steps(); steps == 0 || steps == 20000 {
		t.Errorf("%d steps came through, though more were run than a socket holds", steps)
	}
}

// BenchmarkProbe reports what the probe adds to the processor time of the stand-in's step, at a
// thousand steps a second, and to the time of its start.
func BenchmarkProbe(b *testing.B) {
	perStep := func(output string) float64 {
		nanoseconds, err := strconv.Atoi(regexp.MustCompile(`a step: (\d+)`).FindStringSubmatch(output)[1])
		if err != nil {
			b.Fatal(err)
		}
		return float64(nanoseconds)
	}
	stepping := standinCommand(b, "STANDIN_STEPS=3000", "STANDIN_RATE=1000", "STANDIN_TIMED=1")
	starting := standinCommand(b, "STANDIN_STEPS=0")
	var stepNanos, startSeconds float64
	for b.Loop() {
		stepNanos += perStep(probed(b, newHost(nil), stepping)) - perStep(serve(b, stepping))
		began := time.Now()
		serve(b, starting)
		alone := time.Since(began)
		probed(b, newHost(nil), starting)
		startSeconds += (time.Since(began) - 2*alone).Seconds()
	}
	b.ReportMetric(stepNanos/1e3/float64(b.N), "µs/step")
	b.ReportMetric(startSeconds/float64(b.N), "s/start")
	b.ReportMetric(0, "ns/op")
}
