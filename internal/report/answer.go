package report

import (
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
)

// answer says whether the set is safe, and what to do next. fresh is a new plan for its traffic, or
// zero if there is none.
func (j judged) answer(fresh plan.Result) *answer {
	v := j.verdict
	remedy := j.Remedy()
	replan := j.withShortNames(remedy.Command)
	if j.FilePath == "" {
		remedy.Advice = "Plan a safe one from the traffic of this engine, whose address is URL:"
		replan = "# With --auto, restart the engine. Otherwise:\n" +
			"bucketwarm merge URL/usage -o live.usage.csv\nbucketwarm plan live.usage.csv -o safe.yaml"
	}
	if !v.Safe {
		a := &answer{Tone: bad, Headline: "Unsafe", Advice: remedy.Advice, Command: replan}
		for _, failure := range v.Failures {
			a.Reasons = append(a.Reasons, sentence(failure))
		}
		if slices.Equal(j.loaded, j.Rules.Default()) {
			a.Reasons = append(a.Reasons, "This is the default set, so the engine has the same faults when left alone.")
		}
		a.Reasons = append(a.Reasons, j.cautions()...)
		return a
	}

	a := &answer{Tone: good, Headline: "Safe", Reasons: j.cautions()}
	if len(a.Reasons)+len(j.Warnings) > 0 {
		a.Tone = caution
	}
	switch {
	case j.outdated():
		a.Headline = "Outdated by the recorded times"
	case v.Graphs != v.Default.Graphs:
		a.Headline += fmt.Sprintf(", with %s in place of %s", counted(v.Graphs, "graph"), whole(v.Default.Graphs))
	}
	switch {
	case j.usage == nil:
		a.Advice = "Record some traffic, or simulate it, to see what this set does to latency."
	case j.outdated():
		a.Advice = "Plan again, on those times:"
		a.Command = replan
	case j.gainsFrom(fresh):
		a.Advice = fmt.Sprintf("A new plan for this traffic has %s, and a latency of %s against the default set:",
			counted(fresh.Chosen.Graphs, "graph"), signedPercent(fresh.Chosen.LatencyPct))
		a.Command = replan
	case j.FilePath != "":
		a.Advice = "To use it, set VLLM_HPU_BUCKET_CFG to its path for serve or run."
	case fresh.Buckets != nil:
		a.Advice = "Nothing needs doing: a new plan would gain little."
	}
	return a
}

// cautions are what a reader should know of the set, though they do not make it unsafe.
func (j judged) cautions() []string {
	v := j.verdict
	var cautions []string
	if eager := j.misses.usage.Steps(); eager > 0 && !bucketing.CompilesMisses(j.Rules) {
		cautions = append(cautions, fmt.Sprintf("%s of %s run without a graph. On the default set, %s do.",
			whole(eager), counted(v.Steps, "step"), whole(v.Default.Misses-v.Default.OutsideLimits)))
	}
	if v.OutsideLimits > 0 {
		cautions = append(cautions, fmt.Sprintf("%s of %s cannot run under these limits, so the usage is from others.",
			whole(v.OutsideLimits), counted(v.Steps, "step")))
	}
	if v.LatencyPct != nil && *v.LatencyPct > noticeablePct {
		cautions = append(cautions,
			"This traffic is modelled to run "+percent(*v.LatencyPct)+" slower than on the default set.")
	}
	if j.outdated() {
		cautions = append(cautions, "It is safe by its own cost, but not by the times recorded since.")
	}
	return cautions
}

func (j judged) outdated() bool {
	return j.verdict.Safe && j.verdict.Remeasured != nil && !j.verdict.Remeasured.Safe
}

// noticeablePct is the least change in latency that is worth a reader's attention.
const noticeablePct = 2

// gainsFrom reports whether a fresh plan is clearly faster than the set, or clearly smaller and no
// slower. The set has traffic.
func (j judged) gainsFrom(fresh plan.Result) bool {
	if fresh.Buckets == nil {
		return false
	}
	gainPct := *j.verdict.LatencyPct - fresh.Chosen.LatencyPct
	smaller := 5*fresh.Chosen.Graphs <= 4*j.verdict.Graphs
	return gainPct > noticeablePct || smaller && gainPct > -noticeablePct
}

func setTiles(sets []judged) []tile {
	return []tile{graphsTile(sets), warmupTile(sets), latencyTile(sets), missesTile(sets), slowdownTile(sets)}
}

func graphsTile(sets []judged) tile {
	t := newTile("Graphs to warm", sets, func(j judged) string { return whole(j.verdict.Graphs) })
	t.Note = "the default set has " + whole(sets[len(sets)-1].verdict.Default.Graphs)
	return t
}

func warmupTile(sets []judged) tile {
	seconds := func(seconds float64) string { return ifKnown(1000*seconds, millis) }
	t := newTile("Warmup (modelled)", sets, func(j judged) string { return seconds(j.verdict.WarmupSeconds) })
	t.Note = "the default set takes " + seconds(sets[len(sets)-1].verdict.Default.WarmupSeconds)
	if t.Tone == absent {
		t.Note = "no compile was timed"
	}
	return t
}

func latencyTile(sets []judged) tile {
	t := newTile("Latency (modelled)", sets, func(j judged) string {
		if j.verdict.LatencyPct == nil {
			return unknown
		}
		return signedPercent(*j.verdict.LatencyPct)
	})
	switch last := sets[len(sets)-1].verdict; {
	case t.Tone == absent:
		t.Note = "there is no traffic"
	case last.ColdSteps > 0:
		t.Note = "against the default set, leaving out the compiles"
	default:
		t.Note = "against the default set"
	}
	return t
}

func missesTile(sets []judged) tile {
	t := newTile("Steps without a bucket", sets, func(j judged) string {
		if j.usage == nil {
			return unknown
		}
		return whole(j.verdict.Misses)
	})
	last := sets[len(sets)-1]
	t.Note = "of " + whole(last.verdict.Steps) + " " + last.howCounted()
	switch {
	case t.Tone == absent:
		t.Note = "there is no traffic"
	case last.verdict.ColdSteps > 0:
		t.Tone = bad
	case last.verdict.Misses > 0:
		t.Tone = caution
	default:
		t.Tone = good
	}
	return t
}

func (j judged) howCounted() string {
	if j.Recording.Simulated() {
		return "simulated"
	}
	return "recorded"
}

func slowdownTile(sets []judged) tile {
	t := newTile("Worst slowdown", sets, func(j judged) string {
		if !j.verdict.Covered {
			return "no bound" // a shape without a bucket waits for a compile, or runs without a graph
		}
		return fmt.Sprintf("%.2f×", j.verdict.WorstSlowdown)
	})
	last := sets[len(sets)-1].verdict
	t.Note = fmt.Sprintf("the bound is %g×", last.MaxSlowdown)
	switch {
	case !last.Covered:
		t.Note = "some shapes have no bucket"
		t.Tone = bad
	case !last.Safe && last.WorstSlowdown > last.MaxSlowdown:
		t.Tone = bad
	case sets[len(sets)-1].outdated():
		t.Note += fmt.Sprintf("; by the recorded times it is %.2f×", last.Remeasured.WorstSlowdown)
		t.Tone = caution
	}
	return t
}
