package bucketing

import "slices"

// Size is the one number that an engine without blocks sees in a shape: the requests of a decode,
// or the tokens of a prefill.
func (s Shape) Size() int { return s.Batch * s.Query }

// SizeBucket is the bucket of a size on such an engine.
func SizeBucket(phase Phase, size int) Shape {
	if phase == Decode {
		return DecodeShape(size, 0)
	}
	return PrefillShape(1, size, 0)
}

// Sizes lists the distinct sizes of the buckets of one phase, smallest first.
func (s Set) Sizes(phase Phase) []int {
	var sizes []int
	for _, bucket := range s.Phase(phase) {
		sizes = append(sizes, bucket.Size())
	}
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

// SizeList is a range of sizes from which a plan chooses one rising list, whatever it chooses from
// any other range. Rules whose buckets have one dimension describe them with a method
// SizeLists() []SizeList, and the planner then solves each list exactly.
type SizeList struct {
	// The sizes are the multiples of Step that lie above After, up to Last.
	After, Last, Step int
	// Only, if it is set, lists the only sizes to choose from.
	Only []int
	// Required is the size that the list must reach.
	Required int
	// Headroom, if it is set, makes the list reach that many times the largest recorded decode, or
	// Last. It is for batches, which grow further once they outgrow their widest graph. Otherwise a
	// list passes Required and the own list only as far as a recorded decode or a given bucket.
	Headroom int
	// Size gives the size that a shape needs, or 0 if the shape never runs in this list.
	Size func(shape Shape) int
	// Buckets gives the graphs that a size stands for.
	Buckets func(size int) Set
	// Pads reports whether the engine pads a shape as far as a bucket that it fits. Nil means always.
	Pads func(shape, bucket Shape) bool
}
