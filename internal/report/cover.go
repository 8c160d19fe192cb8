package report

import (
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

var phases = []bucketing.Phase{bucketing.Prefill, bucketing.Decode}

// coverSection lists the steps and the shapes that have no bucket, and the buckets that are wrong.
func (j judged) coverSection() section {
	v := j.verdict
	s := section{Title: "What has no bucket"}
	switch {
	case v.Covered && len(j.misses.usage) == 0:
		s.Intro = "Nothing: every admissible shape has a bucket in " + j.Name + "."
	case bucketing.CompilesMisses(j.Rules):
		s.Intro = "A step that has no bucket in " + j.Name + " compiles while its requests wait."
	default:
		s.Intro = "A step that has no bucket in " + j.Name + " runs without a graph, every time."
	}
	if v.WorstSlowdown > 1 {
		s.Intro += fmt.Sprintf(" Of the shapes that have one, %v fares worst: it takes %.2f× its time in the default set.",
			v.Slowest, v.WorstSlowdown)
	}

	for _, phase := range phases {
		if groups := j.misses.groups(phase); len(groups) > 0 {
			title := counted(j.misses.steps(phase), phase.String()+" step") + " without a bucket"
			s.Cards = append(s.Cards, j.regionCard(title, groups))
		}
	}
	for _, phase := range phases {
		if gaps := j.gaps(phase); len(gaps) > 0 {
			s.Cards = append(s.Cards, j.regionCard(phaseTitle(phase)+" shapes without a bucket", gaps))
		}
	}
	if len(v.Problems) > 0 {
		list := &table{Head: []string{"bucket", "is", "because"}, Prose: true}
		for _, problem := range v.Problems {
			list.add(problem.Bucket.String(), string(problem.Fate), problem.Reason)
		}
		const title = "Buckets that the engine cannot use as they are"
		s.Cards = append(s.Cards, card{Title: title, Wide: true, Table: list.fold()})
	}
	return s
}

func phaseTitle(phase bucketing.Phase) string {
	if phase == bucketing.Prefill {
		return "Prefill"
	}
	return "Decode"
}

// gaps lists the uncovered regions of a phase, the busiest first.
func (j judged) gaps(phase bucketing.Phase) []busyRegion {
	var gaps []busyRegion
	for _, region := range j.verdict.Uncovered {
		if region.Phase == phase {
			gaps = append(gaps, busyRegion{Region: region})
		}
	}
	for shape, steps := range j.misses.usage {
		i := slices.IndexFunc(gaps, func(gap busyRegion) bool { return gap.Contains(shape) })
		if i >= 0 {
			gaps[i].steps += steps
		}
	}
	slices.SortFunc(gaps, busiestFirst)
	return gaps
}

// regionCard lists regions of one phase. It has no column for what does not apply or is not known.
func (j judged) regionCard(title string, regions []busyRegion) card {
	list := &table{Rows: make([]row, len(regions))}
	column := func(head string, cell func(busyRegion) string) {
		list.Head = append(list.Head, head)
		for i, region := range regions {
			list.Rows[i].Cells = append(list.Rows[i].Cells, cell(region))
		}
	}
	column("batch size", func(r busyRegion) string { return r.Batch.String() })
	if regions[0].Phase == bucketing.Prefill {
		column("query length", func(r busyRegion) string { return r.Query.String() })
	}
	if bucketing.CountsBlocks(j.Rules) {
		column("blocks", func(r busyRegion) string { return r.Blocks.String() })
	}
	if j.usage == nil {
		return card{Title: title, Note: "the largest first", Table: list.fold()}
	}
	column(j.howCounted()+" steps", func(r busyRegion) string { return whole(r.steps) })
	return card{Title: title, Note: "the busiest first", Table: list.fold()}
}
