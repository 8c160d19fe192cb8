package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// maxRows is the most rows of a list that a reader is asked to take in.
const maxRows = 10

// Set is a bucket file, and what to judge it by.
type Set struct {
	Name  string
	File  configfiles.File
	Rules bucketing.Rules
	Cost  *bucketing.CostModel
	Usage bucketing.Usage // may be empty
}

// judged is a set with its measures.
type judged struct {
	Set
	loaded bucketing.Set
	served bucketing.Evaluation
	safety bucketing.Safety
}

func judge(set Set) judged {
	buckets := set.File.Buckets
	loaded, _ := set.Rules.Load(buckets)
	return judged{set, loaded, bucketing.Evaluate(set.Rules, set.Cost, buckets, set.Usage), bucketing.Check(set.Rules, set.Cost, buckets)}
}

func (p *page) addSets(given []Set) {
	var sets []judged
	for _, set := range given {
		sets = append(sets, judge(set))
	}
	last := sets[len(sets)-1]
	defaults := bucketing.Evaluate(last.Rules, last.Cost, last.Rules.Default(), last.Usage)
	p.Kind, p.Title, p.Facts = kindOf(sets), last.Name, last.facts()
	if len(sets) == 2 {
		p.Title = sets[0].Name + " → " + last.Name
	}
	p.Sections = append(p.Sections, section{Tiles: tiles(sets, defaults)}, trafficSection(sets))
	if len(last.Usage) > 0 {
		curve, warnings := curveCard(sets, defaults)
		p.Sections = append(p.Sections, section{
			Title:    "What padding costs",
			Intro:    "Padding is the time above that of the unpadded shapes. Cost model: " + last.Cost.Name + ".",
			Warnings: warnings,
			Cards:    []card{curve, last.wasteCard()},
		})
	}
	if len(sets) == 2 {
		p.Sections = append(p.Sections, changeSection(sets[0], last))
	}
	p.Sections = append(p.Sections, last.safetySection())
}

func kindOf(sets []judged) string {
	switch {
	case len(sets) == 2:
		return "Comparison of two bucket files"
	case sets[0].File.Planned:
		return "Plan"
	case len(sets[0].Usage) > 0:
		return "Buckets and their traffic"
	}
	return "Buckets"
}

func (j judged) facts() []fact {
	facts := []fact{{"engine", j.Rules.Engine()}}
	if j.File.Model != "" {
		facts = append(facts, fact{"model", j.File.Model})
	}
	limits := j.Rules.Limits()
	for _, field := range limits.Fields() {
		if *field.Value > 0 {
			facts = append(facts, fact{field.Name, strconv.Itoa(*field.Value)})
		}
	}
	if limits.ContiguousPA {
		facts = append(facts, fact{"contiguous_pa", "true"})
	}
	return facts
}

func tone(good bool) string {
	if good {
		return "good"
	}
	return "bad"
}

func tiles(sets []judged, defaults bucketing.Evaluation) []tile {
	last := sets[len(sets)-1]
	var all []tile
	add := func(t tile, value func(judged) string) {
		if t.Value = value(last); len(sets) == 2 {
			t.Before = value(sets[0])
		}
		all = append(all, t)
	}
	add(tile{Label: "Graphs to warm", Note: "the default set has " + whole(defaults.Graphs)},
		func(j judged) string { return whole(j.served.Graphs) })
	if len(last.Usage) > 0 {
		add(tile{Label: "Padding (modelled)", Note: "the default set has " + percent(defaults.PaddingPct)},
			func(j judged) string { return percent(j.served.PaddingPct) })
		add(tile{Label: "Steps without a bucket", Note: "of " + whole(last.served.Steps) + " recorded", Tone: tone(last.served.Misses == 0)},
			func(j judged) string { return whole(j.served.Misses) })
	}
	safe := func(j judged) bool { return j.safety.Safe(bucketing.DefaultMaxSlowdown) }
	note := fmt.Sprintf("at worst %.2f× the default's time", last.safety.WorstSlowdown)
	if !last.safety.Covered {
		note = "some shapes have no bucket"
	} else if len(last.safety.Problems) > 0 {
		note = "the engine mistreats some buckets"
	}
	add(tile{Label: "On any other traffic", Note: note, Tone: tone(safe(last))},
		func(j judged) string { return map[bool]string{true: "Safe", false: "Unsafe"}[safe(j)] })
	return all
}

func trafficSection(sets []judged) section {
	s := section{
		Title: "Traffic and buckets",
		Intro: "Each bucket serves the area below it and to its left, as far as the lines. The tinted area is what a safe set must cover.",
	}
	if len(sets[0].Usage) == 0 {
		s.Warnings = []string{"There is no usage to draw. Give a table with --usage."}
	}
	for _, v := range viewsOf(sets[len(sets)-1].Rules) {
		m, ok := newHeatMap(v, sets)
		if !ok {
			continue
		}
		for i, set := range sets {
			c := card{Title: v.title}
			var changed bucketing.Set
			if len(sets) == 2 {
				c.Title += []string{", before", ", after"}[i]
				changed = set.loaded.Without(sets[1-i].loaded)
			}
			c.Note = whole(len(slices.DeleteFunc(slices.Clone(set.loaded), func(b bucketing.Shape) bool { return !v.shows(b) }))) + " buckets"
			c.Chart = m.draw(set, changed, []key{{"bucket first", "removed"}, {"bucket second", "added"}}[i])
			s.Cards = append(s.Cards, c)
		}
	}
	return s
}

// curveCard also returns the planner's warnings about the usage.
func curveCard(sets []judged, defaults bucketing.Evaluation) (card, []string) {
	last := sets[len(sets)-1]
	planned, err := plan.Plan(last.Rules, last.Usage, plan.Options{Cost: last.Cost})
	var warnings []string
	if err != nil {
		warnings = append(warnings, "There is no curve, as this usage cannot be planned for: "+err.Error()+".")
	}
	for _, warning := range planned.Warnings {
		warnings = append(warnings, "A plan for this traffic warns: "+warning+".")
	}
	type point struct {
		key
		bucketing.Evaluation
	}
	points := []point{{key{"default", "default set"}, defaults}, {key{"second", "this file"}, last.served}}
	if len(sets) == 2 {
		points = []point{points[0], {key{"first", "before"}, sets[0].served}, {key{"second", "after"}, last.served}}
	}
	mostGraphs, mostPadding := 6.0, 1.0
	for _, p := range points {
		mostGraphs, mostPadding = max(mostGraphs, float64(p.Graphs)), max(mostPadding, p.PaddingPct)
	}
	// The smallest sets can pad so much that they would flatten the rest.
	curve := slices.DeleteFunc(planned.Curve, func(p plan.Point) bool { return p.PaddingPct > 3*mostPadding })
	for _, p := range curve {
		mostGraphs, mostPadding = max(mostGraphs, float64(p.Graphs)), max(mostPadding, p.PaddingPct)
	}

	c := &chart{XLabel: "graphs", YLabel: "padding", Gridded: true}
	var x, y axis
	x, c.XTicks = linear(across, 1.02*mostGraphs, figure)
	y, c.YTicks = linear(upward, 1.1*mostPadding, func(pct float64) string { return figure(pct) + "%" })
	line := c.layer("line best")
	for _, p := range curve {
		line.extend(x.at(float64(p.Graphs)), y.at(p.PaddingPct))
		c.explain("line best", "the best safe sets that plan finds")
	}
	for _, p := range points {
		m := mark{Class: "point " + p.Class, X: x.at(float64(p.Graphs)), Y: y.at(p.PaddingPct), Label: p.Text,
			Tip: fmt.Sprintf("%s: %d graphs, %s padding", p.Text, p.Graphs, percent(p.PaddingPct))}
		m.LabelEnd = m.X > plotRight-90
		if slices.ContainsFunc(c.Marks, m.crowds) {
			m.Label = "" // the legend names it
		}
		c.Marks = append(c.Marks, m)
		c.explain(m.Class, p.Text)
	}
	return card{Title: "Padding against graphs", Chart: c}, warnings
}

func (j judged) wasteCard() card {
	loads := slices.DeleteFunc(slices.Clone(j.served.Buckets), func(load bucketing.BucketLoad) bool { return load.WastedMillis <= 0 })
	if len(loads) == 0 {
		return card{Title: "No bucket wastes any time"}
	}
	slices.SortStableFunc(loads, func(a, b bucketing.BucketLoad) int { return cmp.Compare(b.WastedMillis, a.WastedMillis) })
	var all float64
	for _, load := range loads {
		all += load.WastedMillis
	}
	table := &grid{Head: []string{"bucket", "steps", "wasted", "of all waste", ""}}
	for _, load := range loads[:min(len(loads), maxRows)] {
		table.Rows = append(table.Rows, row{
			[]string{load.Bucket.String(), whole(load.Steps), millis(load.WastedMillis), percent(share(load.WastedMillis, all))},
			max(1, share(load.WastedMillis, loads[0].WastedMillis)),
		})
	}
	return card{Title: "Buckets that waste the most time", Note: "in " + j.Name, Table: table}
}

func changeSection(before, after judged) section {
	s := section{Title: "What changed"}
	d := bucketing.Diff(before.File.Buckets, after.File.Buckets)
	for i, side := range []judged{before, after} {
		changed := []bucketing.Set{d.Removed, d.Added}[i]
		loads := make([]bucketing.BucketLoad, len(changed))
		for k, bucket := range changed {
			loads[k].Bucket = bucket
			if at, ok := slices.BinarySearchFunc(side.loaded, bucket, bucketing.Shape.Compare); ok {
				loads[k] = side.served.Buckets[at]
			}
		}
		slices.SortStableFunc(loads, func(a, b bucketing.BucketLoad) int { return cmp.Compare(b.Steps, a.Steps) })
		c := card{Title: whole(len(changed)) + []string{" removed", " added"}[i]}
		if len(loads) > 0 {
			table := &grid{Head: []string{"bucket", "steps", "of all steps"}}
			for _, load := range loads {
				table.add(load.Bucket.String(), whole(load.Steps), percent(share(float64(load.Steps), float64(side.served.Steps))))
			}
			c.Note, c.Table = "the busiest first", table.cut(maxRows)
		}
		s.Cards = append(s.Cards, c)
	}
	if changes := before.File.Changes(after.File); changes != nil {
		table := &grid{Head: []string{"setting", "before", "after"}, Prose: true}
		for _, change := range changes {
			table.add(change.Name, change.Before, change.After)
		}
		s.Cards = append(s.Cards, card{Title: "Settings", Wide: true, Table: table})
	}
	return s
}
