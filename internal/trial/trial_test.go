package trial

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

var small = bucketing.Limits{MaxNumSeqs: 2, MaxNumBatchedTokens: 128, MaxModelLen: 256, BlockSize: 128, KVBlocks: 8}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func optionsFor(t *testing.T, device string) Options {
	return Options{
		Engine:   Builtin{Decoder: decoder.Options{Device: device, Limits: small}},
		Environ:  os.Environ(),
		Workload: workload.Spec{Requests: 8, Input: 60, Output: 10, RangeRatio: 0.5, Rate: 100},
		Path:     filepath.Join(t.TempDir(), "b.yaml"),
	}
}

func TestRecordsOneHalfAndMeasuresTheOther(t *testing.T) {
	options := optionsFor(t, "cpu")
	options.Compare = true
	options.Workload = workload.Spec{Trace: filepath.Join(t.TempDir(), "trace.csv")}
	trace := "TIMESTAMP,ContextTokens,GeneratedTokens\n"
	for i, input := range []int{10, 11, 5000, 200, 201} { // the third is too long
		trace += fmt.Sprintf("2024-05-01 10:00:00.%03d,%d,3\n", i, input)
	}
	if err := os.WriteFile(options.Workload.Trace, []byte(trace), 0o644); err != nil {
		t.Fatal(err)
	}
	production := filepath.Join(t.TempDir(), "production.usage.csv")
	options.Environ = []string{
		"BUCKETWARM_RECORD=" + production,
		"BUCKETWARM_AUTO=" + filepath.Dir(production),
		"VLLM_HPU_CALIBRATE_BUCKETS=true",
		"VLLM_SKIP_WARMUP=true",
	}

	r := must(Run(t.Context(), options))
	file := must(configfiles.ReadFile(options.Path))
	for _, c := range []Measured{r.Calibrated, *r.Repeated} {
		served := c.Requests == 2 && c.Failed == 0 && c.MeanLatency > 0
		if !served || c.Graphs != len(file.Buckets) || c.RuntimeCompiles != 0 {
			t.Errorf("calibrated: %+v", c)
		}
	}
	if !file.Planned || r.Default.Graphs != r.DefaultGraphs || r.Skipped.TooLong != 1 {
		t.Errorf("result: %+v", r)
	}
	if !r.NoCompileCost || r.Prediction != nil || r.CostFile != "" || r.Comparison.Verdict != WithinNoise {
		t.Errorf("two requests on an interpreter gave %+v and %+v", r, r.Comparison)
	}
	prefills := bucketing.NewSet(must(configfiles.ReadUsage(r.UsageFile)).Usage.Shapes()...).Phase(bucketing.Prefill)
	if !slices.Equal(prefills, bucketing.Set{bucketing.PrefillShape(1, 10, 0), bucketing.PrefillShape(1, 11, 0)}) {
		t.Errorf("recorded %v", prefills)
	}
	if left := must(os.ReadDir(filepath.Dir(production))); len(left) > 0 {
		t.Errorf("trial traffic reached the tables of production: %v", left)
	}
}

func TestFitsAndPredictsOnXLA(t *testing.T) {
	if os.Getenv("BUCKETWARM_PJRT_PLUGIN") == "" {
		t.Skip("needs a PJRT plugin in BUCKETWARM_PJRT_PLUGIN")
	}
	options := optionsFor(t, "xla")
	// One request at a time, so that each of three decode buckets runs hundreds of times on any machine.
	limits := bucketing.Limits{MaxNumSeqs: 1, MaxModelLen: 512}.Or(small)
	options.Engine = Builtin{Decoder: decoder.Options{Device: "xla", Limits: limits}}
	options.Workload = workload.Spec{Requests: 4, Input: 10, Output: 400, Concurrency: 1}
	r, err := Run(t.Context(), options)
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	c := r.Calibrated
	if c.RuntimeCompiles != 0 || c.Failed != 0 || c.GraphBytes == 0 {
		t.Errorf("calibrated: %+v", c)
	}
	if r.Recording.RuntimeCompiles == 0 || r.NoCompileCost {
		t.Errorf("result: %+v", r)
	}
	cost := must(configfiles.ReadCost(r.CostFile, 128))
	if !cost.Compile.Known() || !cost.Memory.Known() || r.Prediction.Warmup.Predicted <= 0 {
		t.Errorf("cost %+v and prediction %+v", cost, r.Prediction)
	}
}

func TestAHandWrittenFileNeedsForce(t *testing.T) {
	const handWritten = "# tuned for chat\nbuckets:\n  decode: [[2, 3]]\n"
	options := optionsFor(t, "cpu")
	must(0, os.WriteFile(options.Path, []byte(handWritten), 0o644))

	_, err := Run(t.Context(), options)
	if err == nil || !strings.Contains(err.Error(), "--force") {
		t.Errorf("got %v, want a refusal that says how to go on", err)
	}
	left := must(os.ReadDir(filepath.Dir(options.Path)))
	if len(left) != 1 || string(must(os.ReadFile(options.Path))) != handWritten {
		t.Errorf("the refusal changed the folder, which now has %v", left)
	}

	// The buckets that ran are only added to it.
	options.UsedOnly = true
	must(Run(t.Context(), options))
	if !must(configfiles.ReadFile(options.Path)).Buckets.Contains(bucketing.DecodeShape(2, 3)) {
		t.Error("--used-only lost a bucket")
	}
	options.UsedOnly = false
	if _, err := Run(t.Context(), options); err == nil {
		t.Error("a file that was added to is no longer taken for a person's")
	}

	options.Force = true
	must(Run(t.Context(), options))
	options.Force = false
	if result := must(Run(t.Context(), options)); !result.Planned || !isPlan(options.Path) {
		t.Errorf("a second run gave %+v", result)
	}
}

type testGraph = device.RunFunc[decoder.Batch, decoder.Logits]

// compileSlowly takes two seconds. Its graph takes a millisecond for each sequence, and there is no
// memory for a prompt with context.
func compileSlowly(_ context.Context, bucket bucketing.Shape) (testGraph, error) {
	if bucket.Phase == bucketing.Prefill && bucket.Blocks > 0 {
		return nil, device.ErrOutOfMemory
	}
	time.Sleep(2 * time.Second)
	return func(context.Context, decoder.Batch) (decoder.Logits, error) {
		time.Sleep(time.Duration(bucket.Batch) * time.Millisecond)
		return nil, nil
	}, nil
}

var slow = device.CompileFunc[decoder.Batch, decoder.Logits](compileSlowly)

func TestCorners(t *testing.T) {
	set := bucketing.NewSet(slices.Concat(
		must(bucketing.Product(bucketing.Prefill, []int{1}, []int{128}, []int{0})),
		must(bucketing.Product(bucketing.Decode, []int{1, 2, 4}, []int{1}, []int{4, 8, 16})),
	)...)
	const want = "[(prefill, 1, 128) (decode, 1, 16) (decode, 2, 8) (decode, 4, 4) (decode, 4, 16)]"
	if got := fmt.Sprint(corners(set)); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestEveryCornerThatFitsInMemoryIsMeasured(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rules := must(known.NewRules(known.Builtin, bucketing.Limits{MaxNumSeqs: 8}.Or(small), bucketing.Defaults{}))
		cost := costfit.FromTimes(must(timeCorners(t.Context(), slow, rules)), small.BlockSize)
		for _, bucket := range corners(rules.Default()).Phase(bucketing.Decode) {
			least, most := cost.Bounds(bucket)
			if least != most || math.Abs(least/float64(bucket.Batch)-1) > 0.02 {
				t.Errorf("%v takes %g to %g ms", bucket, least, most)
			}
		}
	})
}

type pauses struct {
	since time.Time
	total time.Duration
}

func (p *pauses) Pause()  { p.since = time.Now() }
func (p *pauses) Resume() { p.total += time.Since(p.since) }

func TestTheClockStandsStillForCompiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := new(pauses)
		backend := (&watchedBackend{clock: clock}).watch(slow)
		for range 3 {
			must(backend.Compile(t.Context(), bucketing.DecodeShape(1, 1)))
			time.Sleep(time.Minute)
		}
		if clock.total != 6*time.Second {
			t.Errorf("the clock stood still for %v, want just the three compiles", clock.total)
		}
	})
}

// timesOf has five passes in each batch size, which take a millisecond for each sequence.
func timesOf(batches ...int) (times bucketing.Times, buckets bucketing.Set) {
	collector := costfit.NewCollector(128)
	for _, batch := range batches {
		bucket := bucketing.DecodeShape(batch, 200)
		buckets = append(buckets, bucket)
		collector.AddWarmup(bucket, 2*time.Second, 0)
		for range 5 {
			collector.AddStep([]bucketing.Shape{bucket}, time.Duration(batch)*time.Millisecond)
		}
	}
	return collector.Times(), buckets
}

func TestACostFittedToSomeBucketsPredictsOthers(t *testing.T) {
	recorded, _ := timesOf(1, 2, 4, 8, 16, 32)
	times, buckets := timesOf(6, 24)
	calibrated := &run{sample: sample{times: times}, atEnd: admin.Status{Buckets: buckets, WarmupSeconds: 2}}

	// A histogram holds each time to within 2%, on both sides of the comparison.
	p := predict(costfit.FromTimes(recorded, 128), calibrated, 2)
	if math.Abs(p.Step.Measured/15-1) > 0.02 || math.Abs(p.Step.ErrorPct) > 4 || p.BucketErrorPct > 4 {
		t.Errorf("steps: %+v", p)
	}
	if math.Abs(p.Warmup.ErrorPct) > 1 {
		t.Errorf("warmup: %+v", p.Warmup)
	}
}

func TestSpeedupIsWhatTheCompilesLeaveOfTheMachine(t *testing.T) {
	for cpu, want := range map[time.Duration]float64{time.Millisecond: 2, time.Hour: 1} {
		backend := watchedBackend{info: device.Info{Concurrency: 2}, compileTime: time.Second, compileCPUTime: cpu}
		if got := backend.parallelSpeedup(); got != want {
			t.Errorf("with %v of CPU time a second: %v, want %v", cpu, got, want)
		}
	}
}

func TestFaultsShowBeforeTheEngineStarts(t *testing.T) {
	for want, options := range map[string]Options{
		"one request":  {Workload: workload.Spec{Requests: 1}},
		"absent.csv":   {Workload: workload.Spec{Trace: "absent.csv"}},
		"absent.yaml":  {CostPath: "absent.yaml"},
		"--max-graphs": {UsedOnly: true, Plan: plan.Options{MaxGraphs: 9}},
	} {
		if _, err := Run(t.Context(), options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestATraceMayBeAPipe(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close() //nolint:errcheck // it is only read
	rows := strings.Repeat("2024-05-01 10:00:00,10,3\n", 4)
	_, err = w.WriteString("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
	if err := errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	options := optionsFor(t, "cpu")
	options.Workload = workload.Spec{Trace: fmt.Sprint("/dev/fd/", r.Fd())}
	result, err := Run(t.Context(), options)
	if err != nil || result.Recording.Requests != 2 || result.Calibrated.Requests != 2 {
		t.Errorf("got %+v, %v", result, err)
	}
}
