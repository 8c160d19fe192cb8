package bucketing

import "sort"

// DefaultMaxSlowdown is how much slower than in the default set a safe set may run any shape.
const DefaultMaxSlowdown = 1.5

// Safety is how a set treats every admissible shape, whatever the traffic.
type Safety struct {
	// Covered means that Uncovered is empty: every admissible shape has a bucket.
	Covered   bool      `json:"covered"`
	Uncovered []Region  `json:"uncovered"`
	Problems  []Problem `json:"problems"`
	// WorstSlowdown is the largest cost of a shape's bucket over that of its bucket in the
	// default set, and Slowest is such a shape.
	WorstSlowdown float64 `json:"worst_slowdown"`
	Slowest       Shape   `json:"slowest_shape,omitzero"`
	// Unreachable are the buckets that no step can run in. They waste warmup time, but
	// are not unsafe.
	Unreachable Set `json:"unreachable"`
}

// Safe reports whether the set is covered, has no problems and keeps within maxSlowdown.
func (s Safety) Safe(maxSlowdown float64) bool {
	const rounding = 1 + 1e-12
	return s.Covered && len(s.Problems) == 0 && s.WorstSlowdown <= maxSlowdown*rounding
}

// Check looks up every admissible shape in the set that the engine loads from buckets.
func Check(rules Rules, cost Cost, buckets Set) Safety {
	loaded, problems := rules.Load(buckets)
	defaults := rules.Default()
	lookup, lookupDefault := rules.Lookup(loaded), rules.Lookup(defaults)
	both := loaded.Union(defaults)
	cuts := [2]Cuts{CutsOf(both.Phase(Prefill)), CutsOf(both.Phase(Decode))}

	result := Safety{Uncovered: []Region{}, Problems: append([]Problem{}, problems...), Unreachable: Set{}}
	reached := make([]bool, len(loaded))
	for _, region := range rules.Admissible() {
		for cell := range region.Split(cuts[region.Phase]) {
			if gap, ok := gapIn(cell, lookup); ok {
				result.Uncovered = append(result.Uncovered, gap)
			}
			shape := cell.Largest()
			i := lookup(shape)
			if i < 0 {
				continue
			}
			reached[i] = true
			if d := lookupDefault(shape); d >= 0 {
				if slowdown := cost.StepMillis(loaded[i]) / cost.StepMillis(defaults[d]); slowdown > result.WorstSlowdown {
					result.WorstSlowdown, result.Slowest = slowdown, shape
				}
			}
		}
	}
	result.Uncovered = mergeGaps(result.Uncovered)
	result.Covered = len(result.Uncovered) == 0
	for i, bucket := range loaded {
		// An engine that can do without a graph also runs steps past the admissible ones.
		if _, compiles := rules.Fallback(bucket); !reached[i] && compiles {
			result.Unreachable = append(result.Unreachable, bucket)
		}
	}
	return result
}

// gapIn returns the part of a cell that has no bucket. That is all or none of it, except on an
// engine that refuses to pad the shortest queries as far as their bucket.
func gapIn(cell Region, lookup Lookup) (Region, bool) {
	shape := cell.Smallest()
	cell.Query.Max = cell.Query.Min - 1 + sort.Search(cell.Query.Max-cell.Query.Min+1, func(i int) bool {
		shape.Query = cell.Query.Min + i
		return lookup(shape) >= 0
	})
	return cell, cell.Query.Max >= cell.Query.Min
}
