package workload

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

func zipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	must(w.Write([]byte(text)))
	must(0, w.Close())
	return packed.String()
}

func lines(text ...string) string { return strings.Join(text, "\n") }

// traceOf is the spec of a trace called "trace", with any columns as --trace-columns takes them.
func traceOf(text, columns string) Spec {
	spec := Spec{Trace: "trace", Content: []byte(text)}
	if columns != "" {
		must(0, spec.Columns.Set(columns))
	}
	return spec
}

// checkTwoRequests checks a trace of the two requests that each format spells in its own way.
func checkTwoRequests(t *testing.T, name string, spec Spec) {
	t.Helper()
	want := []Request{{Input: 10, Output: 2}, {ID: 1, Arrival: 1500 * ms, Input: 30, Output: 4}}
	got, err := New(spec).Load()
	for i := range got {
		got[i].PrefixTokens = 0
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("%s: %v %s", name, err, diff)
	}
}

func TestFormatsReadAlike(t *testing.T) {
	const azure = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
	for name, text := range map[string]string{
		"Azure 2023": azure + "2023-11-16 18:17:03.9799600,10,2\r\n2023-11-16 18:17:05.4799600,30,4",
		"Azure 2024": azure + "2024-05-10 00:00:00+00:00,10,2\n2024-05-10 02:00:01.500000+02:00,30,4\n",
		"Azure multimodal": lines(
			"TIMESTAMP,NumImages,ContextTokens,GeneratedTokens",
			"2024-10-15T12:00:00.000Z,1,10,2",
			"2024-10-15T12:00:01.500Z,0,30,4"),
		"BurstGPT": lines(
			"Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type",
			"19440110.0,a,1,GPT-4,10,2,12,API log",
			"19440111.0,a,1,GPT-4,7,0,7,API log",
			"19440111.5,,2,GPT-4,30,4,34,API log"),
		"Vidur":       vidur + "0,10,2\n1.5,30,4\n",
		"unsorted":    vidur + "8.5,30,4\n7,10,2\n",
		"gzip":        zipped(vidur + "0,10,2\n1.5,30,4\n"),
		"spreadsheet": "\ufeff[Export]\n\nOutput Tokens; Input Tokens; Arrival MS\n2; 10,0; 0\n;;\n4; 30; 1500\n",
		"Mooncake": lines(
			`{"timestamp": 500, "input_length": 10, "output_length": 2}`,
			``,
			`{"timestamp": 2000, "input_length": 30.0, "output_length": 4}`),
		"Qwen array": lines(
			`[{"chat_id":0,"timestamp":0,"input_length":10,"output_length":2},`,
			` {"chat_id":1,"timestamp":1.5,"input_length":30,"output_length":4}]`),
		"our keys": lines(
			`{"arrival_s": 0, "input_tokens": 10, "output_tokens": 2, "instruction_set": 1}`,
			`{"arrival_s": 1, "input_tokens": 10, "output_tokens": null}`,
			`{"arrival_s": "1.5", "input_tokens": "30", "output_tokens": 4.0}`),
		"Mooncake's lengths with our arrival": lines(
			`{"arrival_us": 0, "input_length": 10, "output_length": 2}`,
			`{"arrival_us": 1500000, "input_length": 30, "output_length": 4}`),
		"OpenAI's keys with dates": lines(
			`{"timestamp": "2024-05-10T00:00:00Z", "prompt_tokens": 10, "completion_tokens": 2}`,
			`{"timestamp": "2024-05-10T00:00:01.5Z", "prompt_tokens": 30, "completion_tokens": 4}`),
	} {
		checkTwoRequests(t, name, Spec{Trace: saved(t, text)})
	}
}

func TestOtherNamesAreMapped(t *testing.T) {
	for columns, text := range map[string]string{
		"input_tokens=in,output_tokens=out,arrival_s=t": "T;In;Out;input_tokens\n0;10;2;7\n1,5;30;4;7\n",
		"arrival_ms=timestamp":                          "timestamp,input_len,output_len\n500,10,2\n2000,30,4\n",
		"arrival_s=timestamp": lines(
			`{"timestamp": 0, "input_length": 10, "output_length": 2}`,
			`{"timestamp": 1.5, "input_length": 30, "output_length": 4}`),
		"input_tokens=usage.in, output_tokens=usage.out, arrival_ns=span.start": lines(
			`{"span.start": 0, "error": "the first failed"}`,
			`{"span.start": 100, "usage": {"in": 10, "out": 2}}`,
			`{"span.start": 1500000100, "usage": {"in": 30, "out": 4}}`),
	} {
		checkTwoRequests(t, columns, traceOf(text, columns))
	}
	for _, columns := range []string{"", "in=input_tokens", "input_tokens", "arrival_s=a,arrival_ms=b"} {
		if err := new(Columns).Set(columns); err == nil {
			t.Errorf("the columns %q are accepted", columns)
		}
	}
}

func TestJSONReadsAsTheSameRowsInATableDo(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		aliasOf := func(names string) string { return rapid.SampledFrom(strings.Split(names, "|")).Draw(t, "name") }
		arrival := aliasOf("arrived_at|arrival_s|arrival_ms|arrival_us")
		input := aliasOf(plainLayout.input)
		output := aliasOf(plainLayout.output)

		asTable := fmt.Sprintf("%s,%s,%s\n", arrival, input, output)
		var asJSON []byte
		for range rapid.IntRange(1, 20).Draw(t, "rows") {
			row := rapid.SliceOfN(rapid.IntRange(1, 9999), 3, 3).Draw(t, "row")
			asTable += fmt.Sprintf("%d,%d,%d\n", row[0], row[1], row[2])
			asJSON = append(asJSON, must(json.Marshal(map[string]int{arrival: row[0], input: row[1], output: row[2]}))...)
		}
		if diff := cmp.Diff(load(traceOf(asTable, "")), load(traceOf(string(asJSON), ""))); diff != "" {
			t.Fatal(diff)
		}
	})
}

func TestAHeldPipeCanBeReadAgain(t *testing.T) {
	r, w, err := os.Pipe()
	must(0, err)
	t.Cleanup(func() { must(0, r.Close()) })
	must(w.WriteString(zipped(vidur + "0,10,2\n1.5,30,4\n")))
	must(0, w.Close())

	spec := must(Spec{Trace: fmt.Sprint("/dev/fd/", r.Fd())}.Hold())
	checkTwoRequests(t, "the first time", spec)
	checkTwoRequests(t, "the second time", spec)
	if must(Spec{Trace: saved(t, vidur)}.Hold()).Content != nil {
		t.Error("a regular file was read into memory")
	}
}

func TestRecordsKeepTextAndPrefixes(t *testing.T) {
	for _, test := range []struct {
		text string
		want Request
	}{
		{
			`[{"conversations":[]}, {"conversations":[{"from":"system","value":"x"},
				{"from":"human","value":"Hello"}, {"from":"gpt","value":"Hi"}]}]`,
			Request{Text: "Hello", Input: 2, Output: 1},
		},
		{
			`[{"instruction":"Add","input":"1 2","output":"It is 3"}]`,
			Request{Text: "Add\n\n1 2", Input: 2, Output: 2},
		},
		{
			`{"input_length":600,"output_length":1,"hash_ids":[4.0, "5"]}`,
			Request{Input: 600, Output: 1, Prefix: []uint64{4, 5}, PrefixTokens: 512},
		},
		{
			`{"chat_id":1,"input_length":9,"output_length":1,"hash_ids":[4]}`,
			Request{Input: 9, Output: 1, Prefix: []uint64{4}, PrefixTokens: 16},
		},
	} {
		if diff := cmp.Diff([]Request{test.want}, load(Spec{Trace: saved(t, test.text), Rate: 1})); diff != "" {
			t.Errorf("%s: %s", test.text, diff)
		}
	}
}

func TestFaultsNameLineAndCause(t *testing.T) {
	const (
		mooncake = `{"timestamp":0,"input_length":1,"output_length":1}` + "\n"
		ours     = `{"arrival_s":0,"input_tokens":1,"output_tokens":1}` + "\n"
	)
	for _, test := range []struct{ text, columns, want string }{
		{text: vidur + "0,1,1\n1,1.9,1\n", want: `trace:3: num_prefill_tokens "1.9" is not a whole`},
		{text: vidur + "0,1,1\n,1,1\n", want: "trace:3: arrived_at is empty"},
		{text: vidur + "1700000000000,1,1\n", want: "trace:2: arrival 1.7e+12 is too large"},
		{text: vidur + "11/16/2023 18:17,1,1\n", want: `trace:2: arrival "11/16/2023 18:17" is not a time`},
		{text: vidur + "0,0,1\n", want: "1 rows have no prompt"},
		{text: vidur, want: "has no rows"},
		{text: vidur + strings.Repeat("5,1,1\n", 2*sortWindow) + "4,1,1\n", want: "trace:8194: the row is more than 4096"},
		{text: "input_len,output_len\n1,1\n", want: "has no arrival times"},
		{text: "timestamp,input_length,output_length\n0,1,1\n", want: "trace:2: the unit of timestamp is unknown"},
		{text: "phase,batch_size,query_len,blocks,count\n", want: "trace:1: no header"},
		{text: "t,in,out\n0,1,1\n", want: "give --trace-columns"},
		{text: "input_len,output_len\n1,1\n", columns: "arrival_s=t", want: "lacks t"},

		{text: mooncake + "\n" + `{"timestamp":0,"input_length":`, want: "trace:3: unexpected EOF"},
		{text: mooncake + `{"timestamp":0,"input_length":-1}`, want: `trace:2: input_length "-1" is negative`},
		{text: mooncake + `{"input_length":1,"output_length":1}`, want: "trace:2: timestamp is empty"},
		{text: mooncake + mooncake + `{"hash_ids":["x"]}`, want: `trace:3: hash_ids has "x"`},
		{text: mooncake + `{"instruction":5}`, want: "trace:2: unexpected number in the record instruction"},
		{text: "[" + mooncake, want: "the array is cut short"},
		{text: "[" + mooncake + "] 1", want: "text follows the end"},
		{text: `{"a":"` + strings.Repeat("x", maxRecordBytes+1), want: "longer than the limit of 16 MiB"},
		{text: zipped(strings.Repeat(mooncake, 9))[:60], want: "unexpected EOF"},

		{text: `{"t":0,"in":1}`, want: `trace:1: the record has the keys "in, t": want input_tokens and output_tokens`},
		{text: `{"timestamp":0,"input_tokens":1,"output_tokens":1}`, want: "trace:1: the unit of timestamp is unknown"},
		{text: ours + `{"arrival_s":0,"input_tokens":1.5}`, want: `trace:2: input_tokens "1.5" is not a whole`},
		{text: ours + `{"input_tokens":1,"output_tokens":1}`, want: "trace:2: the record has no arrival_s"},
		{text: ours + `{"arrival_s":1,"prompt_len":1}`, want: "trace:2: the record has no input_tokens, as the first"},
		{text: ours + "7", want: "trace:2: unexpected number in the record"},
		{text: ours, columns: "input_tokens=imput", want: "no record has imput"},
	} {
		_, err := New(traceOf(test.text, test.columns)).Load()
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want %s", err, test.want)
		}
	}
	for _, text := range []string{"phase,batch_size,query_len,blocks,count\n", "version: 1\n", `{"version":1}`, ""} {
		if _, err := New(Spec{Trace: saved(t, text), Rate: 1}).Load(); err == nil {
			t.Errorf("%q is taken for a trace", text)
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
		got := fmt.Sprintf("%d %.1f %d", len(requests), requests[len(requests)-1].Arrival.Seconds(), longest.Input)
		if got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

func FuzzTrace(f *testing.F) {
	f.Add(vidur + "0,10,2\n1.5,30,4\n")
	f.Add("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,10,2\n")
	f.Add(`[{"chat_id":0,"timestamp":0,"input_length":10,"output_length":2,"hash_ids":[1]}]`)
	f.Add(`{"conversations":[{"from":"human","value":"a"},{"value":"b"}]}`)
	f.Add(`{"arrival_s":"1","input_tokens":2,"output_tokens":null}`)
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
