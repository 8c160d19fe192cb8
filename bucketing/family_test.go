package bucketing_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// spread is the largest time of a shape in a family over the smallest.
func spread(family []bucketing.Cost, shape bucketing.Shape) float64 {
	least, most := math.Inf(1), 0.0
	for _, cost := range family {
		least = min(least, cost.StepMillis(shape))
		most = max(most, cost.StepMillis(shape))
	}
	return most / least
}

// measuredOnSmallBatches is the reference cost, as if only decodes of up to 8 sequences had been timed.
func measuredOnSmallBatches() *bucketing.CostModel {
	model := bucketing.UnmeasuredCost(128)
	for batch := 1; batch <= 8; batch *= 2 {
		for blocks := 8; blocks <= 256; blocks *= 2 {
			bucket := bucketing.DecodeShape(batch, blocks)
			millis := bucketing.ReferenceCost(128).StepMillis(bucket)
			model.Measured = append(model.Measured, bucketing.Measurement{Bucket: bucket, Millis: millis})
		}
	}
	return model
}

func TestATrustedCostIsItsOwnFamily(t *testing.T) {
	cost := bucketing.ReferenceCost(128)
	if family := cost.Family(); len(family) != 1 || family[0] != bucketing.Cost(cost) {
		t.Errorf("got %v", family)
	}
}

func TestAFamilySpreadsOnlyWhereNothingWasMeasured(t *testing.T) {
	family := measuredOnSmallBatches().Family()
	for _, test := range []struct {
		shape       bucketing.Shape
		least, most float64
	}{
		{bucketing.DecodeShape(4, 64), 1, 1},
		{bucketing.DecodeShape(6, 200), 1, 1.03},
		{bucketing.DecodeShape(256, 256), 1.5, math.Inf(1)},
		{bucketing.PrefillShape(1, 4096, 200), 2, math.Inf(1)},
	} {
		if got := spread(family, test.shape); got < test.least || got > test.most {
			t.Errorf("%v: the members are %.3f times apart, want %v to %v", test.shape, got, test.least, test.most)
		}
	}
}

func TestNoMemberOfAFamilyFallsAsAShapeGrows(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	size := func() int { return 1 << rng.IntN(12) }
	for _, model := range []*bucketing.CostModel{bucketing.UnmeasuredCost(128), measuredOnSmallBatches()} {
		for member, cost := range model.Family() {
			for range 500 {
				small := bucketing.PrefillShape(1, size(), size())
				large := bucketing.PrefillShape(1, small.Query+rng.IntN(size()), small.Blocks+rng.IntN(size()))
				if rng.IntN(2) == 0 {
					small, large = bucketing.DecodeShape(small.Query, small.Blocks), bucketing.DecodeShape(large.Query, large.Blocks)
				}
				if millis := cost.StepMillis(small); !(millis > 0 && millis <= cost.StepMillis(large)) {
					t.Fatalf("member %d: %v takes %v, and %v takes %v", member, small, millis, large, cost.StepMillis(large))
				}
			}
		}
	}
}
