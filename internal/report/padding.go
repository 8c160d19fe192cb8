package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
)

// paddingSection is for sets whose last has traffic. fresh and planErr are the outcome of planning
// for that traffic.
func paddingSection(sets []judged, fresh plan.Result, planErr error) section {
	last := sets[len(sets)-1]
	s := section{
		Title: "What padding costs",
		Intro: fmt.Sprintf(
			"Padding is the modelled time above that of the unpadded shapes. It is %s, and %s on the default set.",
			percent(last.verdict.PaddingPct), percent(last.verdict.Default.PaddingPct)),
		Cards: []card{{Title: "Padding against graphs", Chart: curveChart(sets, fresh.Curve)}, last.wasteCard()},
	}
	if planErr != nil {
		s.Warnings = append(s.Warnings, "There is no curve, as this usage cannot be planned for: "+planErr.Error()+".")
	}
	for _, warning := range fresh.Warnings {
		s.Warnings = append(s.Warnings, "A plan for this traffic warns: "+warning+".")
	}
	return s
}

// setPoint is a set on the chart of padding against graphs.
type setPoint struct {
	key
	bucketing.Evaluation
}

func setPoints(sets []judged) []setPoint {
	first, last := sets[0], sets[len(sets)-1]
	points := []setPoint{{key{"default", "default set"}, last.verdict.Default.Evaluation}}
	if len(sets) == 1 {
		return append(points, setPoint{key{"second", "this set"}, last.verdict.Evaluation})
	}
	if first.usage != nil {
		// One chart has one scale, so the earlier set is priced by the later one's cost here.
		before := bucketing.Evaluate(first.Rules, last.Pricing().For(first.Rules).Cost, first.File.Buckets, first.usage)
		points = append(points, setPoint{key{"first", "before"}, before})
	}
	return append(points, setPoint{key{"second", "after"}, last.verdict.Evaluation})
}

func curveChart(sets []judged, curve []plan.Point) *chart {
	points := setPoints(sets)
	mostGraphs, mostPadding := 6, 1.0
	for _, point := range points {
		mostGraphs = max(mostGraphs, point.Graphs)
		mostPadding = max(mostPadding, point.PaddingPct)
	}
	// The smallest sets can pad so much that they would flatten the rest.
	curve = slices.DeleteFunc(slices.Clone(curve), func(p plan.Point) bool { return p.PaddingPct > 3*mostPadding })
	for _, point := range curve {
		mostGraphs = max(mostGraphs, point.Graphs)
		mostPadding = max(mostPadding, point.PaddingPct)
	}

	x := linearAxis(across, 1.02*float64(mostGraphs), figure)
	y := linearAxis(upward, 1.1*mostPadding, roundPercent)
	c := newGraph("graphs", x, "padding", y)
	line := c.layer("line best")
	for _, point := range curve {
		line.extend(x.at(float64(point.Graphs)), y.at(point.PaddingPct))
		c.explain(key{"line best", "the best safe sets that plan finds"})
	}
	for _, point := range points {
		c.addLabelled(mark{
			Class: "point " + point.Class,
			X:     x.at(float64(point.Graphs)),
			Y:     y.at(point.PaddingPct),
			Label: point.Text,
			Tip:   fmt.Sprintf("%s: %s, %s padding", point.Text, counted(point.Graphs, "graph"), percent(point.PaddingPct)),
		})
		c.explain(key{"point " + point.Class, point.Text})
	}
	return c
}

// waste is the time that some steps took above that of their unpadded shapes.
type waste struct {
	where  string
	steps  int64
	millis float64
}

// wastes lists each bucket that wastes time, and the steps without one, the worst first.
func (j judged) wastes() []waste {
	var all []waste
	for _, load := range j.verdict.Buckets {
		all = append(all, waste{load.Bucket.String(), load.Steps, load.WastedMillis})
	}
	for _, phase := range phases {
		all = append(all, waste{phase.String() + " with no bucket", j.misses.steps(phase), j.misses.wastedMillis[phase]})
	}
	all = slices.DeleteFunc(all, func(w waste) bool { return w.millis <= 0 })
	slices.SortStableFunc(all, func(a, b waste) int { return cmp.Compare(b.millis, a.millis) })
	return all
}

func (j judged) wasteCard() card {
	wastes := j.wastes()
	if len(wastes) == 0 {
		return card{Title: "No bucket wastes any time"}
	}
	var total float64
	for _, w := range wastes {
		total += w.millis
	}
	list := &table{Head: []string{"bucket", "steps", "wasted", "of all waste"}}
	for _, w := range wastes {
		list.Rows = append(list.Rows, row{
			Cells:  []string{w.where, whole(w.steps), millis(w.millis), percent(share(w.millis, total))},
			BarPct: max(1, share(w.millis, wastes[0].millis)),
		})
	}
	note := "in " + j.Name
	if j.verdict.ColdSteps > 0 {
		note += ", leaving out the compiles"
	}
	return card{Title: "Buckets that waste the most time", Note: note, Table: list.fold()}
}
