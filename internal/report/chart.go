package report

import (
	"fmt"
	"math"
	"slices"
)

// chart is a plot. Its coordinates are percentages of the plot's width and height, from the top left.
// The page stretches only the paths to fit, so text and points have one size on any screen. Classes
// are those of page.css.
type chart struct {
	XLabel, YLabel string
	XTicks, YTicks []tick
	Gridded        bool
	Paths          []*path
	Marks          []mark
	Legend         []key
}

// newGraph returns a chart with grid lines, for lines and points.
func newGraph(xLabel string, x axis, yLabel string, y axis) *chart {
	return &chart{XLabel: xLabel, YLabel: yLabel, XTicks: x.ticks, YTicks: y.ticks, Gridded: true}
}

// key is an entry of a legend.
type key struct{ Class, Text string }

// mark is a point with a tooltip, and maybe a label, which LabelLeft puts on its left.
type mark struct {
	Class, Tip, Label string
	X, Y              float64
	LabelLeft         bool
}

// The room that a mark's label takes on the narrowest screen.
const (
	labelWidth  = 30
	labelHeight = 7
)

// addLabelled adds a mark. If its label would overlap another, it leaves the naming to the legend.
func (c *chart) addLabelled(m mark) {
	m.LabelLeft = m.X > 100-labelWidth
	crowds := func(other mark) bool {
		return math.Abs(m.X-other.X) < labelWidth && math.Abs(m.Y-other.Y) < labelHeight
	}
	if slices.ContainsFunc(c.Marks, crowds) {
		m.Label = ""
	}
	c.Marks = append(c.Marks, m)
}

// layer starts a path, above those before it.
func (c *chart) layer(class string) *path {
	p := &path{Class: class}
	c.Paths = append(c.Paths, p)
	return p
}

// explain adds an entry to the legend, once.
func (c *chart) explain(entry key) {
	if !slices.Contains(c.Legend, entry) {
		c.Legend = append(c.Legend, entry)
	}
}

// path is an SVG path.
type path struct {
	Class string
	data  []byte
}

// D is the path's data.
func (p *path) D() string { return string(p.data) }

// box is a rectangle, by two opposite corners.
type box struct{ left, bottom, right, top float64 }

func (p *path) box(b box) {
	p.data = fmt.Appendf(p.data, "M%g %gH%gV%gH%gZ", b.left, b.bottom, b.right, b.top, b.left)
}

func (p *path) segment(x0, y0, x1, y1 float64) {
	p.data = fmt.Appendf(p.data, "M%g %gL%g %g", x0, y0, x1, y1)
}

// extend continues a line to a point. A line of one point is drawn as a dot.
func (p *path) extend(x, y float64) {
	if p.data == nil {
		p.segment(x, y, x, y)
		return
	}
	p.data = fmt.Appendf(p.data, "L%g %g", x, y)
}
