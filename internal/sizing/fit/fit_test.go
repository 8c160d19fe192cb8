package fit

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

// truth is a made-up device that is nothing like the reference.
var truth = &bucketing.CostModel{
	BlockSize: 16,
	Step: bucketing.Formula{
		Prefill: []bucketing.Term{
			{Rate: 1},
			{Feature: bucketing.Tokens, Rate: 0.05},
			{Feature: bucketing.Tokens, Above: 128, Rate: 0.04},
			{Feature: bucketing.Attention, Rate: 1e-4},
		},
		Decode: []bucketing.Term{
			{Rate: 0.5},
			{Feature: bucketing.Sequences, Rate: 0.2},
			{Feature: bucketing.Context, Rate: 0.002},
		},
	},
	Compile: bucketing.Formula{
		Prefill: []bucketing.Term{{Rate: 1.2}, {Feature: bucketing.Tokens, Rate: 1e-3}},
		Decode:  []bucketing.Term{{Rate: 0.9}},
	},
	Memory: bucketing.Formula{
		Prefill: []bucketing.Term{{Rate: 8e6}, {Feature: bucketing.Tokens, Rate: 4e4}},
		Decode:  []bucketing.Term{{Rate: 8e6}, {Feature: bucketing.Context, Rate: 512}},
	},
}

func grid() (shapes []bucketing.Shape) {
	for size := 1; size <= 64; size *= 2 {
		for _, blocks := range []int{0, 4, 16, 32, 64, 128} {
			shapes = append(shapes, bucketing.PrefillShape(1, 16*size, blocks))
		}
		for blocks := size; blocks <= 1024; blocks *= 2 {
			shapes = append(shapes, bucketing.DecodeShape(size, blocks))
		}
	}
	return shapes
}

func exact(shapes []bucketing.Shape) (all []Measurement) {
	for _, s := range shapes {
		all = append(all, Measurement{
			Shape: s, BlockSize: truth.BlockSize,
			StepMillis:     truth.StepMillis(s),
			CompileSeconds: truth.CompileSeconds(s),
			GraphBytes:     int64(truth.MemoryBytes(s)),
		})
	}
	return all
}

// busy times steps as on a shared CPU: a few shapes often and many once, with jitter and stalls.
func busy(random *rand.Rand, shapes []bucketing.Shape, steps int) (all []Measurement) {
	shapes = slices.Clone(shapes)
	random.Shuffle(len(shapes), func(i, j int) { shapes[i], shapes[j] = shapes[j], shapes[i] })
	for range steps {
		s := shapes[int(math.Pow(random.Float64(), 6)*float64(len(shapes)))]
		millis := truth.StepMillis(s) * math.Exp(0.15*random.NormFloat64())
		if random.IntN(10) == 0 {
			millis += 100 * random.ExpFloat64()
		}
		all = append(all, Measurement{Shape: s, BlockSize: truth.BlockSize, StepMillis: millis})
	}
	return all
}

func mustFit(t testing.TB, measurements []Measurement) Result {
	t.Helper()
	result, err := Fit(measurements)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got/want-1) <= tolerance) {
		t.Errorf("%s is %.4g, want %.4g within %g%%", what, got, want, 100*tolerance)
	}
}

func TestFitRecoversAModel(t *testing.T) {
	result := mustFit(t, exact(grid()))
	for _, s := range append(grid(), bucketing.PrefillShape(1, 4096, 256), bucketing.DecodeShape(256, 8192)) {
		near(t, fmt.Sprint("step of ", s), result.Model.StepMillis(s), truth.StepMillis(s), 0.02)
		near(t, fmt.Sprint("compile of ", s), result.Model.CompileSeconds(s), truth.CompileSeconds(s), 0.02)
		near(t, fmt.Sprint("memory of ", s), result.Model.MemoryBytes(s), truth.MemoryBytes(s), 0.02)
	}
	if len(result.Accuracy) != 6 || len(result.Outliers)+len(result.Warnings) > 0 {
		t.Errorf("got %+v, want six accuracies and no remarks", result)
	}
}

func TestFitOnABusyMachine(t *testing.T) {
	// Traffic shows only the smaller shapes, and the planner then asks about all of them.
	seen := slices.DeleteFunc(grid(), func(s bucketing.Shape) bool {
		return s.Batch > 16 || s.Query > 512 || s.Blocks > 256
	})
	for seed := range uint64(20) {
		model := mustFit(t, busy(rand.New(rand.NewPCG(seed, 2)), seen, 3000)).Model
		for _, s := range grid() {
			tolerance := 0.4
			if slices.Contains(seen, s) {
				tolerance = 0.15
			}
			near(t, fmt.Sprint("seed ", seed, ": ", s), model.StepMillis(s), truth.StepMillis(s), tolerance)
		}
	}
}

func TestAnOutlierIsNamedAndIgnored(t *testing.T) {
	for i := 0; i < len(grid()); i += 14 {
		for _, factor := range []float64{0.05, 0.4, 3, 100} {
			measurements := exact(grid())
			measurements[i].StepMillis *= factor
			result, odd := mustFit(t, measurements), measurements[i].Shape
			if len(result.Outliers) != 1 || result.Outliers[0].Shape != odd {
				t.Errorf("%v times %g: outliers are %v", odd, factor, result.Outliers)
			}
			near(t, odd.String(), result.Model.StepMillis(odd), truth.StepMillis(odd), 0.02)
		}
	}
}

func TestWhatWasNotMeasuredIsNotFree(t *testing.T) {
	noContext := slices.DeleteFunc(grid(), func(s bucketing.Shape) bool {
		return s.Phase == bucketing.Decode || s.Blocks > 0
	})
	result := mustFit(t, exact(noContext))
	for _, pair := range [][2]bucketing.Shape{
		{bucketing.PrefillShape(1, 64, 0), bucketing.PrefillShape(1, 64, 64)},
		{bucketing.DecodeShape(1, 1), bucketing.DecodeShape(1, 64)},
	} {
		if result.Model.StepMillis(pair[0]) >= result.Model.StepMillis(pair[1]) {
			t.Errorf("%v costs no more than %v", pair[1], pair[0])
		}
	}
	if !slices.Contains(result.Warnings, "no decode step time was measured: it is estimated from that of prefill") {
		t.Errorf("warnings are %q", result.Warnings)
	}
}

func TestWithoutStepTimesTheReferenceStays(t *testing.T) {
	measurements := exact(grid())
	for i := range measurements {
		measurements[i].StepMillis = 0
	}
	model := mustFit(t, measurements).Model
	isReference := cmp.Equal(model.Step, bucketing.ReferenceCost(16).Step) && model.Assumed
	if !isReference || !model.Compile.Known() || !strings.Contains(model.Name, "step time is the reference") {
		t.Errorf("got %+v", model)
	}
}

func TestFitRefuses(t *testing.T) {
	one := bucketing.DecodeShape(1, 0)
	_, err := Fit([]Measurement{{Shape: one}, {Shape: one, StepMillis: 1, OutOfMemory: true}})
	if !errors.Is(err, ErrNothingMeasured) {
		t.Errorf("no values: got %v", err)
	}
	for want, measurements := range map[string][]Measurement{
		"both a and b":  {{Group: Group{Model: "a"}, Shape: one}, {Group: Group{Model: "b"}, Shape: one}},
		"no block size": {{Shape: bucketing.DecodeShape(1, 1), StepMillis: 1}},
		"is NaN":        {{Shape: one, StepMillis: math.NaN()}},
	} {
		if _, err := Fit(measurements); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

var anyMeasurement = rapid.Custom(func(t *rapid.T) Measurement {
	shape := bucketing.DecodeShape(rapid.IntRange(1, 512).Draw(t, "batch"), rapid.IntRange(0, 1<<16).Draw(t, "blocks"))
	if rapid.Bool().Draw(t, "prefill") {
		shape.Phase, shape.Query = bucketing.Prefill, rapid.IntRange(1, 1<<17).Draw(t, "query")
	}
	return Measurement{
		Shape: shape, BlockSize: 16,
		StepMillis: rapid.Float64Range(1e-3, 1e6).Draw(t, "step"),
		GraphBytes: rapid.Int64Range(0, 1<<40).Draw(t, "bytes"),
	}
})

func TestAnyMeasurementsGiveAValidModel(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		measurements := rapid.SliceOfN(anyMeasurement, 1, 25).Draw(t, "measurements")
		fit := rapid.SampledFrom([]func([]Measurement) (Result, error){Fit, DistServe}).Draw(t, "fit")
		result, err := fit(measurements)
		if err != nil {
			t.Fatal(err)
		}
		for _, terms := range [][]bucketing.Term{result.Model.Step.Prefill, result.Model.Step.Decode} {
			for _, term := range terms {
				if !(term.Rate > 0) || math.IsInf(term.Rate, 0) || terms[0].Feature != bucketing.Fixed {
					t.Fatalf("cost can be zero, fall or overflow: %+v", terms)
				}
			}
		}
		slices.Reverse(measurements)
		if again, _ := fit(measurements); !cmp.Equal(result, again) {
			t.Fatalf("order matters: %s", cmp.Diff(result, again))
		}
	})
}

func BenchmarkFit(b *testing.B) {
	for _, scale := range []int{1, 10} {
		var shapes []bucketing.Shape
		for i := range scale {
			for _, s := range grid() {
				s.Blocks += i
				shapes = append(shapes, s)
			}
		}
		measurements := busy(rand.New(rand.NewPCG(1, 2)), shapes, 10_000*scale)
		b.Run(fmt.Sprintf("%dx", scale), func(b *testing.B) {
			for b.Loop() {
				mustFit(b, measurements)
			}
		})
	}
}
