package bucketing

import (
	"maps"
	"slices"
)

// Usage is how often each unpadded shape ran.
type Usage map[Shape]int64

// Add adds the counts of other to u.
func (u Usage) Add(other Usage) {
	for shape, count := range other {
		u[shape] += count
	}
}

// Steps is the number of forward passes in u.
func (u Usage) Steps() int64 {
	var steps int64
	for _, count := range u {
		steps += count
	}
	return steps
}

// Shapes lists the shapes of u in [Shape.Compare] order.
func (u Usage) Shapes() []Shape {
	shapes := slices.AppendSeq(make([]Shape, 0, len(u)), maps.Keys(u))
	slices.SortFunc(shapes, Shape.Compare)
	return shapes
}
