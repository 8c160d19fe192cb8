package report

import (
	"math"
	"slices"
)

// direction is the way in which an axis runs.
type direction bool

const (
	across direction = false
	upward direction = true
)

// axis maps the values from low to high onto a side of a chart. It is linear for about the first
// knee above low, and logarithmic beyond. A knee of 0 means linear throughout.
type axis struct {
	direction       direction
	low, high, knee float64
	ticks           []tick
}

// tick is a label on an axis. A Minor one is left out where the chart is narrow.
type tick struct {
	At    float64
	Label string
	Minor bool
}

// at is the coordinate of a value, held within the plot and rounded to a hundredth.
func (a axis) at(value float64) float64 {
	part := min(max(value, a.low), a.high) - a.low
	all := a.high - a.low
	if a.knee > 0 {
		part = math.Log1p(part / a.knee)
		all = math.Log1p(all / a.knee)
	}
	fraction := part / all
	if a.direction == upward {
		fraction = 1 - fraction
	}
	return math.Round(100*100*fraction) / 100
}

// value is what stands at some fraction of the axis's length.
func (a axis) value(fraction float64) float64 {
	if a.knee == 0 {
		return a.low + fraction*(a.high-a.low)
	}
	return a.low + a.knee*math.Expm1(fraction*math.Log1p((a.high-a.low)/a.knee))
}

// The least distance between two ticks, as a percentage of the axis.
const (
	roomUpward       = 8
	roomAcross       = 12
	roomAcrossNarrow = 19
)

// labelled returns the axis with a tick at each of values that is on it and has room. Earlier values
// have the first claim.
func (a axis) labelled(label func(float64) string, values ...float64) axis {
	rooms := []float64{roomAcrossNarrow, roomAcross}
	if a.direction == upward {
		rooms = []float64{roomUpward}
	}
	for pass, room := range rooms {
		for _, value := range values {
			at := a.at(value)
			crowded := slices.ContainsFunc(a.ticks, func(t tick) bool { return math.Abs(t.At-at) < room })
			if value >= a.low && value <= a.high && !crowded {
				a.ticks = append(a.ticks, tick{At: at, Label: label(value), Minor: pass > 0})
			}
		}
	}
	return a
}

// linearAxis runs from 0 to a round value at or above most.
func linearAxis(way direction, most float64, label func(float64) string) axis {
	values := roundSteps(max(most, 1e-3))
	return axis{direction: way, high: values[len(values)-1]}.labelled(label, values...)
}

// roundSteps returns up to seven round values, from 0 to the first that reaches most.
func roundSteps(most float64) []float64 {
	const steps = 6
	step := math.Pow(10, math.Floor(math.Log10(most/steps)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if steps*step*factor >= most {
			step *= factor
			break
		}
	}
	values := []float64{0}
	for values[len(values)-1] < most {
		values = append(values, float64(len(values))*step)
	}
	return values
}

// timeAxis is logarithmic, and holds the milliseconds from least to most.
func timeAxis(way direction, least, most float64) axis {
	const margin = 1.5
	least = max(least, 1e-3)
	a := axis{direction: way, low: least / margin, high: max(most, least) * margin, knee: least / margin}
	var values []float64
	for _, digit := range []float64{1, 5, 2} {
		for power := -3; power < 10; power++ {
			values = append(values, digit*math.Pow10(power))
		}
	}
	return a.labelled(millis, values...)
}

// sizeAxis holds the sizes from least to most, where the size n takes up the stretch from n-1 to n.
// It is bent so that the middle one of busy is near its middle.
func sizeAxis(way direction, least, most int, busy []int) axis {
	a := axis{direction: way, low: float64(least - 1), high: float64(max(most, least))}
	busy = slices.Compact(slices.Sorted(slices.Values(append(busy, most))))
	middle := float64(busy[(len(busy)-1)/2]) - a.low
	length := a.high - a.low
	if length > 2.5*middle {
		a.knee = max(middle*middle/(length-2*middle), length/1024, 1)
	}
	values := []float64{a.high, a.low + 1}
	for size := float64(1 << 24); size >= 1; size /= 2 {
		values = append(values, size)
	}
	return a.labelled(figure, values...)
}

// bins cuts the axis into about count even stretches that end on whole numbers, and returns their
// edges.
func (a axis) bins(count int) []int {
	edges := make([]int, count+1)
	for i := range edges {
		edges[i] = int(math.Round(a.value(float64(i) / float64(count))))
	}
	return slices.Compact(edges)
}
