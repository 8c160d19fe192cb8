package calibrate

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	limits  = bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 1024, BlockSize: 128, KVBlocks: 64}
)

// echo is a backend whose graphs answer with their bucket.
var echo = device.CompileFunc[int, bucketing.Shape](func(_ context.Context, bucket bucketing.Shape) (device.RunFunc[int, bucketing.Shape], error) {
	return func(context.Context, int) (bucketing.Shape, error) { return bucket, nil }, nil
})

type testRuntime = Runtime[int, bucketing.Shape]

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func envOf(t testing.TB, environ ...string) configfiles.Env {
	t.Helper()
	env, err := configfiles.ParseEnv(environ)
	if err != nil {
		t.Fatal(err)
	}
	return env
}

func configFor(t testing.TB, environ ...string) Config {
	return must(NewConfig(envOf(t, environ...), limits))
}

func calibrating(t testing.TB, path string, more ...string) Config {
	return configFor(t, append(more, "VLLM_HPU_CALIBRATE_BUCKETS=True", "VLLM_HPU_BUCKET_CFG="+path)...)
}

func loading(t testing.TB, path string, more ...string) Config {
	return configFor(t, append(more, "VLLM_HPU_BUCKET_CFG="+path)...)
}

func logged(config Config) (Config, *bytes.Buffer) {
	var log bytes.Buffer
	config.Log = zerolog.New(zerolog.SyncWriter(&log)).Level(zerolog.InfoLevel)
	return config, &log
}

func start(t testing.TB, config Config) *testRuntime {
	t.Helper()
	r, err := Start(t.Context(), config, echo)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = r.Close() }) // the tests that care have closed it
	return r
}

func run(t testing.TB, r *testRuntime, shape bucketing.Shape) bucketing.Shape {
	bucket, err := r.Run(t.Context(), shape, 0)
	if err != nil {
		t.Fatal(err)
	}
	return bucket
}

// serve runs shapes from start to close, and returns their buckets.
func serve(t *testing.T, config Config, shapes ...bucketing.Shape) bucketing.Set {
	t.Helper()
	r := start(t, config)
	var buckets []bucketing.Shape
	for _, shape := range shapes {
		buckets = append(buckets, run(t, r, shape))
	}
	if err := r.Close(); err != nil {
		t.Fatal(err)
	}
	return bucketing.NewSet(buckets...)
}

func tempPath(t testing.TB, name string) string { return filepath.Join(t.TempDir(), name) }

func write(t *testing.T, name, text string) string {
	t.Helper()
	path := tempPath(t, name)
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func usageBeside(path string) bucketing.Usage {
	return must(configfiles.ReadUsage(configfiles.UsagePath(path))).Usage
}

func listing(dir string) (names []string) {
	for _, entry := range must(os.ReadDir(dir)) {
		names = append(names, entry.Name())
	}
	return names
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q is missing from:\n%s", part, got)
		}
	}
}

func TestCalibrateThenWarmOnlyThose(t *testing.T) {
	for _, name := range []string{"b.yaml", "b.CSV", "b.txt"} {
		path := tempPath(t, name)
		config, log := logged(calibrating(t, path))
		ran := serve(t, config, prefill(1, 100, 0), decode(3, 5), decode(3, 5))
		wantText(t, log.String(), "warmup is off", "a plan would warm")
		if got := usageBeside(path); !maps.Equal(got, bucketing.Usage{prefill(1, 100, 0): 1, decode(3, 5): 2}) {
			t.Errorf("%s: usage %v", name, got)
		}
		file := must(configfiles.ReadFile(path))
		if got := file.Buckets.Without(file.ForSafety); !slices.Equal(got, ran) || !bucketing.Check(config.Rules, config.cost(), file.Buckets).Covered {
			t.Errorf("%s: holds %v and for safety %v, but %v ran", name, got, file.ForSafety, ran)
		}

		before := listing(filepath.Dir(path))
		r := start(t, loading(t, path))
		for _, region := range config.Rules.Admissible() {
			run(t, r, region.Largest())
		}
		if s := r.Status(); !slices.Equal(s.Buckets, file.Buckets) || s.Graphs != len(file.Buckets) || s.RuntimeCompiles != 0 || r.Choice().PlannedPaddingPct == nil {
			t.Errorf("%s: status %+v, want the file's %v", name, s, file.Buckets)
		}
		if err := r.Close(); err != nil || !slices.Equal(listing(filepath.Dir(path)), before) {
			t.Errorf("%s: loading wrote beside the file (%v)", name, err)
		}
	}
}

func TestRecordingOnlyAddsAndSafetyDoesNotPileUp(t *testing.T) {
	shapes := []bucketing.Shape{decode(1, 1), prefill(1, 300, 2), decode(8, 60), decode(1, 1)}
	once, stepwise := tempPath(t, "b.yaml"), tempPath(t, "b.yaml")
	serve(t, calibrating(t, once), shapes...)
	for _, shape := range shapes {
		serve(t, calibrating(t, stepwise), shape)
	}
	if a, b := must(os.ReadFile(once)), must(os.ReadFile(stepwise)); !bytes.Equal(a, b) || !maps.Equal(usageBeside(once), usageBeside(stepwise)) {
		t.Errorf("one run saved\n%s\nand four saved\n%s", a, b)
	}
}

func TestWarmupIsNotTraffic(t *testing.T) {
	path := tempPath(t, "b.yaml")
	config, log := logged(calibrating(t, path, "VLLM_SKIP_WARMUP=false"))
	serve(t, config)
	wantText(t, log.String(), "warmup finished", "there was no traffic")
	if names := listing(filepath.Dir(path)); names != nil {
		t.Errorf("wrote %v", names)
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
	if err := configfiles.WriteFile(path, configfiles.File{Buckets: bucketing.Set{decode(8, 64)}, Planned: true}); err != nil {
		t.Fatal(err)
	}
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
	if recording, saved := r.Recording(); !saved || recording.Usage.Steps() != 1 || r.Status().RuntimeCompiles != 0 {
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

func TestRefusesAtTheStart(t *testing.T) {
	path := tempPath(t, "b.yaml")
	first := calibrating(t, path)
	first.Model = "small"
	serve(t, first, decode(1, 1))
	otherModel, strict := first, loading(t, tempPath(t, "absent.yaml"))
	otherModel.Model, strict.Strict = "large", true

	for name, test := range map[string]struct {
		config Config
		parts  []string
	}{
		"another model":   {otherModel, []string{"small", "large"}},
		"other limits":    {must(NewConfig(first.Env, bucketing.Limits{MaxNumSeqs: 16}.Or(limits))), []string{"max_num_seqs 8", "max_num_seqs 16"}},
		"no folder":       {calibrating(t, tempPath(t, "absent/b.yaml")), []string{"absent/b."}},
		"a missing file":  {strict, []string{"strict", "absent.yaml"}},
		"a malformed one": {loading(t, write(t, "bad.yaml", "buckets:\n  decode:\n  - [1.9, 8]\n")), []string{"bad.yaml:3", "1.9"}},
		"no rules":        {Config{}, []string{"Config.Rules"}},
	} {
		if _, err := New(test.config, echo); err == nil {
			t.Errorf("%s passed", name)
		} else {
			wantText(t, err.Error(), test.parts...)
		}
	}
	serve(t, must(NewConfig(first.Env, bucketing.Limits{KVBlocks: 60}.Or(limits))), decode(1, 1))
}

func TestAMissingFileStartsOnTheDefaults(t *testing.T) {
	config, log := logged(loading(t, tempPath(t, "absent.yaml"), "VLLM_DECODE_BS_BUCKET_MAX=4"))
	if r := start(t, config); !slices.Equal(r.Status().Buckets, config.Rules.Default()) || r.Choice().FromFile {
		t.Errorf("chose %+v", r.Choice())
	}
	wantText(t, log.String(), `"level":"error"`, "absent.yaml", "VLLM_DECODE_BS_BUCKET_MAX has no effect")
}

func TestLoadingSkipsAndAdds(t *testing.T) {
	path := write(t, "b.yaml", "buckets:\n  prefill: [[1, 128], [1, 4096]]\n  decode: [[8, 64], [16, 64], [2, 4]]\n")
	config, log := logged(loading(t, path, "BUCKETWARM_COVER=false"))
	r := start(t, config)
	if got, want := r.Status().Buckets, (bucketing.Set{prefill(1, 128, 0), decode(2, 4), decode(8, 64)}); !slices.Equal(got, want) {
		t.Errorf("warmed %v, want %v", got, want)
	}
	run(t, r, prefill(1, 200, 0))
	wantText(t, log.String(), "(prefill, 1, 4096) is dropped", "(decode, 16, 64) is dropped", "Configuration: (prefill, 1, 256) was not warmed-up!")

	config, log = logged(loading(t, path))
	buckets := start(t, config).Status().Buckets
	if !bucketing.Check(config.Rules, config.cost(), buckets).Safe(bucketing.DefaultMaxSlowdown) {
		t.Errorf("%v is not safe", buckets)
	}
	for _, added := range buckets.Without(must(configfiles.ReadFile(path)).Buckets) {
		wantText(t, log.String(), "added "+added.String())
	}
}

func TestAFileWithoutHolesIsWarmedExactly(t *testing.T) {
	config, log := logged(loading(t, write(t, "b.yaml", "buckets:\n  prefill: [[1, 512], [1, 512, 8]]\n  decode: [[8, 64]]\n")))
	if got := start(t, config).Status().Buckets; len(got) != 3 {
		t.Errorf("warmed %v", got)
	}
	wantText(t, log.String(), "times slower")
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

// roomy is a backend that has a budget, and loses a little memory each time that it is asked.
type roomy struct {
	device.Backend[int, bucketing.Shape]
	used int64
}

func (r *roomy) Memory() device.Memory {
	r.used++
	return device.Memory{TotalBytes: 1 << 30, FreeBytes: 1<<30 - r.used}
}

func TestAnEnvWrittenByHandHasTheDefaultBudget(t *testing.T) {
	config := must(NewConfig(configfiles.Env{}, limits))
	r := must(Start(t.Context(), config, &roomy{Backend: echo}))
	if s := r.Status(); len(s.GivenUp) > 0 || r.Close() != nil {
		t.Errorf("gave up %d of %d buckets", len(s.GivenUp), s.Total)
	}
	if got := *config.Budget.PromptRatio; got != 0.3 {
		t.Errorf("the prompt ratio is %v", got)
	}
	if got := configFor(t, "VLLM_GRAPH_RESERVED_MEM=0", "VLLM_GRAPH_PROMPT_RATIO=0").Budget; *got.ReservedMem != 0 || *got.PromptRatio != 0 {
		t.Errorf("shares that were set to 0 became %v and %v", *got.ReservedMem, *got.PromptRatio)
	}
}
