package main

import (
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
)

// writeVerdict writes a set and the engine's default set as two columns, the first headed name.
func writeVerdict(w io.Writer, name string, v review.Verdict) {
	fmt.Fprintf(w, "\t%s\t%s default\n", name, v.Engine)
	row := func(label string, value func(bucketing.Assessment) string) {
		fmt.Fprintf(w, "%s\t%s\t%s\n", label, value(v.Assessment), value(v.Default))
	}
	row("graphs", func(a bucketing.Assessment) string {
		return fmt.Sprintf("%d (%d prefill, %d decode)", a.Graphs, a.PrefillGraphs, a.DecodeGraphs)
	})
	if v.HasTraffic() {
		row("padding", func(a bucketing.Assessment) string { return fmt.Sprintf("%.1f%%", a.PaddingPct) })
		row("steps without a bucket", func(a bucketing.Assessment) string {
			return fmt.Sprintf("%d of %d", a.Misses, a.Steps)
		})
	}
	row("every shape covered", func(a bucketing.Assessment) string { return yesOrNo(a.Covered) })
	row("worst slowdown", func(a bucketing.Assessment) string { return fmt.Sprintf("%.2fx", a.WorstSlowdown) })
	if v.WarmupSeconds > 0 {
		row("warmup", func(a bucketing.Assessment) string { return warmupText(a.WarmupSeconds) })
	}
	if v.MemoryBytes > 0 {
		row("graph memory", func(a bucketing.Assessment) string { return humanize.IBytes(uint64(a.MemoryBytes)) })
	}
}

// writeGrounds writes what a verdict rests on, as a paragraph.
func writeGrounds(w io.Writer, v review.Verdict) {
	fmt.Fprintln(w)
	for _, sentence := range v.Grounds() {
		fmt.Fprintln(w, oneLine(sentence))
	}
}

// warmupText gives a warmup time, where zero stands for one that is not known.
func warmupText(seconds float64) string {
	if seconds == 0 {
		return "not measured"
	}
	took := time.Duration(seconds * float64(time.Second))
	if took < time.Second {
		return took.Round(time.Millisecond).String()
	}
	return took.Round(100 * time.Millisecond).String()
}

func yesOrNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}
