package auto

import (
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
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
	rules := deploy(t, t.TempDir(), limits).rules
	fine, coarse := rules.Default(), bucketing.NewSet(prefill(1, 1024, 32), decode(16, 300))
	for name, test := range map[string]struct {
		buckets bucketing.Set
		millis  [3]float64
		want    string
	}{
		"the usual noise":          {coarse, [3]float64{10.4, 11.8, 16.5}, "last"},
		"a slower host":            {coarse, [3]float64{20, 24, 32}, "last"},
		"more noise, and no harm":  {fine, [3]float64{10, 12, 19}, "last"},
		"more noise, past a bound": {coarse, [3]float64{10, 12, 19}, "fitted"},
		"a cliff":                  {fine, [3]float64{10, 12, 24}, "fitted"},
	} {
		last := configfiles.File{Buckets: test.buckets}
		last.Criteria.Cost = measuredAt("last", [3]float64{10, 12, 16})
		if got := steadyCost(rules, last, measuredAt("fitted", test.millis)).Name; got != test.want {
			t.Errorf("%s: got the %s cost", name, got)
		}
	}

	guessed := configfiles.File{Buckets: fine, Criteria: bucketing.Criteria{Cost: bucketing.UnmeasuredCost(128)}}
	if got := steadyCost(rules, guessed, measuredAt("fitted", [3]float64{10, 12, 16})).Name; got != "fitted" {
		t.Error("a guess was kept in place of measurements")
	}
}
