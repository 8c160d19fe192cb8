package profile

import (
	"context"
	"errors"
	"iter"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
)

func TestSweepResumesAndSkipsWhatCannotFit(t *testing.T) {
	sweep := Sweep{
		Path: filepath.Join(t.TempDir(), "steps.csv"), Group: fit.Group{Model: "m", Device: "d"}, BlockSize: 16,
		Shapes: bucketing.NewSet(prefill(1, 8, 0), decode(1, 4), decode(1, 64), decode(2, 4), decode(2, 64), decode(4, 4)),
	}
	var tried []bucketing.Shape
	broken := decode(2, 4)
	probe := func(_ context.Context, shape bucketing.Shape) (fit.Measurement, error) {
		tried = append(tried, shape)
		if shape == broken {
			return fit.Measurement{}, errors.New("the device is lost")
		} else if shape.Blocks == 64 {
			return fit.Measurement{}, device.ErrOutOfMemory
		}
		return fit.Measurement{StepMillis: float64(shape.Batch)}, nil
	}
	summary, err := sweep.Run(t.Context(), probe)
	if err == nil || !strings.Contains(err.Error(), "(decode, 2, 4): the device is lost") || summary != (Summary{Measured: 2, OutOfMemory: 1}) {
		t.Fatalf("first run: %+v, %v", summary, err)
	}

	tried, broken = nil, bucketing.Shape{}
	summary, err = sweep.Run(t.Context(), probe)
	if err != nil || summary != (Summary{Measured: 2, Resumed: 3, Skipped: 1}) || !slices.Equal(tried, bucketing.Set{decode(2, 4), decode(4, 4)}) {
		t.Fatalf("second run tried %v: %+v, %v", tried, summary, err)
	}

	other := sweep
	other.Group.Device = "another"
	if summary, err = other.Run(t.Context(), probe); err != nil || summary.Resumed != 0 {
		t.Fatalf("another device: %+v, %v", summary, err)
	}
	rows, err := fit.ReadFile(sweep.Path)
	if err != nil || len(rows) != 10 || rows[2] != (fit.Measurement{Group: sweep.Group, Shape: decode(1, 64), BlockSize: 16, OutOfMemory: true}) || rows[4].StepMillis != 4 {
		t.Errorf("the table has %+v, %v", rows, err)
	}
}

func TestSweepLeavesOtherFilesAlone(t *testing.T) {
	for _, text := range []string{
		"model,hardware,tensor_parallel,batch_size,prompt_size,token_size,prompt_time,token_time,peak_power\nm,h,1,1,8,8,1,1,700\n",
		"phase,batch_size,query_len,blocks,count\ndecode,1,1,1,5\n",
		"notes\n",
	} {
		sweep := Sweep{Path: filepath.Join(t.TempDir(), "steps.csv"), Shapes: bucketing.Set{prefill(1, 8, 0)}}
		if err := os.WriteFile(sweep.Path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := sweep.Run(t.Context(), func(context.Context, bucketing.Shape) (fit.Measurement, error) { return fit.Measurement{}, nil })
		if after, _ := os.ReadFile(sweep.Path); err == nil || string(after) != text {
			t.Errorf("%q became %q: %v", text, after, err)
		}
	}
}

func TestBackendTakesTheMedianAfterWarmup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The first is the pass of padding, the next two are warmup, and one is a stall.
		steps := []time.Duration{500, 900, 900, 30, 10, 5000, 20, 40}
		var inputs []int
		backend := device.CompileFunc[int, int](func(context.Context, bucketing.Shape) (device.RunFunc[int, int], error) {
			time.Sleep(2 * time.Second)
			return func(_ context.Context, in int) (int, error) {
				time.Sleep(steps[len(inputs)] * time.Millisecond)
				inputs = append(inputs, in)
				return 0, nil
			}, nil
		})
		m, err := Backend(backend, func(s bucketing.Shape) int { return s.Batch }, Rounds{2, 5})(t.Context(), decode(7, 7))
		if err != nil || m.StepMillis != 30 || m.CompileSeconds != 2.5 || !slices.Equal(inputs, []int{0, 7, 7, 7, 7, 7, 7, 7}) {
			t.Errorf("got %+v from inputs %v: %v", m, inputs, err)
		}
	})
}

// scripted is a server with a number of slots that admits one prompt a step, beside the decodes.
// A step takes 1 ms, 1 ms for each decode and 1 ms for each 100 prompt tokens.
func scripted(t *testing.T, slots int, failure string) Sender {
	seen := map[int]bool{}
	return func(_ context.Context, requests iter.Seq[workload.Request]) ([]results.Record, error) {
		waiting := slices.Collect(requests)
		records := make([]results.Record, len(waiting))
		var now time.Duration
		var running []int
		for next := 0; next < len(waiting) || len(running) > 0; {
			now += time.Duration(1+len(running)) * time.Millisecond
			if next < len(waiting) && len(running) < slots {
				if seen[waiting[next].ID] {
					t.Error("a prompt was sent twice")
				}
				seen[waiting[next].ID] = true
				now += time.Duration(waiting[next].Input) * time.Millisecond / 100
				records[next].TTFT, records[next].Error = now, failure
				running, next = append(running, next), next+1
			}
			running = slices.DeleteFunc(running, func(i int) bool {
				r := &records[i]
				if r.OutputTokens++; r.OutputTokens > 1 {
					r.ITLs = append(r.ITLs, now-r.Latency)
				}
				r.Latency = now
				return r.OutputTokens == waiting[i].Output
			})
		}
		return records, nil
	}
}

func TestServerRecoversStepTimes(t *testing.T) {
	probe := Server(scripted(t, 16, ""), builtin.DefaultLimits(), Rounds{1, 3})
	for shape, want := range map[bucketing.Shape]float64{prefill(1, 800, 0): 9, decode(1, 1): 2, decode(4, 256): 5, decode(16, 64): 17} {
		if m, err := probe(t.Context(), shape); err != nil || math.Abs(m.StepMillis-want) > 1e-9 {
			t.Errorf("%v took %v ms, want %v: %v", shape, m.StepMillis, want, err)
		}
	}
	for _, shape := range []bucketing.Shape{decode(17, 68), decode(4, 0), prefill(1, 128, 4), prefill(2, 128, 0)} {
		if m, err := probe(t.Context(), shape); !errors.Is(err, errSkipped) {
			t.Errorf("%v, which the server never ran, gave %+v, %v", shape, m, err)
		}
	}
}

func TestServerTellsFailuresApart(t *testing.T) {
	for failure, want := range map[string]error{
		"refused with HTTP 500: CUDA out of memory.":    device.ErrOutOfMemory,
		"refused with HTTP 400: the prompt is too long": errSkipped,
		"no answer: connection refused":                 nil,
	} {
		_, err := Server(scripted(t, 1, failure), builtin.DefaultLimits(), Rounds{0, 1})(t.Context(), prefill(1, 8, 0))
		if err == nil || errors.Is(err, device.ErrOutOfMemory) != errors.Is(want, device.ErrOutOfMemory) || errors.Is(err, errSkipped) != errors.Is(want, errSkipped) {
			t.Errorf("%q gave %v", failure, err)
		}
	}
}

func TestGridKeepsWithinTheLimits(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		size := func(name string, most int) int { return rapid.IntRange(1, most).Draw(t, name) }
		limits := bucketing.Limits{
			MaxNumSeqs: size("seqs", 300), MaxNumBatchedTokens: size("tokens", 9000), MaxModelLen: size("length", 40000),
			BlockSize: size("block", 256), KVBlocks: size("blocks", 5000), MaxPrefillBatch: size("prompts", 8),
		}
		grid := Grid(limits)
		if len(grid.Phase(bucketing.Prefill)) == 0 || len(grid.Phase(bucketing.Decode)) == 0 {
			t.Fatalf("a phase is missing from %v", grid)
		}
		for _, shape := range grid {
			if shape.Validate() != nil || shape.Batch > limits.MaxNumSeqs || shape.Blocks > limits.KVBlocks ||
				shape.Phase == bucketing.Prefill && shape.Batch*shape.Query > limits.MaxNumBatchedTokens {
				t.Fatalf("%v is past the limits", shape)
			}
		}
	})
	rules, err := builtin.New(bucketing.Limits{}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	if _, problems := rules.Load(Grid(rules.Limits())); len(problems) > 0 {
		t.Error(problems)
	}
}
