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
	return &Store{BucketPath: path, Origin: running, RunID: NewRunID(), Complete: func(set bucketing.Set) (bucketing.Set, error) {
		return set.Union(bucketing.Set{prefill(1, 1000+len(set), 0)}), nil
	}}
}

// step saves one step that ran in the bucket (decode, n, 1).
func step(t testing.TB, store *Store, n int) (Saved, error) {
	return store.Update(t.Context(), bucketing.Usage{decode(n, 1): 1}, bucketing.Set{decode(n, 1)})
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
			File: File{Origin: second.Origin, Buckets: bucketing.Set{cover, decode(1, 1), decode(2, 1), decode(3, 1)}, ForSafety: bucketing.Set{cover}},
			Recording: Recording{Origin: running, Runs: map[string]int64{first.RunID: 2, second.RunID: 2},
				Usage: bucketing.Usage{decode(1, 1): 2, decode(2, 1): 1, decode(3, 1): 1}},
		})

		// Once a bucket that was added for safety has run, it stays.
		got, err := first.Update(t.Context(), bucketing.Usage{cover: 1}, bucketing.Set{cover})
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
		_, err := stores[rng.IntN(5)/4].Update(t.Context(), usage, nil)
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
	_, err := store.Update(t.Context(), nil, nil)
	entries, readErr := os.ReadDir(dir)
	must(t, errors.Join(err, readErr, store.Check()))
	equal(t, len(entries), 0)
}

func TestStoreSavesTrafficThatItCannotMakeSafe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	store := newStore(path)
	store.Complete = func(bucketing.Set) (bucketing.Set, error) { return nil, io.EOF }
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
	equal(t, []int{int(got.Recording.Usage.Steps()), len(got.Recording.Runs), len(got.File.Buckets)}, []int{processes * updates, processes, updates + 1})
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
				if confirmed++; first {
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
		}
	}
}

// A limit on the size of files makes a write fail halfway, as a full disk does.
func TestFullDiskChangesNothing(t *testing.T) {
	if childPath != "" {
		signal.Ignore(syscall.SIGXFSZ)
		var before syscall.Rlimit
		must(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &before))
		must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1024, Max: before.Max}))
		_, err := newStore(childPath).Update(t.Context(), manyShapes(1000), bucketing.Set{decode(2, 2)})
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
