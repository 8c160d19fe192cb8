package bucketing

import "slices"

// maxIndexCells bounds the tables of one phase. Real sets need a few thousand cells.
const maxIndexCells = 1 << 22

// FirstFit returns the lookup that takes, of the buckets that a shape fits, the first in the order
// of prefer. It answers from a table, in constant time.
func FirstFit(set Set, prefer func(a, b Shape) int) Lookup {
	order := make([]int, len(set))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(i, j int) int { return prefer(set[i], set[j]) })

	prefill, decode := newIndex(set, order, Prefill), newIndex(set, order, Decode)
	if prefill == nil || decode == nil {
		return func(shape Shape) int {
			for _, i := range order {
				if shape.Fits(set[i]) {
					return i
				}
			}
			return -1
		}
	}
	phases := [2]*index{prefill, decode}
	return func(shape Shape) int {
		x := phases[shape.Phase&1]
		if uint(shape.Batch) >= uint(len(x.batch)) || uint(shape.Query) >= uint(len(x.query)) ||
			uint(shape.Blocks) >= uint(len(x.blocks)) {
			return -1
		}
		return int(x.cells[x.cell(shape)])
	}
}

// index cuts one phase's shapes into cells at its buckets' dimensions, and holds each cell's
// answer. batch, query and blocks map a dimension's value to its offset in cells.
type index struct {
	batch, query, blocks []int32
	cells                []int32
}

func (x *index) cell(s Shape) int32 { return x.batch[s.Batch] + x.query[s.Query] + x.blocks[s.Blocks] }

// newIndex returns nil if the tables would be too large.
func newIndex(set Set, order []int, phase Phase) *index {
	cuts := CutsOf(set.Phase(phase))
	if len(cuts.Batch) == 0 {
		return &index{}
	}
	// Each dimension gets a spare last cell, which no bucket reaches.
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
		cells:  slices.Repeat([]int32{int32(len(order))}, size),
	}
	for rank, i := range order {
		if set[i].Phase == phase {
			x.cells[x.cell(set[i])] = int32(rank)
		}
	}
	// A cell fits whatever its three larger neighbours fit.
	for b := range slices.Backward(cuts.Batch) {
		for q := range slices.Backward(cuts.Query) {
			row := b*batchStride + q*queryStride
			for c := row + len(cuts.Blocks) - 1; c >= row; c-- {
				x.cells[c] = min(x.cells[c], x.cells[c+1], x.cells[c+queryStride], x.cells[c+batchStride])
			}
		}
	}
	byRank := append(slices.Clone(order), -1)
	for c, rank := range x.cells {
		x.cells[c] = int32(byRank[rank])
	}
	return x
}

// offsets maps each value up to the last cut to stride times the position of the cut that holds it.
func offsets(cuts []int, stride int) []int32 {
	table := make([]int32, 0, slices.Max(cuts)+1)
	for i, cut := range cuts {
		for len(table) <= cut {
			table = append(table, int32(i*stride))
		}
	}
	return table
}
