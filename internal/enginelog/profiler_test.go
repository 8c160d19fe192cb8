package enginelog

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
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
		profile := NewProfile(bucketing.Limits{})
		for chunk := range slices.Chunk(text, rapid.IntRange(1, 5000).Draw(r, "chunk")) {
			_, _ = profile.Write(chunk)
		}
		same(t, "usage", profile.TakeUsage(), want)
		same(t, "limits", profile.Limits(), bucketing.Limits{BlockSize: 128, KVBlocks: 400})
	})

	var indented bytes.Buffer
	if err := json.Indent(&indented, append(bytes.TrimSuffix(text, []byte(",")), ']'), "", "  "); err != nil {
		t.Fatal(err)
	}
	same(t, "closed and indented", mustImport(t, "vllm-gaudi", indented.String()).Usage, want)
	same(t, "two stages and their log", mustImport(t, "vllm-gaudi", string(text), string(text[:len(text)-3000]), "[fwd] ('decode', 4, 1, 64)").Usage, want)
}

func TestATornProfileInventsNoShape(t *testing.T) {
	text := sample(t, "server_events_warmed.json")
	traffic, want := text[strings.Index(text, `"warmup"`):], truth(t, "server_events_warmed")
	seeded.Check(t, func(t *rapid.T) {
		from := rapid.IntRange(0, len(traffic)).Draw(t, "from")
		profile := NewProfile(bucketing.Limits{})
		_, _ = profile.Write([]byte(traffic[from:rapid.IntRange(from, len(traffic)).Draw(t, "to")]))
		for shape, count := range profile.TakeUsage() {
			if count > want[shape] {
				t.Fatalf("%v ran %d times, not %d", shape, want[shape], count)
			}
		}
	})
}

// steps lists each step, so that two lists can be paired.
func steps(usage bucketing.Usage) (all []bucketing.Shape) {
	for _, shape := range usage.Shapes() {
		all = append(all, slices.Repeat([]bucketing.Shape{shape}, int(usage[shape]))...)
	}
	return all
}

func TestWithoutCacheKeysBlocksAreNeverTooLow(t *testing.T) {
	got := steps(mustImport(t, "vllm-gaudi", sample(t, "server_events_no_cache_keys.json")).Usage)
	want := steps(truth(t, "server_events_no_cache_keys"))
	if len(got) != len(want) {
		t.Fatalf("%d steps, want %d", len(got), len(want))
	}
	for i, real := range want {
		excess := got[i].Blocks - real.Blocks
		if got[i].Blocks = real.Blocks; got[i] != real || excess < 0 || excess >= real.Batch || excess > 0 && real.Phase == bucketing.Prefill {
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
			for _, shape := range steps(usage) {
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

func TestFollowerHoldsStepsWhileTheLogLags(t *testing.T) {
	dir := t.TempDir()
	follower := NewFollower(dir, true, bucketing.Limits{})
	if err := os.WriteFile(filepath.Join(dir, "server_events_a.json"), []byte(sample(t, "server_events_warmed.json")), 0o600); err != nil {
		t.Fatal(err)
	}
	facts := Facts{Profilers: map[string]bool{"server_events_a.json": true}}
	early, errEarly := follower.Read(facts, false)
	facts.WarmupRan = true
	late, errLate := follower.Read(facts, false)
	if err := cmp.Or(errEarly, errLate, follower.Close()); err != nil {
		t.Fatal(err)
	}
	same(t, "before the log gives the limits", early, nil)
	same(t, "after", late, truth(t, "server_events_warmed"))
}

func TestFollowerBoundsTheDiskAndLosesNothing(t *testing.T) {
	dir, text := t.TempDir(), sample(t, "server_events_warmed.json")
	write := func(name, text string) {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
		if err == nil {
			_, err = file.WriteString(text)
		}
		if err := cmp.Or(err, file.Close()); err != nil {
			t.Fatal(err)
		}
	}
	write("server_events_earlier.json", text)
	follower := NewFollower(dir, true, bucketing.Limits{})
	write("server_events_neighbour.json", text)
	facts := Facts{Ready: true, WarmupRan: true, Profilers: map[string]bool{"server_events_a.json": true, "server_events_b.json": false}}
	got := bucketing.Usage{}
	read := func(text string) {
		write("server_events_a.json", text)
		write("server_events_b.json", text)
		usage, err := follower.Read(facts, false)
		if got.Add(usage); err != nil {
			t.Fatal(err)
		}
		if info, err := os.Stat(filepath.Join(dir, "server_events_a.json")); err == nil && info.Size() >= rotateBytes {
			t.Fatalf("the file has %d bytes", info.Size())
		}
	}
	split := strings.Index(text, `"warmup"`)
	read(text[:split])
	same(t, "while the file lags behind the log", got, nil)
	read(text[split:])
	const rounds = 100
	traffic := text[split+strings.Index(text[split:], "{"):]
	for range rounds - 1 {
		read(traffic[:len(traffic)-500])
		read(traffic[len(traffic)-500:])
	}
	want := truth(t, "server_events_warmed")
	for shape := range want {
		want[shape] *= rounds
	}
	same(t, "usage", got, want)
	if err := follower.Close(); err != nil {
		t.Fatal(err)
	}
	same(t, "files left", follower.names(), []string{"server_events_earlier.json", "server_events_neighbour.json"})
}
