// Package costfit turns the times that an engine reports into a cost model for the planner.
//
// A [Collector] takes whole engine steps and warmups, and gives the [bucketing.Times] that a
// recording holds. [FromTimes] fits a model to those.
package costfit

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/sizing/regress"
)

const (
	// A bucket counts as measured once fewestAgreeing of its times lie within agreement of the
	// typical one. Delays vary widely, so disturbed steps seldom agree by chance.
	fewestAgreeing = 3
	agreement      = 1.1

	// fewestMeasured buckets are needed for step times to be fitted at all.
	fewestMeasured = 3
	// mostMeasured buckets of each phase are kept in a model, since every price looks at them all.
	mostMeasured = 128
)

// FromTimes returns the cost that times show, for shapes whose blocks hold blockSize tokens.
//
// The step times of buckets that ran often enough are kept as they were measured, and a formula
// gives the rest. Traffic never reaches every shape, so the model is always marked Assumed. If there
// are too few step times, or they cannot be those of a device, the step cost is that of
// [bucketing.UnmeasuredCost] and Measured is empty. Warmup time and memory are fitted either way.
func FromTimes(times bucketing.Times, blockSize int) *bucketing.CostModel {
	var steps, warmups, sizes []regress.Point
	for _, bucket := range slices.SortedFunc(maps.Keys(times), bucketing.Shape.Compare) {
		timing := times[bucket]
		steps = appendPoint(steps, bucket, blockSize, TypicalMillis(timing.Steps), timing.Steps.Count())
		warmups = appendPoint(warmups, bucket, blockSize, timing.WarmupSeconds, 1)
		sizes = appendPoint(sizes, bucket, blockSize, float64(timing.GraphBytes), 1)
	}
	model := bucketing.UnmeasuredCost(blockSize)
	model.Compile, _ = regress.Formula(regress.Robust, warmups, regress.Flat())
	model.Memory, _ = regress.Formula(regress.Robust, sizes, regress.Flat())

	measured := slices.DeleteFunc(slices.Clone(steps), func(p regress.Point) bool {
		_, agreeing := typical(times[p.Shape].Steps)
		return agreeing < fewestAgreeing
	})
	if len(measured) < fewestMeasured || ignoresSize(measured) {
		return model
	}
	model.Step, _ = regress.Formula(regress.Robust, steps, bucketing.ReferenceCost(blockSize).Step)
	model.Measured = neverFalling(measured)

	var passes int64
	for _, p := range steps {
		passes += p.Repeats
	}
	model.Name = fmt.Sprintf("recorded (fitted to the times of %d passes in %d buckets)", passes, len(steps))
	return model
}

// appendPoint adds a point, unless its value is unknown.
func appendPoint(
	points []regress.Point, bucket bucketing.Shape, blockSize int, value float64, repeats int64,
) []regress.Point {
	if value > 0 && !math.IsInf(value, 0) {
		return append(points, regress.Point{Shape: bucket, BlockSize: blockSize, Value: value, Repeats: repeats})
	}
	return points
}

// ignoresSize reports whether buckets of very different sizes all took the same time. That is what
// one sees by timing a call that returns before the device has finished. A plan made on such times
// would take padding to be free.
func ignoresSize(points []regress.Point) bool {
	const (
		wideRange = 4.0  // by the reference cost, of the slowest bucket over the fastest
		sameTime  = 1.25 // the same ratio, as measured
	)
	reference := bucketing.ReferenceCost(points[0].BlockSize)
	var expected, measured []float64
	for _, p := range points {
		expected = append(expected, reference.StepMillis(p.Shape))
		measured = append(measured, p.Value)
	}
	return slices.Max(expected) >= wideRange*slices.Min(expected) &&
		slices.Max(measured) < sameTime*slices.Min(measured)
}

// neverFalling returns the points as measurements in which no bucket is slower than one that it
// fits in. Where two disagree on that, the one with fewer passes gives way.
func neverFalling(points []regress.Point) []bucketing.Measurement {
	slices.SortStableFunc(points, func(a, b regress.Point) int { return cmp.Compare(b.Repeats, a.Repeats) })

	var accepted bucketing.CostModel
	perPhase := map[bucketing.Phase]int{}
	for _, p := range points {
		if perPhase[p.Shape.Phase] == mostMeasured {
			continue
		}
		perPhase[p.Shape.Phase]++

		least, most := accepted.Bounds(p.Shape)
		measurement := bucketing.Measurement{Bucket: p.Shape, Millis: max(least, min(fourDigits(p.Value), most))}
		at, _ := slices.BinarySearchFunc(accepted.Measured, measurement, func(a, b bucketing.Measurement) int {
			return a.Bucket.Compare(b.Bucket)
		})
		accepted.Measured = slices.Insert(accepted.Measured, at, measurement)
	}
	return accepted.Measured
}

// fourDigits rounds a positive time to four significant digits. People read these in a plan, and
// the further digits mean nothing.
func fourDigits(millis float64) float64 {
	scale := math.Pow(10, max(0, 3-math.Floor(math.Log10(millis))))
	return math.Round(millis*scale) / scale
}
