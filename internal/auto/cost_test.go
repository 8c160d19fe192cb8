package auto

import (
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// measuredAt is a cost with these times for three buckets.
func measuredAt(name string, millis [3]float64) *bucketing.CostModel {
	cost := bucketing.UnmeasuredCost(128)
	cost.Name = name
	for i, each := range millis {
		cost.Measured = append(cost.Measured, bucketing.Measurement{Bucket: decode(1<<i, 10<<i), Millis: each})
	}
	return cost
}

func TestTheLastCostStaysUntilTheTimesContradictIt(t *testing.T) {
	last := measuredAt("last", [3]float64{10, 12, 16})
	for millis, want := range map[[3]float64]string{
		{10.4, 11.8, 16.5}: "last",
		{20, 24, 32}:       "last",
		{10, 12, 20}:       "fitted",
	} {
		if got := steadyCost(last, measuredAt("fitted", millis)).Name; got != want {
			t.Errorf("for %v, got the %s cost", millis, got)
		}
	}
	if got := steadyCost(bucketing.UnmeasuredCost(128), last); got != last {
		t.Error("a guess was kept in place of measurements")
	}
}
