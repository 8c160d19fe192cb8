package workload

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"gonum.org/v1/gonum/stat"

	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

const (
	ms    = time.Millisecond
	vidur = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func saved(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "trace")
	return must(path, os.WriteFile(path, []byte(text), 0o600))
}

func zipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	must(w.Write([]byte(text)))
	must(0, w.Close())
	return packed.String()
}

func load(spec Spec) []Request { return must(New(spec).Load()) }

func TestFormatsReadAlike(t *testing.T) {
	const azure = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
	want := []Request{{Input: 10, Output: 2}, {ID: 1, Arrival: 1500 * ms, Input: 30, Output: 4}}
	for name, text := range map[string]string{
		"Azure 2023":       azure + "2023-11-16 18:17:03.9799600,10,2\r\n2023-11-16 18:17:05.4799600,30,4",
		"Azure 2024":       azure + "2024-05-10 00:00:00+00:00,10,2\n2024-05-10 02:00:01.500000+02:00,30,4\n",
		"Azure multimodal": "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n2024-10-15T12:00:00.000Z,1,10,2\n2024-10-15T12:00:01.500Z,0,30,4\n",
		"BurstGPT": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n" +
			"19440110.0,a,1,GPT-4,10,2,12,API log\n19440111.0,a,1,GPT-4,7,0,7,API log\n19440111.5,,2,GPT-4,30,4,34,API log\n",
		"Vidur":       vidur + "0,10,2\n1.5,30,4\n",
		"unsorted":    vidur + "8.5,30,4\n7,10,2\n",
		"gzip":        zipped(vidur + "0,10,2\n1.5,30,4\n"),
		"spreadsheet": "\ufeff[Export]\n\nOutput Tokens; Input Tokens; Arrival MS\n2; 10,0; 0\n;;\n4; 30; 1500\n",
		"Mooncake":    `{"timestamp": 500, "input_length": 10, "output_length": 2}` + "\n\n" + `{"timestamp": 2000, "input_length": 30.0, "output_length": 4}`,
		"Qwen array":  `[{"chat_id":0,"timestamp":0,"input_length":10,"output_length":2}, {"chat_id":1,"timestamp":1.5,"input_length":30,"output_length":4}]`,
	} {
		path := saved(t, text)
		got, err := New(Spec{Trace: path}).Load()
		for i := range got {
			got[i].PrefixTokens = 0
		}
		if diff := cmp.Diff(want, got); diff != "" || err != nil {
			t.Errorf("%s: %v %s", name, err, diff)
		}
	}
}

func TestRecordsKeepTextAndPrefixes(t *testing.T) {
	for text, want := range map[string]Request{
		`[{"conversations":[]}, {"conversations":[{"from":"system","value":"x"},{"from":"human","value":"Hello"},{"from":"gpt","value":"Hi"}]}]`: {Text: "Hello", Input: 2, Output: 1},
		`[{"instruction":"Add","input":"1 2","output":"It is 3"}]`:                                                                               {Text: "Add\n\n1 2", Input: 2, Output: 2},
		`{"input_length":600,"output_length":1,"hash_ids":[4.0, "5"]}`:                                                                           {Input: 600, Output: 1, Prefix: []uint64{4, 5}, PrefixTokens: 512},
		`{"chat_id":1,"input_length":9,"output_length":1,"hash_ids":[4]}`:                                                                        {Input: 9, Output: 1, Prefix: []uint64{4}, PrefixTokens: 16},
	} {
		if diff := cmp.Diff([]Request{want}, load(Spec{Trace: saved(t, text), Rate: 1})); diff != "" {
			t.Errorf("%s: %s", text, diff)
		}
	}
}

func TestFaultsNameLineAndCause(t *testing.T) {
	const line = `{"timestamp":0,"input_length":1,"output_length":1}` + "\n"
	for text, want := range map[string]string{
		vidur + "0,1,1\n1,1.9,1\n":                                  `trace:3: num_prefill_tokens "1.9" is not a whole`,
		vidur + "0,1,1\n,1,1\n":                                     "trace:3: arrived_at is empty",
		vidur + "1700000000000,1,1\n":                               "trace:2: arrival 1.7e+12 is too large",
		vidur + "11/16/2023 18:17,1,1\n":                            "trace:2: arrival \"11/16/2023 18:17\" is not a time",
		vidur + "0,0,1\n":                                           "1 rows have no prompt",
		"input_len,output_len\n1,1\n":                               "has no arrival times",
		"timestamp,input_length,output_length\n0,1,1\n":             "trace:2: the unit of timestamp is unknown",
		"phase,batch_size,query_len,blocks,count\n":                 "trace:1: no header",
		line + "\n" + `{"timestamp":0,"input_length":`:              "trace:3: unexpected EOF",
		line + `{"timestamp":0,"input_length":-1}`:                  `trace:2: input_length "-1" is negative`,
		line + `{"input_length":1,"output_length":1}`:               "trace:2: timestamp is empty",
		line + line + `{"hash_ids":["x"]}`:                          `trace:3: hash_ids has "x"`,
		line + `{"instruction":5}`:                                  "trace:2: unexpected number in the record instruction",
		vidur:                                                       "has no rows",
		"[" + line:                                                  "the array is cut short",
		"[" + line + "] 1":                                          "text follows the end",
		`{"version":1}`:                                             "trace:1: the record has the keys \"version\"",
		`{"a":"` + strings.Repeat("x", maxRecordBytes+1):            "longer than the limit of 16 MiB",
		zipped(strings.Repeat(line, 9))[:60]:                        "unexpected EOF",
		vidur + strings.Repeat("5,1,1\n", 2*sortWindow) + "4,1,1\n": "trace:8194: the row is more than 4096 rows from its place",
	} {
		if _, err := New(Spec{Trace: saved(t, text)}).Load(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	for _, text := range []string{"phase,batch_size,query_len,blocks,count\n", "version: 1\n", `{"version":1}`, ""} {
		if _, err := New(Spec{Trace: saved(t, text), Rate: 1}).Load(); err == nil {
			t.Errorf("%q is taken for a trace", text)
		}
	}
}

func TestBadSpecsAreRefused(t *testing.T) {
	for _, spec := range []Spec{
		{Speed: -1}, {Speed: math.NaN()}, {Speed: 1e-30}, {Rate: -1}, {Burstiness: math.Inf(1)}, {RangeRatio: 1}, {Jitter: -1},
		{Rate: math.Inf(1), Duration: ms}, {Concurrency: 1, Duration: ms}, {Input: 100, MaxModelLen: 100, Requests: 5}, {Requests: maxLoaded + 1},
	} {
		if _, err := New(spec).Load(); err == nil {
			t.Errorf("%+v is accepted", spec)
		}
	}
	for _, text := range []string{"n1=0.5", "n0=1", "beam=1", "n1=2,n2=-1", "n1=nan", ""} {
		if new(Mix).Set(text) == nil {
			t.Errorf("the mix %q is accepted", text)
		}
	}
}

func TestSelection(t *testing.T) {
	path := saved(t, vidur+"0,1,1\n1,90,20\n2,2,0\n4,3,1\n8,4,1\n")
	inputs := func(requests []Request) (list string) {
		for _, r := range requests {
			list += fmt.Sprintf("%d@%v ", r.Input, r.Arrival)
		}
		return list
	}
	for want, spec := range map[string]Spec{
		"1@0s 3@2s 4@4s ":           {Speed: 2, Requests: 9},
		"1@0s 3@4s ":                {Duration: 8 * time.Second},
		"7@0s 7@1s 7@4s 7@8s ":      {Input: 7},
		"1@0s 3@0s 4@0s 1@0s 3@0s ": {Concurrency: 2, Requests: 5},
	} {
		if spec.Trace, spec.MaxModelLen = path, 100; inputs(load(spec)) != want {
			t.Errorf("got %s, want %s", inputs(load(spec)), want)
		}
	}
	w := New(Spec{Trace: path, MaxModelLen: 100})
	if must(w.Load()); w.Skipped != (Skipped{Failed: 1, TooLong: 1}) {
		t.Errorf("skipped %+v", w.Skipped)
	}
}

func TestJitteredStreamStaysInOrder(t *testing.T) {
	text := []byte(vidur)
	for i := range 5 * sortWindow {
		text = fmt.Appendf(text, "%d,1,1\n", i/30*3)
	}
	requests := load(Spec{Trace: saved(t, string(text)), Jitter: 3 * time.Second})
	for i, r := range requests[1:] {
		if r.Arrival < requests[i].Arrival || i < 100 && r.Arrival == requests[i].Arrival {
			t.Fatalf("request %d arrives at %v, after one at %v", r.ID, r.Arrival, requests[i].Arrival)
		}
	}
	if len(requests) != 5*sortWindow {
		t.Errorf("%d requests", len(requests))
	}
}

func TestDraws(t *testing.T) {
	spec := Spec{Requests: 20_000, Rate: 50, Input: 100, RangeRatio: 0.2, Seed: 3}
	must(0, spec.Mix.Set("n1=0.7, n6=0.2, BEAM4=0.1"))
	near := func(what string, got, want float64) {
		if math.Abs(got/want-1) > 0.06 {
			t.Errorf("%s is %v, want about %v", what, got, want)
		}
	}
	for burstiness, variation := range map[float64]float64{1: 1, 0.25: 2} {
		spec.Burstiness = burstiness
		requests := load(spec)
		var gaps, inputs []float64
		early := map[int]float64{}
		for i, r := range requests[1:] {
			gaps, inputs = append(gaps, (r.Arrival-requests[i].Arrival).Seconds()), append(inputs, float64(r.Input))
			if i < 10_000 && r.Beam == (r.Samples == 4) {
				early[r.Samples]++
			}
		}
		mean, std := stat.MeanStdDev(gaps, nil)
		near("the rate", 1/mean, 50)
		near("the variation of the gaps", std/mean, variation)
		near("the share of six samples", early[6], 2000)
		near("the share of beams", early[4], 1000)
		if slices.Min(inputs) != 80 || slices.Max(inputs) != 120 {
			t.Errorf("prompts of %v to %v tokens", slices.Min(inputs), slices.Max(inputs))
		}
	}
	if !cmp.Equal(load(Spec{}), load(Spec{})) || cmp.Equal(load(Spec{}), load(Spec{Seed: 1})) || len(load(Spec{MaxModelLen: 8192})) != syntheticRequests {
		t.Error("the built-in trace does not follow from the seed, or is too long")
	}
}

func TestPromptsShareOnlyTheTracedPrefix(t *testing.T) {
	const line = `{"input_length":1100,"output_length":1,"timestamp":0,"hash_ids":[%s]}`
	path := saved(t, fmt.Sprintf(strings.Repeat(line, 5), "0,1,2", "0,1,3", "0,4,5", "", ""))
	requests := load(Spec{Trace: path, Concurrency: 1, Requests: 6})
	for _, test := range [][3]int{{0, 1, 1024}, {0, 2, 512}, {0, 3, 0}, {3, 4, 0}, {0, 5, 0}} {
		a, b := requests[test[0]].Tokens(1), requests[test[1]].Tokens(1)
		shared := 0
		for shared < len(a) && a[shared] == b[shared] {
			shared++
		}
		if len(a) != 1100 || len(b) != 1100 || shared != test[2] {
			t.Errorf("%v: %d and %d tokens, of which %d are shared", test, len(a), len(b), shared)
		}
	}
}

func TestPublishedTraces(t *testing.T) {
	for name, want := range map[string]string{ // rows, seconds and the longest prompt, as their sources give them
		"azure/AzureLLMInferenceTrace_code.csv":                  "8819 3435.9 7437",
		"azure/AzureLLMInferenceTrace_conv.csv":                  "19366 3501.7 14050",
		"vidur/splitwise_code.csv":                               "8819 3435.9 7437",
		"mooncake/conversation_trace.jsonl":                      "12031 3537.0 126195",
		"etalon/sharegpt_8k_filtered_stats_llama2_tokenizer.csv": "30731 0.0 8141",
	} {
		spec := Spec{Trace: sharedtest.Path(t, "traces", name)}
		if strings.HasPrefix(name, "etalon") {
			spec.Rate = math.Inf(1)
		}
		requests := load(spec)
		longest := slices.MaxFunc(requests, func(a, b Request) int { return a.Input - b.Input })
		if got := fmt.Sprintf("%d %.1f %d", len(requests), requests[len(requests)-1].Arrival.Seconds(), longest.Input); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

func FuzzTrace(f *testing.F) {
	f.Add(vidur + "0,10,2\n1.5,30,4\n")
	f.Add("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,10,2\n")
	f.Add(`[{"chat_id":0,"timestamp":0,"input_length":10,"output_length":2,"hash_ids":[1]}]`)
	f.Add(`{"conversations":[{"from":"human","value":"a"},{"value":"b"}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		var last time.Duration
		for r := range New(Spec{Trace: saved(t, text)}).All() {
			if r.Input < 1 || r.Output < 1 || r.Input+r.Output > MaxTokens || r.Arrival < last {
				t.Fatalf("got %+v after %v", r, last)
			}
			last = r.Arrival
		}
	})
}
