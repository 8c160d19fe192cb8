package plan

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"sort"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

type list = bucketing.SizeList

// lists plans for an engine whose buckets have one dimension.
type lists struct {
	*job
	parts [2]list
}

func newLists(job *job, parts []list) *lists {
	for i := range parts {
		l := &parts[i]
		for shape := range job.usage {
			l.Required = max(l.Required, min(l.Headroom*l.Size(shape), l.Last/l.Step*l.Step))
		}
	}
	return &lists{job, [2]list(parts)}
}

// echoes are copies of the usage at other sizes, with their weights. They spend spare graphs where
// the traffic would go under another load, and keep a list from stopping at the largest size seen.
var echoes = []struct{ scale, weight float64 }{{1, 1}, {0.25, 0.005}, {0.5, 0.005}, {1.25, 0.005}, {2, 0.005}}

// everySize is the size up to which each one is a candidate. Past it, those of the usage still are.
const everySize = 4096

// chain sets up the exact choice of one list.
func (ls *lists) chain(l list) chain {
	type step struct {
		phase  bucketing.Phase
		size   int
		weight float64
	}
	var steps []step
	pinned := map[int]bool{}
	sizes := append(ladder(max(l.After, everySize), l.Last, l.Step), l.Required)
	for size := l.After; size <= min(l.Last, everySize); size += l.Step {
		sizes = append(sizes, size)
	}
	for _, bucket := range ls.pinned {
		pinned[l.Size(bucket)] = true
	}
	for _, shape := range ls.usage.Shapes() {
		if size := l.Size(shape); size > 0 {
			sizes = append(sizes, bucketing.RoundUp(size, l.Step))
			for _, echo := range echoes {
				scaled := min(int(math.Ceil(float64(size)*echo.scale)), max(size, l.Last))
				steps = append(steps, step{shape.Phase, scaled, echo.weight * float64(ls.usage[shape])})
			}
		}
	}
	sizes = slices.AppendSeq(sizes, maps.Keys(pinned))
	sizes = distinct(slices.DeleteFunc(sizes, func(size int) bool { return size < l.After || size > l.Last || size%l.Step != 0 }))

	// For each candidate and phase: its graph, and the weight of the steps up to it.
	graphs := make([]bucketing.Set, len(sizes))
	millis, upTo := make([][2]float64, len(sizes)), make([][2]float64, len(sizes))
	for _, s := range steps {
		if j := sort.SearchInts(sizes, s.size); j > 0 && j < len(sizes) {
			upTo[j][s.phase] += s.weight
		}
	}
	eager := make([]float64, len(sizes)) // the time of the steps up to each, without graphs
	for j := 1; j < len(sizes); j++ {
		graphs[j], eager[j] = l.Buckets(sizes[j]), eager[j-1]
		for _, bucket := range graphs[j] {
			millis[j][bucket.Phase] = ls.Cost.StepMillis(bucket)
			eager[j] += upTo[j][bucket.Phase] * bucketing.MissMillis(ls.rules, ls.Cost, bucket)
		}
		for phase := range upTo[j] {
			upTo[j][phase] += upTo[j-1][phase]
		}
	}

	required := l.Required
	from := make([]int, len(sizes))
	for j := 1; j < len(sizes); j++ {
		if from[j] = from[j-1]; pinned[sizes[j-1]] {
			from[j] = j - 1
		}
		for from[j] < j && !ls.mayFollow(l, sizes[from[j]], graphs[j]) {
			from[j]++
		}
		if pinned[sizes[j]] {
			required = max(required, sizes[j])
		}
	}
	return chain{
		sizes: sizes,
		from:  from,
		millis: func(i, j int) float64 {
			return (upTo[j][0]-upTo[i][0])*millis[j][0] + (upTo[j][1]-upTo[i][1])*millis[j][1]
		},
		tail: func(j int) float64 {
			if sizes[j] < required {
				return math.Inf(1)
			}
			return eager[len(sizes)-1] - eager[j]
		},
	}
}

// mayFollow reports whether graphs can safely run the smallest steps that the size before cannot.
func (ls *lists) mayFollow(l list, before int, graphs bucketing.Set) bool {
	for _, bucket := range graphs {
		perUnit := l.Size(bucket) / bucket.Size()
		size := before/perUnit + 1
		for _, region := range ls.rules.Admissible() {
			if region.Phase == bucket.Phase && region.Smallest().Size() <= bucket.Size() {
				size = max(size, region.Smallest().Size())
			}
		}
		shape := bucketing.SizeBucket(bucket.Phase, size)
		if millis, _ := ls.defaultMillis(shape); ls.Cost.StepMillis(bucket) > ls.MaxSlowdown*millis || l.Pads != nil && !l.Pads(shape, bucket) {
			return false
		}
	}
	return true
}

// A pair is a choice from each list.
type pair struct {
	halves        [2]*half
	sizes, graphs int
	millis        float64
	footprint     footprint
}

type half struct {
	choice
	buckets   bucketing.Set
	footprint footprint
}

func (p pair) set() bucketing.Set { return p.halves[0].buckets.Union(p.halves[1].buckets) }

// pairs lists the ways to split graphs between the lists, each with at most most sizes: by
// graphs, and among equals by time.
func (ls *lists) pairs(most int) ([]pair, error) {
	var halves [2][]*half
	for i, l := range ls.parts {
		for _, choice := range ls.chain(l).solve(most) {
			h := &half{choice: choice}
			for _, size := range choice.sizes {
				h.buckets = append(h.buckets, l.Buckets(size)...)
			}
			h.footprint = ls.footprint(h.buckets...)
			halves[i] = append(halves[i], h)
		}
		if halves[i] == nil {
			return nil, fmt.Errorf("%w: the sizes that the engine allows are too far apart for a slowdown of %g", ErrNoSafeSet, ls.MaxSlowdown)
		}
	}
	var pairs []pair
	for _, a := range halves[0] {
		for _, b := range halves[1] {
			p := pair{[2]*half{a, b}, len(a.sizes) + len(b.sizes), len(a.buckets) + len(b.buckets), a.millis + b.millis, a.footprint}
			p.footprint.add(b.footprint)
			pairs = append(pairs, p)
		}
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Or(a.graphs-b.graphs, cmp.Compare(a.millis, b.millis)) })
	return pairs, nil
}

func (ls *lists) complete() (bucketing.Set, error) {
	pairs, err := ls.pairs(0)
	if err != nil {
		return nil, err
	}
	return pairs[0].set(), nil
}

// maxListLength bounds the work. No engine's usual list is half as long.
const maxListLength = 256

// plan takes the fewest graphs that come within a hair of the least time that the budget allows.
func (ls *lists) plan() (bucketing.Set, []Point, error) {
	const hair = 1e-3
	graphs, sizes := cmp.Or(ls.MaxGraphs, math.MaxInt), math.MaxInt
	if !ls.spendsBudget() && ls.MaxPaddingPct == 0 {
		graphs, sizes = len(ls.rules.Default()), 0
		for _, l := range ls.parts {
			sizes += len(sizesOf(l, ls.rules.Default()))
		}
	}
	pairs, err := ls.pairs(min(graphs, sizes, maxListLength))
	if err != nil {
		return nil, nil, err
	}
	if err := ls.admit(pairs[0].graphs, pairs[0].footprint); err != nil {
		return nil, nil, err
	}
	front := pairs[:1:1] // each faster than all with fewer graphs
	for _, p := range pairs[1:] {
		if p.graphs <= graphs && p.sizes <= sizes && !p.footprint.exceeds(ls.budget()) && p.millis < front[len(front)-1].millis*(1-1e-9) {
			front = append(front, p)
		}
	}
	curve := make([]Point, len(front))
	for i, p := range front {
		curve[i] = Point{Graphs: p.graphs, PaddingPct: ls.paddingPct(p.set())}
	}
	pick := slices.IndexFunc(front, func(p pair) bool { return p.millis <= front[len(front)-1].millis*(1+hair) })
	if ls.MaxPaddingPct > 0 {
		if pick = slices.IndexFunc(curve, func(p Point) bool { return p.PaddingPct <= ls.MaxPaddingPct }); pick < 0 {
			pick = len(front) - 1
		}
	}
	return front[pick].set(), curve, nil
}

// sizesOf lists the sizes of set that belong to l.
func sizesOf(l list, set bucketing.Set) []int {
	var sizes []int
	for _, bucket := range set {
		if size := l.Size(bucket); size > l.After && size <= l.Last {
			sizes = append(sizes, size)
		}
	}
	return distinct(sizes)
}
