package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/bench"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// benchLengths has 3,390 prompt tokens and 73 output tokens.
const benchLengths = "input_tokens,output_tokens\n130,20\n2200,5\n900,1\n60,30\n100,17\n"

// benchOn runs bench on benchLengths, and wants every request to succeed.
func benchOn(t *testing.T, url, flags string) results.Run {
	t.Helper()
	trace := filepath.Join(t.TempDir(), "lengths.csv")
	if err := os.WriteFile(trace, []byte(benchLengths), 0o600); err != nil {
		t.Fatal(err)
	}
	args := append([]string{"bench", "--url", url, "--trace", trace, "--concurrency", "3"}, strings.Fields(flags)...)
	run, _ := runBench(t, args)
	return run
}

// runBench runs a command line that must succeed, and returns its result and its log.
func runBench(t *testing.T, args []string) (run results.Run, log string) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	code := execute(t.Context(), append(args, "--json"), &stdout, &stderr)
	if err := json.Unmarshal(stdout.Bytes(), &run); err != nil || code != 0 {
		t.Fatalf("exit code %d\n%s%s", code, &stdout, &stderr)
	}
	return run, stderr.String()
}

// bodyAt returns "" if nothing answers at url.
func bodyAt(t *testing.T, url string) string {
	response, err := http.Get(url)
	if err != nil {
		return ""
	}
	body, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil {
		t.Fatal(err)
	}
	return string(body)
}

func TestBenchCountsTheTokensThatServeComputes(t *testing.T) {
	t.Parallel()
	port := unusedPort(t)
	url := "http://127.0.0.1:" + port
	server := startWrapped(t, "bucketwarm", "VLLM_SKIP_WARMUP=true BUCKETWARM_RECORD=all.usage.csv serve --port "+port)
	server.await("the server", func() bool { return strings.Contains(bodyAt(t, url+"/metrics"), "\nbucketwarm_ready 1") })

	run := benchOn(t, url, "")
	recording, err := configfiles.DecodeUsage("/usage", strings.NewReader(bodyAt(t, url+"/usage")), "")
	if err != nil {
		t.Fatal(err)
	}
	computed := map[bucketing.Phase]int{}
	for shape, steps := range recording.Usage {
		computed[shape.Phase] += shape.Size() * int(steps)
	}
	generated := computed[bucketing.Decode] + run.Completed // a prefill gives the first token of its request
	if run.InputTokens != 3390 || run.OutputTokens != 73 || computed[bucketing.Prefill] != 3390 || generated != 73 {
		t.Errorf("bench counted %d and %d tokens, and serve computed %v", run.InputTokens, run.OutputTokens, computed)
	}

	run = benchOn(t, url, "--mix n2=1 --text-prompts --max-model-len 1000")
	if run.InputTokens != 1190 || run.OutputTokens != 2*68 || run.Skipped.TooLong != 1 {
		t.Errorf("got %+v", run.Totals)
	}
}

func TestBenchRunsAPastedCommandOfVLLM(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body struct {
			Model  string
			Prompt []int
		}
		err := json.NewDecoder(r.Body).Decode(&body)
		if err != nil || r.URL.Path != "/v1/completions" || body.Model != "served" || len(body.Prompt) != 1024 {
			http.NotFound(w, r)
			return
		}
		fmt.Fprint(w, `data: {"choices":[{"text":"a","finish_reason":"length"}]}`+"\n\n")
	}))
	t.Cleanup(server.Close)
	address := server.Listener.Addr().(*net.TCPAddr)
	path := filepath.Join(t.TempDir(), "runs.json")
	line := fmt.Sprintf(`bench serve --backend vllm --host %s --port %d --endpoint /v1/completions
		--model org/weights --served-model-name served --tokenizer org/weights --trust-remote-code
		--dataset-name random --random-output-len 1 --num_prompts 4 --ignore-eos --metadata tp=1 pp=1
		--goodput ttft:600000 e2el:0.001 --percentile-metrics ttft,e2el --metric-percentiles 90,99,99.9
		--append-result --result-filename %s`, address.IP, address.Port, path)

	runBench(t, strings.Fields(line))
	run, log := runBench(t, strings.Fields(line))
	if run.Completed != 4 || !math.IsInf(float64(run.Rate), 1) || *run.RequestGoodput != 0 {
		t.Errorf("got %+v and %+v", run.Setup, run.Totals)
	}
	if !strings.Contains(log, "no effect here: --tokenizer, --percentile-metrics, --metadata, --trust-remote-code") {
		t.Errorf("the log does not list what was ignored: %s", log)
	}
	saved, err := results.ReadRuns(path)
	if err != nil || len(saved) != 2 || len(saved[1].TTFT.Quantiles()) != 4 {
		t.Errorf("saved %+v: %v", saved, err)
	}
}

func TestBenchCountsTheTokensThatLlamaServerDoes(t *testing.T) {
	if os.Getenv("BUCKETWARM_TEST_PEERS") != "1" {
		t.Skip("set BUCKETWARM_TEST_PEERS=1 to run llama.cpp's server")
	}
	t.Parallel()
	port := unusedPort(t)
	url := "http://127.0.0.1:" + port
	server := startWrapped(t, "bash", sharedtest.Path(t, "peers", "llama-server")+" "+port+" --no-cache-prompt")
	server.await("the server", func() bool { return strings.Contains(bodyAt(t, url+"/health"), `"ok"`) })
	counter := func(name string) int {
		found := regexp.MustCompile(`(?m)^llamacpp:` + name + ` (\d+)$`).FindStringSubmatch(bodyAt(t, url+"/metrics"))
		if found == nil {
			t.Fatalf("no metric %s", name)
		}
		n, _ := strconv.Atoi(found[1])
		return n
	}

	for _, test := range []struct {
		flags    string
		output   int
		learning int // requests of one token, which learn how the server counts text
	}{
		{"", 73, 0},
		{"--mix n2=1", 146, 0},
		{"--backend openai-chat", 73, 2},
		{"--backend openai-chat --mix n2=1", 146, 2},
	} {
		promptsBefore := counter("prompt_tokens_total")
		outputsBefore := counter("tokens_predicted_total")
		run := benchOn(t, url, test.flags)
		prompts := counter("prompt_tokens_total") - promptsBefore
		outputs := counter("tokens_predicted_total") - outputsBefore - test.learning

		benchIsRight := run.InputTokens == 3390 && run.Client.Resized == 0 && run.OutputTokens == test.output
		// The metric has a prompt once for each sample, and those that learn too, so only the plain run can match.
		serverAgrees := outputs == test.output && (test.flags != "" || prompts == 3390)
		if !benchIsRight || !serverAgrees {
			t.Errorf("%q: bench counted %d and %d tokens, and the server %d and %d",
				test.flags, run.InputTokens, run.OutputTokens, prompts, outputs)
		}
	}
}

func TestBenchKeepsItsResultsAndNotItsKeyWhenInterrupted(t *testing.T) {
	t.Parallel()
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		number := requests.Add(1)
		switch number { // the models, a warmup, and then the workload
		case 1, 2, 3:
			fmt.Fprint(w, `data: {"choices":[{"text":"a","finish_reason":"length"}]}`+"\n\n")
		case 4:
			http.Error(w, "unknown "+r.Header.Get("Authorization"), http.StatusUnauthorized)
		default:
			<-r.Context().Done()
		}
	}))
	t.Cleanup(server.Close)
	command := startWrapped(t, "bucketwarm", "OPENAI_API_KEY=sesame bench --url "+server.URL+
		" --model m --num-warmups 1 --concurrency 1 --duration 1h --random-output-len 1 --result-filename run.json")
	command.await("a request that hangs", func() bool { return requests.Load() == 5 })
	command.signal(syscall.SIGINT)
	command.exits(1)

	runs, err := results.ReadRuns(filepath.Join(command.Dir, "run.json"))
	if err != nil {
		t.Fatal(err)
	}
	run := runs[0]
	if !run.Client.Interrupted || run.Completed != 1 || run.Failures["refused with HTTP 401: unknown Bearer [key]"] != 1 {
		t.Errorf("got %+v", run)
	}
	if all := command.file("run.json") + command.file("stdout") + command.file("stderr"); strings.Contains(all, "sesame") {
		t.Errorf("the key is in %s", all)
	}
}

// BenchmarkOpenStreams has bench, as a process of its own, open streams over two seconds and hold
// them all, at five tokens a second each.
func BenchmarkOpenStreams(b *testing.B) {
	const tokens = 15
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			fmt.Fprint(w, `{"data":[{"id":"m"}]}`)
			return
		}
		for range tokens {
			fmt.Fprint(w, `data: {"choices":[{"text":"a"}]}`+"\n\n")
			w.(http.Flusher).Flush()
			time.Sleep(200 * time.Millisecond)
		}
		fmt.Fprint(w, `data: {"choices":[{"text":"","finish_reason":"length"}]}`+"\n\ndata: [DONE]\n\n")
	}))
	defer server.Close()
	previous := debug.SetGCPercent(bench.GCPercent) // the server shares the cores
	defer debug.SetGCPercent(previous)
	for _, streams := range []int{200, 2000} {
		b.Run(fmt.Sprint(streams), func(b *testing.B) {
			line := fmt.Sprintf("bench --json --url %s --requests %d --request-rate %d --input-len 1000 --output-len %d",
				server.URL, streams, streams/2, tokens)
			for b.Loop() {
				var run results.Run
				output, err := exec.Command("bucketwarm", strings.Fields(line)...).Output()
				if err := errors.Join(err, json.Unmarshal(output, &run)); err != nil {
					b.Fatal(err)
				}
				b.ReportMetric(run.Client.P99LateMillis, "p99-late-ms")
				b.ReportMetric(float64(run.Client.PeakInFlight), "open-streams")
			}
		})
	}
}
