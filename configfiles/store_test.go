package configfiles

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

var running = Origin{Engine: "builtin", Model: "tiny", Limits: bucketing.Limits{MaxNumSeqs: 8, KVBlocks: 100}}

// newStore makes a set "safe" with one bucket that depends on it, so that a stale one shows.
func newStore(path string) *Store {
	complete := func(set bucketing.Set, _ bucketing.Criteria) (bucketing.Set, error) {
		return set.Union(bucketing.Set{prefill(1, 1000+len(set), 0)}), nil
	}
	return &Store{BucketPath: path, Origin: running, RunID: NewRunID(), CompleteFor: complete}
}

// step saves one step that ran in the bucket (decode, n, 1).
func step(t testing.TB, store *Store, n int) (Saved, error) {
	return store.Add(t.Context(), Traffic{Usage: bucketing.Usage{decode(n, 1): 1}, Used: bucketing.Set{decode(n, 1)}})
}

func onDisk(t *testing.T, path string) Saved {
	t.Helper()
	file, err := ReadFile(path)
	recording, usageErr := ReadUsage(UsagePath(path))
	must(t, errors.Join(err, usageErr))
	return Saved{File: file, Recording: recording}
}

// inChild returns a command that runs this test again, in a process of its own, where childPath is path.
func inChild(t *testing.T, path string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "CONFIGFILES_TEST_PATH="+path)
	return cmd
}

var childPath = os.Getenv("CONFIGFILES_TEST_PATH")

func TestStoreOnlyAdds(t *testing.T) {
	for _, format := range formats {
		path := saved(t, "b"+format, "") // as mktemp leaves it
		first, second := newStore(path), newStore(path)
		second.Origin.Limits.KVBlocks = 90
		must(t, first.Check())
		for i, store := range []*Store{first, second, first, second} {
			got, err := step(t, store, 1+i%3)
			must(t, err)
			equal(t, got, onDisk(t, path))
		}
		cover := prefill(1, 1003, 0)
		equal(t, onDisk(t, path), Saved{
			File: File{
				Origin:    second.Origin,
				Buckets:   bucketing.Set{cover, decode(1, 1), decode(2, 1), decode(3, 1)},
				ForSafety: bucketing.Set{cover},
			},
			Recording: Recording{Origin: running, Runs: map[string]int64{first.RunID: 2, second.RunID: 2},
				Usage: bucketing.Usage{decode(1, 1): 2, decode(2, 1): 1, decode(3, 1): 1}},
		})

		// Once a bucket that was added for safety has run, it stays.
		got, err := first.Add(t.Context(), Traffic{Usage: bucketing.Usage{cover: 1}, Used: bucketing.Set{cover}})
		must(t, err)
		equal(t, got.File.Buckets.Phase(bucketing.Prefill), bucketing.Set{cover, prefill(1, 1004, 0)})
	}
}

func TestStoresThatTakeTurnsWriteTheSortedSum(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	stores, sum, rng := []*Store{newStore(path), newStore(path)}, bucketing.Usage{}, rand.New(rand.NewPCG(1, 1))
	for range 40 {
		usage := bucketing.Usage{}
		for range 1 + rng.IntN(20) {
			usage[decode(1+rng.IntN(8), rng.IntN(50))]++
		}
		_, err := stores[rng.IntN(5)/4].Add(t.Context(), Traffic{Usage: usage})
		sum.Add(usage)
		var want strings.Builder
		got, readErr := os.ReadFile(UsagePath(path))
		must(t, errors.Join(err, readErr, Recording{Usage: sum}.WriteTable(&want)))
		equal(t, string(got), want.String())
	}
}

func TestStoreLeavesAPlanAlone(t *testing.T) {
	for _, format := range formats {
		path := filepath.Join(t.TempDir(), "b"+format)
		plan := File{Origin: running, Planned: true, Buckets: bucketing.Set{decode(8, 8)}}
		must(t, WriteFile(path, plan))
		_, err := step(t, newStore(path), 1)
		must(t, err)
		equal(t, onDisk(t, path).File, plan)
		equal(t, onDisk(t, path).Recording.Usage.Steps(), 1)
	}
}

func TestStoreWithoutTrafficWritesNothing(t *testing.T) {
	dir := t.TempDir()
	store := newStore(filepath.Join(dir, "b.yaml"))
	_, err := store.Add(t.Context(), Traffic{Times: someTimes()})
	entries, readErr := os.ReadDir(dir)
	must(t, errors.Join(err, readErr, store.Check()))
	equal(t, len(entries), 0)
}

func TestStoreSavesTrafficThatItCannotMakeSafe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	store := newStore(path)
	store.CompleteFor = func(bucketing.Set, bucketing.Criteria) (bucketing.Set, error) { return nil, io.EOF }
	got, err := step(t, store, 1)
	must(t, err)
	equal(t, got.Incomplete, io.EOF)
	equal(t, onDisk(t, path).File.Buckets, bucketing.Set{decode(1, 1)})
}

func TestStoreRefusesAtTheStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.csv")
	_, err := step(t, newStore(path), 1)
	must(t, err)
	other := newStore(path)
	other.Origin.Model = "large"
	wantError(t, other.Check(), "b.csv is for model tiny, but this run is for model large")
	must(t, os.Remove(path))
	_, err = step(t, other, 1)
	wantError(t, err, "b.usage.csv is for model tiny")
	must(t, os.Remove(UsagePath(path)))
	must(t, other.Check()) // the origin files that are left describe nothing

	wantError(t, newStore(filepath.Join(t.TempDir(), "no", "b.yaml")).Check(), "create its folder first")
	wantError(t, newStore(saved(t, "b.yaml", "bukets: {}")).Check(), `b.yaml:1: the file has the unknown key "bukets"`)
	wantError(t, newStore("b.json").Check(), "must end in .yaml")
}

func TestEightProcessesLoseNoCount(t *testing.T) {
	const processes, updates = 8, 10
	if childPath != "" {
		store := newStore(childPath)
		for n := range updates {
			_, err := step(t, store, 1+n)
			must(t, err)
		}
		return
	}
	path := filepath.Join(t.TempDir(), "b.csv")
	var children []*exec.Cmd
	for range processes {
		child := inChild(t, path)
		must(t, child.Start())
		children = append(children, child)
	}
	for _, child := range children {
		must(t, child.Wait())
	}
	got := onDisk(t, path)
	equal(t, got.Recording.Usage.Steps(), processes*updates)
	equal(t, len(got.Recording.Runs), processes)
	equal(t, len(got.File.Buckets), updates+1)
}

func TestKillAtAnyMomentLeavesUsableFiles(t *testing.T) {
	if childPath != "" {
		for store := newStore(childPath); ; fmt.Println("saved") {
			must(t, store.read())
			_, err := step(t, store, 1+len(store.buckets.Buckets))
			must(t, err)
		}
	}
	for _, format := range formats[:2] {
		path := filepath.Join(t.TempDir(), "b"+format)
		var confirmed int64
		for kills := range int64(12) {
			child := inChild(t, path)
			stdout, err := child.StdoutPipe()
			must(t, errors.Join(err, child.Start()))
			lines := bufio.NewScanner(stdout)
			for first := true; lines.Scan(); first = false {
				equal(t, lines.Text(), "saved")
				confirmed++
				if first {
					time.AfterFunc(time.Duration(kills)*370*time.Microsecond, func() { _ = child.Process.Kill() })
				}
			}
			wantError(t, child.Wait(), "killed")

			got := onDisk(t, path)
			if steps := got.Recording.Usage.Steps(); steps < confirmed || steps > confirmed+kills+1 {
				t.Fatalf("%d steps on disk after %d were saved", steps, confirmed)
			}
			equal(t, got.File.ForSafety, got.File.Buckets.Phase(bucketing.Prefill))
			equal(t, len(got.File.ForSafety), 1)
			equal(t, got.File.Warnings, nil)
		}
		_, err := step(t, newStore(path), 1)
		must(t, err)
		leftovers, err := filepath.Glob(filepath.Join(filepath.Dir(path), ".*[0-9]"))
		must(t, err)
		equal(t, leftovers, nil)
	}
}

// A limit on the size of files makes a write fail halfway, as a full disk does.
func TestFullDiskChangesNothing(t *testing.T) {
	if childPath != "" {
		signal.Ignore(syscall.SIGXFSZ)
		var before syscall.Rlimit
		must(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &before))
		must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1024, Max: before.Max}))
		_, err := newStore(childPath).Add(t.Context(), Traffic{Usage: manyShapes(1000), Used: bucketing.Set{decode(2, 2)}})
		must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &before))
		wantError(t, err, "write "+UsagePath(childPath)+": file too large")
		return
	}
	path := filepath.Join(t.TempDir(), "b.yaml")
	before, err := step(t, newStore(path), 1)
	must(t, err)
	if output, err := inChild(t, path).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	equal(t, onDisk(t, path), before)
	entries, err := os.ReadDir(filepath.Dir(path))
	must(t, err)
	equal(t, len(entries), 4) // the buckets, the usage, its origin and the lock
}

func TestStoreKeepsWhatAPersonWrote(t *testing.T) {
	for name, c := range map[string]struct{ before, after string }{
		"b.yaml": {
			before: "# for chat\r\nBuckets: # ours\r\n  decode:\r\n  # the widest\r\n  - [16, 128] # at noon\r\n" +
				"  prompt: [[4, 1280]] # rare\r\n# end\r\n",
			after: "buckets: # ours # rare\n  prefill:\n    - [1, 1004]\n    - [4, 1280]\n  decode:\n    - [1, 1]\n" +
				"    - [2, 1]\n    # the widest\n    - [16, 128] # at noon\n",
		},
		"b.txt": {
			before: "# for chat\n(16, 1, [128]) # at noon\n(4, 1280, 0)",
			after:  "# for chat\n(16, 1, [128]) # at noon\n(4, 1280, 0)\n(1, 1, 1)\n(1, 1004, 0)\n(2, 1, 1)\n",
		},
		"b.csv": {
			before: "# for chat\nphase;batch_size;seq_or_block\ndecode;16;128\nprefill;4;1280\n",
			after:  "# for chat\nphase,batch_size,seq_or_block\nprefill,1,1004\nprefill,4,1280\n",
		},
	} {
		path := saved(t, name, c.before)
		for n := range 2 {
			_, err := step(t, newStore(path), 1+n)
			must(t, err)
		}
		if text := textOf(t, path); !strings.Contains(text, c.after) || !strings.HasPrefix(text, "# for chat\n") {
			t.Errorf("%s became:\n%s", name, text)
		}
		equal(t, onDisk(t, path).File.ForSafety, bucketing.Set{prefill(1, 1004, 0)})
		wantError(t, Output{Path: path}.CheckFile(), "by hand")
	}
}

func TestStoreAddsUpTimesOfOneDevice(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	add := func(device string, steps int64) Recording {
		store := newStore(path)
		store.Origin.Device = device
		_, err := store.Add(t.Context(), Traffic{Usage: bucketing.Usage{decode(1, 1): steps}, Times: someTimes()})
		must(t, err)
		recording, err := ReadUsage(UsagePath(path))
		must(t, err)
		return recording
	}
	add("small", 1)
	twice := someTimes()
	twice.Add(someTimes())
	equal(t, add("small", 0).Times, twice)
	equal(t, add("large", 1).Times, nil)
	equal(t, add("small", 1).Times, nil)
}

func TestStoreKeepsTheCurrentOwnList(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.usage.csv")
	for _, c := range []struct {
		version         string
		cache, wantList int
	}{{"1", 100, 100}, {"1", 90, 100}, {"1", 110, 110}, {"2", 80, 80}} {
		store := &Store{UsagePath: path, RunID: NewRunID(), Origin: running}
		store.Origin.EngineVersion, store.Origin.Limits.KVBlocks = c.version, c.cache
		store.Origin.OwnList = bucketing.Set{decode(8, c.cache)}
		_, err := step(t, store, 1)
		recording, readErr := ReadUsage(path)
		must(t, errors.Join(err, readErr))
		equal(t, recording.OwnList, bucketing.Set{decode(8, c.wantList)})
		equal(t, recording.EngineVersion, c.version)
	}
}

func TestStoreCompletesByTheCriteriaOfTheFile(t *testing.T) {
	path := saved(t, "b.yaml", "max_slowdown: 3\nbuckets: {decode: [[1, 1]]}")
	want := bucketing.Criteria{Cost: bucketing.UnmeasuredCost(0), MaxSlowdown: 3}
	store := newStore(path)
	store.Criteria = bucketing.Criteria{Cost: want.Cost, MaxSlowdown: 1.5}
	store.CompleteFor = func(set bucketing.Set, criteria bucketing.Criteria) (bucketing.Set, error) {
		equal(t, criteria, want)
		return set, nil
	}
	_, err := step(t, store, 2)
	must(t, err)
	equal(t, onDisk(t, path).File.Criteria, want)
}

func TestContiguousBucketsFollowTheCache(t *testing.T) {
	file := File{Origin: running, Buckets: bucketing.Set{prefill(1, 128, 100), decode(8, 64), decode(8, 100)}}
	for contiguous, want := range map[bool]int{true: 104, false: 100} {
		got, err := Env{}.Buckets(file, bucketing.Limits{KVBlocks: 104, ContiguousPA: contiguous})
		must(t, err)
		equal(t, got, bucketing.Set{prefill(1, 128, 100), decode(8, 64), decode(8, want)})
	}
}

func TestRealTrafficReplacesAPreviewAndNoOtherSimulation(t *testing.T) {
	simulated := bucketing.Usage{decode(7, 7): 1000}
	elsewhere := Origin{Engine: "other"}
	for name, test := range map[string]struct {
		old  Recording
		want bucketing.Usage
	}{
		"preview":       {NewPreview(running, simulated), bucketing.Usage{decode(1, 1): 2}},
		"other preview": {NewPreview(elsewhere, simulated), bucketing.Usage{decode(1, 1): 2}},
		"simulation":    {NewSimulation(running, simulated), bucketing.Usage{decode(1, 1): 2, decode(7, 7): 1000}},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "b.yaml")
			must(t, WriteUsage(UsagePath(path), test.old))
			for range 2 {
				_, err := step(t, newStore(path), 1)
				must(t, err)
			}
			equal(t, onDisk(t, path).Recording.Usage, test.want)
		})
	}
}

func TestResetEmptiesOnlyWhatCannotBeAddedTo(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	reset := func(store *Store, want ...string) {
		t.Helper()
		emptied, err := store.Reset(t.Context())
		must(t, errors.Join(err, store.Check()))
		equal(t, emptied, want)
	}
	_, err := step(t, newStore(path), 1)
	must(t, err)
	reset(newStore(path))

	must(t, os.WriteFile(path, []byte("my notes"), 0o600))
	reset(newStore(path), path)

	saved, err := step(t, newStore(path), 1)
	must(t, err)
	equal(t, saved.Recording.Usage.Steps(), 2)

	larger := newStore(path)
	larger.Origin.Limits.MaxNumSeqs++
	reset(larger, path, UsagePath(path))
}
