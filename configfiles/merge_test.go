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
// so that only the runs can tell the inputs apart, and takes a time of its own.
func snapshots(name string, runs map[string]int64) Input[Recording] {
	usage, histogram := bucketing.Usage{}, bucketing.Histogram{}
	for id, steps := range runs {
		usage[decode(1, 1)] += steps
		histogram[int(id[0])] += steps
	}
	times := bucketing.Times{decode(1, 1): {Steps: histogram, WarmupSeconds: 2}}
	return Input[Recording]{name, Recording{Runs: runs, Usage: usage, Times: times}}
}

func TestMergeCountsARunOnce(t *testing.T) {
	type runs = map[string]int64
	plain := Input[Recording]{"plain", Recording{Usage: bucketing.Usage{decode(1, 1): 100}}}
	mixed := snapshots("mixed", runs{"a": 1})
	mixed.Value.Usage[decode(2, 2)] = 100 // steps of no known run
	type inputs = []Input[Recording]
	x := func(r runs) Input[Recording] { return snapshots("x", r) }
	y := func(r runs) Input[Recording] { return snapshots("y", r) }
	earlier := snapshots("sum", runs{"a": 1, "b": 2})
	for name, c := range map[string]struct {
		inputs   inputs
		steps    int64 // -1 if the merge is refused
		repeated []string
	}{
		"apart":            {inputs{x(runs{"a": 1}), y(runs{"b": 2})}, 3, nil},
		"twice":            {inputs{x(runs{"a": 1}), y(runs{"a": 1})}, 1, []string{"y"}},
		"grown":            {inputs{x(runs{"a": 1}), y(runs{"a": 5})}, 5, []string{"x"}},
		"a part":           {inputs{x(runs{"a": 1}), y(runs{"a": 1, "b": 2})}, 3, []string{"x"}},
		"no origin":        {inputs{plain, plain}, 200, nil},
		"unknown steps":    {inputs{mixed, mixed}, 101, []string{"mixed"}},
		"unknown, and run": {inputs{mixed, y(runs{"a": 5})}, -1, nil},
		"partly":           {inputs{x(runs{"a": 5}), y(runs{"a": 1, "b": 100})}, -1, nil},
		"an earlier sum":   {inputs{x(runs{"a": 5}), earlier, y(runs{"b": 2})}, 7, []string{"sum"}},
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
		origin := Origin{Model: model, Limits: bucketing.Limits{KVBlocks: kvBlocks}}
		return Input[Recording]{name, Recording{Origin: origin}}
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

func TestUniteKeepsCriteriaThatAllShare(t *testing.T) {
	bound := func(maxSlowdown float64) Input[File] {
		criteria := bucketing.Criteria{Cost: bucketing.ReferenceCost(128), MaxSlowdown: maxSlowdown}
		return Input[File]{Value: File{Criteria: criteria}}
	}
	union, err := Unite(bound(2), Input[File]{}, bound(2))
	must(t, err)
	equal(t, union.Criteria, bound(2).Value.Criteria)
	union, err = Unite(bound(2), bound(3))
	must(t, err)
	equal(t, union.Criteria, bucketing.Criteria{})
	equal(t, len(union.Warnings), 1)
}

func TestMergeTakesTheOwnListOfTheLargestCache(t *testing.T) {
	reported := func(kvBlocks int, list ...bucketing.Shape) Input[Recording] {
		origin := Origin{Limits: bucketing.Limits{KVBlocks: kvBlocks}, OwnList: list}
		return Input[Recording]{Value: Recording{Origin: origin}}
	}
	inputs := []Input[Recording]{
		reported(90, decode(1, 90)), reported(100, decode(1, 100)), reported(100, decode(2, 100)), reported(0),
		reported(110),
	}
	seeded.Check(t, func(t *rapid.T) {
		sum, _, err := Merge(rapid.Permutation(inputs).Draw(t, "inputs")...)
		must(t, err)
		equal(t, sum.Origin, reported(110, decode(1, 100), decode(2, 100)).Value.Origin)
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
