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
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/files/guard"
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
		Path:      filepath.Join(t.TempDir(), "steps.csv"),
		Group:     fit.Group{Model: "m", Device: "d"},
		BlockSize: 16,
		Shapes:    bucketing.Set{prefill(1, 8, 0), decode(1, 4), decode(1, 64), decode(2, 4), decode(2, 64), decode(4, 4)},
	}
	var tried bucketing.Set
	broken := decode(2, 4)
	meter := func(_ context.Context, shape bucketing.Shape) (fit.Measurement, error) {
		tried = append(tried, shape)
		switch {
		case shape == broken:
			return fit.Measurement{}, errors.New("the device is lost")
		case shape.Blocks == 64:
			return fit.Measurement{}, device.ErrOutOfMemory
		}
		return fit.Measurement{StepMillis: float64(shape.Batch)}, nil
	}
	summary, err := sweep.Run(t.Context(), meter)
	if err == nil || !strings.Contains(err.Error(), "(decode, 2, 4): the device is lost") {
		t.Fatalf("the first run ended with %v", err)
	}
	if summary != (Summary{Measured: 2, OutOfMemory: 1}) {
		t.Fatalf("first run: %+v", summary)
	}

	tried = nil
	broken = bucketing.Shape{}
	summary, err = sweep.Run(t.Context(), meter)
	if err != nil || summary != (Summary{Measured: 2, Resumed: 3, Skipped: 1}) {
		t.Fatalf("second run: %+v, %v", summary, err)
	}
	if !slices.Equal(tried, bucketing.Set{decode(2, 4), decode(4, 4)}) {
		t.Fatalf("the second run tried %v", tried)
	}

	// Even with Force, the rows of another device stay.
	other := sweep
	other.Group.Device = "another"
	other.Force = true
	summary, err = other.Run(t.Context(), meter)
	if err != nil || summary.Resumed != 0 {
		t.Fatalf("another device: %+v, %v", summary, err)
	}
	rows, err := fit.ReadFile(sweep.Path)
	tooLarge := fit.Measurement{Group: sweep.Group, Shape: decode(1, 64), BlockSize: 16, OutOfMemory: true}
	if err != nil || len(rows) != 10 || rows[2] != tooLarge || rows[4].StepMillis != 4 {
		t.Errorf("the table has %+v, %v", rows, err)
	}
}

func TestSweepReplacesAnotherFileOnlyByForce(t *testing.T) {
	meter := func(context.Context, bucketing.Shape) (fit.Measurement, error) {
		return fit.Measurement{StepMillis: 1}, nil
	}
	for _, text := range []string{
		"model,hardware,tensor_parallel,batch_size,prompt_size,token_size,prompt_time,token_time\nm,h,1,1,8,8,1,1\n",
		"phase,batch_size,query_len,blocks,count\ndecode,1,1,1,5\n",
		"notes\n",
	} {
		sweep := Sweep{Path: filepath.Join(t.TempDir(), "steps.csv"), BlockSize: 16, Shapes: bucketing.Set{prefill(1, 8, 0)}}
		if err := os.WriteFile(sweep.Path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := sweep.Run(t.Context(), meter)
		after, _ := os.ReadFile(sweep.Path)
		if !errors.Is(err, guard.ErrRefused) || string(after) != text {
			t.Errorf("%q became %q: %v", text, after, err)
		}

		sweep.Force = true
		_, forcedErr := sweep.Run(t.Context(), meter)
		rows, err := fit.ReadFile(sweep.Path)
		if err := errors.Join(forcedErr, err); err != nil || len(rows) != 1 {
			t.Errorf("by force, %q became %+v: %v", text, rows, err)
		}
	}
}

func TestBackendTakesTheMedianAfterWarmup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The first is the pass of padding, the next two are warmup, and one is a stall.
		steps := []time.Duration{500, 900, 900, 30, 10, 5000, 20, 40}
		var inputs []int
		compile := func(context.Context, bucketing.Shape) (device.RunFunc[int, int], error) {
			time.Sleep(2 * time.Second)
			return func(_ context.Context, in int) (int, error) {
				time.Sleep(steps[len(inputs)] * time.Millisecond)
				inputs = append(inputs, in)
				return 0, nil
			}, nil
		}
		fill := func(shape bucketing.Shape) int { return shape.Batch }
		meter := backendMeter(device.CompileFunc[int, int](compile), fill, Rounds{Warmup: 2, Measured: 5})
		m, err := meter(t.Context(), decode(7, 7))
		wantInputs := []int{0, 7, 7, 7, 7, 7, 7, 7}
		if err != nil || m.StepMillis != 30 || m.CompileSeconds != 2.5 || !slices.Equal(inputs, wantInputs) {
			t.Errorf("got %+v from inputs %v: %v", m, inputs, err)
		}
	})
}

// scripted is a server with a number of slots that admits one prompt a step, beside the decodes.
// A step takes 1 ms, 1 ms for each decode and 1 ms for each 100 prompt tokens.
func scripted(t *testing.T, slots int, failure string) sender {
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
				records[next].TTFT = now
				records[next].Error = failure
				running = append(running, next)
				next++
			}
			running = slices.DeleteFunc(running, func(i int) bool {
				r := &records[i]
				r.OutputTokens++
				if r.OutputTokens > 1 {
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
	meter := serverMeter(scripted(t, 16, ""), assumedServerLimits, Rounds{Warmup: 1, Measured: 3})
	for shape, want := range map[bucketing.Shape]float64{
		prefill(1, 800, 0): 9,
		decode(1, 1):       2,
		decode(4, 256):     5,
		decode(16, 64):     17,
	} {
		m, err := meter(t.Context(), shape)
		if err != nil || math.Abs(m.StepMillis-want) > 1e-9 {
			t.Errorf("%v took %v ms, want %v: %v", shape, m.StepMillis, want, err)
		}
	}
	for _, shape := range []bucketing.Shape{decode(17, 68), decode(4, 0), prefill(1, 128, 4), prefill(2, 128, 0)} {
		m, err := meter(t.Context(), shape)
		if !errors.Is(err, errSkipped) {
			t.Errorf("%v, which the server never ran, gave %+v, %v", shape, m, err)
		}
	}
}

func TestServerTellsFailuresApart(t *testing.T) {
	for _, test := range []struct {
		failure              string
		outOfMemory, skipped bool
	}{
		{"refused with HTTP 500: CUDA out of memory.", true, false},
		{"refused with HTTP 400: the prompt is too long", false, true},
		{"no answer: connection refused", false, false},
	} {
		meter := serverMeter(scripted(t, 1, test.failure), assumedServerLimits, Rounds{Measured: 1})
		_, err := meter(t.Context(), prefill(1, 8, 0))
		outOfMemory := errors.Is(err, device.ErrOutOfMemory)
		if err == nil || outOfMemory != test.outOfMemory || errors.Is(err, errSkipped) != test.skipped {
			t.Errorf("%q gave %v", test.failure, err)
		}
	}
}

func TestGridKeepsWithinTheLimits(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		upTo := func(most int, label string) int { return rapid.IntRange(1, most).Draw(t, label) }
		limits := bucketing.Limits{
			MaxNumSeqs:          upTo(300, "seqs"),
			MaxNumBatchedTokens: upTo(9000, "tokens"),
			MaxModelLen:         upTo(40000, "length"),
			BlockSize:           upTo(256, "block size"),
			KVBlocks:            upTo(5000, "blocks"),
			MaxPrefillBatch:     upTo(8, "prompts"),
		}
		shapes := grid(limits)
		if len(shapes.Phase(bucketing.Prefill)) == 0 || len(shapes.Phase(bucketing.Decode)) == 0 {
			t.Fatalf("a phase is missing from %v", shapes)
		}
		for _, shape := range shapes {
			tooManyTokens := shape.Phase == bucketing.Prefill && shape.Size() > limits.MaxNumBatchedTokens
			if shape.Validate() != nil || shape.Batch > limits.MaxNumSeqs || shape.Blocks > limits.KVBlocks || tooManyTokens {
				t.Fatalf("%v is past the limits", shape)
			}
		}
	})
}

func TestTheBuiltInEngineTakesTheWholeGrid(t *testing.T) {
	rules, err := known.NewRules(known.Builtin, bucketing.Limits{}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	_, problems := rules.Load(grid(rules.Limits()))
	if len(problems) > 0 {
		t.Error(problems)
	}
}
