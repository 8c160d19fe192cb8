package configfiles

import (
	"bytes"
	"maps"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

// snapshots makes an input from pairs of a run and how far it has got. Every run repeats one shape,
// so that only the runs can tell the inputs apart.
func snapshots(name string, runs map[string]int64) Input[Recording] {
	usage := bucketing.Usage{}
	for _, steps := range runs {
		usage[decode(1, 1)] += steps
	}
	return Input[Recording]{name, Recording{Runs: runs, Usage: usage}}
}

func TestMergeCountsARunOnce(t *testing.T) {
	type runs = map[string]int64
	plain := Input[Recording]{"plain", Recording{Usage: bucketing.Usage{decode(1, 1): 100}}}
	mixed := snapshots("mixed", runs{"a": 1})
	mixed.Value.Usage[decode(2, 2)] = 100 // steps of no known run
	for name, c := range map[string]struct {
		inputs   []Input[Recording]
		steps    int64
		repeated []string
	}{
		"apart":            {[]Input[Recording]{snapshots("x", runs{"a": 1}), snapshots("y", runs{"b": 2})}, 3, nil},
		"twice":            {[]Input[Recording]{snapshots("x", runs{"a": 1}), snapshots("y", runs{"a": 1})}, 1, []string{"y"}},
		"grown":            {[]Input[Recording]{snapshots("x", runs{"a": 1}), snapshots("y", runs{"a": 5})}, 5, []string{"x"}},
		"a part":           {[]Input[Recording]{snapshots("x", runs{"a": 1}), snapshots("y", runs{"a": 1, "b": 2})}, 3, []string{"x"}},
		"no origin":        {[]Input[Recording]{plain, plain}, 200, nil},
		"unknown steps":    {[]Input[Recording]{mixed, mixed}, 101, []string{"mixed"}},
		"unknown, and run": {[]Input[Recording]{mixed, snapshots("y", runs{"a": 5})}, -1, nil},
		"partly":           {[]Input[Recording]{snapshots("x", runs{"a": 5}), snapshots("y", runs{"a": 1, "b": 100})}, -1, nil},
		"an earlier sum": {
			[]Input[Recording]{snapshots("x", runs{"a": 5}), snapshots("sum", runs{"a": 1, "b": 2}), snapshots("y", runs{"b": 2})}, 7, []string{"sum"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			sum, repeated, err := Merge(c.inputs...)
			if c.steps < 0 {
				wantError(t, err, "both hold run a")
				return
			}
			must(t, err)
			equal(t, sum.Usage.Steps(), c.steps)
			equal(t, repeated, c.repeated)
		})
	}
}

func TestMergeIsExactOrRefuses(t *testing.T) {
	someRuns := rapid.MapOfN(rapid.SampledFrom([]string{"a", "b", "c"}), rapid.Int64Range(1, 4), 1, 2)
	seeded.Check(t, func(t *rapid.T) {
		var inputs []Input[Recording]
		latest := map[string]int64{}
		for _, runs := range rapid.SliceOfN(someRuns, 1, 5).Draw(t, "inputs") {
			inputs = append(inputs, snapshots("x", maps.Clone(runs)))
			for id, steps := range runs {
				latest[id] = max(latest[id], steps)
			}
		}
		if sum, _, err := Merge(inputs...); err == nil {
			equal(t, sum, snapshots("", latest).Value)
		}
	})
}

func TestMergeRefusesMixedOrigins(t *testing.T) {
	from := func(name, model string, kvBlocks int) Input[Recording] {
		return Input[Recording]{name, Recording{Origin: Origin{Model: model, Limits: bucketing.Limits{KVBlocks: kvBlocks}}}}
	}
	sum, _, err := Merge(from("a", "", 0), from("b", "small", 90), from("c", "small", 100))
	must(t, err)
	equal(t, sum.Origin, from("", "small", 100).Value.Origin)
	_, _, err = Merge(from("a", "", 0), from("b", "small", 90), from("c", "large", 90))
	wantError(t, err, "b is for model small, but c is for model large")
}

func TestUniteKeepsABucketThatRanAnywhere(t *testing.T) {
	a, b, c := decode(1, 1), decode(2, 2), decode(3, 3)
	union, err := Unite(
		Input[File]{"x", File{Buckets: bucketing.Set{a, b, c}, ForSafety: bucketing.Set{b, c}}},
		Input[File]{"y", File{Buckets: bucketing.Set{b}, Planned: true}})
	must(t, err)
	equal(t, union, File{Buckets: bucketing.Set{a, b, c}, ForSafety: bucketing.Set{c}})
}

func TestAnyRecordingSurvivesHTTP(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		want := NewRecording(anyOrigin.Draw(t, "origin"), NewRunID(), rapid.MapOf(anyShape, rapid.Int64Range(1, 1<<40)).Draw(t, "usage"))
		var body bytes.Buffer
		must(t, want.WriteTable(&body))
		got, err := DecodeUsage("replica", &body, want.Header())
		must(t, err)
		equal(t, got, want)
	})
}

func TestUsageFaults(t *testing.T) {
	const header = "phase,batch_size,query_len,blocks,count\n"
	for text, want := range map[string]string{
		header + "decode,1,2,8,1":                                  "u:2: query length 2 in decode",
		header + "decode,1,1,8,":                                   "u:2: count is empty",
		header + "decode,1,1,8,0.5":                                `u:2: count "0.5" is not a whole number`,
		header + "decode,1,1,8,9007199254740992\ndecode,1,1,8,1\n": "u:3: the counts add up to more than",
		"<html>": "u:1: no header",
	} {
		_, err := DecodeUsage("u", strings.NewReader(text), "")
		wantError(t, err, want)
	}
	_, err := DecodeUsage("u", strings.NewReader(header), `{"limits": {"block_size": -1}}`)
	wantError(t, err, "u: header Bucketwarm-Origin: block_size -1")
}

func FuzzUsage(f *testing.F) {
	f.Add("phase,batch_size,query_len,blocks,count\ndecode,2,1,8,3\n", `{"engine":"vllm","runs":{"a":3}}`)
	f.Fuzz(func(t *testing.T, body, header string) {
		recording, err := DecodeUsage("u", strings.NewReader(body), header)
		if err != nil {
			return
		}
		var again bytes.Buffer
		must(t, recording.WriteTable(&again))
		back, err := DecodeUsage("u", &again, recording.Header())
		must(t, err)
		equal(t, back.Usage, recording.Usage)
	})
}
