package report

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// runClass is the colour of the run at i. The last run has the same one whether or not it is alone.
func runClass(runs []Run, i int) string {
	if i < len(runs)-1 {
		return "first"
	}
	return "second"
}

// timeRange is the least and the most of some times that are above zero. most is 0 if there is none.
type timeRange struct{ least, most float64 }

func (r *timeRange) include(millis float64) {
	if millis <= 0 {
		return
	}
	if r.most == 0 {
		r.least = millis
	}
	r.least = math.Min(r.least, millis)
	r.most = math.Max(r.most, millis)
}

// distribution draws the records of a metric as a line, and the quantiles that the run states as
// points. It is nil if no run has either.
func distribution(runs []Run, metric int) *chart {
	lines := make([][]results.Quantile, len(runs))
	points := make([][]results.Quantile, len(runs))
	var span timeRange
	for i, run := range runs {
		about := run.Results.Metrics()[metric]
		lines[i] = evenQuantiles(run.Results.Samples(about.Key))
		points[i] = about.Quantiles()
		for _, quantile := range slices.Concat(lines[i], points[i]) {
			span.include(quantile.Millis)
		}
	}
	if span.most == 0 {
		return nil
	}

	x := timeAxis(across, span.least, span.most)
	y := axis{direction: upward, high: 100}.labelled(roundPercent, 0, 25, 50, 75, 100)
	c := newGraph("time (log scale)", x, "share within that time", y)
	for i, run := range runs {
		class := runClass(runs, i)
		line := c.layer("line " + class)
		for _, quantile := range lines[i] {
			line.extend(x.at(quantile.Millis), y.at(quantile.Percent))
		}
		for _, quantile := range points[i] {
			c.Marks = append(c.Marks, mark{
				Class: "point " + class,
				X:     x.at(quantile.Millis),
				Y:     y.at(quantile.Percent),
				Tip:   fmt.Sprintf("%s: P%g is %s", run.Name, quantile.Percent, millis(quantile.Millis)),
			})
		}
		switch {
		case len(lines[i]) > 0:
			c.explain(key{"line " + class, run.Name})
		case len(points[i]) > 0:
			c.explain(key{"point " + class, run.Name})
		}
	}
	return c
}

// evenQuantiles are enough quantiles of sorted samples to draw a smooth line through.
func evenQuantiles(samples []float64) []results.Quantile {
	const pieces = 400
	if len(samples) == 0 {
		return nil
	}
	quantiles := make([]results.Quantile, pieces+1)
	for i := range quantiles {
		quantiles[i] = results.Quantile{Percent: 100 * float64(i) / pieces, Millis: samples[i*(len(samples)-1)/pieces]}
	}
	return quantiles
}

// timelineStretches is how many parts a timeline is cut into.
const timelineStretches = 120

// timeline draws the longest wait for a first token in each stretch of the runs. It is nil if they
// have no records, or sent every request at once.
func timeline(runs []Run) *chart {
	var end time.Duration
	for _, run := range runs {
		for _, record := range run.Results.Records {
			end = max(end, record.Start)
		}
	}
	if end == 0 {
		return nil
	}
	slowest := make([][]float64, len(runs))
	var span timeRange
	for i, run := range runs {
		slowest[i] = slowestFirstTokens(run.Results.Records, end)
		for _, millis := range slowest[i] {
			span.include(millis)
		}
	}
	if span.most == 0 {
		return nil
	}

	x := linearAxis(across, end.Seconds(), figure)
	y := timeAxis(upward, span.least, span.most)
	c := newGraph("seconds into the run", x, "time (log scale)", y)
	for i, run := range runs {
		line := c.layer("line " + runClass(runs, i))
		for stretch, millis := range slowest[i] {
			if millis > 0 {
				line.extend(x.at(end.Seconds()*float64(stretch)/timelineStretches), y.at(millis))
				c.explain(key{line.Class, run.Name})
			}
		}
	}
	return c
}

// slowestFirstTokens gives the longest wait in each stretch up to end, or 0 where no request began.
func slowestFirstTokens(records []results.Record, end time.Duration) []float64 {
	slowest := make([]float64, timelineStretches+1)
	for _, record := range records {
		if record.Start >= 0 && record.Error == "" {
			stretch := int(timelineStretches * record.Start.Seconds() / end.Seconds())
			slowest[stretch] = max(slowest[stretch], results.Millis(record.TTFT))
		}
	}
	return slowest
}
