package configfiles

import (
	"errors"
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

// The files in testdata/formats/v1 are what version 1 wrote. They never change.
func TestVersion1FilesStillOpen(t *testing.T) {
	dir, copies := filepath.Join("..", "testdata", "formats", "v1"), t.TempDir()
	origin := Origin{Engine: "vllm-gaudi", Model: "example/tiny", Limits: bucketing.Limits{
		MaxNumSeqs: 8, MaxNumBatchedTokens: 2048, MaxModelLen: 8192, BlockSize: 128, KVBlocks: 512, MaxPrefillBatch: 2, ContiguousPA: true}}
	type span = bucketing.Range
	ranges := &bucketing.Ranges{
		PromptBatch: span{Min: 1, Step: 2, Max: 2}, PromptQuery: span{Min: 128, Step: 128, Max: 256},
		DecodeBatch: span{Min: 4, Step: 4, Max: 8}, DecodeBlocks: span{Min: 128, Step: 128, Max: 128},
	}
	madeOnMain := origin
	madeOnMain.EngineVersion = "main"
	listed := File{Origin: madeOnMain, Ranges: ranges, Planned: true,
		Buckets: bucketing.Set{prefill(1, 512, 0), prefill(1, 2048, 64), decode(8, 128)}, ForSafety: bucketing.Set{prefill(1, 2048, 64)}}
	for name, want := range map[string]File{
		"buckets.yaml": listed, "buckets.csv": listed, "buckets.txt": listed,
		"ranges.yaml": {Ranges: ranges, FromRanges: true, Buckets: bucketing.Set{
			prefill(1, 128, 0), prefill(1, 256, 0), prefill(2, 128, 0), prefill(2, 256, 0), decode(4, 128), decode(8, 128)}},
	} {
		file, err := ReadFile(filepath.Join(dir, name))
		must(t, errors.Join(err, WriteFile(filepath.Join(copies, name), want)))
		equal(t, file, want)
	}

	recording, err := ReadUsage(UsagePath(filepath.Join(dir, "buckets.yaml")))
	must(t, errors.Join(err, WriteUsage(filepath.Join(copies, "buckets.usage.csv"), recording)))
	equal(t, recording, Recording{Origin: origin, Runs: map[string]int64{"first": 40, "second": 3},
		Usage: bucketing.Usage{prefill(1, 300, 0): 2, prefill(1, 2048, 16): 1, decode(3, 20): 40}})

	cost, err := ReadCost(filepath.Join(dir, "cost.yaml"), 128)
	must(t, err)
	must(t, WriteCost(filepath.Join(copies, "cost.yaml"), cost))
	equal(t, []float32{float32(cost.StepMillis(prefill(1, 1000, 0))), float32(cost.StepMillis(decode(10, 125))),
		float32(cost.CompileSeconds(listed.Buckets...)), float32(cost.MemoryBytes(decode(1, 1), prefill(1, 10, 0)))},
		[]float32{43.7, 9.2, 4.5, 3_040_960})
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
	batch, blocks := rapid.IntRange(1, bucketing.MaxBatch).Draw(t, "batch"), rapid.IntRange(0, bucketing.MaxBlocks).Draw(t, "blocks")
	if rapid.Bool().Draw(t, "decode") {
		return decode(batch, blocks)
	}
	return prefill(batch, rapid.IntRange(2, bucketing.MaxQuery).Draw(t, "query"), blocks)
})

var anyOrigin = rapid.Custom(func(t *rapid.T) (origin Origin) {
	origin.Model = rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{"null", "010", "a: [b", "~", " x ", "\n", "\n\ta\n"})).Draw(t, "model")
	origin.Limits.ContiguousPA = rapid.Bool().Draw(t, "contiguous")
	for _, field := range origin.Limits.Fields() {
		*field.Value = rapid.IntRange(0, field.Max).Draw(t, field.Name)
	}
	return origin
})

func TestAnyFileSurvivesEveryFormat(t *testing.T) {
	dir := t.TempDir()
	seeded.Check(t, func(t *rapid.T) {
		buckets := rapid.SliceOfN(anyShape, 1, 20).Draw(t, "buckets")
		roundTrip(t, dir, File{Origin: anyOrigin.Draw(t, "origin"), Planned: rapid.Bool().Draw(t, "planned"),
			Buckets: bucketing.NewSet(buckets...), ForSafety: buckets[:1]})
	})
}

func TestFilesAsPeopleWriteThem(t *testing.T) {
	want := bucketing.Set{prefill(1, 128, 0), prefill(1, 256, 0), decode(4, 0)}
	for name, text := range map[string]string{
		"a.YML":  "\ufeff---\r\nBuckets:\r\n  Prompt: [[1, 256.0], ['1', 128, 0], [1, 256]] # note\r\n  DECODE:\r\n  - - 4\r\n    - 0\r\n---\r\n",
		"b.yaml": "limits:\nbucket_cfg:\nbuckets: {prefill: [[&one 1, 128], [*one, 256]], decode: [[4, 0]]}",
		"c.Csv":  "Our buckets\n\nSeq or block;Phase;Batch size;context_blocks\n256.0; PROMPT ;1;0\n;;;\n128;prefill;1;0\n0;decode;4;\n",
		"d.txt":  "\ufeff# note\r\n\r\n 1, range(128, 257, 128), 0 # note\r(4.0, '1', [0,],)\n(1, range(256, 0, -128), 0)\n(1, [], 0)",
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
		{".yaml", "buckets:\n  decodes: []", `:2: buckets has the unknown key "decodes": want one of decode, prefill, prompt`},
		{".yaml", "buckets:\n  decode: []\n  Decode: []", ":3: buckets has the key decode twice"},
		{".yaml", "limits:\n  block_size:\n", ":2: block_size is empty"},
		{".yaml", "limits: {max_num_seq: 8}", `:1: limits has the unknown key "max_num_seq"`},
		{".yaml", "limits: {max_num_seqs: 99999999}", ":1: limits: max_num_seqs 99999999 is outside"},
		{".yaml", "planned: maybe", `:1: planned "maybe" is not true, false`},
		{".yaml", "novelty: 1\nversion: 3", ":2: version is 3 and this release reads up to version 2"},
		{".yaml", "bucket_cfg:\n  prompt_bs_bucket_cfg: {min: 1, max: 4}", ":2: prompt_bs_bucket_cfg lacks step"},
		{".yaml", "bucket_cfg:\n  prompt_bs_bucket_cfg: {min: 8, step: 1, max: 4}", ":2: prompt_bs_bucket_cfg: range {min: 8, step: 1, max: 4} has its min above"},
		{".yaml", "buckets: {decode: [[1, 1]]}\n---\nbuckets: {}", ":3: a second YAML document"},
		{".yaml", "engine: x\nbuckets:\n\t- 1", ":3: not valid YAML"},
		{".yaml", "- [1, 1]", ":1: the file must have the form key: value"},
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
		{".csv", "phase,batch_size,seq_or_block,context_blocks\ndecode,8,1,128", ":2: a decode bucket has its blocks in seq_or_block"},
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
	wantError(t, WriteFile(filepath.Join(dir, "a.txt"), File{Buckets: bucketing.Set{prefill(2, 1, 0)}}), "into a decode bucket")
	wantError(t, WriteFile(filepath.Join(dir, "a.csv"), File{Buckets: bucketing.Set{decode(0, 1)}}), "batch size 0")
	wantError(t, WriteFile(filepath.Join(dir, "a.yaml"), File{}), "has no buckets")
	wantError(t, WriteUsage(filepath.Join(dir, "a.csv"), Recording{Usage: bucketing.Usage{decode(1, 1): -1}}), "negative count")
	wantError(t, WriteCost(filepath.Join(dir, "a.yaml"), &bucketing.CostModel{}), "the smallest prefill step takes no time")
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
		if must(t, err); !slices.Equal(back.Buckets, file.Buckets) || !back.Equal(file.Origin) {
			t.Errorf("%+v came back as %+v", file, back)
		}
	})
}

func FuzzYAML(f *testing.F) { fuzzFormat(f, "buckets.yaml", "buckets: &a {decode: [*a]}") }
func FuzzCSV(f *testing.F)  { fuzzFormat(f, "buckets.csv") }
func FuzzText(f *testing.F) { fuzzFormat(f, "buckets.txt", "1, [2, '3'], range(9, 0, -2) # x") }
