package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func (j judged) safetySection() section {
	s := section{Title: "Uncovered regions", Intro: "None: in " + j.Name + " every admissible shape has a bucket."}
	if !j.safety.Covered {
		s.Intro = "These shapes have no bucket in " + j.Name + ". Such a step compiles while its requests wait or, on CUDA, runs without a graph."
		s.Cards = []card{j.gapCard(bucketing.Prefill, "Prefill"), j.gapCard(bucketing.Decode, "Decode")}
	}
	if j.safety.WorstSlowdown > 1 {
		s.Intro += fmt.Sprintf(" The shape that fares worst, %v, takes %.2f× its time in the default set; a safe set stays within %g×.",
			j.safety.Slowest, j.safety.WorstSlowdown, bucketing.DefaultMaxSlowdown)
	}
	if len(j.safety.Problems) > 0 {
		table := &grid{Head: []string{"bucket", "is", "because"}, Prose: true}
		for _, problem := range j.safety.Problems {
			table.add(problem.Bucket.String(), string(problem.Fate), problem.Reason)
		}
		s.Cards = append(s.Cards, card{Title: "Buckets that the engine mistreats", Wide: true, Table: table.cut(2 * maxRows)})
	}
	return s
}

// gapCard lists a phase's uncovered regions: first those with the most traffic, then the largest.
func (j judged) gapCard(phase bucketing.Phase, title string) card {
	type gap struct {
		bucketing.Region
		steps int64
	}
	var gaps []gap
	for _, region := range j.safety.Uncovered {
		if region.Phase == phase {
			gaps = append(gaps, gap{Region: region})
		}
	}
	if gaps == nil {
		return card{Title: title, Note: "is covered"}
	}
	lookup := j.Rules.Lookup(j.loaded)
	for shape, count := range j.Usage {
		if shape.Phase != phase || lookup(shape) >= 0 {
			continue
		}
		if i := slices.IndexFunc(gaps, func(g gap) bool { return g.Contains(shape) }); i >= 0 {
			gaps[i].steps += count
		}
	}
	size := func(g gap) float64 {
		return float64(g.Batch.Max-g.Batch.Min+1) * float64(g.Query.Max-g.Query.Min+1) * float64(g.Blocks.Max-g.Blocks.Min+1)
	}
	slices.SortStableFunc(gaps, func(a, b gap) int { return cmp.Or(cmp.Compare(b.steps, a.steps), cmp.Compare(size(b), size(a))) })
	table := &grid{Head: []string{"batch size", "query length", "blocks", "recorded steps"}}
	for _, g := range gaps {
		table.add(g.Batch.String(), g.Query.String(), g.Blocks.String(), whole(g.steps))
	}
	return card{Title: title, Note: "shapes without a bucket, the busiest first", Table: table.cut(maxRows)}
}
