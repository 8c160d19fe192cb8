package plan

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// borrow adds buckets of the own list to set until it is safe, and closes the holes that the own list has
// too. It fails if it runs out of things to try.
func (p *problem) borrow(set bucketing.Set) (bucketing.Set, error) {
	set, _ = p.rules.Load(set.Union(p.pinned))
	for {
		assessment := p.assess(set)
		if assessment.Safe {
			return set, nil
		}
		var borrowed, holes []bucketing.Shape
		for _, shape := range p.illServed(set, assessment) {
			if own := p.own.Route(shape); own.Missed() {
				holes = append(holes, shape)
			} else {
				borrowed = append(borrowed, own.Bucket)
			}
		}

		next, _ := p.rules.Load(set.Union(borrowed))
		if slices.Equal(next, set) && len(holes) > 0 {
			next = p.closeHole(set, assessment, holes[0])
		}
		if slices.Equal(next, set) {
			return nil, p.noSafeSet(assessment)
		}
		set = next
	}
}

// illServed lists some shapes that set has no bucket for, or runs too slowly.
func (p *problem) illServed(set bucketing.Set, assessment bucketing.Assessment) []bucketing.Shape {
	var shapes []bucketing.Shape
	for _, gap := range assessment.Uncovered {
		// A gap is a box, so its largest shape need not be admissible.
		for _, region := range p.rules.Admissible() {
			if corner := smaller(gap.Largest(), region.Largest()); gap.Contains(corner) && region.Contains(corner) {
				shapes = append(shapes, corner)
			}
		}
	}
	if assessment.WorstSlowdown > p.options.Criteria.MaxSlowdown {
		shapes = append(shapes, assessment.Slowest)
	}
	lookup := p.rules.Lookup(set)
	for _, shape := range p.outliers {
		if lookup(shape) < 0 {
			shapes = append(shapes, shape)
		}
	}
	// The bucket for a large shape often holds the smaller ones too.
	slices.Reverse(shapes)
	return shapes
}

// smaller is a with each dimension lowered to that of b.
func smaller(a, b bucketing.Shape) bucketing.Shape {
	a.Batch = min(a.Batch, b.Batch)
	a.Query = min(a.Query, b.Query)
	a.Blocks = min(a.Blocks, b.Blocks)
	return a
}

// closeHole returns set with a bucket for shape, or set itself if each way to do so makes a new problem. It
// tries the bucket that the engine would compile, and then to widen one that lacks only blocks.
func (p *problem) closeHole(set bucketing.Set, before bucketing.Assessment, shape bucketing.Shape) bucketing.Set {
	fallback, _ := p.rules.Fallback(shape)
	tries := []bucketing.Set{set.Union(bucketing.Set{fallback})}
	for i, bucket := range set {
		wider := bucket
		wider.Blocks = shape.Blocks
		endsRow := i+1 == len(set) || wider.Compare(set[i+1]) < 0
		if shape.Fits(wider) && endsRow {
			both := set.Union(bucketing.Set{wider})
			tries = append(tries, both, both.Without(bucketing.Set{bucket}))
		}
	}
	bound := max(before.WorstSlowdown, p.options.Criteria.MaxSlowdown)
	for _, try := range tries {
		loaded, _ := p.rules.Load(try)
		after := p.assess(try)
		if p.rules.Lookup(loaded)(shape) >= 0 && len(after.Problems) <= len(before.Problems) && after.WorstSlowdown <= bound {
			return loaded
		}
	}
	return set
}
