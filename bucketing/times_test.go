package bucketing_test

import (
	"math"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func TestAHistogramHoldsTimesToWithinTwoPercent(t *testing.T) {
	histogram := bucketing.Histogram{}
	for _, millis := range []float64{250, 0.3, 7, 7.01} {
		histogram.Observe(millis)
	}
	want := []bucketing.Bin{{Millis: 0.3, Count: 1}, {Millis: 7, Count: 2}, {Millis: 250, Count: 1}}
	if diff := cmp.Diff(want, histogram.Bins(), cmpopts.EquateApprox(0.02, 0)); diff != "" {
		t.Error(diff)
	}
	if got := histogram.Quantile(0.5); math.Abs(got/7-1) > 0.02 {
		t.Errorf("the median is %g", got)
	}
	if total := histogram.TotalMillis(); histogram.Count() != 4 || math.Abs(total/264.31-1) > 0.02 {
		t.Errorf("%d times add up to %g", histogram.Count(), total)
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
