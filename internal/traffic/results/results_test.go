package results

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const ms = time.Millisecond

var records = []Record{
	{TTFT: 100 * ms, Latency: 160 * ms, ITLs: []time.Duration{20 * ms, 40 * ms}, InputTokens: 10, OutputTokens: 3},
	{ID: 1, Start: 100 * ms, Late: 8 * ms, TTFT: 300 * ms, Latency: 300 * ms, InputTokens: 20, OutputTokens: 1},
	{ID: 2, Start: 1000 * ms, Latency: 1000 * ms, InputTokens: 30, OutputTokens: 20, Samples: 2}, // not streamed
	{ID: 3, Start: 120 * ms, TTFT: ms, Latency: 50 * ms, InputTokens: 99, Error: "cut"},
}

func TestSummaryHasTheKeysOfVLLM(t *testing.T) {
	c := Collector{SLO: SLO{TTFT: 200 * ms, E2EL: 500 * ms}, Percentiles: []float64{99.5}}
	for _, r := range records {
		c.Add(r)
	}
	run := NewRun("openai", workload.Spec{Concurrency: 4}, workload.Skipped{}, c.Summary())
	run.Client = ClientOf(records)
	text, err := json.Marshal(run)
	var got map[string]json.RawMessage
	if err != nil || json.Unmarshal(text, &got) != nil {
		t.Fatal(err, string(text))
	}
	for key, want := range map[string]string{
		"num_prompts": "4", "request_rate": `"inf"`, "max_concurrency": "4", "duration": "2", "completed": "3", "failed": "1", "failures": `{"cut":1}`,
		"total_input_tokens": "60", "total_output_tokens": "24", "request_throughput": "1.5", "request_goodput": "0.5",
		"output_throughput": "12", "total_token_throughput": "42", "max_concurrent_requests": "3", "max_output_tokens_per_s": "20",
		"mean_ttft_ms": "200", "median_ttft_ms": "200", "std_ttft_ms": "100", "p99.5_ttft_ms": "299",
		"mean_tpot_ms": "30", "std_itl_ms": "10", "median_e2el_ms": "300", "median_e2el_per_token_ms": "100", "client_is_bottleneck": "true",
	} {
		if string(got[key]) != want {
			t.Errorf("%s is %s, want %s", key, got[key], want)
		}
	}
}

func TestPercentilesAreWithinABin(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		samples := rapid.SliceOfN(rapid.Int64Range(0, 1e13), 1, 300).Draw(t, "samples")
		var h histogram
		for _, sample := range samples {
			h.add(time.Duration(sample), 1)
		}
		slices.Sort(samples)
		rank := rapid.IntRange(0, len(samples)-1).Draw(t, "rank")
		if got, want := h.at(rank), Millis(time.Duration(samples[rank])); math.Abs(got-want) > 0.002*want {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestCausesAreBounded(t *testing.T) {
	var c Collector
	for i := range 100 {
		c.Add(Record{Error: fmt.Sprint(i)})
	}
	if s := c.Summary(); len(s.Failures) != maxCauses+1 || s.Failed != 100 || s.Failures["other causes"] != 100-maxCauses {
		t.Errorf("got %v", s.Failures)
	}
}

func TestFileRoundTrip(t *testing.T) {
	path := filepath.Join(t.TempDir(), "run.json")
	for _, want := range []Run{
		{Setup: Setup{Backend: "openai", Rate: Rate(math.Inf(1))}, Summary: Summarize(records), Client: ClientOf(records), Records: records},
		{Setup: Setup{Backend: Simulated}, Summary: Summarize(nil), Engine: &Engine{Steps: 3}},
	} {
		if err := WriteFile(path, want); err != nil {
			t.Fatal(err)
		}
		got, err := ReadFile(path)
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" || err != nil {
			t.Error(err, diff)
		}
	}
}

const fromVLLM = `{"backend": "vllm", "request_rate": 2.0, "max_concurrency": null, "duration": 1.5, "completed": 1, "request_goodput": null,
"max_output_tokens_per_s": 3.0, "p99_ttft_ms": 250.0, "input_lens": [7], "output_lens": [3], "ttfts": [0.25], "itls": [[0.5, 0.25]], "generated_texts": ["a"], "errors": [""]}`

func TestReadFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "run.json")
	for text, want := range map[string]string{
		"\ufeff" + fromVLLM:        "",
		"{\n\"completed\": 1,\n}":  "run.json:3: invalid character",
		fromVLLM + "\n" + fromVLLM: "want the results of one run",
		"[1]":                      "run.json:1: the file has an unexpected array",
		strings.Replace(fromVLLM, "[7]", `["7"]`, 1): "run.json:2: input_lens has an unexpected string",
		`{"version": 1}`: `no "completed"`,
		strings.Replace(fromVLLM, "[7]", "[7, 8]", 1): "a list has 2 requests",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		switch run, err := ReadFile(path); {
		case want == "" && (err != nil || run.Records[0].Latency != time.Second || run.TTFT.Percentiles[99] != 250):
			t.Errorf("got %+v and %v", run, err)
		case want != "" && (err == nil || !strings.Contains(err.Error(), want)):
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func FuzzRun(f *testing.F) {
	f.Add([]byte(fromVLLM))
	f.Fuzz(func(t *testing.T, text []byte) {
		var run Run
		if run.UnmarshalJSON(text) == nil {
			if _, err := json.Marshal(run); err != nil {
				t.Errorf("what was read cannot be written: %v", err)
			}
		}
	})
}
