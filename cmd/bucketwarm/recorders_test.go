package main

import (
	"bytes"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

func TestPlanAndMergeLoseNothingBesideFourRecorders(t *testing.T) {
	const recorders, rounds, mergedSteps = 4, 8, 100
	path := filepath.Join(t.TempDir(), "buckets.yaml")
	usagePath := configfiles.UsagePath(path)
	origin := configfiles.Origin{Engine: "builtin", Limits: bucketing.Limits{
		MaxNumSeqs: 4, MaxNumBatchedTokens: 128, MaxModelLen: 128, BlockSize: 16, KVBlocks: 32,
	}}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	run := func(args ...string) {
		t.Helper()
		var output bytes.Buffer
		if code := execute(t.Context(), args, &output, &output); code != 0 {
			t.Fatalf("%v: exit %d: %s", args, code, &output)
		}
	}

	// Each save names another bucket, so a recorder rewrites any file that is not a plan.
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	saves := make([]int64, recorders)
	saved := make(chan struct{})
	for i := range recorders {
		store := &configfiles.Store{BucketPath: path, Origin: origin, RunID: fmt.Sprint("replica-", i)}
		group.Go(func() error {
			for ctx.Err() == nil {
				shape := bucketing.DecodeShape(1+i, 4+int(saves[i]%28))
				traffic := configfiles.Traffic{Usage: bucketing.Usage{shape: 1}, Used: bucketing.Set{shape}}
				if _, err := store.Add(t.Context(), traffic); err != nil {
					return err
				}
				saves[i]++
				select {
				case saved <- struct{}{}:
				case <-time.After(time.Millisecond): // The others need a turn at the lock.
				}
			}
			return nil
		})
	}
	awaitSaves := func() {
		for range 2 * recorders {
			select {
			case <-saved:
			case <-ctx.Done():
				t.Fatal(group.Wait())
			}
		}
	}

	for round := range rounds {
		calibration := configfiles.File{Origin: origin, Buckets: bucketing.Set{bucketing.DecodeShape(1, 1)}}
		check(configfiles.WriteFile(path, calibration))
		awaitSaves()
		run("plan", path, "-o", path)
		planned, err := configfiles.ReadFile(path)
		check(err)

		other := filepath.Join(t.TempDir(), "other.usage.csv")
		usage := bucketing.Usage{bucketing.PrefillShape(1, 50, 0): mergedSteps}
		check(configfiles.WriteUsage(other, configfiles.NewRecording(origin, fmt.Sprint("other-", round), usage)))
		run("merge", usagePath, other, "-o", usagePath)

		awaitSaves()
		later, err := configfiles.ReadFile(path)
		check(err)
		if !later.Planned || !slices.Equal(later.Buckets, planned.Buckets) {
			t.Fatalf("round %d: the plan %v became %v", round, planned.Buckets, later.Buckets)
		}
	}

	stop()
	check(group.Wait())
	want := int64(rounds * mergedSteps)
	for _, count := range saves {
		want += count
	}
	recording, err := configfiles.ReadUsage(usagePath)
	check(err)
	if got := recording.Usage.Steps(); got != want || len(recording.Runs) != recorders+rounds {
		t.Errorf("the table has %d of %d steps, in the runs %v", got, want, recording.Runs)
	}
}
