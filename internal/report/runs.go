package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

func (p *page) addRuns(runs []Run) {
	s := section{Title: "Latency", Answer: runAnswer(runs), Warnings: runWarnings(runs), Tiles: runTiles(runs)}
	var names []string
	for _, run := range runs {
		names = append(names, run.Name)
		s.Footnotes = append(s.Footnotes, run.describe())
	}
	if p.Title == "" {
		p.Kind = "Latency and throughput"
		p.Title = strings.Join(names, " → ")
		s.Title = ""
	}

	for i, metric := range runs[0].Results.Metrics() {
		if metric.Key == "e2el_per_token" {
			continue // it mixes two of the others, and the table has it
		}
		if c := distribution(runs, i); c != nil {
			s.Cards = append(s.Cards, card{Title: metric.Label, Note: "points are the run's own percentiles", Chart: c})
		}
	}
	if c := timeline(runs); c != nil {
		s.Cards = append(s.Cards, card{Title: "Slowest first token over the run", Note: "a stall shows as a spike", Chart: c})
	}
	if figures := statistics(runs); len(figures.Rows) > 0 {
		s.Cards = append(s.Cards, card{Title: "Figures", Table: figures})
	}
	for _, run := range runs {
		if causes := run.causes(); len(causes.Rows) > 0 {
			s.Cards = append(s.Cards, card{Title: "Why requests failed", Note: "in " + run.Name, Table: causes.fold()})
		}
	}
	p.Sections = append(p.Sections, s)
}

func (r Run) requests() int { return r.Results.Completed + r.Results.Failed }

func (r Run) interrupted() bool { return r.Results.Client != nil && r.Results.Client.Interrupted }

func (r Run) describe() string {
	how := "measured"
	if r.Results.Backend == results.Simulated {
		how = "simulated, with the cost model: " + cmp.Or(r.Results.Cost, unknown)
	}
	took := ""
	if r.Results.DurationSeconds > 0 {
		took = " in " + figure(r.Results.DurationSeconds) + " s"
	}
	return fmt.Sprintf("%s: %s%s, %s.", r.Name, counted(r.requests(), "request"), took, how)
}

// runAnswer says how the last run ended.
func runAnswer(runs []Run) *answer {
	last := runs[len(runs)-1]
	outcome := last.Results
	a := &answer{Tone: caution}
	switch {
	case outcome.Completed == 0:
		a.Tone = bad
		a.Headline = "No request completed"
	case outcome.Failed > 0:
		a.Tone = bad
		a.Headline = whole(outcome.Failed) + " of " + counted(last.requests(), "request") + " failed"
	case last.interrupted():
		a.Headline = "Interrupted after " + counted(outcome.Completed, "request")
	case outcome.FailedUnknown:
		a.Headline = counted(outcome.Completed, "request") + " completed, and the file does not say how many failed"
	default:
		a.Tone = good
		a.Headline = "All " + counted(outcome.Completed, "request") + " completed"
	}
	a.Reasons = last.caveats()
	if a.Tone == good && a.Reasons != nil {
		a.Tone = caution
	}
	if len(runs) == 2 {
		a.Headline += " in the second run"
		a.Reasons = append(a.Reasons, latencyChange(runs[0], last)...)
	}
	return a
}

// latencyChange compares the mean and the tail of end-to-end latency, if both runs have them.
func latencyChange(before, after Run) []string {
	mean := change(before.Results.E2EL.Mean, after.Results.E2EL.Mean)
	if mean == "" {
		return nil
	}
	text := "End-to-end latency against " + before.Name + ": mean " + mean
	if tail := change(before.Results.E2EL.Percentiles[99], after.Results.E2EL.Percentiles[99]); tail != "" {
		text += ", P99 " + tail
	}
	return []string{text + "."}
}

func (r Run) caveats() []string {
	var sentences []string
	for _, caveat := range r.Results.Caveats() {
		sentences = append(sentences, r.Name+" "+caveat+".")
	}
	return sentences
}

// runWarnings say why a comparison of two runs may mislead.
func runWarnings(runs []Run) []string {
	if len(runs) == 1 {
		return nil
	}
	warnings := runs[0].caveats()
	first, last := runs[0].Results, runs[1].Results
	if first.InputTokens != last.InputTokens || first.OutputTokens != last.OutputTokens {
		warnings = append(warnings, "The runs did not serve the same tokens, so they may differ because their workloads do.")
	}
	if (first.Backend == results.Simulated) != (last.Backend == results.Simulated) {
		warnings = append(warnings, "One run was simulated and the other measured.")
	} else if first.Cost != last.Cost {
		warnings = append(warnings, "The runs were simulated with different cost models, so their times do not compare.")
	}
	return warnings
}

// measure takes a figure from a run. It gives 0 if the run does not have that figure.
type measure func(results.Run) float64

func runTiles(runs []Run) []tile {
	measured := func(label string, format func(float64) string, of measure) tile {
		t := newTile(label, runs, func(r Run) string { return ifKnown(of(r.Results), format) })
		if len(runs) == 2 {
			t.Note = change(of(runs[0].Results), of(runs[1].Results))
		}
		return t
	}
	return []tile{
		measured("Mean time to first token", millis, func(r results.Run) float64 { return r.TTFT.Mean }),
		measured("Mean time per output token", millis, func(r results.Run) float64 { return r.TPOT.Mean }),
		measured("Output tokens a second", figure, func(r results.Run) float64 { return r.OutputThroughput }),
		failedTile(runs),
	}
}

func failedTile(runs []Run) tile {
	t := newTile("Failed requests", runs, func(r Run) string {
		if r.Results.FailedUnknown {
			return unknown
		}
		return whole(r.Results.Failed)
	})
	last := runs[len(runs)-1]
	t.Note = "of " + whole(last.requests())
	switch {
	case t.Tone == absent:
		t.Note = "the file does not say"
	case last.Results.Failed > 0:
		t.Tone = bad
	case last.interrupted():
		t.Note += " before the interruption"
	case last.Results.Completed > 0:
		t.Tone = good
	}
	return t
}

// change compares two measures, and is empty if either is unknown.
func change(before, after float64) string {
	switch {
	case !(before > 0 && after > 0):
		return ""
	case after >= 2*before:
		return figure(after/before) + "× as much"
	}
	return signedPercent(share(after-before, before))
}

// statistics lists the rate of requests and the main quantiles of each latency, where any run has
// them.
func statistics(runs []Run) *table {
	figures := &table{Head: []string{"", ""}}
	if len(runs) == 2 {
		figures.Head = []string{"", "before", "after", "change"}
	}
	add := func(name string, format func(float64) string, of measure) {
		before, after := of(runs[0].Results), of(runs[len(runs)-1].Results)
		switch {
		case before == 0 && after == 0:
		case len(runs) == 1:
			figures.add(name, ifKnown(after, format))
		default:
			figures.add(name, ifKnown(before, format), ifKnown(after, format), change(before, after))
		}
	}
	add("Requests a second", figure, func(r results.Run) float64 { return r.RequestThroughput })
	for i, metric := range runs[0].Results.Metrics() {
		for _, pct := range mainPercentiles(runs, i) {
			add(fmt.Sprintf("%s, P%g", metric.Label, pct), millis, func(r results.Run) float64 {
				return quantileAt(r.Metrics()[i].Quantiles(), pct)
			})
		}
	}
	return figures
}

// mainPercentiles are the median, the 99th, and the highest that each run has of a metric.
func mainPercentiles(runs []Run, metric int) []float64 {
	percentiles := []float64{50, 99}
	for _, run := range runs {
		if quantiles := run.Results.Metrics()[metric].Quantiles(); len(quantiles) > 0 {
			percentiles = append(percentiles, quantiles[len(quantiles)-1].Percent)
		}
	}
	slices.Sort(percentiles)
	return slices.Compact(percentiles)
}

func quantileAt(quantiles []results.Quantile, pct float64) float64 {
	for _, quantile := range quantiles {
		if quantile.Percent == pct {
			return quantile.Millis
		}
	}
	return 0
}

func (r Run) causes() *table {
	list := &table{Head: []string{"requests", "cause"}, Prose: true}
	for _, cause := range r.Results.Causes() {
		list.add(whole(cause.Requests), cause.Text)
	}
	return list
}
