package configfiles

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	formats = []string{".yaml", ".csv", ".txt"}
)

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t rapid.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("-want +got:\n%s", cmp.Diff(want, got, cmp.Exporter(func(reflect.Type) bool { return true })))
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want %s", err, text)
	}
}

// saved returns the path of a new file.
func saved(t testing.TB, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func textOf(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func roundTrip(t rapid.TB, dir string, file File) {
	t.Helper()
	for _, format := range formats {
		path := filepath.Join(dir, "trip"+format)
		must(t, WriteFile(path, file))
		back, err := ReadFile(path)
		must(t, err)
		back.FromRanges = file.FromRanges // only YAML can leave the list out
		equal(t, back, file)
	}
}

func TestOthersFilesSurviveEveryFormat(t *testing.T) {
	for name, graphs := range map[string]int{
		"pr345/example.yaml": 9, "pr345/example.csv": 9, "pr345/calibrated.yaml": 10, "pr345/calibrated.csv": 10,
		"gaudi/buckets-upstream-sample.txt":       17,
		"gaudi/buckets-intel-granite4h-v0.16.txt": 73,
		"gaudi/buckets-intel-granite4h-v0.19.txt": 80,
	} {
		file, err := ReadFile(sharedtest.Path(t, "engines", name))
		must(t, err)
		equal(t, len(file.Buckets), graphs)
		roundTrip(t, t.TempDir(), file)
	}
}

var anyShape = rapid.Custom(func(t *rapid.T) bucketing.Shape {
	batch := rapid.IntRange(1, bucketing.MaxBatch).Draw(t, "batch")
	blocks := rapid.IntRange(0, bucketing.MaxBlocks).Draw(t, "blocks")
	if rapid.Bool().Draw(t, "decode") {
		return decode(batch, blocks)
	}
	return prefill(batch, rapid.IntRange(2, bucketing.MaxQuery).Draw(t, "query"), blocks)
})

var anyText = rapid.OneOf(
	rapid.String(),
	rapid.SampledFrom([]string{"null", "010", "0.20", "a: [b", "~", " x ", "\n", "\n\ta\n", "a # b"}),
)

// anyGrid is like an engine's own list: evenly spaced sizes, with some left out and some added.
var anyGrid = rapid.Custom(func(t *rapid.T) bucketing.Set {
	sizes := func(most int) []int {
		step := rapid.IntRange(1, 4).Draw(t, "step")
		return bucketing.Range{Min: 1, Step: step, Max: rapid.IntRange(step, most).Draw(t, "max")}.Sizes()
	}
	grid, err := bucketing.Product(bucketing.Prefill, sizes(10), sizes(12), sizes(20))
	must(t, err)
	holes := rapid.SliceOfN(rapid.SampledFrom(grid), 0, min(3, len(grid)-1)).Draw(t, "holes")
	others := rapid.SliceOfN(anyShape, 0, 3).Draw(t, "others")
	return bucketing.NewSet(grid...).Without(bucketing.NewSet(holes...)).Union(others)
})

var anyOrigin = rapid.Custom(func(t *rapid.T) (origin Origin) {
	origin.Model = anyText.Draw(t, "model")
	origin.Device = anyText.Draw(t, "device")
	origin.EngineVersion = anyText.Draw(t, "version")
	if rapid.Bool().Draw(t, "reported") {
		origin.OwnList = anyGrid.Draw(t, "own list")
	}
	origin.Limits.ContiguousPA = rapid.Bool().Draw(t, "contiguous")
	modes := []bucketing.GraphMode{"", bucketing.MixedGraphs, bucketing.DecodeGraphs}
	origin.Limits.GraphMode = rapid.SampledFrom(modes).Draw(t, "mode")
	for _, field := range origin.Limits.Fields() {
		*field.Value = rapid.IntRange(0, field.Max).Draw(t, field.Name)
	}
	return origin
})

func TestAnyFileSurvivesEveryFormat(t *testing.T) {
	dir := t.TempDir()
	seeded.Check(t, func(t *rapid.T) {
		buckets := rapid.SliceOfN(anyShape, 1, 20).Draw(t, "buckets")
		file := File{
			Origin:    anyOrigin.Draw(t, "origin"),
			Planned:   rapid.Bool().Draw(t, "planned"),
			Buckets:   bucketing.NewSet(buckets...),
			ForSafety: buckets[:1],
		}
		if rapid.Bool().Draw(t, "judged") {
			cost := bucketing.UnmeasuredCost(file.Limits.BlockSize)
			cost.Name = anyText.Draw(t, "cost")
			millis := rapid.Float64Range(1e-6, 1e6).Draw(t, "ms")
			cost.Measured = []bucketing.Measurement{{Bucket: buckets[0], Millis: millis}}
			bounds := rapid.OneOf(rapid.Float64Min(1), rapid.Just(math.Inf(1)))
			file.Criteria = bucketing.Criteria{Cost: cost, MaxSlowdown: bounds.Draw(t, "bound")}
		}
		roundTrip(t, dir, file)
	})
}

func TestFilesAsPeopleWriteThem(t *testing.T) {
	want := bucketing.Set{prefill(1, 128, 0), prefill(1, 256, 0), decode(4, 0)}
	for name, text := range map[string]string{
		"a.YML": "\ufeff---\r\nBuckets:\r\n  Prompt: [[1, 256.0], ['1', 128, 0], [1, 256]] # note\r\n" +
			"  DECODE:\r\n  - - 4\r\n    - 0\r\n---\r\n",
		"b.yaml": "limits:\nbucket_cfg:\nbuckets: {prefill: [[&one 1, 128], [*one, 256]], decode: [[4, 0]]}",
		"c.Csv": "Our buckets\n\nSeq or block;Phase;Batch size;context_blocks\n" +
			"256.0; PROMPT ;1;0\n;;;\n128;prefill;1;0\n0;decode;4;\n",
		"d.txt": "\ufeff# note\r\n\r\n 1, range(128, 257, 128), 0 # note\r" +
			"(4.0, '1', [0,],)\n(1, range(256, 0, -128), 0)\n(1, [], 0)",
	} {
		file, err := ReadFile(saved(t, name, text))
		must(t, err)
		equal(t, file.Buckets, want)
	}
}

func TestNothingIsMisread(t *testing.T) {
	const header = "phase,batch_size,seq_or_block\n"
	for _, c := range [][3]string{
		{".yaml", "buckets:\n  decode:\n  - [1.9, 8]", `:3: decode "1.9" is not a whole number`},
		{".yaml", "buckets: {decode: [[010, 8]]}", `:1: decode "010" has a leading zero`},
		{".yaml", "buckets: {decode: [[0x10, 8]]}", `:1: decode "0x10" is not a whole number`},
		{".yaml", "buckets: {decode: [[-1, 8]]}", `:1: decode "-1" is negative`},
		{".yaml", "buckets: {decode: [[0, 8]]}", ":1: decode: batch size 0 is outside"},
		{".yaml", "buckets: {prefill: [[1, ~, 3]]}", ":1: prefill is empty"},
		{".yaml", "buckets: {decode: [[8, 1, 128]]}", ":1: decode buckets have the form [batch, blocks]"},
		{".yaml", "buckets: {decode: [8, 128]}", ":1: decode buckets have the form"},
		{".yaml", "buckets:\n  decodes: []",
			`:2: buckets has the unknown key "decodes": want one of decode, prefill, prompt`},
		{".yaml", "buckets:\n  decode: []\n  Decode: []", ":3: buckets has the key decode twice"},
		{".yaml", "limits:\n  block_size:\n", ":2: block_size is empty"},
		{".yaml", "limits: {max_num_seq: 8}", `:1: limits has the unknown key "max_num_seq"`},
		{".yaml", "limits: {max_num_seqs: 99999999}", ":1: limits: max_num_seqs 99999999 is outside"},
		{".yaml", "planned: maybe", `:1: planned "maybe" is not true, false`},
		{".yaml", "novelty: 1\nversion: 3", ":2: version is 3 and this release reads up to version 2"},
		{".yaml", "bucket_cfg:\n  prompt_bs_bucket_cfg: {min: 1, max: 4}", ":2: prompt_bs_bucket_cfg lacks step"},
		{".yaml", "bucket_cfg:\n  prompt_bs_bucket_cfg: {min: 8, step: 1, max: 4}",
			":2: prompt_bs_bucket_cfg: range {min: 8, step: 1, max: 4} has its min above"},
		{".yaml", "buckets: {decode: [[1, 1]]}\n---\nbuckets: {}", ":3: a second YAML document"},
		{".yaml", "engine: x\nbuckets:\n\t- 1", ":3: not valid YAML"},
		{".yaml", "- [1, 1]", ":1: the file must have the form key: value"},
		{".yaml", "limits: &l {}\nbuckets: {<<: *l}", `:2: buckets has the unknown key "<<"`},
		{".yaml", "buckets: {decode: [~]}", ":1: decode buckets have the form"},
		{".yaml", "buckets: {decode: 8}", ":1: decode must be a list"},
		{".yaml", "model: [a]", ":1: model must be a single value"},
		{".yaml", "version:", ":1: version is empty"},
		{".yaml", "max_slowdown: 0.5", ":1: max_slowdown: 0.5 is not 1 or more"},
		{".yaml", "variables: [PATH=/bin]", `:1: variables: "PATH=/bin" is not NAME=value for the strategy`},
		{".yaml", "cost: {name: x}", ":1: cost lacks step_ms"},
		{".yaml", "limits: {graph_mode: all}", `:1: limits: unknown graph_mode "all"`},
		{".yaml", "own_list:\n  decode:\n  - (1, 2, 3)", ":3: decode: query length 2 in decode"},
		{".yaml", "own_list:\n  prefill:\n  - (1, 2)", `:3: prefill: want ","`},
		{".yaml", "# nothing", ": is empty"},
		{".yaml", "engine: builtin", ": has no buckets"},
		{".csv", header + "decode,1.9,8", `:2: batch_size "1.9" is not a whole number`},
		{".csv", header + "decode,010,8", `:2: batch_size "010" has a leading zero`},
		{".csv", header + "decode,1,", ":2: seq_or_block is empty"},
		{".csv", header + "decode,1,-8", `:2: seq_or_block "-8" is negative`},
		{".csv", header + "encode,1,8", `:2: unknown phase "encode"`},
		{".csv", header + "prefill,1,0", ":2: query length 0 is outside"},
		{".csv", "phase,batch,seq_or_block\n", ":1: the header \"phase,batch,seq_or_block\" lacks batch_size"},
		{".csv", "phase,batch_size,seq_or_block,context\n", `:1: unknown column "context"`},
		{".csv", "phase,batch_size,seq_or_block,context_blocks\ndecode,8,1,128",
			":2: a decode bucket has its blocks in seq_or_block"},
		{".csv", "phase,batch_size,seq_or_block,context_blocks\nprefill,1,8,", ":2: context_blocks is empty"},
		{".csv", header + strings.Repeat("decode,1,8\n\n", 600) + "decode,x,8", `:1202: batch_size "x" is not`},
		{".csv", header, ": has no buckets"},
		{".txt", "\n(1.9, 1, 8)", `:2: "1.9" is not a whole number`},
		{".txt", "(010, 1, 8)", `:1: "010" has a leading zero`},
		{".txt", "(1, -128, 8)", `:1: "-128" is negative`},
		{".txt", "(1, 128, range(-1, 1))", ":1: block count -1 is outside"},
		{".txt", "(1, , 8)", ":1: want a number"},
		{".txt", "(1, 128)", `:1: want ",", found ")"`},
		{".txt", "(1, 1,024, 0)", `:1: "024" has a leading zero`},
		{".txt", "(1, 128, 0, 0)", `:1: want ")"`},
		{".txt", "(1, 128, 0) (2, 1, 8)", ":1: want the end of the line"},
		{".txt", "[1, 128, 0]", `:1: want ",", found the end of the line`},
		{".txt", "(1, (128, 256), 0)", ":1: want a number"},
		{".txt", "(1, 128, range(4))", `:1: want ","`},
		{".txt", "(1, 128, range(0, 4, 0))", ":1: the step of a range cannot be 0"},
		{".txt", "bs, query, ctx", ":1: want a number"},
	} {
		_, err := ReadFile(saved(t, "bad"+c[0], c[1]))
		wantError(t, err, "bad"+c[0]+c[2])
	}
}

func TestOnlyAMissingFileIsMissing(t *testing.T) {
	for _, format := range formats {
		_, err := ReadFile(filepath.Join(t.TempDir(), "none"+format))
		equal(t, errors.Is(err, os.ErrNotExist), true)
	}
}

func TestWriteRefusesWhatWouldNotReadBack(t *testing.T) {
	dir := t.TempDir()
	yaml, csv, txt := filepath.Join(dir, "a.yaml"), filepath.Join(dir, "a.csv"), filepath.Join(dir, "a.txt")
	one := bucketing.Set{decode(1, 1)}
	wantError(t, WriteFile(txt, File{Buckets: bucketing.Set{prefill(2, 1, 0)}}), "into a decode bucket")
	wantError(t, WriteFile(csv, File{Buckets: bucketing.Set{decode(0, 1)}}), "batch size 0")
	wantError(t, WriteFile(yaml, File{}), "has no buckets")
	wantError(t, WriteFile(yaml, File{Buckets: one, Criteria: bucketing.Criteria{MaxSlowdown: 0.5}}), "not 1 or more")
	wantError(t, WriteFile(yaml, File{Buckets: one, Origin: Origin{OwnList: bucketing.Set{{}}}}), "batch size 0")
	wantError(t, WriteUsage(csv, Recording{Usage: bucketing.Usage{decode(1, 1): -1}}), "negative count")
	wantError(t, WriteUsage(csv, Recording{Times: bucketing.Times{one[0]: {WarmupSeconds: math.NaN()}}}), "NaN seconds")
	wantError(t, WriteCost(yaml, &bucketing.CostModel{}), "the smallest prefill step takes no time")
	entries, err := os.ReadDir(dir)
	must(t, err)
	equal(t, len(entries), 0)
}

func TestCostFaults(t *testing.T) {
	const start = "step_ms:\n  prefill: [{feature: fixed, rate: 1}]\n"
	for text, want := range map[string]string{
		"name: x": ":1: the file lacks step_ms",
		start:     ":2: step_ms lacks decode",
		start + "  decode: [{feature: fixed, rate: -1}]":   `:3: rate "-1" is negative`,
		start + "  decode: [{feature: fixed, rate: .inf}]": `:3: rate ".inf" is not a decimal number`,
		start + "  decode: [{feature: fixed, rate: 0,5}]":  `:3: decode has the unknown key "5"`,
		start + "  decode: [{feature: fixed}]":             ":3: decode lacks rate",
		start + "  decode: [{feature: blocks, rate: 1}]":   `:3: feature "blocks" is unknown`,
		start + "  decode: [{feature: context, rate: 1}]":  ":2: step_ms: the smallest decode step takes no time",
	} {
		_, err := ReadCost(saved(t, "cost.yaml", text), 128)
		wantError(t, err, "cost.yaml"+want)
	}
}

func TestKindOf(t *testing.T) {
	for _, c := range []struct {
		name, text string
		want       Kind
	}{
		{"a.yaml", "", BucketKind},
		{"a.csv", "title\nPhase;batch_size;seq_or_block\n", BucketKind},
		{"a.csv", "phase,batch_size,query_len,blocks,cuont\n", UsageKind},
		{"a.tsv", "phase\tbatch_size\tquery_len\tblocks\tcount\n", UsageKind},
		{"a.usage.csv", "", UsageKind},
		{"a.csv", "arrived_at,num_prefill_tokens,num_decode_tokens\n", OtherKind},
		{"a.jsonl", `{"timestamp": 0}`, OtherKind},
	} {
		if got, err := KindOf(saved(t, c.name, c.text)); got != c.want || err != nil {
			t.Errorf("%s with %q: got %v, %v; want %v", c.name, c.text, got, err, c.want)
		}
	}
}

// fuzzFormat checks that what a reader accepts is a valid set that can be written and read again.
func fuzzFormat(f *testing.F, name string, seeds ...string) {
	seed, err := os.ReadFile(filepath.Join("..", "testdata", "formats", "v1", name))
	must(f, err)
	for _, text := range append(seeds, string(seed)) {
		f.Add(text)
	}
	path, copied := filepath.Join(f.TempDir(), name), filepath.Join(f.TempDir(), name)
	f.Fuzz(func(t *testing.T, text string) {
		must(t, os.WriteFile(path, []byte(text), 0o600))
		file, err := ReadFile(path)
		if err != nil {
			wantError(t, err, name)
			return
		}
		must(t, file.validate())
		must(t, WriteFile(copied, file))
		back, err := ReadFile(copied)
		must(t, err)
		if !slices.Equal(back.Buckets, file.Buckets) || !back.Equal(file.Origin) {
			t.Errorf("%+v came back as %+v", file, back)
		}
	})
}

func FuzzYAML(f *testing.F) { fuzzFormat(f, "buckets.yaml", "buckets: &a {decode: [*a]}") }
func FuzzCSV(f *testing.F)  { fuzzFormat(f, "buckets.csv") }
func FuzzText(f *testing.F) { fuzzFormat(f, "buckets.txt", "1, [2, '3'], range(9, 0, -2) # x") }
