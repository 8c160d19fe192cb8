package importer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

func truth(t *testing.T, name string) bucketing.Usage {
	usage := bucketing.Usage{}
	for _, row := range strings.Fields(sample(t, name+".usage.csv"))[1:] {
		var shape bucketing.Shape
		var phase string
		var count int64
		_, err := fmt.Sscan(strings.ReplaceAll(row, ",", " "), &phase, &shape.Batch, &shape.Query, &shape.Blocks, &count)
		if err := errors.Join(err, shape.Phase.UnmarshalText([]byte(phase))); err != nil {
			t.Fatal(err)
		}
		usage[shape] = count
	}
	return usage
}

func TestProfileEqualsTheTruthHoweverItIsCut(t *testing.T) {
	text, want := []byte(sample(t, "server_events_warmed.json")), truth(t, "server_events_warmed")
	seeded.Check(t, func(r *rapid.T) {
		var chunks []io.Reader
		for chunk := range slices.Chunk(text, rapid.IntRange(1, 5000).Draw(r, "chunk")) {
			chunks = append(chunks, bytes.NewReader(chunk))
		}
		profile := readProfile(t, io.MultiReader(chunks...))
		same(t, "usage", profile.Usage, want)
		same(t, "limits", profile.Limits, bucketing.Limits{BlockSize: 128, KVBlocks: 400})
	})

	var indented bytes.Buffer
	if err := json.Indent(&indented, append(bytes.TrimSuffix(text, []byte(",")), ']'), "", "  "); err != nil {
		t.Fatal(err)
	}
	same(t, "closed and indented", mustImport(t, "vllm-gaudi", indented.String()).Usage, want)
	stages := mustImport(t, "vllm-gaudi", string(text), string(text[:len(text)-3000]), "[fwd] ('decode', 4, 1, 64)")
	same(t, "two stages and their log", stages.Usage, want)
}

func TestATornProfileInventsNoShape(t *testing.T) {
	text := sample(t, "server_events_warmed.json")
	traffic, want := text[strings.Index(text, `"warmup"`):], truth(t, "server_events_warmed")
	seeded.Check(t, func(t *rapid.T) {
		from := rapid.IntRange(0, len(traffic)).Draw(t, "from")
		torn := traffic[from:rapid.IntRange(from, len(traffic)).Draw(t, "to")]
		for shape, count := range readProfile(t, strings.NewReader(torn)).Usage {
			if count > want[shape] {
				t.Fatalf("%v ran %d times, not %d", shape, want[shape], count)
			}
		}
	})
}

// eachStep lists each step, so that two lists can be paired.
func eachStep(usage bucketing.Usage) (all []bucketing.Shape) {
	for _, shape := range usage.Shapes() {
		all = append(all, slices.Repeat([]bucketing.Shape{shape}, int(usage[shape]))...)
	}
	return all
}

func TestWithoutCacheKeysBlocksAreNeverTooLow(t *testing.T) {
	got := eachStep(mustImport(t, "vllm-gaudi", sample(t, "server_events_no_cache_keys.json")).Usage)
	want := eachStep(truth(t, "server_events_no_cache_keys"))
	if len(got) != len(want) {
		t.Fatalf("%d steps, want %d", len(got), len(want))
	}
	for i, real := range want {
		excess := got[i].Blocks - real.Blocks
		got[i].Blocks = real.Blocks
		if got[i] != real || excess < 0 || excess >= real.Batch || excess > 0 && real.Phase == bucketing.Prefill {
			t.Errorf("%v was read as %v with %d blocks more", real, got[i], excess)
		}
	}
}

func TestPaddedBlocksStandInWhereRealOnesAreNotReported(t *testing.T) {
	text := sample(t, "server_events_warmed.json")
	old := regexp.MustCompile(`"\w+_(ctx_len|bucket_ctx_blocks)": \d+, `).ReplaceAllString(text, "")
	for name, c := range map[string]struct {
		files  []string
		padded bucketing.Phase
	}{
		"before 0.19": {[]string{old}, bucketing.Prefill},
		"contiguous":  {[]string{text, "INFO     use_contiguous_pa: True"}, bucketing.Decode},
	} {
		blocks := func(usage bucketing.Usage) (sums [2]int) {
			for _, shape := range eachStep(usage) {
				sums[shape.Phase] += shape.Blocks
			}
			return sums
		}
		got, want := blocks(mustImport(t, "vllm-gaudi", c.files...).Usage), blocks(truth(t, "server_events_warmed"))
		if got[c.padded] <= want[c.padded] || got[1-c.padded] != want[1-c.padded] {
			t.Errorf("%s: blocks by phase are %v, and really %v", name, got, want)
		}
	}
}

func readProfile(t rapid.TB, file io.Reader) engines.Profile {
	read := definition("vllm-gaudi").Saved.NewProfileReader()
	profile, err := read(file, bucketing.Limits{}, func([]bucketing.Shape, time.Duration) {})
	if err != nil {
		t.Fatal(err)
	}
	return profile
}
