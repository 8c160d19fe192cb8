package calibrate

import (
	"bytes"
	"context"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	limits  = bucketing.Limits{
		MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 1024, BlockSize: 128, KVBlocks: 64,
	}
)

// echo is a backend whose graphs answer with their bucket.
var echo = device.CompileFunc[int, bucketing.Shape](func(_ context.Context, bucket bucketing.Shape) (testGraph, error) {
	return func(context.Context, int) (bucketing.Shape, error) { return bucket, nil }, nil
})

type (
	testRuntime = Runtime[int, bucketing.Shape]
	testGraph   = device.RunFunc[int, bucketing.Shape]
)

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
		if got := file.Buckets.Without(file.ForSafety); !slices.Equal(got, ran) {
			t.Errorf("%s: holds %v and for safety %v, but %v ran", name, got, file.ForSafety, ran)
		}
		if got := bucketing.Assess(config.Rules, file.Buckets, nil, file.Criteria); !got.Safe {
			t.Errorf("%s: %v", name, got.Failures)
		}
		if !slices.Equal(file.OwnList, config.Rules.Default()) {
			t.Errorf("%s: carries the own list %v", name, file.OwnList)
		}

		before := listing(filepath.Dir(path))
		r := start(t, loading(t, path))
		for _, region := range config.Rules.Admissible() {
			run(t, r, region.Largest())
		}
		s := r.Status()
		if !slices.Equal(s.Buckets, file.Buckets) || s.Graphs != len(file.Buckets) || s.RuntimeCompiles != 0 {
			t.Errorf("%s: status %+v, want the file's %v", name, s, file.Buckets)
		}
		if r.Choice().PlannedPaddingPct == nil {
			t.Errorf("%s: the planned padding is unknown", name)
		}
		if err := r.Close(); err != nil || !slices.Equal(listing(filepath.Dir(path)), before) {
			t.Errorf("%s: loading wrote beside the file (%v)", name, err)
		}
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

func TestRefusesAtTheStart(t *testing.T) {
	path := tempPath(t, "b.yaml")
	first := calibrating(t, path)
	first.Model = "small"
	serve(t, first, decode(1, 1))
	otherModel := first
	otherModel.Model = "large"
	otherLimits := must(NewConfig(first.Env, bucketing.Limits{MaxNumSeqs: 16}.Or(limits)))
	strict := loading(t, tempPath(t, "absent.yaml"))
	strict.Strict = true
	malformed := loading(t, write(t, "bad.yaml", "buckets:\n  decode:\n  - [1.9, 8]\n"))

	for name, test := range map[string]struct {
		config Config
		parts  []string
	}{
		"another model":   {otherModel, []string{"small", "large"}},
		"other limits":    {otherLimits, []string{"max_num_seqs 8", "max_num_seqs 16"}},
		"no folder":       {calibrating(t, tempPath(t, "absent/b.yaml")), []string{"absent/b."}},
		"a missing file":  {strict, []string{"strict", "absent.yaml"}},
		"a malformed one": {malformed, []string{"bad.yaml:3", "1.9"}},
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
	got := configFor(t, "VLLM_GRAPH_RESERVED_MEM=0", "VLLM_GRAPH_PROMPT_RATIO=0").Budget
	if *got.ReservedMem != 0 || *got.PromptRatio != 0 {
		t.Errorf("shares that were set to 0 became %v and %v", *got.ReservedMem, *got.PromptRatio)
	}
}

func TestAStrictRuntimeIsNeverReadyOnABudgetThatLeavesHoles(t *testing.T) {
	config := configFor(t)
	config.Strict = true
	config.Budget.Bytes = 1
	r := must(New(config, &roomy{Backend: echo}))
	if err := r.Warm(t.Context()); err == nil || r.Status().Ready {
		t.Errorf("got %v and status %+v", err, r.Status())
	}
	must(0, r.Close())
}

// trueMillis is the time of a pass on a made-up device.
func trueMillis(bucket bucketing.Shape) float64 { return 1 + float64(bucket.Size())/16 }

func trueTime(bucket bucketing.Shape) time.Duration {
	return time.Duration(trueMillis(bucket) * float64(time.Millisecond))
}

// slow takes a second to compile a bucket. Its graphs take their true time and then return.
var slow = device.CompileFunc[int, bucketing.Shape](func(_ context.Context, bucket bucketing.Shape) (testGraph, error) {
	time.Sleep(time.Second)
	return func(context.Context, int) (bucketing.Shape, error) {
		time.Sleep(trueTime(bucket))
		return bucket, nil
	}, nil
})

var timedShapes = []bucketing.Shape{decode(1, 1), decode(8, 20), prefill(1, 100, 0), prefill(1, 500, 0)}

// wantTrueTimes checks the cost that fits the table at path.
func wantTrueTimes(t *testing.T, path string, buckets []bucketing.Shape) *bucketing.CostModel {
	t.Helper()
	cost := costfit.FromTimes(must(configfiles.ReadUsage(path)).Times, limits.BlockSize)
	for _, bucket := range buckets {
		if got, want := cost.StepMillis(bucket), trueMillis(bucket); math.Abs(got/want-1) > 0.05 {
			t.Errorf("%v costs %g, want %g", bucket, got, want)
		}
	}
	return cost
}

func TestRunRecordsTimesWithoutCompilesOrIdleGaps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t, "live.usage.csv")
		r := must(Start(t.Context(), configFor(t, "BUCKETWARM_RECORD="+path, "VLLM_SKIP_WARMUP=true"), slow))
		var buckets []bucketing.Shape
		for _, shape := range slices.Repeat(timedShapes, 4) {
			buckets = append(buckets, run(t, r, shape))
			time.Sleep(300 * time.Millisecond)
		}
		must(0, r.Close())

		cost := wantTrueTimes(t, path, buckets)
		if got := cost.CompileSeconds(buckets[0]); math.Abs(got-1) > 0.05 {
			t.Errorf("a warmup takes %g s, want 1", got)
		}
	})
}

func TestAStepOfCallsThatReturnEarlyIsTimedAsAWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t, "live.usage.csv")
		r := start(t, configFor(t, "BUCKETWARM_RECORD="+path))
		var buckets []bucketing.Shape
		runStep := func(shapes ...bucketing.Shape) {
			step := r.BeginStep()
			var queued time.Duration
			for _, shape := range shapes {
				bucket := must(step.Run(t.Context(), shape, 0))
				buckets = append(buckets, bucket)
				queued += trueTime(bucket)
			}
			time.Sleep(queued) // reading the results waits for the device
			step.End()
		}
		for range 20 {
			runStep(decode(1, 1))
			runStep(decode(8, 20))
			runStep(decode(8, 20), prefill(1, 100, 0))
			runStep(decode(1, 1), prefill(1, 500, 0))
		}
		must(0, r.Close())
		wantTrueTimes(t, path, bucketing.NewSet(buckets...))
	})
}
