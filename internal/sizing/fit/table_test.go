package fit

import (
	"bytes"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

func read(text string) ([]Measurement, error) {
	rows, err := table.NewReader(strings.NewReader(text), "m.csv", tableOptions)
	if err != nil {
		return nil, err
	}
	return readRows(rows)
}

func TestTableRoundTrips(t *testing.T) {
	names := rapid.SampledFrom([]string{"", "llama", `a,"b"`, "=1+1", "'quoted", "-x", "模型"})
	seeded.Check(t, func(t *rapid.T) {
		want := rapid.SliceOf(anyMeasurement).Draw(t, "measurements")
		for i := range want {
			want[i].Group = Group{names.Draw(t, "model"), names.Draw(t, "device"), i % 3}
			want[i].OutOfMemory = i%4 == 1
		}
		var text bytes.Buffer
		if err := Write(&text, want); err != nil {
			t.Fatal(err)
		}
		if strings.Contains(text.String(), ",=") || strings.Contains(text.String(), ",-") {
			t.Fatalf("a spreadsheet would run a name in:\n%s", &text)
		}
		got, err := read(text.String())
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); err != nil || diff != "" {
			t.Fatal(err, diff)
		}
	})
}

const splitwiseRow = "model,hardware,prompt_size,batch_size,token_size,prompt_time,token_time,tensor_parallel\n" +
	"m,d,500,4,100,80.5,9,2\n"

func TestReadSplitwise(t *testing.T) {
	got, err := read(splitwiseRow)
	want := []Measurement{
		{Group: Group{"m", "d", 2}, Shape: bucketing.PrefillShape(4, 500, 0), BlockSize: 1, StepMillis: 80.5},
		{Group: Group{"m", "d", 2}, Shape: bucketing.DecodeShape(4, 2200), BlockSize: 1, StepMillis: 9},
	}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Fatal(err, diff)
	}
}

func TestTableErrors(t *testing.T) {
	const header = "phase,batch_size,query_len,blocks,step_ms,out_of_memory\n"
	for text, want := range map[string]string{
		header + "decode,1,1,4,2,\n":                 "m.csv:2: (decode, 1, 4) has blocks but no block size",
		header + "\nprefill,0,8,0,2,\n":              "m.csv:3: batch size 0",
		header + "prefill,1,8,0,fast,\n":             "m.csv:2: step_ms \"fast\"",
		header + "prefill,1,8,0,,perhaps\n":          "m.csv:2: out_of_memory is \"perhaps\"",
		"phase,batch_size,query_len,blocks,millis\n": "m.csv:1: unknown column \"millis\"",
	} {
		if _, err := read(text); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

const someCoefficients = `{"m": {"2": {"decoding_large_small_bs_threshold": 95,
"prefill": [10, 0.1, -1e-6], "decoding_smallbs": [20, 0.001, 0.05], "decoding_largebs": [10, 0.001, 0.15]}}}`

func TestReadDistServe(t *testing.T) {
	results, err := parseDistServe([]byte(someCoefficients), "c.json")
	group := Group{Model: "m", TensorParallel: 2}
	if err != nil || len(results) != 1 || results[0].Group != group || len(results[0].Warnings) != 1 {
		t.Fatalf("got %+v, %v", results, err)
	}
	model := results[0].Model
	model.BlockSize = 10
	near(t, "prefill", model.StepMillis(bucketing.PrefillShape(2, 100, 0)), 30, 1e-9)
	near(t, "small decode", model.StepMillis(bucketing.DecodeShape(20, 100)), 22, 1e-9)
	near(t, "large decode", model.StepMillis(bucketing.DecodeShape(195, 100)), 40.75, 1e-9)

	for text, want := range map[string]string{
		strings.Replace(someCoefficients, "0.05", "null", 1): "c.json: m, TP 2: prefill, decoding_smallbs",
		"{}":            "c.json: holds no coefficients",
		"{\n\"m\": [\n": "c.json:3: want DistServe's",
		strings.Replace(someCoefficients, "10, 0.1,", "10,", 1): "c.json: m, TP 2: prefill, decoding_smallbs",
	} {
		if _, err := parseDistServe([]byte(text), "c.json"); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func FuzzReaders(f *testing.F) {
	f.Add(splitwiseRow)
	f.Add(someCoefficients)
	f.Add("phase,batch_size,query_len,blocks,block_size,step_ms\nprefill,1,8,2,16,1.5\ndecode,2,1,2,16,3\n")
	f.Fuzz(func(t *testing.T, text string) {
		results, _ := parseDistServe([]byte(text), "c.json")
		measurements, _ := read(text)
		for _, group := range byGroup(measurements) {
			if result, err := Fit(group); err == nil {
				results = append(results, result)
			}
		}
		for _, result := range results {
			for _, s := range []bucketing.Shape{bucketing.PrefillShape(1, 1, 0), bucketing.DecodeShape(1, 0)} {
				if millis := result.Model.StepMillis(s); !(millis > 0) {
					t.Fatalf("%v costs %v", s, millis)
				}
			}
		}
	})
}
