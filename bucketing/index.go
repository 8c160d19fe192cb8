package bucketing

import "slices"

// maxIndexCells bounds the tables of one phase. Real sets need a few thousand cells.
const maxIndexCells = 1 << 22

// FirstFit returns the lookup that takes, of the buckets that a shape fits, the first in the order
// of prefer. It answers from a table in constant time, unless the set is too large for one.
func FirstFit(set Set, prefer func(a, b Shape) int) Lookup {
	order := make([]int, len(set))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(i, j int) int { return prefer(set[i], set[j]) })

	indexes := [...]*index{Prefill: newIndex(set, order, Prefill), Decode: newIndex(set, order, Decode)}
	if indexes[Prefill] == nil || indexes[Decode] == nil {
		return scan(set, order)
	}
	return func(shape Shape) int {
		x := indexes[shape.Phase&1] // the mask spares a bounds check
		if uint(shape.Batch) >= uint(len(x.batch)) || uint(shape.Query) >= uint(len(x.query)) ||
			uint(shape.Blocks) >= uint(len(x.blocks)) {
			return -1
		}
		return int(x.cells[x.cellOf(shape)])
	}
}

// scan is the lookup that tries each bucket in order.
func scan(set Set, order []int) Lookup {
	return func(shape Shape) int {
		for _, i := range order {
			if shape.Fits(set[i]) {
				return i
			}
		}
		return -1
	}
}

// An index answers the lookups of one phase. It cuts the shapes into cells at the sizes of the
// buckets, so that all shapes of a cell fit the same buckets.
type index struct {
	// batch, query and blocks map a size to an offset. A shape's three offsets add up to its cell.
	batch, query, blocks []int32
	// cells has the position of each cell's bucket in the set, or -1.
	cells []int32
}

func (x *index) cellOf(s Shape) int32 {
	return x.batch[s.Batch] + x.query[s.Query] + x.blocks[s.Blocks]
}

// newIndex returns nil if the tables would be too large. order lists the positions in set from the
// most preferred bucket to the least, and a bucket's rank is its place in that list.
func newIndex(set Set, order []int, phase Phase) *index {
	cuts := CutsOf(set.Phase(phase))
	if len(cuts.Batch) == 0 {
		return &index{}
	}
	// Each dimension gets a spare last cell, which no bucket reaches, so every real cell has neighbours.
	queryStride := len(cuts.Blocks) + 1
	batchStride := queryStride * (len(cuts.Query) + 1)
	size := batchStride * (len(cuts.Batch) + 1)
	if max(size, slices.Max(cuts.Query), slices.Max(cuts.Blocks)) > maxIndexCells {
		return nil
	}
	x := &index{
		batch:  offsets(cuts.Batch, batchStride),
		query:  offsets(cuts.Query, queryStride),
		blocks: offsets(cuts.Blocks, 1),
	}

	noRank := int32(len(order))
	ranks := slices.Repeat([]int32{noRank}, size)
	for rank, i := range order {
		if set[i].Phase == phase {
			ranks[x.cellOf(set[i])] = int32(rank)
		}
	}
	// A cell fits its own bucket, and whatever its three larger neighbours fit.
	for batch := range slices.Backward(cuts.Batch) {
		for query := range slices.Backward(cuts.Query) {
			row := batch*batchStride + query*queryStride
			for cell := row + len(cuts.Blocks) - 1; cell >= row; cell-- {
				ranks[cell] = min(ranks[cell], ranks[cell+1], ranks[cell+queryStride], ranks[cell+batchStride])
			}
		}
	}

	positions := append(slices.Clone(order), -1) // by rank, with noRank last
	for cell, rank := range ranks {
		ranks[cell] = int32(positions[rank])
	}
	x.cells = ranks
	return x
}

// offsets maps each size up to the last cut to stride times the position of the cut that holds it.
func offsets(cuts []int, stride int) []int32 {
	table := make([]int32, 0, slices.Max(cuts)+1)
	for i, cut := range cuts {
		for len(table) <= cut {
			table = append(table, int32(i*stride))
		}
	}
	return table
}
