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
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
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
	dir := t.TempDir()
	return Options{
		Engine: Builtin{Decoder: decoder.Options{Device: device, Limits: small}}, Environ: os.Environ(),
		Workload: workload.Spec{Requests: 8, Input: 60, Output: 10, RangeRatio: 0.5, Rate: 100},
		Path:     filepath.Join(dir, "b.yaml"), SaveCostPath: filepath.Join(dir, "b.cost.yaml"),
	}
}

func TestRecordsOneHalfAndMeasuresTheOther(t *testing.T) {
	options := optionsFor(t, "cpu")
	options.Compare, options.Workload = true, workload.Spec{Trace: filepath.Join(t.TempDir(), "trace.csv")}
	trace := "TIMESTAMP,ContextTokens,GeneratedTokens\n"
	for i, input := range []int{10, 11, 5000, 200, 201} { // the third is too long
		trace += fmt.Sprintf("2024-05-01 10:00:00.%03d,%d,3\n", i, input)
	}
	if err := os.WriteFile(options.Workload.Trace, []byte(trace), 0o644); err != nil {
		t.Fatal(err)
	}
	production := filepath.Join(t.TempDir(), "production.usage.csv")
	options.Environ = []string{"BUCKETWARM_RECORD=" + production, "VLLM_HPU_CALIBRATE_BUCKETS=true", "VLLM_SKIP_WARMUP=true"}

	r := must(Run(t.Context(), options))
	file := must(configfiles.ReadFile(options.Path))
	if c := r.Calibrated; c.Graphs != len(file.Buckets) || c.RuntimeCompiles != 0 || c.Requests != 2 || c.Failed != 0 || c.MeanLatency <= 0 {
		t.Errorf("calibrated: %+v", c)
	}
	if !file.Planned || r.Default.Graphs != r.DefaultGraphs || r.Skipped.TooLong != 1 || !r.NoCompileCost || r.Prediction != nil {
		t.Errorf("result: %+v", r)
	}
	prefills := bucketing.NewSet(must(configfiles.ReadUsage(r.UsageFile)).Usage.Shapes()...).Phase(bucketing.Prefill)
	if !slices.Equal(prefills, bucketing.Set{bucketing.PrefillShape(1, 10, 0), bucketing.PrefillShape(1, 11, 0)}) {
		t.Errorf("recorded %v", prefills)
	}
	if _, err := os.Stat(production); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("trial traffic reached BUCKETWARM_RECORD: %v", err)
	}
}

func TestFitsAndPredictsOnXLA(t *testing.T) {
	if os.Getenv("BUCKETWARM_PJRT_PLUGIN") == "" {
		t.Skip("needs a PJRT plugin in BUCKETWARM_PJRT_PLUGIN")
	}
	r, err := Run(t.Context(), optionsFor(t, "xla"))
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	if c := r.Calibrated; c.RuntimeCompiles != 0 || c.Failed != 0 || c.GraphBytes == 0 || r.Recording.RuntimeCompiles == 0 || r.NoCompileCost {
		t.Errorf("result: %+v", r)
	}
	if cost := must(configfiles.ReadCost(r.CostFile, 128)); !cost.Compile.Known() || !cost.Memory.Known() || r.Prediction.Warmup.Predicted <= 0 {
		t.Errorf("cost %+v and prediction %+v", cost, r.Prediction)
	}
}

// slow takes two seconds to compile a bucket, and a millisecond for each sequence that it holds.
var slow = device.CompileFunc[decoder.Batch, decoder.Logits](func(_ context.Context, bucket bucketing.Shape) (device.RunFunc[decoder.Batch, decoder.Logits], error) {
	time.Sleep(2 * time.Second)
	return func(context.Context, decoder.Batch) (decoder.Logits, error) {
		time.Sleep(time.Duration(bucket.Batch) * time.Millisecond)
		return nil, nil
	}, nil
})

type pauses struct {
	since time.Time
	total time.Duration
}

func (p *pauses) Pause()  { p.since = time.Now() }
func (p *pauses) Resume() { p.total += time.Since(p.since) }

func TestACostFittedToSomeBucketsPredictsOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := new(pauses)
		timeAll := func(batches ...int) (timed *timings, buckets bucketing.Set) {
			timed = &timings{clock: clock}
			timed.observe(slow)
			for _, batch := range batches {
				buckets = append(buckets, bucketing.DecodeShape(batch, 200))
				g := must(timed.Compile(t.Context(), bucketing.DecodeShape(batch, 200)))
				for range 4 {
					must(g.Run(t.Context(), nil))
				}
			}
			return timed, buckets
		}
		recording, _ := timeAll(1, 2, 4, 8, 16, 32)
		cost := must(fit.Fit(recording.measurements(fit.Group{}, 128))).Model
		calibrated, buckets := timeAll(6, 24)
		p := predict(&cost, recording, calibrated, admin.Status{Buckets: buckets, WarmupSeconds: 4.03})
		if p.Step.Measured != 15 || math.Abs(p.Step.ErrorPct) > 1 || p.BucketErrorPct > 1 || math.Abs(p.Warmup.ErrorPct) > 1 {
			t.Errorf("got %+v", p)
		}
		if clock.total != 8*2*time.Second {
			t.Errorf("the clock stood still for %v, want just the eight compiles", clock.total)
		}
	})
}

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

func TestSpeedupIsWhatTheCompilesLeaveOfTheMachine(t *testing.T) {
	for cpu, want := range map[time.Duration]float64{time.Millisecond: 2, time.Hour: 1} {
		timed := timings{info: device.Info{Concurrency: 2}, graphs: []*timedGraph{{warmup: time.Second, warmupCPU: cpu}}}
		if got := timed.speedup(); got != want {
			t.Errorf("with %v of CPU time a second: %v, want %v", cpu, got, want)
		}
	}
}

func TestFaultsShowBeforeTheEngineStarts(t *testing.T) {
	for want, options := range map[string]Options{
		"one request":  {Workload: workload.Spec{Requests: 1}},
		"absent.csv":   {Workload: workload.Spec{Trace: "absent.csv"}},
		"absent.yaml":  {CostPath: "absent.yaml"},
		"--max-graphs": {UsedOnly: true, MaxGraphs: 9},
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
	_, err = w.WriteString("TIMESTAMP,ContextTokens,GeneratedTokens\n" + strings.Repeat("2024-05-01 10:00:00,10,3\n", 4))
	if err := errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	options := optionsFor(t, "cpu")
	options.Workload = workload.Spec{Trace: fmt.Sprint("/dev/fd/", r.Fd())}
	if result, err := Run(t.Context(), options); err != nil || result.Recording.Requests != 2 || result.Calibrated.Requests != 2 {
		t.Errorf("got %+v, %v", result, err)
	}
}
