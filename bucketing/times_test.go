package bucketing_test

import (
	"math"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func TestAHistogramGivesQuantilesWithinTwoPercent(t *testing.T) {
	histogram := bucketing.Histogram{}
	if got := histogram.Quantile(0.5); got != 0 {
		t.Errorf("an empty histogram has the median %g", got)
	}
	for millis := 1; millis <= 100; millis++ {
		histogram.Observe(float64(millis))
	}
	for share, want := range map[float64]float64{0: 1, 0.25: 25, 0.5: 50, 1: 100} {
		if got := histogram.Quantile(share); math.Abs(got/want-1) > 0.02 {
			t.Errorf("quantile %g is %g, want %g", share, got, want)
		}
	}
	if got := histogram.CountBetween(1.5, 5.5); got != 4 {
		t.Errorf("counted %d times from 2 to 5", got)
	}
}

func TestAHistogramTakesAnyNumber(t *testing.T) {
	histogram := bucketing.Histogram{}
	for _, millis := range []float64{0, -1, math.NaN(), 1e-300, math.Inf(1)} {
		histogram.Observe(millis)
	}
	if diff := cmp.Diff(bucketing.Histogram{bucketing.MinBin: 1, bucketing.MaxBin: 1}, histogram); diff != "" {
		t.Error(diff)
	}
}

func TestTimesAddUpWithoutSharingMemory(t *testing.T) {
	bucket := bucketing.DecodeShape(1, 1)
	first := bucketing.Times{bucket: {Steps: bucketing.Histogram{0: 2}, WarmupSeconds: 3, GraphBytes: 10}}
	sum := bucketing.Times{}
	sum.Add(first)
	sum.Add(bucketing.Times{bucket: {Steps: bucketing.Histogram{0: 1, 5: 1}, WarmupSeconds: 1, GraphBytes: 20}})

	want := bucketing.Times{bucket: {Steps: bucketing.Histogram{0: 3, 5: 1}, WarmupSeconds: 3, GraphBytes: 20}}
	if diff := cmp.Diff(want, sum); diff != "" || first[bucket].Steps.Count() != 2 {
		t.Errorf("the first is now %v; %s", first, diff)
	}
}
