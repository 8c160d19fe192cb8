package configfiles

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// fixtures returns a copy of the files that one version wrote. Those in testdata never change.
func fixtures(t *testing.T, version string) string {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(filepath.Join("..", "testdata", "formats", version))))
	return dir
}

var (
	version1Origin = Origin{Engine: "vllm-gaudi", Model: "example/tiny", Limits: bucketing.Limits{
		MaxNumSeqs: 8, MaxNumBatchedTokens: 2048, MaxModelLen: 8192, BlockSize: 128, KVBlocks: 512,
		MaxPrefillBatch: 2, ContiguousPA: true,
	}}
	fixtureRanges = &bucketing.Ranges{
		PromptBatch:  bucketing.Range{Min: 1, Step: 2, Max: 2},
		PromptQuery:  bucketing.Range{Min: 128, Step: 128, Max: 256},
		DecodeBatch:  bucketing.Range{Min: 4, Step: 4, Max: 8},
		DecodeBlocks: bucketing.Range{Min: 128, Step: 128, Max: 128},
	}
	fixtureRuns  = map[string]int64{"first": 40, "second": 3}
	fixtureUsage = bucketing.Usage{prefill(1, 300, 0): 2, prefill(1, 2048, 16): 1, decode(3, 20): 40}
)

func fixtureFile(origin Origin) File {
	return File{
		Origin:    origin,
		Ranges:    fixtureRanges,
		Planned:   true,
		Buckets:   bucketing.Set{prefill(1, 512, 0), prefill(1, 2048, 64), decode(8, 128)},
		ForSafety: bucketing.Set{prefill(1, 2048, 64)},
	}
}

func someTimes() bucketing.Times {
	return bucketing.Times{
		prefill(1, 512, 0): {WarmupSeconds: 2.5, GraphBytes: 2 << 20},
		decode(8, 128):     {Steps: bucketing.Histogram{-3: 1, 53: 30, 54: 9}, WarmupSeconds: 0.5},
	}
}

// linearList is an own list of 3,000 buckets.
func linearList() bucketing.Set {
	var buckets []bucketing.Shape
	for query := 128; query <= 2048; query += 128 {
		for blocks := 0; query+128*blocks <= 8192; blocks++ {
			buckets = append(buckets, prefill(1, query, blocks))
		}
	}
	for _, batch := range []int{1, 2, 4, 8, 16, 32, 64, 96} {
		for blocks := 32; blocks <= 262*32; blocks += 32 {
			buckets = append(buckets, decode(batch, blocks))
		}
	}
	return bucketing.NewSet(buckets...)
}

func TestVersion1FilesStillOpen(t *testing.T) {
	dir := fixtures(t, "v1")
	listed := fixtureFile(version1Origin)
	listed.EngineVersion = "main"
	expanded := bucketing.Set{
		prefill(1, 128, 0), prefill(1, 256, 0), prefill(2, 128, 0), prefill(2, 256, 0), decode(4, 128), decode(8, 128),
	}
	for name, want := range map[string]File{
		"buckets.yaml": listed,
		"buckets.csv":  listed,
		"buckets.txt":  listed,
		"ranges.yaml":  {Ranges: fixtureRanges, FromRanges: true, Buckets: expanded},
	} {
		file, err := ReadFile(filepath.Join(dir, name))
		must(t, err)
		equal(t, file, want)
	}

	recording, err := ReadUsage(filepath.Join(dir, "buckets.usage.csv"))
	must(t, err)
	equal(t, recording, Recording{Origin: version1Origin, Runs: fixtureRuns, Usage: fixtureUsage})

	cost, err := ReadCost(filepath.Join(dir, "cost.yaml"), 128)
	must(t, err)
	equal(t, float32(cost.StepMillis(prefill(1, 1000, 0))), 43.7)
	equal(t, float32(cost.StepMillis(decode(10, 125))), 9.2)
	equal(t, cost.CompileSeconds(listed.Buckets...), 4.5)
	equal(t, cost.MemoryBytes(decode(1, 1), prefill(1, 10, 0)), 3_040_960)
}

func TestVersion2FilesOpenAndAreWhatIsWritten(t *testing.T) {
	origin := version1Origin
	origin.EngineVersion, origin.Device = "0.26", "example device"
	origin.OwnList = bucketing.Set{prefill(1, 512, 0), prefill(1, 2048, 0), prefill(1, 2048, 64)}
	for blocks := 64; blocks <= 512; blocks += 64 {
		origin.OwnList = origin.OwnList.Union(bucketing.Set{decode(4, blocks), decode(8, blocks)})
	}
	cost, err := ReadCost(filepath.Join(fixtures(t, "v1"), "cost.yaml"), 128)
	must(t, err)
	cost.Assumed = true
	cost.Measured = []bucketing.Measurement{{Bucket: decode(8, 128), Millis: 8.25}}
	file := fixtureFile(origin)
	file.Criteria = bucketing.Criteria{Cost: cost, MaxSlowdown: 2.5}
	recording := Recording{Origin: origin, Runs: fixtureRuns, Usage: fixtureUsage, Times: someTimes()}

	dir, written := fixtures(t, "v2"), t.TempDir()
	for _, format := range formats {
		got, err := ReadFile(filepath.Join(dir, "buckets"+format))
		must(t, errors.Join(err, WriteFile(filepath.Join(written, "buckets"+format), file)))
		equal(t, got, file)
	}
	gotRecording, err := ReadUsage(filepath.Join(dir, "buckets.usage.csv"))
	must(t, errors.Join(err, WriteUsage(filepath.Join(written, "buckets.usage.csv"), recording)))
	equal(t, gotRecording, recording)
	gotCost, err := ReadCost(filepath.Join(dir, "cost.yaml"), 128)
	must(t, errors.Join(err, WriteCost(filepath.Join(written, "cost.yaml"), cost)))
	equal(t, gotCost, cost)

	entries, err := os.ReadDir(written)
	must(t, err)
	for _, entry := range entries {
		equal(t, textOf(t, filepath.Join(written, entry.Name())), textOf(t, filepath.Join(dir, entry.Name())))
	}
}

func TestOnlyAFileWithNoCostTakesTheOneBesideIt(t *testing.T) {
	dir := fixtures(t, "v1")
	costPath := filepath.Join(dir, "buckets.cost.yaml")
	must(t, os.Rename(filepath.Join(dir, "cost.yaml"), costPath))
	must(t, os.Remove(filepath.Join(dir, "buckets.txt.origin"))) // which leaves that file unversioned
	beside, err := ReadCost(costPath, 128)
	must(t, err)
	for _, format := range formats {
		path := filepath.Join(dir, "buckets"+format)
		file, err := ReadFile(path)
		must(t, err)
		equal(t, file.Criteria.Cost.Step, beside.Step)

		must(t, WriteFile(path, File{Buckets: file.Buckets}))
		file, err = ReadFile(path)
		must(t, err)
		equal(t, file.Criteria.Cost.Step, beside.Step)

		own := bucketing.ReferenceCost(128)
		must(t, WriteFile(path, File{Buckets: file.Buckets, Criteria: bucketing.Criteria{Cost: own}}))
		file, err = ReadFile(path)
		must(t, err)
		equal(t, file.Criteria.Cost.Name, own.Name)
	}
}

func TestALinearOwnListTakesFewLines(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	file := File{Origin: Origin{OwnList: linearList()}, Buckets: bucketing.Set{decode(1, 1)}}
	must(t, WriteFile(path, file))
	_, ownList, _ := strings.Cut(textOf(t, path), "[1, 1]\nown_list:\n")
	if lines := strings.Count(ownList, "\n"); len(file.OwnList) != 3000 || lines == 0 || lines > 25 {
		t.Errorf("%d buckets became:\n%s", len(file.OwnList), ownList)
	}
}

func TestAnOwnListHoldsOnlyForItsSettings(t *testing.T) {
	file := running
	file.EngineVersion, file.OwnList = "2", bucketing.Set{decode(8, 100)}
	for _, flags := range []Origin{{}, {Model: "other"}, {Limits: running.Limits, EngineVersion: "2"}} {
		equal(t, flags.Or(file).Defaults(bucketing.Defaults{}).OwnList, file.OwnList)
	}
	for _, flags := range []Origin{{Engine: "other"}, {EngineVersion: "1"}, {Limits: bucketing.Limits{KVBlocks: 99}}} {
		equal(t, flags.Or(file).OwnList, nil)
	}
	equal(t, Origin{Engine: "other"}.Or(file).EngineVersion, "")
}

func TestEditedLimitsSetTheOwnListAside(t *testing.T) {
	path := filepath.Join(fixtures(t, "v2"), "buckets.yaml")
	overwrite(t, path, strings.Replace(textOf(t, path), "max_num_seqs: 8", "max_num_seqs: 64", 1))
	file, err := ReadFile(path)
	must(t, err)
	equal(t, file.OwnList, nil)
	equal(t, len(file.Warnings), 1)
}
