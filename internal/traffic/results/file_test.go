package results

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// fromVLLM has the keys that `vllm bench serve --save-detailed` writes.
const fromVLLM = `{"backend": "vllm", "request_rate": 2.0, "max_concurrency": null, "request_goodput": null,
"duration": 1.5, "completed": 1, "max_output_tokens_per_s": 3.0, "p99_ttft_ms": 250.0, "input_lens": [7],
"output_lens": [3], "ttfts": [0.25], "itls": [[0.5, 0.25]], "generated_texts": ["a"], "errors": [""]}`

func readText(t *testing.T, text string) ([]Run, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "run.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return ReadRuns(path)
}

func readOne(t *testing.T, text string) Run {
	t.Helper()
	runs, err := readText(t, text)
	if err != nil || len(runs) != 1 {
		t.Fatalf("got %d runs and %v", len(runs), err)
	}
	return runs[0]
}

func TestARunReadsBackAsItWasWritten(t *testing.T) {
	for _, want := range []Run{
		{
			Setup:   Setup{Backend: "openai", Rate: Rate(math.Inf(1))},
			Summary: Summarize(records),
			Client:  ClientOf(records),
			Records: records,
		},
		{Setup: Setup{Backend: Simulated}, Summary: Summarize(nil), Simulation: &Simulation{Steps: 3}},
	} {
		text, err := json.Marshal(want)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, readOne(t, string(text)), cmpopts.EquateEmpty()); diff != "" {
			t.Error(diff)
		}
	}
}

func TestReadsWhatVLLMSaves(t *testing.T) {
	run := readOne(t, "\ufeff"+fromVLLM)
	if run.Records[0].Latency != time.Second || run.TTFT.Percentiles[99] != 250 {
		t.Errorf("got %+v", run)
	}
	if run.Client != nil || run.E2EL.Known() || !run.TTFT.Known() {
		t.Errorf("what the file leaves out is not unknown: %+v", run)
	}
}

func TestReadsAppendedRuns(t *testing.T) {
	second := strings.Replace(fromVLLM, "1.5", "2.5", 1)
	for _, between := range []string{"\n", "\r\n\r\n", ""} {
		runs, err := readText(t, fromVLLM+between+second)
		if err != nil || len(runs) != 2 || runs[0].DurationSeconds != 1.5 || runs[1].DurationSeconds != 2.5 {
			t.Errorf("with %q between them: got %+v and %v", between, runs, err)
		}
	}
}

func TestReadsAnyPercentiles(t *testing.T) {
	run := readOne(t, `{"duration": 1, "completed": 9, "mean_itl_ms": 2, "median_itl_ms": 1,
		"p90_itl_ms": 3, "p99.0_itl_ms": 4, "p99.9_itl_ms": 5, "p99_probe_ms": 6}`)
	want := []Quantile{{50, 1}, {90, 3}, {99, 4}, {99.9, 5}}
	if got := run.ITL.Quantiles(); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestStartTimesFromBootCountFromTheFirstRequest(t *testing.T) {
	run := readOne(t, `{"duration": 3, "completed": 2, "start_times": [864002.5, 864000.5, 0.0],
		"ttfts": [0.1, 0.1, 0.0], "output_lens": [1, 1, 0]}`)
	var got []time.Duration
	for _, record := range run.Records {
		got = append(got, record.Start)
	}
	if want := []time.Duration{2 * time.Second, 0, 0}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestFailuresAndCaveats(t *testing.T) {
	for _, test := range []struct {
		keys   string
		failed int
		caveat string
	}{
		{`"completed": 120, "num_prompts": 120`, 0, ""},
		{`"completed": 120, "num_prompts": 200, "failed": 0`, 0, ""},
		{`"completed": 120, "num_prompts": 200`, 80, "had 80 of 200 requests fail, and its latencies leave them out; " +
			"the cause was not saved"},
		{`"completed": 120`, 0, "does not say how many requests failed"},
		{`"completed": 0, "mean_ttft_ms": 0.0, "errors": ["Traceback:\n  File a\nOSError: refused\n", "Not Found",
			"Traceback:\n  File b\nOSError: refused\n"]`, 3,
			"has no latencies, since all 3 requests failed; 2 with: OSError: refused"},
		{`"completed": 0, "ttfts": [0], "output_lens": [0], "errors": [""]`, 1,
			"has no latencies, since all 1 requests failed; 1 with: no reply, for a cause that was not saved"},
		{`"completed": 5, "failed": 0, "p99_send_lateness_ms": 1, "interrupted": true`, 0,
			"was interrupted, so it lacks the requests in flight, which tend to be the slow ones"},
	} {
		run := readOne(t, `{"duration": 1, `+test.keys+`}`)
		caveats := strings.Join(run.Caveats(), "\n")
		if run.Failed != test.failed || caveats != test.caveat || run.TTFT.Known() {
			t.Errorf("%s: got %d failed and %q", test.keys, run.Failed, caveats)
		}
	}
}

func TestFaultsNameLineAndCause(t *testing.T) {
	edited := func(from, to string) string { return strings.Replace(fromVLLM, from, to, 1) }
	for _, test := range []struct{ text, want string }{
		{"", "run.json:1: unexpected end of JSON input"},
		{"{\n\"completed\": 1,\n}", "run.json:3: invalid character"},
		{"[1]", "run.json:1: the file has an unexpected array"},
		{`{"version": 1}`, `no "completed"`},
		{edited("[7]", `["7"]`), "run.json:2: input_lens has an unexpected string"},
		{edited("[7]", "[7, 8]"), "a list has 2 requests"},
		{edited("250.0", `"slow"`), `p99_ttft_ms is "slow": want milliseconds`},
		{edited(`"completed": 1`, `"completed": -1`), "is negative"},
		{fromVLLM + "\n" + edited("[7]", `["7"]`), "run.json:5: input_lens has an unexpected string"},
		{fromVLLM + "\n\n" + fromVLLM[:40], "run.json:5: unexpected end of JSON input"},
	} {
		_, err := readText(t, test.text)
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want %s", err, test.want)
		}
	}
}

func FuzzRun(f *testing.F) {
	f.Add([]byte(fromVLLM))
	f.Fuzz(func(t *testing.T, text []byte) {
		var run Run
		if err := run.UnmarshalJSON(text); err != nil {
			return
		}
		if _, err := json.Marshal(run); err != nil {
			t.Errorf("what was read cannot be written: %v", err)
		}
	})
}
