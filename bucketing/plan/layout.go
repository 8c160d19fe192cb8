package plan

import (
	"maps"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A layer is the buckets of one plane, in the engine's order of preference, and their score.
type layer struct {
	*plane
	points []point
	result score
}

// A layout is a set of buckets, a layer for each plane.
type layout []layer

func (l layout) clone() layout {
	clone := slices.Clone(l)
	for i := range clone {
		clone[i].points = slices.Clone(clone[i].points)
	}
	return clone
}

func (l layout) graphs() (n int) {
	for i := range l {
		n += len(l[i].points)
	}
	return n
}

func (l layout) total() (sum score) {
	for i := range l {
		result := &l[i].result
		for s := range sum.millis {
			sum.millis[s] += result.millis[s]
		}
		sum.footprint.add(result.footprint)
		sum.faults += result.faults
	}
	return sum
}

func (l layout) set() bucketing.Set {
	var buckets []bucketing.Shape
	for _, layer := range l {
		for _, b := range layer.points {
			buckets = append(buckets, layer.bucket(b.x, b.y))
		}
	}
	return bucketing.NewSet(buckets...)
}

func (l *layer) rescore(tolerated float64) {
	l.sort(l.points)
	l.score(l.points, tolerated, &l.result)
}

// A frontier holds the best layout found for each number of graphs.
type frontier map[int]rated

type rated struct {
	layout
	value float64
}

func (f frontier) offer(l layout, value float64) {
	if best, ok := f[l.graphs()]; !ok || value < best.value {
		f[l.graphs()] = rated{l.clone(), value}
	}
}

// curve lists the layouts that beat all smaller ones, from the smallest.
func (f frontier) curve() []rated {
	var curve []rated
	for _, graphs := range slices.Sorted(maps.Keys(f)) {
		if len(curve) == 0 || f[graphs].value < curve[len(curve)-1].value {
			curve = append(curve, f[graphs])
		}
	}
	return curve
}
