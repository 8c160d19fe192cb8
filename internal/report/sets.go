package report

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// judged is a set with its verdict.
type judged struct {
	Set
	verdict review.Verdict
	loaded  bucketing.Set
	// usage is nil unless some of its steps can run under the set's rules.
	usage  bucketing.Usage
	misses misses
}

func judge(set Set) judged {
	j := judged{Set: set, verdict: set.Assess()}
	j.loaded, _ = set.Rules.Load(set.File.Buckets)
	if j.verdict.HasTraffic() {
		j.usage = set.Usage()
	}
	j.misses = findMisses(j)
	return j
}

func (p *page) addSets(given []Set) {
	// What the planner makes of the traffic serves both the advice and the curve. It is the slowest
	// part of a report, so it runs while the sets are judged.
	var (
		fresh    plan.Result
		planErr  error
		planning sync.WaitGroup
	)
	if latest := given[len(given)-1]; len(latest.Usage()) > 0 {
		planning.Go(func() {
			fresh, planErr = plan.Plan(latest.Rules, latest.Usage(), plan.Options{Criteria: latest.Pricing()})
		})
	}
	var sets []judged
	var names []string
	for _, set := range given {
		sets = append(sets, judge(set))
		names = append(names, set.Name)
	}
	last := sets[len(sets)-1]
	p.Kind = kindOf(sets)
	p.Title = strings.Join(names, " → ")
	p.Facts = last.facts()

	planning.Wait()
	p.Sections = append(p.Sections, section{
		Answer:    last.answer(fresh),
		Warnings:  warnings(sets),
		Tiles:     setTiles(sets),
		Footnotes: last.verdict.GroundsBeside(sets[0].verdict),
	})
	p.Sections = append(p.Sections, trafficSection(sets))
	if last.usage != nil {
		p.Sections = append(p.Sections, paddingSection(sets, fresh, planErr))
	}
	if len(sets) == 2 {
		p.Sections = append(p.Sections, changeSection(sets[0], last))
	}
	p.Sections = append(p.Sections, last.coverSection())
}

func kindOf(sets []judged) string {
	switch {
	case len(sets) == 2:
		return "Comparison of two bucket files"
	case sets[0].File.Planned:
		return "Plan"
	case sets[0].usage != nil:
		return "Buckets and their traffic"
	}
	return "Buckets"
}

func (j judged) facts() []fact {
	limits := j.Rules.Limits()
	version := "version"
	if j.verdict.Estimate != "" {
		version = "estimated for version"
	}
	facts := []fact{
		{"engine", j.Rules.Engine()},
		{version, j.Origin.EngineVersion},
		{"model", j.Origin.Model},
		{"device", j.Origin.Device},
	}
	for _, field := range limits.Fields() {
		if *field.Value > 0 {
			facts = append(facts, fact{field.Name, strconv.Itoa(*field.Value)})
		}
	}
	if limits.ContiguousPA {
		facts = append(facts, fact{"contiguous_pa", "true"})
	}
	facts = append(facts, fact{"graph_mode", string(limits.GraphMode)}, fact{"traffic", j.trafficName()})
	return slices.DeleteFunc(facts, func(f fact) bool { return f.Value == "" })
}

// trafficName names the usage table, if there is one, and says whether it was simulated.
func (j judged) trafficName() string {
	switch {
	case j.UsagePath == "":
		return ""
	case j.Recording.Simulated():
		return filepath.Base(j.UsagePath) + " (simulated)"
	}
	return filepath.Base(j.UsagePath)
}

// warnings lists what the reader must know of the inputs before trusting a figure.
func warnings(sets []judged) []string {
	var all []string
	for _, set := range sets {
		for _, clause := range slices.Concat(set.Warnings, set.Notes) {
			warning := "Note: " + set.withShortNames(clause) + "."
			if !slices.Contains(all, warning) {
				all = append(all, warning)
			}
		}
	}
	if last := sets[len(sets)-1]; last.usage == nil {
		all = append(all, last.whyNoTraffic())
	}
	return all
}

func (j judged) whyNoTraffic() string {
	const effect = "so latency and padding are unknown"
	switch {
	case j.Recording.Usage.Steps() > 0:
		return fmt.Sprintf("No step of the usage can run on %s under these limits, %s.", j.Rules.Engine(), effect)
	case j.UsagePath != "" || j.FilePath == "":
		return fmt.Sprintf("No steps have been recorded, %s.", effect)
	}
	return fmt.Sprintf("There is no usage to draw, %s. Give a table with --usage, or put it beside the file as %s.",
		effect, filepath.Base(configfiles.UsagePath(j.FilePath)))
}
