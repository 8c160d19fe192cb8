package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/testkit/standin"
)

// wrapped is bucketwarm run as a process, in a folder of its own.
type wrapped struct {
	*exec.Cmd
	t testing.TB
}

// startWrapped runs program with the words of line, which starts with any NAME=VALUE.
func startWrapped(t testing.TB, program, line string) wrapped {
	t.Helper()
	w := wrapped{exec.Command(program), t}
	w.Dir, w.Env = t.TempDir(), os.Environ()
	for word := range strings.FieldsSeq(line) {
		if strings.Contains(word, "=") && len(w.Args) == 1 {
			w.Env = append(w.Env, word)
		} else {
			w.Args = append(w.Args, word)
		}
	}
	stdout, errOut := os.Create(filepath.Join(w.Dir, "stdout"))
	stderr, errErr := os.Create(filepath.Join(w.Dir, "stderr"))
	w.Stdout, w.Stderr = stdout, stderr
	if err := errors.Join(errOut, errErr, w.Start(), stdout.Close(), stderr.Close()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = w.Process.Kill(), w.Wait() })
	return w
}

func (w wrapped) file(name string) string {
	text, _ := os.ReadFile(filepath.Join(w.Dir, name))
	return string(text)
}

func (w wrapped) await(what string, happened func() bool) {
	w.t.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatalf("still waiting for %s\n%s", what, w.file("stderr"))
		}
	}
}

func (w wrapped) exits(code int) {
	w.t.Helper()
	if _ = w.Wait(); w.ProcessState.ExitCode() != code {
		w.t.Fatalf("%v, want exit code %d\n%s", w.ProcessState, code, w.file("stderr"))
	}
}

func (w wrapped) signal(sig syscall.Signal) {
	if err := w.Process.Signal(sig); err != nil {
		w.t.Fatal(err)
	}
}

// admin returns the status and body of an admin route.
func (w wrapped) admin(route string) string {
	w.t.Helper()
	var addr []string
	w.await("the admin address", func() bool {
		addr = regexp.MustCompile(`"addr":"([^"]+)"`).FindStringSubmatch(w.file("stderr"))
		return addr != nil
	})
	response, err := http.Get("http://" + addr[1] + route)
	if err != nil {
		w.t.Fatal(err)
	}
	body, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil {
		w.t.Fatal(err)
	}
	return fmt.Sprintf("%d %s", response.StatusCode, body)
}

func (w wrapped) awaitAdmin(route, part string) {
	w.t.Helper()
	w.await(route+" to give "+part, func() bool { return strings.Contains(w.admin(route), part) })
}

func unusedPort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	port := listener.Addr().(*net.TCPAddr).Port
	if err := listener.Close(); err != nil {
		t.Fatal(err)
	}
	return strconv.Itoa(port)
}

func engineSample(t testing.TB, name string) (path, text string) {
	path, errPath := filepath.Abs(filepath.Join("..", "..", "testdata", "engines", name))
	content, err := os.ReadFile(path)
	if err := errors.Join(errPath, err); err != nil {
		t.Fatal(err)
	}
	return path, string(content)
}

const calibrating = "VLLM_HPU_CALIBRATE_BUCKETS=true VLLM_HPU_BUCKET_CFG=b.yaml "

func needGaudi(t testing.TB) {
	t.Helper()
	if !standin.CanRunGaudi() {
		t.Skip("the probe needs Linux and python3")
	}
}

func TestRunSavesWhileTheEngineServes(t *testing.T) {
	needGaudi(t)
	t.Parallel()
	w := startWrapped(t, "bucketwarm", calibrating+"STANDIN=vllm-gaudi STANDIN_THEN=serve STANDIN_STEPS=2"+
		" run --engine vllm-gaudi -- standin serve tiny --port 0 --max-num-seqs 8")
	const want = "phase,batch_size,query_len,blocks,count\nprefill,1,100,0,1\ndecode,2,1,9,1\n"
	w.await("the usage", func() bool { return w.file("b.usage.csv") == want })
	w.await("the buckets", func() bool { return strings.Contains(w.file("b.yaml"), "decode:") })
}

func TestRunStopsWhileItChoosesTheBuckets(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	buckets, usage := filepath.Join(dir, "b.yaml"), filepath.Join(dir, "b.usage.csv")
	const text = "limits: {max_num_seqs: 8, max_num_batched_tokens: 64}\nbuckets: {prefill: [[1, 8]]}\n"
	// The choice reads the usage beside the file, and so lasts for as long as this pipe is open.
	if err := errors.Join(os.WriteFile(buckets, []byte(text), 0o600), syscall.Mkfifo(usage, 0o600)); err != nil {
		t.Fatal(err)
	}
	w := startWrapped(t, "bucketwarm", "VLLM_HPU_BUCKET_CFG="+buckets+" run --engine vllm -- echo started")
	w.await("the choice to begin", func() bool {
		pipe, err := os.OpenFile(usage, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err == nil {
			t.Cleanup(func() { _ = pipe.Close() })
		}
		return err == nil
	})
	w.signal(syscall.SIGTERM)
	w.exits(143)
	if started := w.file("stdout"); started != "" {
		t.Errorf("the engine was started: %q", started)
	}
}

func TestRunEndsAfterItsGraceThoughNobodyReadsItsOutput(t *testing.T) {
	t.Parallel()
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close() //nolint:errcheck // it is never read
	dir := t.TempDir()
	run := exec.Command("bucketwarm", "run", "--engine", "vllm", "--grace", "100ms", "--", "./engine", "--port", "0")
	run.Dir, run.Stdout, run.Stderr = dir, writer, writer
	run.Env = append(os.Environ(), "BUCKETWARM_RECORD=r.usage.csv")
	// This much fills the pipe to our reader, but not the one from the engine.
	script := "#!/bin/sh\nyes | head -c 100000\ntouch full\nexec sleep 600"
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "engine"), []byte(script), 0o700), run.Start()); err != nil {
		t.Fatal(err)
	}
	w := wrapped{run, t}
	t.Cleanup(func() { _, _ = w.Process.Kill(), writer.Close() })
	w.await("the output", func() bool { _, err := os.Stat(filepath.Join(dir, "full")); return err == nil })
	w.signal(syscall.SIGTERM)
	if _ = w.Wait(); w.ProcessState.ExitCode() < 128 {
		t.Errorf("got %v", w.ProcessState)
	}
}

func TestRunPassesOnARealLogLessItsSteps(t *testing.T) {
	t.Parallel()
	path, log := engineSample(t, "serve-2026-08.log")
	w := startWrapped(t, "bucketwarm", calibrating+"STANDIN=vllm STANDIN_LOG="+path+
		" run --engine vllm -- standin serve tiny --port 0")
	w.exits(0)
	if want := regexp.MustCompile(`.*Iteration\(.*\n`).ReplaceAllString(log, ""); w.file("stdout") != want {
		t.Errorf("passed on %d bytes, want %d", len(w.file("stdout")), len(want))
	}
	imported := startWrapped(t, "bucketwarm", "import --engine vllm -o b.usage.csv "+path)
	if imported.exits(0); w.file("b.usage.csv") != imported.file("b.usage.csv") {
		t.Errorf("recorded\n%s\nbut import gives\n%s", w.file("b.usage.csv"), imported.file("b.usage.csv"))
	}
}

func TestRunKeepsUpWithAFlood(t *testing.T) {
	t.Parallel()
	w := startWrapped(t, "bucketwarm", calibrating+"STANDIN=vllm STANDIN_STEPS=50000 "+
		"run --engine vllm -- standin serve tiny --port 0 --max-num-seqs 8")
	w.exits(0)
	if !strings.Contains(w.file("stderr"), `"steps":50000,`) {
		t.Error(w.file("stderr"))
	}
}

func TestRunIsLiveButNotReadyWhileWarmupHangs(t *testing.T) {
	needGaudi(t)
	t.Parallel()
	w := startWrapped(t, "bucketwarm", "BUCKETWARM_RECORD=r.usage.csv STANDIN=vllm-gaudi STANDIN_THEN=stall "+
		"run --engine vllm-gaudi --admin-addr 127.0.0.1:0 -- standin serve tiny --port 0")
	w.await("the warmup", func() bool { return strings.Contains(w.file("stdout"), "stalled") })
	w.awaitAdmin("/metrics", "bucketwarm_warmup_buckets 47\n")
	w.awaitAdmin("/livez", "200")
	w.awaitAdmin("/readyz", "503 the engine is starting")
	w.signal(syscall.SIGTERM)
	if w.exits(143); w.file("r.usage.csv") != "" {
		t.Errorf("warmup was recorded as traffic:\n%s", w.file("r.usage.csv"))
	}
}

func TestRunDrainsAndThenKillsAnEngineThatIgnoresSIGTERM(t *testing.T) {
	needGaudi(t)
	t.Parallel()
	w := startWrapped(t, "bucketwarm", "BUCKETWARM_RECORD=r.usage.csv STANDIN=vllm-gaudi STANDIN_THEN=deaf "+
		"STANDIN_STEPS=6 run --engine vllm-gaudi --admin-addr 127.0.0.1:0 --grace 2s -- "+
		"standin serve tiny --api-key hunter2 --port "+unusedPort(t))
	w.awaitAdmin("/readyz", "200")
	w.awaitAdmin("/usage", "decode,6,1,13,1\n")
	for _, metric := range []string{"steps_total 6", "misses_total 0", "graphs 47", "warmup_duration_seconds 49"} {
		w.awaitAdmin("/metrics", "\nbucketwarm_"+metric+"\n")
	}
	w.awaitAdmin("/metrics", "\nbucketwarm_eager_steps_total 0\n")
	w.awaitAdmin("/report", "200")
	served := strings.TrimPrefix(w.admin("/usage"), "200 ")
	if all := w.admin("/metrics") + w.file("stderr") + w.file("r.usage.csv.origin"); strings.Contains(all, "hunter2") {
		t.Errorf("the key has leaked: %s", all)
	}
	w.signal(syscall.SIGTERM)
	w.awaitAdmin("/readyz", "503 draining")
	if w.exits(137); w.file("r.usage.csv") != served {
		t.Errorf("saved\n%s\nbut served\n%s", w.file("r.usage.csv"), served)
	}
}

func TestRunForwardsOtherSignalsWithoutStopping(t *testing.T) {
	t.Parallel()
	script := filepath.Join(t.TempDir(), "engine")
	const text = "trap 'echo reloaded' USR1; trap 'exit 5' INT; echo up; while :; do sleep 0.02; done"
	if err := os.WriteFile(script, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	w := startWrapped(t, "bucketwarm", "run --grace 1h -- sh "+script)
	w.await("the start", func() bool { return w.file("stdout") == "up\n" })
	w.signal(syscall.SIGUSR1)
	w.await("the reload", func() bool { return w.file("stdout") == "up\nreloaded\n" })
	w.signal(syscall.SIGINT)
	w.exits(5)
}

func TestRunSupervisesLlamaServer(t *testing.T) {
	if os.Getenv("BUCKETWARM_TEST_PEERS") != "1" {
		t.Skip("set BUCKETWARM_TEST_PEERS=1 to run llama.cpp's server")
	}
	t.Parallel()
	port := unusedPort(t)
	script := sharedtest.Path(t, "peers", "llama-server")
	w := startWrapped(t, "bucketwarm", "run --admin-addr 127.0.0.1:0 -- bash "+script+" "+port+" --port "+port)
	w.awaitAdmin("/readyz", "200")
	w.awaitAdmin("/usage", "404")
	request := strings.NewReader(`{"prompt": [5, 6, 7], "max_tokens": 1}`)
	response, err := http.Post("http://127.0.0.1:"+port+"/v1/completions", "application/json", request)
	if err != nil {
		t.Fatal(err)
	}
	body, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil || !bytes.Contains(body, []byte(`"choices"`)) {
		t.Errorf("got %s, %v", body, err)
	}
	w.signal(syscall.SIGTERM)
	w.exits(0)
}

// BenchmarkRun reports what the wrapper itself takes while it calibrates a stand-in engine: its share
// of a core over twenty seconds after the start, and its peak resident memory. On Gaudi nearly every
// step has a new shape, up to 21,000, as in the most varied of real workloads.
func BenchmarkRun(b *testing.B) {
	if _, err := os.Stat("/proc/self/schedstat"); err != nil {
		b.Skip("needs Linux's scheduler statistics")
	}
	program := filepath.Join(b.TempDir(), "bucketwarm")
	build := exec.Command("go", "build", "-o", program, ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		b.Fatalf("%v\n%s", err, output)
	}
	const limits = " --max-num-seqs 128 --max-num-batched-tokens 2048 --max-model-len 8192 "
	for _, engine := range []string{"vllm-gaudi", "vllm", "sglang"} {
		for _, rate := range []int{1000, 10000} {
			b.Run(fmt.Sprintf("%s/%d-steps-a-second", engine, rate), func(b *testing.B) {
				w := startWrapped(b, program, calibrating+
					fmt.Sprintf("STANDIN=%s STANDIN_RATE=%d ", engine, rate)+
					"STANDIN_STEPS=1000000000 STANDIN_BLOCKS=3001 run --engine "+engine+
					" -- standin serve tiny --port 0 --num-gpu-blocks-override 3584"+limits)
				w.await("the first save", func() bool { return w.file("b.yaml") != "" })
				start, before := time.Now(), processorTime(w.Process.Pid)
				for b.Loop() {
					time.Sleep(20 * time.Second)
				}
				b.ReportMetric(100*float64(processorTime(w.Process.Pid)-before)/float64(time.Since(start)), "%core")
				status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", w.Process.Pid))
				kilobytes, _ := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
				b.ReportMetric(float64(kilobytes)*1024/1e6, "peak-MB")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}

// processorTime is what the threads of a process have used, without its children.
func processorTime(pid int) (total time.Duration) {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	for _, path := range paths {
		text, _ := os.ReadFile(path)
		nanoseconds, _ := strconv.Atoi(strings.Split(string(text), " ")[0])
		total += time.Duration(nanoseconds)
	}
	return total
}
