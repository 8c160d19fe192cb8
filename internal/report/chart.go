package report

import (
	"fmt"
	"math"
	"slices"
)

// The plot area within a chart's view box, which page.html sets to 560 by 340.
const (
	plotLeft, plotRight = 58.0, 540.0
	plotTop, plotBottom = 14.0, 292.0
)

// chart is a plot in view-box coordinates. Classes are those of page.css.
type chart struct {
	XLabel, YLabel string
	XTicks, YTicks []tick
	Gridded        bool
	Paths          []*path
	Marks          []mark
	Legend         []key
}

type tick struct {
	At    float64
	Label string
}

type key struct{ Class, Text string }

// mark is a point with a tooltip, and maybe a label, which LabelEnd puts on its left.
type mark struct {
	Class, Tip, Label string
	X, Y              float64
	LabelEnd          bool
}

type path struct {
	Class string
	data  []byte
}

// D is the path's data.
func (p *path) D() string { return string(p.data) }

// layer starts a path, above those before it.
func (c *chart) layer(class string) *path {
	c.Paths = append(c.Paths, &path{Class: class})
	return c.Paths[len(c.Paths)-1]
}

// explain adds a class to the legend, once.
func (c *chart) explain(class, text string) {
	if !slices.Contains(c.Legend, key{class, text}) {
		c.Legend = append(c.Legend, key{class, text})
	}
}

func (p *path) box(x0, y0, x1, y1 float64) {
	p.data = fmt.Appendf(p.data, "M%g %gH%gV%gH%gZ", x0, y0, x1, y1, x0)
}

func (p *path) segment(x0, y0, x1, y1 float64) {
	p.data = fmt.Appendf(p.data, "M%g %gL%g %g", x0, y0, x1, y1)
}

// extend continues a line to a point.
func (p *path) extend(x, y float64) {
	verb := 'L'
	if p.data == nil {
		verb = 'M'
	}
	p.data = fmt.Appendf(p.data, "%c%g %g", verb, x, y)
}

// axis maps the values from low to high onto the coordinates from start to end. It is linear for
// the first knee or so above low, and logarithmic beyond. A knee of 0 means linear throughout.
type axis struct{ low, high, knee, start, end float64 }

func across(low, high, knee float64) axis { return axis{low, high, knee, plotLeft, plotRight} }
func upward(low, high, knee float64) axis { return axis{low, high, knee, plotBottom, plotTop} }

// at is the coordinate of a value, held within the plot and rounded to a tenth.
func (a axis) at(value float64) float64 {
	part, all := min(max(value, a.low), a.high)-a.low, a.high-a.low
	if a.knee > 0 {
		part, all = math.Log1p(part/a.knee), math.Log1p(all/a.knee)
	}
	return math.Round(10*(a.start+(a.end-a.start)*part/all)) / 10
}

// value is what stands at some fraction of the axis's length.
func (a axis) value(fraction float64) float64 {
	if a.knee == 0 {
		return a.low + fraction*(a.high-a.low)
	}
	return a.low + a.knee*math.Expm1(fraction*math.Log1p((a.high-a.low)/a.knee))
}

// ticks labels those of values that are on the axis and have room. Earlier ones come first.
func (a axis) ticks(label func(float64) string, values ...float64) []tick {
	room := 20.0
	if a.start < a.end {
		room = 46
	}
	var ticks []tick
	for _, value := range values {
		at := a.at(value)
		if value >= a.low && value <= a.high && !slices.ContainsFunc(ticks, func(t tick) bool { return math.Abs(t.At-at) < room }) {
			ticks = append(ticks, tick{at, label(value)})
		}
	}
	return ticks
}

// roundSteps returns up to seven round values, from 0 to the first that reaches most.
func roundSteps(most float64) []float64 {
	step := math.Pow(10, math.Floor(math.Log10(most/6)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if 6*step*factor >= most {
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

// linear returns an axis from 0 to a round value at or above most, and its ticks.
func linear(direction func(low, high, knee float64) axis, most float64, label func(float64) string) (axis, []tick) {
	values := roundSteps(max(most, 1e-3))
	a := direction(0, values[len(values)-1], 0)
	return a, a.ticks(label, values...)
}

// logMillis returns a logarithmic axis that holds the times from least to most, and its ticks.
func logMillis(direction func(low, high, knee float64) axis, least, most float64) (axis, []tick) {
	least = max(least, 1e-3) / 1.5
	a := direction(least, max(most, least*1.5)*1.5, least)
	var values []float64
	for _, digit := range []float64{1, 5, 2} {
		for power := -3; power < 10; power++ {
			values = append(values, digit*math.Pow10(power))
		}
	}
	return a, a.ticks(millis, values...)
}

// crowds reports whether the labels of two marks could overlap.
func (m mark) crowds(other mark) bool {
	return math.Abs(m.X-other.X) < 80 && math.Abs(m.Y-other.Y) < 16
}
