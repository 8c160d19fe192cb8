package bucketing

import (
	"fmt"
	"iter"
	"slices"
	"strconv"
)

// Interval is the whole numbers from Min to Max, both included.
type Interval struct {
	Min int `json:"min"`
	Max int `json:"max"`
}

func (v Interval) String() string {
	if v.Min == v.Max {
		return strconv.Itoa(v.Min)
	}
	return fmt.Sprintf("%d-%d", v.Min, v.Max)
}

// split cuts v after each of the sorted cuts.
func (v Interval) split(cuts []int) iter.Seq[Interval] {
	return func(yield func(Interval) bool) {
		i, _ := slices.BinarySearch(cuts, v.Min)
		for ; i < len(cuts) && cuts[i] < v.Max; i++ {
			if !yield(Interval{v.Min, cuts[i]}) {
				return
			}
			v.Min = cuts[i] + 1
		}
		yield(v)
	}
}

// Region is a box of shapes.
type Region struct {
	Phase  Phase    `json:"phase"`
	Batch  Interval `json:"batch_size"`
	Query  Interval `json:"query_len"`
	Blocks Interval `json:"blocks"`
}

// Box is the region from the shape smallest to the shape largest.
func Box(smallest, largest Shape) Region {
	return Region{
		Phase:  smallest.Phase,
		Batch:  Interval{smallest.Batch, largest.Batch},
		Query:  Interval{smallest.Query, largest.Query},
		Blocks: Interval{smallest.Blocks, largest.Blocks},
	}
}

// Smallest is the shape of r that fits all the others.
func (r Region) Smallest() Shape { return Shape{r.Phase, r.Batch.Min, r.Query.Min, r.Blocks.Min} }

// Largest is the shape of r that all the others fit.
func (r Region) Largest() Shape { return Shape{r.Phase, r.Batch.Max, r.Query.Max, r.Blocks.Max} }

// Contains reports whether shape is in r.
func (r Region) Contains(shape Shape) bool {
	return r.Smallest().Fits(shape) && shape.Fits(r.Largest())
}

func (r Region) String() string {
	if r.Phase == Decode {
		return fmt.Sprintf("decode: batch %v, blocks %v", r.Batch, r.Blocks)
	}
	return fmt.Sprintf("prefill: batch %v, query %v, context blocks %v", r.Batch, r.Query, r.Blocks)
}

// Cuts are the distinct values, in rising order, that some buckets have in each dimension.
type Cuts struct{ Batch, Query, Blocks []int }

// CutsOf returns the cuts of buckets.
func CutsOf(buckets []Shape) Cuts {
	distinct := func(dimension func(Shape) int) []int {
		values := make([]int, len(buckets))
		for i, bucket := range buckets {
			values[i] = dimension(bucket)
		}
		slices.Sort(values)
		return slices.Compact(values)
	}
	return Cuts{
		Batch:  distinct(func(s Shape) int { return s.Batch }),
		Query:  distinct(func(s Shape) int { return s.Query }),
		Blocks: distinct(func(s Shape) int { return s.Blocks }),
	}
}

// Split cuts r into cells whose shapes all fit the same buckets, so that one shape can stand for
// each. The cells come in the order of [Shape.Compare].
func (r Region) Split(cuts Cuts) iter.Seq[Region] {
	return func(yield func(Region) bool) {
		for batch := range r.Batch.split(cuts.Batch) {
			for query := range r.Query.split(cuts.Query) {
				for blocks := range r.Blocks.split(cuts.Blocks) {
					if !yield(Region{r.Phase, batch, query, blocks}) {
						return
					}
				}
			}
		}
	}
}

// mergeGaps joins neighbouring regions that have no bucket, so that a person can read the list.
func mergeGaps(gaps []Region) []Region {
	gaps = mergeAlong(gaps, func(r *Region) *Interval { return &r.Blocks })
	gaps = mergeAlong(gaps, func(r *Region) *Interval { return &r.Query })
	return mergeAlong(gaps, func(r *Region) *Interval { return &r.Batch })
}

// mergeAlong joins the gaps that touch in one dimension and are equal in the others.
//
// Their blocks need not be equal. If a shape has no bucket, neither has one with more blocks, so a
// joined gap may take in such shapes to stay a box.
func mergeAlong(gaps []Region, dimension func(*Region) *Interval) []Region {
	slices.SortFunc(gaps, func(a, b Region) int { return a.Smallest().Compare(b.Smallest()) })
	merged := gaps[:0]
	latest := map[Region]int{} // positions in merged, by the dimensions that must be equal
	for _, gap := range gaps {
		key := gap
		*dimension(&key) = Interval{}
		key.Blocks = Interval{}

		if i, found := latest[key]; found {
			before := &merged[i]
			touches := dimension(before).Max+1 == dimension(&gap).Min
			if touches && before.Blocks.Min <= gap.Blocks.Min {
				dimension(before).Max = dimension(&gap).Max
				before.Blocks.Max = max(before.Blocks.Max, gap.Blocks.Max)
				continue
			}
		}
		latest[key] = len(merged)
		merged = append(merged, gap)
	}
	return merged
}
