package report

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

const (
	heatColumns, heatRows = 64, 40
	heatShades            = 7 // as in page.css
	// maxMarks is the most buckets that a map draws one by one, with their borders.
	maxMarks = 600
	// A bucket with one step in busyOneIn is busy. The axes give most room to those.
	busyOneIn = 1000
)

// dimension is one side of a map.
type dimension struct {
	label string
	least int
	of    func(*bucketing.Shape) *int
}

func (d dimension) get(shape bucketing.Shape) int { return *d.of(&shape) }

func batchOf(s *bucketing.Shape) *int  { return &s.Batch }
func queryOf(s *bucketing.Shape) *int  { return &s.Query }
func blocksOf(s *bucketing.Shape) *int { return &s.Blocks }

// view is a flat slice through the shapes of one phase.
type view struct {
	title   string
	phase   bucketing.Phase
	batches bucketing.Interval
	x, y    dimension
	// sizesOnly is for engines whose buckets have one dimension. y is then the number of steps.
	sizesOnly bool
}

func viewsOf(rules bucketing.Rules) []view {
	all, several := bucketing.Interval{Min: 1, Max: bucketing.MaxBatch}, bucketing.Interval{Min: 2, Max: bucketing.MaxBatch}
	query, batch := dimension{"query length (tokens)", 1, queryOf}, dimension{"batch size", 1, batchOf}
	if engine := rules.Engine(); engine == vllm.Name || engine == sglang.Name {
		return []view{
			{"Prefill", bucketing.Prefill, all, dimension{"tokens in the step", 1, queryOf}, batch, true},
			{"Decode", bucketing.Decode, all, dimension{"requests in the step", 1, batchOf}, query, true},
		}
	}
	return []view{
		{"Prefill", bucketing.Prefill, bucketing.Interval{Min: 1, Max: 1}, query, dimension{"context (blocks)", 0, blocksOf}, false},
		{"Decode", bucketing.Decode, all, dimension{"KV blocks of the batch", 1, blocksOf}, batch, false},
		{"Prefill of several prompts", bucketing.Prefill, several, query, batch, false},
	}
}

func (v view) shows(shape bucketing.Shape) bool {
	return shape.Phase == v.phase && v.batches.Min <= shape.Batch && shape.Batch <= v.batches.Max
}

// clip returns the parts of regions that are in the view.
func (v view) clip(regions []bucketing.Region) (parts []bucketing.Region) {
	for _, r := range regions {
		r.Batch = bucketing.Interval{Min: max(r.Batch.Min, v.batches.Min), Max: min(r.Batch.Max, v.batches.Max)}
		if r.Phase == v.phase && r.Batch.Min <= r.Batch.Max {
			parts = append(parts, r)
		}
	}
	return parts
}

// place is where a step or bucket lies in the view.
func (v view) place(shape bucketing.Shape) (x, y int) {
	if v.sizesOnly {
		return shape.Size(), 1
	}
	return v.x.get(shape), v.y.get(shape)
}

// heatMap draws one view. Its axes hold every set, so that the maps of two sets can be compared.
// The value v takes up the stretch from v-1 to v, so a bucket is the corner of what it serves.
type heatMap struct {
	view
	x, y axis
}

// newHeatMap returns false if the view has nothing to show.
func newHeatMap(v view, sets []judged) (heatMap, bool) {
	var xs, ys []int
	var mostX, mostY int
	reach := func(shape bucketing.Shape) {
		x, y := v.place(shape)
		mostX, mostY = max(mostX, x), max(mostY, y)
	}
	for _, set := range sets {
		for _, load := range set.served.Buckets {
			if !v.shows(load.Bucket) {
				continue
			}
			reach(load.Bucket)
			if x, y := v.place(load.Bucket); load.Steps >= set.served.Steps/busyOneIn {
				xs, ys = append(xs, x), append(ys, y)
			}
		}
		for _, region := range v.clip(set.Rules.Admissible()) {
			reach(region.Largest())
		}
		for shape := range set.Usage {
			if v.shows(shape) {
				reach(shape)
			}
		}
	}
	return heatMap{v, centred(across, v.x.least, mostX, xs), centred(upward, v.y.least, mostY, ys)}, mostX > 0
}

// centred returns an axis that is bent so that the middle one of sizes is near its middle.
func centred(direction func(low, high, knee float64) axis, least, most int, sizes []int) axis {
	a := direction(float64(least-1), float64(max(most, least)), 0)
	slices.Sort(sizes)
	sizes = slices.Compact(append(sizes, most))
	if middle, all := float64(sizes[(len(sizes)-1)/2])-a.low, a.high-a.low; all > 2.5*middle {
		a.knee = max(middle*middle/(all-2*middle), all/1024, 1)
	}
	return a
}

func sizeTicks(a axis) []tick {
	values := []float64{a.high, a.low + 1}
	for size := float64(1 << 24); size >= 1; size /= 2 {
		values = append(values, size)
	}
	return a.ticks(figure, values...)
}

// draw puts the buckets of set over its traffic. Those in changed get the class and legend of change.
func (m heatMap) draw(set judged, changed bucketing.Set, change key) *chart {
	c := &chart{XLabel: m.view.x.label, YLabel: m.view.y.label, XTicks: sizeTicks(m.x), YTicks: sizeTicks(m.y)}
	m.fill(c.layer("admissible"), set.Rules.Admissible())
	if m.sizesOnly {
		m.drawBars(c, set.Usage)
	} else {
		m.drawHeat(c, set.Usage)
	}
	m.drawBuckets(c, set, changed, change)
	if len(m.clip(set.safety.Uncovered)) > 0 {
		c.explain("uncovered", "no bucket")
	}
	return c
}

func (m heatMap) corners(r bucketing.Region) (x0, y0, x1, y1 float64) {
	left, bottom := m.place(r.Smallest())
	right, top := m.place(r.Largest())
	return m.x.at(float64(left - 1)), m.y.at(float64(bottom - 1)), m.x.at(float64(right)), m.y.at(float64(top))
}

func (m heatMap) fill(p *path, regions []bucketing.Region) {
	for _, region := range m.clip(regions) {
		p.box(m.corners(region))
	}
}

// bins cuts an axis into about count even stretches that end on whole numbers.
func bins(a axis, count int) []int {
	edges := make([]int, count+1)
	for i := range edges {
		edges[i] = int(math.Round(a.value(float64(i) / float64(count))))
	}
	return slices.Compact(edges)
}

// tally returns the steps in each cell of a grid, row by row.
func (m heatMap) tally(usage bucketing.Usage, columns, rows []int) []int64 {
	steps := make([]int64, len(columns)*len(rows))
	for shape, count := range usage {
		if m.shows(shape) {
			x, y := m.place(shape)
			column, _ := slices.BinarySearch(columns[1:], x)
			row, _ := slices.BinarySearch(rows[1:], y)
			steps[row*len(columns)+column] += count
		}
	}
	return steps
}

func (m heatMap) drawHeat(c *chart, usage bucketing.Usage) {
	columns, rows := bins(m.x, heatColumns), bins(m.y, heatRows)
	steps := m.tally(usage, columns, rows)
	most := slices.Max(steps)
	if most == 0 {
		return
	}
	var shades [heatShades]*path
	for i := range shades {
		shades[i] = c.layer(fmt.Sprintf("heat shade%d", i))
	}
	for i, count := range steps {
		if column, row := i%len(columns), i/len(columns); count > 0 {
			shade := min(heatShades-1, int(heatShades*math.Log(float64(count))/math.Log(float64(most+1))))
			shades[shade].box(m.x.at(float64(columns[column])), m.y.at(float64(rows[row])),
				m.x.at(float64(columns[column+1])), m.y.at(float64(rows[row+1])))
		}
	}
	c.explain("ramp", "1 to "+whole(most)+" steps a cell")
}

func (m heatMap) drawBars(c *chart, usage bucketing.Usage) {
	columns := bins(m.x, 2*heatColumns)
	steps := m.tally(usage, columns, []int{0, 1})
	var height axis
	height, c.YTicks = linear(upward, max(6, 1.1*float64(slices.Max(steps))), compact)
	c.YLabel = "steps"
	bars := c.layer("heat shade4")
	for i, count := range steps {
		if count > 0 {
			bars.box(m.x.at(float64(columns[i])), plotBottom, m.x.at(float64(columns[i+1])), min(height.at(float64(count)), plotBottom-1))
			c.explain("shade4", "steps")
		}
	}
}

func (m heatMap) drawBuckets(c *chart, set judged, changed bucketing.Set, change key) {
	m.fill(c.layer("uncovered"), set.safety.Uncovered)
	loads := slices.DeleteFunc(slices.Clone(set.served.Buckets), func(load bucketing.BucketLoad) bool { return !m.shows(load.Bucket) })
	at := func(bucket bucketing.Shape) (float64, float64) {
		x, y := m.place(bucket)
		return m.x.at(float64(x)), m.y.at(float64(y))
	}
	if len(loads) > maxMarks {
		dots, drawn := c.layer("dots"), map[[2]int]bool{}
		for _, load := range loads {
			x, y := at(load.Bucket)
			if spot := [2]int{int(x / 4), int(y / 4)}; !drawn[spot] {
				drawn[spot] = true
				dots.segment(x, y, x, y)
			}
		}
		c.explain("bucket", whole(len(loads))+" buckets, too many to tell apart")
		return
	}
	m.drawBorders(c.layer("border"), set)
	legend := map[string]string{}
	for _, load := range loads {
		style := key{"bucket", "bucket"}
		if changed.Contains(load.Bucket) {
			style = change
		} else if load.Steps == 0 && len(set.Usage) > 0 {
			style = key{"bucket idle", "bucket with no traffic"}
		}
		x, y := at(load.Bucket)
		c.Marks = append(c.Marks, mark{Class: style.Class, X: x, Y: y, Tip: fmt.Sprintf("%v: %s steps, %s of its time is padding",
			load.Bucket, whole(load.Steps), percent(share(load.WastedMillis, load.Millis)))})
		legend[style.Class] = style.Text
	}
	for _, class := range slices.Sorted(maps.Keys(legend)) {
		c.explain(class, legend[class])
	}
}

// drawBorders draws a line wherever the engine's lookup gives two neighbouring shapes two buckets.
func (m heatMap) drawBorders(p *path, set judged) {
	lookup, cuts := set.Rules.Lookup(set.loaded), bucketing.CutsOf(set.loaded.Phase(m.phase))
	changesAfter := func(shape bucketing.Shape, d dimension) bool {
		next := shape
		*d.of(&next)++
		return next.Validate() == nil && lookup(next) != lookup(shape)
	}
	smallest := bucketing.Shape{Phase: m.phase, Batch: m.batches.Min, Query: 1}
	largest := smallest
	*m.view.x.of(&largest), *m.view.y.of(&largest) = int(m.x.high), int(m.y.high)
	for cell := range bucketing.Box(smallest, largest).Split(cuts) {
		x0, y0, x1, y1 := m.corners(cell)
		if changesAfter(cell.Largest(), m.view.x) {
			p.segment(x1, y0, x1, y1)
		}
		if !m.sizesOnly && changesAfter(cell.Largest(), m.view.y) {
			p.segment(x0, y1, x1, y1)
		}
	}
}
