package configfiles

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// wantRefusal checks that write leaves the file at path alone, and replaces it with Force.
func wantRefusal(t *testing.T, path, reason string, write func(Output) error) {
	t.Helper()
	before := textOf(t, path)
	err := write(Output{Path: path})
	wantError(t, err, reason)
	wantError(t, err, "--force")
	equal(t, errors.Is(err, ErrRefused), true)
	equal(t, textOf(t, path), before)

	must(t, write(Output{Path: path, Force: true}))
	equal(t, textOf(t, path) != before, true)
}

func writers(t *testing.T) (buckets, simulation, cost func(Output) error) {
	buckets = func(o Output) error { return o.WriteFile(t.Context(), File{Buckets: bucketing.Set{decode(7, 7)}}) }
	simulation = func(o Output) error {
		return o.WriteUsage(t.Context(), NewSimulation(running, bucketing.Usage{decode(3, 20): 99}))
	}
	cost = func(o Output) error { return o.WriteCost(t.Context(), bucketing.ReferenceCost(128)) }
	return buckets, simulation, cost
}

func TestWhatEitherVersionWroteIsReplacedUntilItIsEdited(t *testing.T) {
	buckets, _, cost := writers(t)
	for _, version := range []string{"v1", "v2"} {
		for name, write := range map[string]func(Output) error{
			"buckets.yaml": buckets, "buckets.csv": buckets, "buckets.txt": buckets, "cost.yaml": cost,
		} {
			path := filepath.Join(fixtures(t, version), name)
			text := textOf(t, path)
			overwrite(t, path, strings.ReplaceAll(text, "\n", "\r\n"))
			must(t, write(Output{Path: path}))
			must(t, write(Output{Path: path}))

			path = filepath.Join(fixtures(t, version), name)
			overwrite(t, path, "# mine\n"+text)
			wantRefusal(t, path, "edited by hand", write)
		}
	}
}

func TestAChangedNumberIsAnEdit(t *testing.T) {
	buckets, _, _ := writers(t)
	for _, name := range []string{"buckets.yaml", "buckets.csv", "buckets.txt", "buckets.txt.origin"} {
		path := filepath.Join(fixtures(t, "v2"), name)
		overwrite(t, path, strings.Replace(textOf(t, path), "512", "640", 1))
		wantRefusal(t, strings.TrimSuffix(path, ".origin"), "edited by hand", buckets)
	}
}

func TestAPlainListWithoutAnOriginMayOnlyGrow(t *testing.T) {
	buckets, _, _ := writers(t)
	must(t, buckets(Output{Path: saved(t, "a.txt", "(7, 1, 7)\n")}))
	wantRefusal(t, saved(t, "a.txt", "(8, 1, 7)\n"), "by hand", buckets)
}

func TestAFileOfAnotherKindStays(t *testing.T) {
	buckets, simulation, cost := writers(t)
	fixture := func(name string) string { return filepath.Join(fixtures(t, "v2"), name) }
	wantRefusal(t, fixture("cost.yaml"), "is not a bucket file", buckets)
	wantRefusal(t, saved(t, "day.csv", usageHeader+"decode,1,1,1,1"), "holds usage", buckets)
	wantRefusal(t, saved(t, "notes.txt", "buy milk"), "is not a bucket file", buckets)
	wantRefusal(t, fixture("buckets.csv"), "is not a usage table", simulation)
	wantRefusal(t, saved(t, "trace.csv", "arrived_at,num_prefill_tokens\n"), "is not a usage table", simulation)
	wantRefusal(t, fixture("buckets.yaml"), "is not a cost file", cost)
	wantRefusal(t, fixture("buckets.usage.csv"), "holds usage", cost)
}

func TestUsageIsReplacedOnlyIfNoRecordedStepIsLost(t *testing.T) {
	run := func(id string, steps int64) Recording {
		return NewRecording(running, id, bucketing.Usage{decode(1, 1): steps})
	}
	plain := func(steps int64) Recording { return Recording{Usage: bucketing.Usage{decode(1, 1): steps}} }
	simulated := func(steps int64) Recording { return NewSimulation(running, plain(steps).Usage) }
	mixed := simulated(5)
	mixed.Usage[decode(2, 2)] = 1
	for name, c := range map[string]struct {
		old, next Recording
		allowed   bool
	}{
		"a simulation by another":        {simulated(9), simulated(5), true},
		"a simulation by real traffic":   {simulated(9), run("a", 5), true},
		"a run by its later snapshot":    {run("a", 5), run("a", 9), true},
		"a log by the same log":          {run("import-1", 9), run("import-1", 5), true},
		"a plain sum by a larger one":    {plain(5), plain(9), true},
		"a run by a simulation":          {run("a", 5), simulated(9), false},
		"a plain table by a simulation":  {plain(5), simulated(5), false},
		"a partly simulated table":       {mixed, simulated(9), false},
		"a run by another":               {run("a", 5), run("b", 9), false},
		"a run by its earlier snapshot":  {run("a", 9), run("a", 5), false},
		"a log by another":               {run("import-1", 5), run("import-2", 9), false},
		"a plain table by a smaller one": {plain(9), plain(5), false},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "day.usage.csv")
			must(t, WriteUsage(path, c.old))
			err := WriteUsage(path, c.next)
			equal(t, errors.Is(err, ErrRefused), !c.allowed)
			want := c.old
			if c.allowed {
				want = c.next
			}
			got, err := ReadUsage(path)
			must(t, err)
			equal(t, got, want)
		})
	}
}

func TestARecordingCopiedOverASimulationStays(t *testing.T) {
	_, simulation, _ := writers(t)
	path := filepath.Join(t.TempDir(), "day.usage.csv")
	must(t, simulation(Output{Path: path}))
	overwrite(t, path, usageHeader+"decode,1,1,1,1\n")
	wantRefusal(t, path, "may hold recorded traffic", simulation)
}

func TestAnOutputLeavesNothingElseBehind(t *testing.T) {
	buckets, _, _ := writers(t)
	leftover := saved(t, ".b.yaml1234567890123456789", "half a file")
	dir := filepath.Dir(leftover)
	overwrite(t, filepath.Join(dir, ".b.yaml20260101"), "a person's copy")
	must(t, buckets(Output{Path: filepath.Join(dir, "b.yaml")}))
	entries, err := os.ReadDir(dir)
	must(t, err)
	equal(t, len(entries), 2)
	equal(t, entries[0].Name(), ".b.yaml20260101")
}
