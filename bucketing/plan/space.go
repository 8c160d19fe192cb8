package plan

import (
	"cmp"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// GridRules are the rules of an engine whose lookup is [bucketing.FirstFit] in the order of
// Prefer. The planner can place buckets freely for any such rules.
type GridRules interface {
	bucketing.Rules
	// Prefer orders buckets. One that fits inside another comes before it.
	Prefer(a, b bucketing.Shape) int
	// Accepts reports whether the engine would load and warm a bucket unchanged.
	Accepts(bucket bucketing.Shape) bool
}

// A part is a range of shapes whose buckets can be chosen whatever the other parts choose.
type part interface {
	// survey returns safe choices from the smallest up, until their size passes most or a further
	// graph saves less than lowest. It returns none if the part has no safe choice.
	survey(o *objective, lowest, most float64) []choice
	// refine returns safe choices of about the size of near, where a graph is worth price.
	refine(o *objective, near choice, price float64) []choice
}

// A choice is some buckets, with their [problem.size] and their value by an objective.
type choice struct {
	buckets     bucketing.Set
	size, value float64
}

// partsOf divides the space that the rules allow. It returns no parts if the planner cannot see into them.
func partsOf(p *problem) ([]part, error) {
	if listed, ok := p.rules.(interface{ SizeLists() []bucketing.SizeList }); ok {
		var parts []part
		for _, sizes := range listed.SizeLists() {
			parts = append(parts, newList(p, sizes))
		}
		return parts, nil
	}
	if grid, ok := p.rules.(GridRules); ok {
		return newPlanes(p, grid)
	}
	if !bucketing.CountsBlocks(p.rules) {
		return newPlanes(p, presumedGrid{p.rules})
	}
	return nil, nil
}

// presumedGrid takes rules without blocks to run a step in the smallest bucket that holds it, as all
// known engines do. Should they not, the plan fails its assessment and a [subset] takes over.
type presumedGrid struct{ bucketing.Rules }

func (presumedGrid) Prefer(a, b bucketing.Shape) int { return a.Compare(b) }

func (g presumedGrid) Accepts(bucket bucketing.Shape) bool {
	loaded, problems := g.Load(bucketing.Set{bucket})
	return len(problems) == 0 && loaded.Contains(bucket)
}

// A combination is one choice from each part.
type combination struct {
	choices     []choice
	size, value float64
}

func (c combination) buckets() bucketing.Set {
	var buckets []bucketing.Shape
	for _, each := range c.choices {
		buckets = append(buckets, each.buckets...)
	}
	return bucketing.NewSet(buckets...)
}

// combine returns the best combination of each size, smallest first. Each is better than all before it.
func combine(offers [][]choice) []combination {
	curve := []combination{{}}
	for _, choices := range offers {
		type pair struct {
			before      []choice
			last        choice
			size, value float64
		}
		best := map[int]pair{}
		for _, before := range curve {
			for _, last := range choices {
				next := pair{before.choices, last, before.size + last.size, before.value + last.value}
				known, ok := best[sizeClass(next.size)]
				if !ok || next.value < known.value {
					best[sizeClass(next.size)] = next
				}
			}
		}
		curve = curve[:0]
		for _, each := range best {
			curve = append(curve, combination{append(slices.Clip(each.before), each.last), each.size, each.value})
		}
		slices.SortFunc(curve, func(a, b combination) int { return cmp.Compare(a.size, b.size) })
		curve = improving(curve, func(c combination) float64 { return c.value })
	}
	return curve
}

// sizeClass is the same for sizes that are too close to tell apart.
func sizeClass(size float64) int { return int(math.Round(size * sizeSteps)) }

// improving keeps the items whose value is below that of all before them.
func improving[T any](items []T, value func(T) float64) []T {
	var kept []T
	for _, item := range items {
		if len(kept) == 0 || value(item) < value(kept[len(kept)-1]) {
			kept = append(kept, item)
		}
	}
	return kept
}

// ladder lists the multiples of step from first on, thinned to axisGrowth, and then last.
func ladder(first, last, step int) []int {
	var sizes []int
	for size := bucketing.RoundUp(first, step); size < last; {
		sizes = append(sizes, size)
		size = max(size+step, int(float64(size)*axisGrowth)/step*step)
	}
	return append(sizes, last)
}

// distinct sorts sizes in place, and drops the duplicates.
func distinct(sizes []int) []int {
	slices.Sort(sizes)
	return slices.Compact(sizes)
}
