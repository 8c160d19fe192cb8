package report

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// Run is the result of a load test or a simulation.
type Run struct {
	Name    string
	Results results.Run
}

func runClass(i int, runs []Run) string { return []string{"first", "second"}[i+2-len(runs)] }

func (p *page) addRuns(runs []Run) {
	s := section{Title: "Latency", Tiles: runTiles(runs)}
	var names []string
	for _, run := range runs {
		names = append(names, run.Name)
		s.Intro += run.describe() + " "
		if client := run.Results.Client; client != nil && client.Bottleneck {
			s.Warnings = append(s.Warnings, "In "+run.Name+" the load generator fell behind, so the latencies are partly its own.")
		}
	}
	if p.Title == "" {
		p.Kind, p.Title, s.Title = "Latency and throughput", strings.Join(names, " → "), ""
	}
	if len(runs) == 2 && (runs[0].Results.InputTokens != runs[1].Results.InputTokens || runs[0].Results.OutputTokens != runs[1].Results.OutputTokens) {
		s.Warnings = append(s.Warnings, "The runs did not serve the same tokens, so they may differ because their workloads do.")
	}
	for metric, about := range runs[0].Results.Metrics() {
		if about.Key == "e2el_per_token" {
			continue // it mixes two of the others; the table has it
		}
		if c := distribution(runs, metric); c != nil {
			s.Cards = append(s.Cards, card{Title: about.Label, Note: "points are the run's own percentiles", Chart: c})
		}
	}
	if c := timeline(runs); c != nil {
		s.Cards = append(s.Cards, card{Title: "Slowest first token over the run", Note: "a stall shows as a spike", Chart: c})
	}
	s.Cards = append(s.Cards, card{Title: "Figures", Table: statistics(runs)})
	p.Sections = append(p.Sections, s)
}

func (r Run) describe() string {
	how := "measured"
	if r.Results.Backend == results.Simulated {
		how = "simulated, with the cost model: " + cmp.Or(r.Results.Cost, "unknown")
	}
	return fmt.Sprintf("%s: %s requests in %s s, %s.", r.Name, whole(r.Results.Completed+r.Results.Failed), figure(r.Results.DurationSeconds), how)
}

func runTiles(runs []Run) []tile {
	first, last := runs[0].Results, runs[len(runs)-1].Results
	newTile := func(label string, before, after float64, format func(float64) string) tile {
		t := tile{Label: label, Value: format(after)}
		if len(runs) == 2 {
			t.Before, t.Note = format(before), change(before, after)
		}
		return t
	}
	failed := newTile("Failed requests", float64(first.Failed), float64(last.Failed), figure)
	failed.Note, failed.Tone = "of "+whole(last.Completed+last.Failed), tone(last.Failed == 0)
	return []tile{
		newTile("Mean time to first token", first.TTFT.Mean, last.TTFT.Mean, millis),
		newTile("Mean time per output token", first.TPOT.Mean, last.TPOT.Mean, millis),
		newTile("Output tokens a second", first.OutputThroughput, last.OutputThroughput, figure),
		failed,
	}
}

func change(before, after float64) string {
	switch {
	case before <= 0 || after <= 0:
		return ""
	case after >= 2*before:
		return figure(after/before) + "× as much"
	}
	return fmt.Sprintf("%+.1f%%", share(after-before, before))
}

// samples returns the sorted milliseconds of one metric, or none if the run kept no records of it.
func (r Run) samples(key string) []float64 {
	var all []float64
	add := func(times ...time.Duration) {
		for _, d := range times {
			all = append(all, results.Millis(d))
		}
	}
	for _, record := range r.Results.Records {
		switch {
		case record.Error != "":
		case key == "ttft":
			add(record.TTFT)
		case key == "tpot" && record.TPOT() > 0:
			add(record.TPOT())
		case key == "itl":
			add(record.ITLs...)
		case key == "e2el":
			add(record.Latency)
		}
	}
	slices.Sort(all)
	return all
}

// quantile is the time within which some percentage finished.
type quantile struct{ pct, millis float64 }

// stated lists the quantiles that a summary gives.
func stated(stats *results.Stats) []quantile {
	if stats.Mean == 0 {
		return nil
	}
	byPct := map[float64]float64{50: stats.Median}
	maps.Copy(byPct, stats.Percentiles)
	var list []quantile
	for _, pct := range slices.Sorted(maps.Keys(byPct)) {
		list = append(list, quantile{pct, byPct[pct]})
	}
	return list
}

// distribution draws a metric's records as a line, and the summary's quantiles as points.
func distribution(runs []Run, metric int) *chart {
	const pieces = 400
	lines, points := make([][]quantile, len(runs)), make([][]quantile, len(runs))
	least, most := math.Inf(1), 0.0
	for i, run := range runs {
		about := run.Results.Metrics()[metric]
		samples := run.samples(about.Key)
		for piece := 0; piece <= pieces && len(samples) > 0; piece++ {
			lines[i] = append(lines[i], quantile{100 * float64(piece) / pieces, samples[piece*(len(samples)-1)/pieces]})
		}
		points[i] = stated(about.Stats)
		for _, q := range slices.Concat(lines[i], points[i]) {
			least, most = min(least, q.millis), max(most, q.millis)
		}
	}
	if most <= 0 {
		return nil
	}
	c := &chart{XLabel: "time (log scale)", YLabel: "share within that time", Gridded: true}
	var x axis
	x, c.XTicks = logMillis(across, least, most)
	y := upward(0, 100, 0)
	c.YTicks = y.ticks(func(pct float64) string { return figure(pct) + "%" }, 0, 25, 50, 75, 100)
	for i, run := range runs {
		class := runClass(i, runs)
		line := c.layer("line " + class)
		for _, q := range lines[i] {
			line.extend(x.at(q.millis), y.at(q.pct))
		}
		for _, q := range points[i] {
			c.Marks = append(c.Marks, mark{Class: "point " + class, X: x.at(q.millis), Y: y.at(q.pct), Tip: fmt.Sprintf("%s: P%g is %s", run.Name, q.pct, millis(q.millis))})
		}
		c.explain("line "+class, run.Name)
	}
	return c
}

// timeline draws the longest wait for a first token in each stretch of the runs.
func timeline(runs []Run) *chart {
	const stretches = 120
	var end time.Duration
	for _, run := range runs {
		for _, record := range run.Results.Records {
			end = max(end, record.Start)
		}
	}
	worst := make([][stretches + 1]float64, len(runs))
	least, most := math.Inf(1), 0.0
	for i, run := range runs {
		for _, record := range run.Results.Records {
			if end > 0 && record.Start >= 0 && record.Error == "" {
				slot := &worst[i][int(stretches*record.Start.Seconds()/end.Seconds())]
				*slot = max(*slot, results.Millis(record.TTFT))
			}
		}
		for _, ms := range worst[i] {
			if ms > 0 {
				least, most = min(least, ms), max(most, ms)
			}
		}
	}
	if most == 0 {
		return nil
	}
	c := &chart{XLabel: "seconds into the run", YLabel: "time (log scale)", Gridded: true}
	var x, y axis
	x, c.XTicks = linear(across, end.Seconds(), figure)
	y, c.YTicks = logMillis(upward, least, most)
	for i, run := range runs {
		line := c.layer("line " + runClass(i, runs))
		for stretch, ms := range worst[i] {
			if ms > 0 {
				line.extend(x.at(end.Seconds()*float64(stretch)/stretches), y.at(ms))
			}
		}
		c.explain(line.Class, run.Name)
	}
	return c
}

// statistics lists each metric's median and highest percentile, where every run has them.
func statistics(runs []Run) *grid {
	table := &grid{Head: []string{""}}
	for _, run := range runs {
		table.Head = append(table.Head, run.Name)
	}
	if len(runs) == 2 {
		table.Head = append(table.Head, "change")
	}
	first, last := runs[0].Results, runs[len(runs)-1].Results
	add := func(name string, before, after float64, format func(float64) string) {
		table.add([]string{name, format(before), format(after), change(before, after)}[:len(table.Head)]...)
	}
	add("Requests a second", first.RequestThroughput, last.RequestThroughput, figure)
	for i, before := range first.Metrics() {
		after := stated(last.Metrics()[i].Stats)
		for _, q := range stated(before.Stats) {
			if at := slices.IndexFunc(after, func(other quantile) bool { return other.pct == q.pct }); at >= 0 && (q.pct == 50 || at == len(after)-1) {
				add(fmt.Sprintf("%s, P%g", before.Label, q.pct), q.millis, after[at].millis, millis)
			}
		}
	}
	return table
}
