package report

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

const (
	heatColumns, heatRows = 64, 40
	heatShades            = 7 // as in page.css
	// maxMarks is the most buckets that a map draws one by one, with their borders.
	maxMarks = 600
	// A bucket with one step in busyOneIn is busy. The axes give most room to those.
	busyOneIn = 1000
)

var (
	removedKey = key{"bucket first", "removed"}
	addedKey   = key{"bucket second", "added"}
	missedKey  = key{"missed", "steps with no bucket"}
)

func trafficSection(sets []judged) section {
	last := sets[len(sets)-1]
	s := section{
		Title: "Traffic and buckets",
		Intro: "Each bucket serves the area below it and to its left, as far as the lines. " +
			"The tinted area is what a safe set must cover.",
	}
	for _, v := range viewsOf(last.Rules) {
		m, ok := newHeatMap(v, sets)
		switch {
		case !ok:
		case len(sets) == 1:
			s.Cards = append(s.Cards, m.card(v.title, last, nil, key{}))
		default:
			first := sets[0]
			s.Cards = append(s.Cards,
				m.card(v.title+", before", first, first.loaded.Without(last.loaded), removedKey),
				m.card(v.title+", after", last, last.loaded.Without(first.loaded), addedKey))
		}
	}
	return s
}

// heatMap draws one view. Its axes hold every set, so that the maps of two sets can be compared.
// A bucket stands at the top right corner of the area that it serves.
type heatMap struct {
	view view
	x, y axis
}

// newHeatMap returns false if the view has nothing to show.
func newHeatMap(v view, sets []judged) (heatMap, bool) {
	var busyX, busyY []int
	var mostX, mostY int
	reach := func(shape bucketing.Shape) {
		x, y := v.place(shape)
		mostX = max(mostX, x)
		mostY = max(mostY, y)
	}
	for _, set := range sets {
		for _, load := range v.loads(set) {
			reach(load.Bucket)
			if v.sizesOnly || load.Steps >= set.verdict.Steps/busyOneIn {
				x, y := v.place(load.Bucket)
				busyX = append(busyX, x)
				busyY = append(busyY, y)
			}
		}
		for _, region := range v.clip(set.Rules.Admissible()) {
			reach(region.Largest())
		}
		for shape := range set.usage {
			if v.shows(shape) {
				reach(shape)
			}
		}
	}
	m := heatMap{view: v, x: sizeAxis(across, v.x.least, mostX, busyX), y: sizeAxis(upward, v.y.least, mostY, busyY)}
	return m, mostX > 0
}

// card draws the buckets of set over its traffic. Those in changed are marked as change says.
func (m heatMap) card(title string, set judged, changed bucketing.Set, change key) card {
	c := &chart{XLabel: m.view.x.label, YLabel: m.view.y.label, XTicks: m.x.ticks, YTicks: m.y.ticks}
	m.fill(c.layer("admissible"), set.Rules.Admissible())
	if m.view.sizesOnly {
		m.drawBars(c, set)
	} else {
		m.drawHeat(c, set)
	}
	uncovered := c.layer("uncovered")
	m.fill(uncovered, set.verdict.Uncovered)

	loads := m.view.loads(set)
	if len(loads) > maxMarks {
		m.drawDots(c, loads)
	} else {
		m.drawBorders(c.layer("border"), set)
		m.drawMarks(c, set, changed, change)
	}
	if uncovered.data != nil {
		c.explain(key{"uncovered", "no bucket"})
	}
	return card{Title: title, Note: counted(len(loads), "bucket"), Chart: c}
}

// area is where a region is drawn.
func (m heatMap) area(r bucketing.Region) box {
	left, bottom := m.view.place(r.Smallest())
	right, top := m.view.place(r.Largest())
	return m.between(left-1, bottom-1, right, top)
}

func (m heatMap) between(left, bottom, right, top int) box {
	return box{m.x.at(float64(left)), m.y.at(float64(bottom)), m.x.at(float64(right)), m.y.at(float64(top))}
}

// corner is where a bucket is drawn.
func (m heatMap) corner(bucket bucketing.Shape) (x, y float64) {
	area := m.area(bucketing.Box(bucket, bucket))
	return area.right, area.top
}

func (m heatMap) fill(p *path, regions []bucketing.Region) {
	for _, region := range m.view.clip(regions) {
		p.box(m.area(region))
	}
}

// cell is a part of a map, with the steps that ran in it and those of them that had no bucket.
type cell struct {
	area          box
	steps, missed int64
}

// tally returns the cells that have traffic, in a grid with these edges, and the most steps in one.
func (m heatMap) tally(set judged, columns, rows []int) (cells []cell, most int64) {
	grid := make([]cell, len(columns)*len(rows))
	for shape, steps := range set.usage {
		if m.view.shows(shape) {
			x, y := m.view.place(shape)
			column, _ := slices.BinarySearch(columns[1:], x)
			row, _ := slices.BinarySearch(rows[1:], y)
			grid[row*len(columns)+column].steps += steps
			grid[row*len(columns)+column].missed += set.misses.usage[shape]
		}
	}
	for i, c := range grid {
		if c.steps > 0 {
			column, row := i%len(columns), i/len(columns)
			c.area = m.between(columns[column], rows[row], columns[column+1], rows[row+1])
			cells = append(cells, c)
			most = max(most, c.steps)
		}
	}
	return cells, most
}

// drawHeat shades each cell by the logarithm of its steps. A cell with a miss is red instead.
func (m heatMap) drawHeat(c *chart, set judged) {
	cells, most := m.tally(set, m.x.bins(heatColumns), m.y.bins(heatRows))
	if most == 0 {
		return
	}
	var shades [heatShades]*path
	for i := range shades {
		shades[i] = c.layer(fmt.Sprintf("heat shade%d", i))
	}
	missed := c.layer("heat missed")
	c.explain(key{"ramp", "1 to " + whole(most) + " steps a cell"})
	for _, cell := range cells {
		if cell.missed > 0 {
			missed.box(cell.area)
			c.explain(missedKey)
			continue
		}
		shade := int(heatShades * math.Log(float64(cell.steps)) / math.Log(float64(most+1)))
		shades[min(shade, heatShades-1)].box(cell.area)
	}
}

// drawBars draws a histogram, in which the misses are the red part of a bar.
func (m heatMap) drawBars(c *chart, set judged) {
	// A bar is at least this high, so that rare steps show.
	const leastHeight = 0.5

	cells, most := m.tally(set, m.x.bins(2*heatColumns), []int{0, 1})
	c.YLabel, c.YTicks = "", nil
	if most == 0 {
		return
	}
	height := linearAxis(upward, max(6, 1.1*float64(most)), compact)
	c.YLabel, c.YTicks = "steps", height.ticks
	bar := func(p *path, area box, steps int64) {
		area.top = min(height.at(float64(steps)), area.bottom-leastHeight)
		p.box(area)
	}
	all, missed := c.layer("heat shade4"), c.layer("heat missed")
	c.explain(key{"shade4", "steps"})
	for _, cell := range cells {
		bar(all, cell.area, cell.steps)
		if cell.missed > 0 {
			bar(missed, cell.area, cell.missed)
			c.explain(missedKey)
		}
	}
}

// drawDots draws more buckets than can be told apart, with one dot for those that would overlap.
func (m heatMap) drawDots(c *chart, loads []bucketing.BucketLoad) {
	dots := c.layer("dots")
	drawn := map[[2]int]bool{}
	for _, load := range loads {
		x, y := m.corner(load.Bucket)
		spot := [2]int{int(x), int(y)}
		if !drawn[spot] {
			drawn[spot] = true
			dots.segment(x, y, x, y)
		}
	}
	c.explain(key{"bucket", whole(len(loads)) + " buckets, too many to tell apart"})
}

func (m heatMap) drawMarks(c *chart, set judged, changed bucketing.Set, change key) {
	legend := map[string]key{}
	for _, load := range m.view.loads(set) {
		style := key{"bucket", "bucket"}
		switch {
		case changed.Contains(load.Bucket):
			style = change
		case load.Steps == 0 && set.usage != nil:
			style = key{"bucket idle", "bucket with no traffic"}
		}
		legend[style.Class] = style

		tip := load.Bucket.String()
		if set.usage != nil {
			tip += ": " + counted(load.Steps, "step")
		}
		if load.Steps > 0 {
			tip += ", " + percent(share(load.WastedMillis, load.Millis)) + " of its time is padding"
		}
		x, y := m.corner(load.Bucket)
		c.Marks = append(c.Marks, mark{Class: style.Class, X: x, Y: y, Tip: tip})
	}
	for _, class := range slices.Sorted(maps.Keys(legend)) {
		c.explain(legend[class])
	}
}

// drawBorders draws a line wherever the engine's lookup gives two neighbouring shapes two buckets.
func (m heatMap) drawBorders(p *path, set judged) {
	v := m.view
	lookup := set.Rules.Lookup(set.loaded)
	changesAfter := func(shape bucketing.Shape, d dimension) bool {
		next := shape
		*d.of(&next)++
		return next.Validate() == nil && lookup(next) != lookup(shape)
	}
	smallest := bucketing.Shape{Phase: v.phase, Batch: v.batches.Min, Query: 1}
	largest := smallest
	*v.x.of(&largest) = int(m.x.high)
	*v.y.of(&largest) = int(m.y.high)
	cuts := bucketing.CutsOf(set.loaded.Phase(v.phase))
	for region := range bucketing.Box(smallest, largest).Split(cuts) {
		area := m.area(region)
		if changesAfter(region.Largest(), v.x) {
			p.segment(area.right, area.bottom, area.right, area.top)
		}
		if !v.sizesOnly && changesAfter(region.Largest(), v.y) {
			p.segment(area.left, area.top, area.right, area.top)
		}
	}
}
