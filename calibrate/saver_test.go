package calibrate

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

func TestRecordingOnlyAddsAndSafetyDoesNotPileUp(t *testing.T) {
	shapes := []bucketing.Shape{decode(1, 1), prefill(1, 300, 2), decode(8, 60), decode(1, 1)}
	once, stepwise := tempPath(t, "b.yaml"), tempPath(t, "b.yaml")
	serve(t, calibrating(t, once), shapes...)
	for _, shape := range shapes {
		serve(t, calibrating(t, stepwise), shape)
	}
	a, b := must(os.ReadFile(once)), must(os.ReadFile(stepwise))
	if !bytes.Equal(a, b) || !maps.Equal(usageBeside(once), usageBeside(stepwise)) {
		t.Errorf("one run saved\n%s\nand four saved\n%s", a, b)
	}
}

func TestSavesEverySecondAndOnlyWhenChanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t, "b.yaml")
		r := start(t, calibrating(t, path, "BUCKETWARM_COVER=false"))
		bucket := run(t, r, decode(2, 2))
		time.Sleep(saveInterval)
		synctest.Wait()
		if got := must(configfiles.ReadFile(path)).Buckets; !slices.Equal(got, bucketing.Set{bucket}) {
			t.Errorf("saved %v", got)
		}
		saved := must(os.Stat(configfiles.UsagePath(path)))
		time.Sleep(saveInterval)
		synctest.Wait()
		if !os.SameFile(saved, must(os.Stat(configfiles.UsagePath(path)))) {
			t.Error("saved again with nothing new")
		}
	})
}

func TestAPlanKeepsItsBuckets(t *testing.T) {
	path := tempPath(t, "b.yaml")
	must(0, configfiles.WriteFile(path, configfiles.File{Buckets: bucketing.Set{decode(8, 64)}, Planned: true}))
	before := must(os.ReadFile(path))
	serve(t, calibrating(t, path), decode(1, 1))
	if !bytes.Equal(before, must(os.ReadFile(path))) || usageBeside(path).Steps() != 1 {
		t.Errorf("the plan changed, or its usage is %v", usageBeside(path))
	}
}

func TestRecordInProduction(t *testing.T) {
	path := tempPath(t, "b.yaml")
	usage := configfiles.UsagePath(path)
	r := start(t, configFor(t, "BUCKETWARM_RECORD="+usage))
	run(t, r, decode(1, 1))
	recording, saved := r.Recording()
	if !saved || recording.Usage.Steps() != 1 || r.Status().RuntimeCompiles != 0 {
		t.Errorf("recorded %+v (%t) with status %+v", recording, saved, r.Status())
	}
	if err := r.Close(); err != nil {
		t.Fatal(err)
	}
	serve(t, calibrating(t, path, "BUCKETWARM_RECORD="+usage), decode(1, 1)) // one table under two names
	if got := usageBeside(path).Steps(); got != 2 {
		t.Errorf("%d steps, want 2", got)
	}
}

func TestASaverWorksBeforeTheRulesAreKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t, "b.yaml")
		config := calibrating(t, path, "BUCKETWARM_COVER=false")
		saver := must(NewSaver(config.Env, configfiles.Origin{Engine: "builtin"}, config.Log))
		saver.Add(decode(1, 1), 5)
		time.Sleep(saveInterval)
		synctest.Wait()
		if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) || usageBeside(path).Steps() != 5 {
			t.Errorf("without rules: %v, usage %v", err, usageBeside(path))
		}
		saver.Record(decode(2, 2))
		if err := errors.Join(saver.Use(config.Rules, config.Rules.Default()), saver.Close()); err != nil {
			t.Fatal(err)
		}
		if file := must(configfiles.ReadFile(path)); len(file.Buckets) != 2 || file.Limits != config.Rules.Limits() {
			t.Errorf("saved %+v", file)
		}
	})
}

func TestCloseSavesEveryStepThatSucceeded(t *testing.T) {
	for range 10 {
		path := tempPath(t, "live.usage.csv")
		r := start(t, configFor(t, "BUCKETWARM_RECORD="+path, "VLLM_SKIP_WARMUP=true"))
		var (
			succeeded        atomic.Int64
			begun, finishing sync.WaitGroup
		)
		for range 8 {
			begun.Add(1)
			finishing.Go(func() {
				for n := 0; ; n++ {
					_, err := r.Run(t.Context(), decode(1, 1), 0)
					if n == 0 {
						begun.Done()
					}
					if err != nil {
						return
					}
					succeeded.Add(1)
				}
			})
		}
		begun.Wait()
		err := r.Close()
		finishing.Wait()
		if saved := must(configfiles.ReadUsage(path)).Usage.Steps(); err != nil || saved != succeeded.Load() {
			t.Fatalf("saved %d of %d steps (%v)", saved, succeeded.Load(), err)
		}
	}
}

// tablesBeside returns the steps in each table that was started beside live.usage.csv.
func tablesBeside(path string) []int64 {
	var steps []int64
	for _, table := range must(filepath.Glob(filepath.Join(filepath.Dir(path), "live.*.usage.csv"))) {
		steps = append(steps, must(configfiles.ReadUsage(table)).Usage.Steps())
	}
	return steps
}

func TestAChangedLimitRecordsBesideTheOldTable(t *testing.T) {
	path := tempPath(t, "live.usage.csv")
	env := envOf(t, "BUCKETWARM_RECORD="+path)
	serve(t, must(NewConfig(env, limits)), decode(1, 1))
	before := must(os.ReadFile(path))

	for _, kvBlocks := range []int{64, 70} {
		config, log := logged(must(NewConfig(env, bucketing.Limits{MaxNumSeqs: 16, KVBlocks: kvBlocks}.Or(limits))))
		config.Strict = true
		serve(t, config, decode(2, 2))
		wantText(t, log.String(), "max_num_seqs 16", "live.usage.csv stays as it is")
	}
	if got := tablesBeside(path); !slices.Equal(got, []int64{2}) || !bytes.Equal(before, must(os.ReadFile(path))) {
		t.Errorf("want the old table whole and both restarts in one beside it, got %v", got)
	}

	serve(t, must(NewConfig(env, limits)), decode(1, 1))
	if got := must(configfiles.ReadUsage(path)).Usage.Steps(); got != 2 {
		t.Errorf("back on the old limits, the old table has %d steps", got)
	}
}

func TestLimitsThatAreLearntLateRecordBesideTheOldTable(t *testing.T) {
	path := tempPath(t, "live.usage.csv")
	env := envOf(t, "BUCKETWARM_RECORD="+path)
	serve(t, must(NewConfig(env, limits)), decode(1, 1))

	rules := must(NewConfig(env, bucketing.Limits{MaxNumSeqs: 16}.Or(limits))).Rules
	saver := must(NewSaver(env, configfiles.Origin{Engine: rules.Engine()}, zerolog.Nop()))
	must(0, saver.Use(rules, rules.Default()))
	saver.Add(decode(2, 2), 5)
	must(0, saver.Close())
	if got := tablesBeside(path); !slices.Equal(got, []int64{5}) {
		t.Errorf("the tables beside it have %v steps", got)
	}
}

func TestADamagedTableIsLeftAlone(t *testing.T) {
	const damaged = "phase,batch_size,query_len,blocks,count\ndecode,1,1,one,1\n"
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t, "live.usage.csv")
		config := configFor(t, "BUCKETWARM_RECORD="+path)
		r := start(t, config)
		run(t, r, decode(1, 1))
		time.Sleep(saveInterval)
		synctest.Wait()

		must(0, os.WriteFile(path, []byte(damaged), 0o644))
		run(t, r, decode(1, 1))
		must(0, r.Close())
		serve(t, config, decode(1, 1))
		if got := tablesBeside(path); !slices.Equal(got, []int64{2}) || string(must(os.ReadFile(path))) != damaged {
			t.Errorf("want the steps after the damage in one table beside it, got %v", got)
		}
	})
}

func TestAMissingFolderDoesNotStopAServer(t *testing.T) {
	path := tempPath(t, "later/live.usage.csv")
	config, log := logged(configFor(t, "BUCKETWARM_RECORD="+path))
	r := start(t, config)
	run(t, r, decode(1, 1))
	must(0, os.Mkdir(filepath.Dir(path), 0o755))
	must(0, r.Close())
	wantText(t, log.String(), "cannot be saved yet")
	if got := must(configfiles.ReadUsage(path)).Usage.Steps(); got != 1 {
		t.Errorf("saved %d steps once the folder was there", got)
	}
}

func TestTheFilesCarryWhatTheEngineReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t, "b.yaml")
		config := calibrating(t, path)
		ownList := config.Rules.Default()
		bucket := ownList[0]
		saver := must(NewSaver(config.Env, configfiles.Origin{Model: "tiny"}, config.Log))
		saver.Learn(configfiles.Origin{OwnList: ownList, EngineVersion: "1.2", Device: "abacus"})
		must(0, saver.Use(config.Rules, ownList))
		saver.AddWarmup(bucket, 2*time.Second, 1000)
		saver.Add(bucket, 2)
		saver.AddStep([]bucketing.Shape{bucket}, time.Millisecond)
		time.Sleep(saveInterval)
		synctest.Wait()
		saver.AddStep([]bucketing.Shape{bucket}, time.Millisecond) // its count has been saved already
		must(0, saver.Close())

		want := config.origin()
		want.Model, want.OwnList, want.EngineVersion, want.Device = "tiny", ownList, "1.2", "abacus"
		if file := must(configfiles.ReadFile(path)); !file.Equal(want) {
			t.Errorf("the bucket file is for %+v", file.Origin)
		}
		live, _ := saver.Recording()
		for _, recording := range []configfiles.Recording{live, must(configfiles.ReadUsage(configfiles.UsagePath(path)))} {
			timing := recording.Times[bucket]
			if !recording.Equal(want) || timing.Steps.Count() != 2 || timing.WarmupSeconds != 2 || timing.GraphBytes != 1000 {
				t.Errorf("recorded %+v for %+v", timing, recording.Origin)
			}
		}
	})
}

func TestAddStepLosesNoTimeAndAllocatesNothing(t *testing.T) {
	saver := must(NewSaver(configfiles.Env{}, configfiles.Origin{}, zerolog.Nop()))
	buckets := []bucketing.Shape{decode(1, 1)}
	saver.AddWarmup(buckets[0], 0, 0)
	var all sync.WaitGroup
	for range 4 {
		all.Go(func() {
			for range mostQueued {
				saver.AddStep(buckets, time.Millisecond)
			}
		})
		all.Go(func() { saver.Recording() })
	}
	all.Wait()
	must(0, saver.Close())
	if recording, _ := saver.Recording(); recording.Times[buckets[0]].Steps.Count() != 4*mostQueued {
		t.Errorf("kept %v of %d steps", recording.Times, 4*mostQueued)
	}
	if n := testing.AllocsPerRun(2*mostQueued, func() { saver.AddStep(buckets, time.Millisecond) }); n != 0 {
		t.Errorf("%v allocations a step", n)
	}
}
