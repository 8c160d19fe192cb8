package auto

import (
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	limits  = bucketing.Limits{
		MaxNumSeqs: 16, MaxNumBatchedTokens: 1024, MaxModelLen: 4096, BlockSize: 128, KVBlocks: 100,
	}
	longAgo = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
)

// deployment is one engine with its history.
type deployment struct {
	History
	t     testing.TB
	rules bucketing.Rules
}

func deploy(t testing.TB, dir string, limits bucketing.Limits) deployment {
	t.Helper()
	rules, err := gaudi.New(limits, bucketing.Defaults{Version: gaudi.Main})
	if err != nil {
		t.Fatal(err)
	}
	origin := configfiles.Origin{
		Engine: gaudi.Name, Model: "org/Model", Device: "GAUDI3", Limits: rules.Limits(), OwnList: rules.Default(),
	}
	return deployment{History: Open(dir, origin, zerolog.Nop()), t: t, rules: rules}
}

// record adds the table of a run that lasted from one hour to another, counted from long ago.
func (d deployment) record(from, to int, usage bucketing.Usage, times bucketing.Times) string {
	d.t.Helper()
	started := longAgo.Add(time.Duration(from) * time.Hour)
	ended := longAgo.Add(time.Duration(to) * time.Hour)
	id := configfiles.NewRunID()
	path := filepath.Join(d.traffic.folder, started.Format(timeInName)+"-"+id+d.traffic.suffix)
	recording := configfiles.NewRecording(d.origin, id, usage)
	recording.Times = times
	check(d.t, os.MkdirAll(d.traffic.folder, 0o777))
	check(d.t, configfiles.WriteUsage(path, recording))
	check(d.t, os.Chtimes(path, ended, ended))
	return path
}

func (d deployment) usage() bucketing.Usage { return d.Traffic(d.rules).Usage }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEachLaterRunFadesTheTraffic(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	for run := range 3 {
		d.record(run, run+1, bucketing.Usage{decode(run+1, 10): 9000}, nil)
	}
	want := bucketing.Usage{decode(1, 10): 1000, decode(2, 10): 3000, decode(3, 10): 9000}
	if got := d.usage(); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestARollingRestartFadesTheTrafficOnce(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	for replica := range 8 {
		d.record(0, 24+replica, bucketing.Usage{decode(1, 10): 3000}, nil)
		d.record(24+replica, 48, bucketing.Usage{decode(2, 10): 3000}, nil)
	}
	want := bucketing.Usage{decode(1, 10): 8000, decode(2, 10): 24000}
	if got := d.usage(); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestACrashLoopDoesNotWipeOutTheHistory(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.record(0, 24, bucketing.Usage{decode(8, 80): 100_000}, nil)
	for crash := range 20 {
		d.record(24+crash, 25+crash, bucketing.Usage{decode(1, 1): 5}, nil)
	}
	if got := d.usage()[decode(8, 80)]; got < 85_000 {
		t.Errorf("%d of 100000 steps are left", got)
	}
}

func TestRareShapesKeepTheirShareAsTheyFade(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	rare := bucketing.Usage{}
	for query := 1; query <= 900; query++ {
		rare[prefill(1, query, 0)] = 1
	}
	d.record(0, 1, rare, nil)
	d.record(1, 2, bucketing.Usage{decode(1, 1): 1000}, nil)
	if got := countPrompts(d.usage()); got != 300 {
		t.Errorf("got %d prompts, want 300", got)
	}
}

func TestAStepPastTheOwnListIsRememberedForAWeek(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	sharedPrefix := decode(16, 500)
	d.record(0, 1, bucketing.Usage{sharedPrefix: 1}, nil)
	for run := 1; run <= oldestAge+1; run++ {
		d.record(run, run+1, bucketing.Usage{decode(1, 1): 1000}, nil)
		if kept := d.usage()[sharedPrefix] > 0; kept != (run <= oldestAge) {
			t.Errorf("after %d runs, kept is %v", run, kept)
		}
	}
}

func timed(bucket bucketing.Shape, millis float64, steps int) bucketing.Times {
	histogram := bucketing.Histogram{}
	for range steps {
		histogram.Observe(millis)
	}
	return bucketing.Times{bucket: {Steps: histogram}}
}

func TestChangedLimitsReuseWhatStillApplies(t *testing.T) {
	dir := t.TempDir()
	usage := bucketing.Usage{decode(4, 20): 7, decode(16, 40): 9, prefill(1, 100, 3): 2}
	deploy(t, dir, limits).record(0, 1, usage, timed(decode(4, 32), 10, 50))

	narrower := deploy(t, dir, bucketing.Limits{MaxNumSeqs: 8}.Or(limits))
	got := narrower.Traffic(narrower.rules)
	want := bucketing.Usage{decode(4, 20): 7, prefill(1, 100, 3): 2}
	if !maps.Equal(got.Usage, want) || len(got.Times) != 1 {
		t.Errorf("with fewer sequences: got %v and the times %v", got.Usage, got.Times)
	}

	largerBlocks := deploy(t, dir, bucketing.Limits{BlockSize: 256}.Or(limits))
	got = largerBlocks.Traffic(largerBlocks.rules)
	want = bucketing.Usage{decode(4, 10): 7, decode(16, 20): 9, prefill(1, 100, 2): 2}
	if !maps.Equal(got.Usage, want) || len(got.Times) != 0 {
		t.Errorf("with larger blocks: got %v and the times %v", got.Usage, got.Times)
	}
}

func TestANewVersionUsesTheOldTimesUntilItHasItsOwn(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	bucket, usage := decode(4, 32), bucketing.Usage{decode(4, 20): 50}
	wantMillis := func(want float64) {
		t.Helper()
		if got := d.Traffic(d.rules).Times[bucket].Steps.Quantile(0.5); math.Abs(got/want-1) > 0.03 {
			t.Errorf("got %g ms, want %g", got, want)
		}
	}
	d.origin.EngineVersion = "0.24"
	d.record(0, 1, usage, timed(bucket, 20, 90))
	d.origin.EngineVersion = "0.26"
	wantMillis(20)
	d.record(1, 2, usage, timed(bucket, 10, 10))
	wantMillis(10)
}

func TestTimesFromABusierHostAreBroughtToTheSameLevel(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	shared, onlyEarlier := decode(4, 32), decode(8, 64)
	earlier := timed(shared, 20, 50)
	earlier.Add(timed(onlyEarlier, 30, 50))
	d.record(0, 1, bucketing.Usage{shared: 50, onlyEarlier: 50}, earlier)
	d.record(1, 2, bucketing.Usage{shared: 50}, timed(shared, 10, 50))
	if got := d.Traffic(d.rules).Times[onlyEarlier].Steps.Quantile(0.5); math.Abs(got/15-1) > 0.05 {
		t.Errorf("got %g ms, want 15", got)
	}
}

func TestEachModelEngineAndDeviceHasItsOwnFolder(t *testing.T) {
	var folders []string
	for _, name := range []string{"", "a/b", "a-b", "A-B", "a_b", "..", "../x", "_unnamed", strings.Repeat("long/", 99)} {
		for _, origin := range []configfiles.Origin{
			{Engine: name, Model: "m", Device: "d"},
			{Engine: "e", Model: name, Device: "d"},
			{Engine: "e", Model: "m", Device: name},
		} {
			folder := Open("top", origin, zerolog.Nop()).Folder()
			if !strings.HasPrefix(folder, "top/") || strings.Count(folder, "/") != 3 || len(folder) > 100 {
				t.Errorf("%+v is kept in %s", origin, folder)
			}
			if slices.Contains(folders, strings.ToLower(folder)) {
				t.Errorf("%+v shares %s", origin, folder)
			}
			folders = append(folders, strings.ToLower(folder))
		}
	}
}

func TestTheFolderStaysBounded(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.traffic.capacity = 4
	var paths []string
	for run := range 9 {
		paths = append(paths, d.record(run, run+1, bucketing.Usage{decode(1, 1): 1}, nil))
	}
	imported := filepath.Join(d.traffic.folder, "imported.usage.csv")
	check(t, os.Rename(paths[0], imported))
	check(t, os.Remove(paths[0]+".origin"))
	_, err := d.NewTable()
	check(t, err)

	var left []string
	for _, e := range d.traffic.list() {
		left = append(left, e.path)
	}
	if want := []string{paths[8], paths[7], paths[6], imported}; !slices.Equal(left, want) {
		t.Errorf("got %v, want %v", left, want)
	}
	stem := strings.TrimSuffix(filepath.Base(paths[1]), d.traffic.suffix)
	if companions, _ := filepath.Glob(filepath.Join(d.traffic.folder, "*"+stem+"*")); len(companions) > 0 {
		t.Errorf("a removed table left %v", companions)
	}
}

func TestRecallGivesTheLastOriginThatAgrees(t *testing.T) {
	dir := t.TempDir()
	wide, narrow := deploy(t, dir, limits), deploy(t, dir, bucketing.Limits{MaxNumSeqs: 8}.Or(limits))
	wide.record(0, 1, bucketing.Usage{decode(1, 1): 1}, nil)
	narrow.record(1, 2, bucketing.Usage{decode(1, 1): 1}, nil)

	expected := configfiles.Origin{Engine: gaudi.Name, Model: "org/Model"}
	for sequences, want := range map[int]configfiles.Origin{0: narrow.origin, 16: wide.origin, 99: {}} {
		expected.Limits.MaxNumSeqs = sequences
		if got, found := Recall(dir, expected); !got.Equal(want) || found != (sequences != 99) {
			t.Errorf("for %d sequences: got %+v", sequences, got)
		}
	}
}

func TestCompileCachesAreKeyedAndBounded(t *testing.T) {
	dir := t.TempDir()
	var caches []string
	for i := range keptCaches + 3 {
		cache, err := CacheDir(dir, fmt.Sprint("version ", i))
		check(t, err)
		if slices.Contains(caches, cache) {
			t.Fatalf("two identities share %s", cache)
		}
		used := longAgo.Add(time.Duration(i) * time.Hour)
		check(t, os.Chtimes(cache, used, used))
		caches = append(caches, cache)
	}
	again, err := CacheDir(dir, "version 3")
	check(t, err)
	left, _ := filepath.Glob(filepath.Join(dir, "compiled", "*"))
	if again != caches[3] || !slices.Equal(left, slices.Sorted(slices.Values(caches[3:]))) {
		t.Errorf("got %s, and %d caches are left", again, len(left))
	}
}
