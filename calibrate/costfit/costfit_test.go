package costfit

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
)

// timesOf has ten equal passes in each bucket.
func timesOf(millis map[bucketing.Shape]float64) bucketing.Times {
	times := bucketing.Times{}
	for bucket, each := range millis {
		for range 10 {
			times.Observe(bucket, each)
		}
	}
	return times
}

// wantNear allows for the width of a histogram's bin.
func wantNear(t *testing.T, what string, got, want float64) {
	t.Helper()
	if math.Abs(got/want-1) > 0.025 {
		t.Errorf("%s is %.4g, want %.4g", what, got, want)
	}
}

func TestTheTypicalTimeIsWhereTimesCrowd(t *testing.T) {
	for want, times := range map[float64][]float64{
		5:  {5},
		6:  {6, 60},
		7:  {7, 7, 7, 12, 15, 19, 26, 33, 41, 70},
		8:  {1, 3, 4, 5, 6.5, 8, 8, 8, 11, 14, 20},
		10: {9.6, 9.6, 9.6, 10, 10, 10, 10, 10},
	} {
		steps := bucketing.Histogram{}
		for _, millis := range times {
			steps.Observe(millis)
		}
		wantNear(t, fmt.Sprint(times), TypicalMillis(steps), want)
	}
	if got := TypicalMillis(nil); got != 0 {
		t.Errorf("no steps take %g", got)
	}
}

func TestWithoutEvidenceTheCostIsUnmeasured(t *testing.T) {
	scattered := bucketing.Times{}
	for _, bucket := range []bucketing.Shape{decode(1, 1), decode(2, 2), decode(4, 4), decode(8, 8)} {
		for _, millis := range []float64{1, 3, 9, 27} {
			scattered.Observe(bucket, millis)
		}
	}
	for name, times := range map[string]bucketing.Times{
		"no times":            nil,
		"two buckets":         timesOf(map[bucketing.Shape]float64{decode(1, 1): 1, decode(2, 2): 2}),
		"times that disagree": scattered,
		"calls that return early": timesOf(map[bucketing.Shape]float64{
			decode(1, 1): 0.5, prefill(1, 128, 0): 0.52, prefill(1, 2048, 0): 0.55,
		}),
	} {
		if diff := cmp.Diff(bucketing.UnmeasuredCost(blockSize), FromTimes(times, blockSize)); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestWarmupsAreFittedWithoutSteps(t *testing.T) {
	collector := NewCollector(blockSize)
	for query := 128; query <= 2048; query *= 2 {
		collector.AddWarmup(prefill(1, query, 0), time.Second+time.Duration(query)*time.Millisecond, int64(query)<<10)
	}
	collector.AddWarmup(decode(1, 1), time.Second, 0)
	model := FromTimes(collector.Times(), blockSize)
	wantNear(t, "a warmup", model.CompileSeconds(prefill(1, 1536, 0), decode(1, 1)), 3.536)
	wantNear(t, "a graph", model.MemoryBytes(prefill(1, 1536, 0)), 1536<<10)
	if len(model.Measured) > 0 || !model.Assumed {
		t.Errorf("step times were made up: %+v", model)
	}
}

func TestACliffSurvives(t *testing.T) {
	millis := map[bucketing.Shape]float64{}
	for batch := 1; batch <= 12; batch++ {
		millis[decode(batch, 64)] = 10
		if batch > 6 {
			millis[decode(batch, 64)] = 30
		}
	}
	model := FromTimes(timesOf(millis), blockSize)
	for bucket, want := range millis {
		wantNear(t, bucket.String(), model.StepMillis(bucket), want)
	}
	if !model.Assumed || !model.Step.Known() {
		t.Errorf("prefill never ran, so it must be priced and called a guess: %+v", model)
	}
}

func TestTheBucketWithFewerPassesGivesWay(t *testing.T) {
	times := timesOf(map[bucketing.Shape]float64{decode(1, 8): 10, decode(2, 8): 50, decode(4, 8): 20})
	times.Observe(decode(4, 8), 20)
	model := FromTimes(times, blockSize)
	wantNear(t, "the disturbed bucket", model.StepMillis(decode(2, 8)), 20)
	wantNear(t, "the larger bucket", model.StepMillis(decode(4, 8)), 20)
}

var anyShape = rapid.Custom(func(t *rapid.T) bucketing.Shape {
	shape := decode(rapid.IntRange(1, 8).Draw(t, "batch"), rapid.IntRange(0, 8).Draw(t, "blocks"))
	if rapid.Bool().Draw(t, "prefill") {
		shape.Phase = bucketing.Prefill
		shape.Query = 64 * rapid.IntRange(1, 8).Draw(t, "query")
	}
	return shape
})

func TestAnyTimesGiveACostThatNeverFalls(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		times := timesOf(rapid.MapOf(anyShape, rapid.Float64Range(1e-4, 1e7)).Draw(t, "millis"))
		model := FromTimes(times, blockSize)
		if again := FromTimes(times, blockSize); !cmp.Equal(model, again) {
			t.Fatalf("two fits differ: %s", cmp.Diff(model, again))
		}
		for _, m := range model.Measured {
			if got := model.StepMillis(m.Bucket); got != m.Millis {
				t.Fatalf("%v costs %g, but was measured at %g", m.Bucket, got, m.Millis)
			}
		}
		shapes := rapid.SliceOfN(anyShape, 20, 20).Draw(t, "shapes")
		for _, small := range shapes {
			millis := model.StepMillis(small)
			if millis <= 0 || math.IsInf(millis, 0) || math.IsNaN(millis) {
				t.Fatalf("%v costs %g", small, millis)
			}
			for _, large := range shapes {
				if small.Fits(large) && millis > model.StepMillis(large) {
					t.Fatalf("%v costs more than %v", small, large)
				}
			}
		}
	})
}

func TestAFirstStepMayHoldACompile(t *testing.T) {
	warm, cold := decode(1, 1), decode(2, 2)
	collector := NewCollector(blockSize)
	collector.AddWarmup(warm, 0, 0)
	collector.AddStep([]bucketing.Shape{warm, cold}, time.Minute)
	collector.AddStep([]bucketing.Shape{warm}, time.Millisecond)
	collector.AddStep([]bucketing.Shape{cold}, time.Millisecond)

	once := bucketing.Timing{Steps: bucketing.Histogram{0: 1}}
	if diff := cmp.Diff(bucketing.Times{warm: once, cold: once}, collector.Take()); diff != "" {
		t.Error(diff)
	}
	if again, all := collector.Take(), collector.Times(); len(again) != 0 || len(all) != 2 {
		t.Errorf("took %v again, and holds %v", again, all)
	}
}

func TestAPassThatNeverRanAloneGetsItsShare(t *testing.T) {
	decodes, prompt, sliver := decode(64, 512), prefill(1, 256, 0), prefill(1, 16, 0)
	collector := NewCollector(blockSize)
	for range 30 {
		collector.AddStep([]bucketing.Shape{decodes}, 40*time.Millisecond)
		collector.AddStep([]bucketing.Shape{decodes, prompt, prompt}, 90*time.Millisecond)
		collector.AddStep([]bucketing.Shape{decodes, sliver}, 41*time.Millisecond)
	}
	times := collector.Times()
	wantNear(t, "the decode", TypicalMillis(times[decodes].Steps), 40)
	wantNear(t, "the prompt", TypicalMillis(times[prompt].Steps), 25)
	if timing, found := times[sliver]; found {
		t.Errorf("a fortieth of a step was taken for a measurement: %v", timing)
	}
}

func TestACollectorTakesBoundedSpace(t *testing.T) {
	collector := NewCollector(blockSize)
	for i := range 2 * mostBuckets {
		for range 2 {
			collector.AddStep([]bucketing.Shape{decode(1, i)}, time.Duration(i+1)*time.Microsecond)
		}
	}
	collector.AddStep(nil, time.Second)
	collector.AddWarmup(bucketing.Shape{}, time.Second, 1)
	if got := len(collector.Times()); got != mostBuckets || len(collector.window) > windowSteps {
		t.Errorf("holds %d buckets and %d steps", got, len(collector.window))
	}
}

func TestMisfitIgnoresTheLevelOfTheHost(t *testing.T) {
	perSequence := []bucketing.Term{{Feature: bucketing.Sequences, Rate: 1}}
	earlier := &bucketing.CostModel{Step: bucketing.Formula{Decode: perSequence}}
	for _, test := range []struct {
		millis []float64 // of batches of 1, 2 and 3
		want   float64
	}{
		{nil, 0},
		{[]float64{4, 8, 12}, 0},
		{[]float64{4, 8, 18}, 0.5},
		{[]float64{3, 8, 12}, 0.25},
	} {
		fitted := &bucketing.CostModel{}
		for i, millis := range test.millis {
			fitted.Measured = append(fitted.Measured, bucketing.Measurement{Bucket: decode(i+1, 1), Millis: millis})
		}
		if got := Misfit(earlier, fitted); got != test.want {
			t.Errorf("times of %v: misfit %v, want %v", test.millis, got, test.want)
		}
	}
}
