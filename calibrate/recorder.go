package calibrate

import (
	"math/bits"
	"sync/atomic"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Recorder counts the shapes of steps. It is safe for concurrent use and takes no lock, so reading
// it never holds up a step. The zero Recorder is ready to use.
type Recorder struct{ newest atomic.Pointer[counts] }

// counts is an open-addressed hash table that only gains keys. When it is half full a larger one
// takes over, and this one keeps what it has: counts never move, so none can be lost on the way.
type counts struct {
	cells []cell
	shift int // of a hash, to give an index
	keys  atomic.Int64
	older *counts
}

type cell struct {
	key   atomic.Uint64 // 0 if the cell is empty
	count atomic.Int64
}

const firstCells = 1 << 12

// Record counts one step. It ignores a shape that is not valid.
func (r *Recorder) Record(shape bucketing.Shape) { r.Add(shape, 1) }

// Add counts some steps of one shape.
func (r *Recorder) Add(shape bucketing.Shape, steps int64) {
	if steps <= 0 || shape.Validate() != nil {
		return
	}
	key := pack(shape)
	for {
		table := r.newest.Load()
		if table != nil && table.add(key, steps) {
			return
		}
		size := firstCells
		if table != nil {
			size = 2 * len(table.cells)
		}
		r.newest.CompareAndSwap(table, &counts{cells: make([]cell, size), shift: 64 - bits.TrailingZeros(uint(size)), older: table})
	}
}

// add reports false if the key is new and the table has no room for it.
func (t *counts) add(key uint64, steps int64) bool {
	const golden = 0x9E3779B97F4A7C15
	for i := key * golden >> t.shift; ; i = (i + 1) & uint64(len(t.cells)-1) {
		c := &t.cells[i]
		if c.key.Load() == 0 {
			if t.keys.Add(1) > int64(len(t.cells)/2) {
				return false
			}
			c.key.CompareAndSwap(0, key)
		}
		if c.key.Load() == key {
			c.count.Add(steps)
			return true
		}
	}
}

// Usage returns a copy of everything recorded so far.
func (r *Recorder) Usage() bucketing.Usage {
	usage := bucketing.Usage{}
	r.advance(mark{}, usage)
	return usage
}

// A mark is the count of every cell at some moment.
type mark map[*counts][]int64

// advance moves a mark to now, and adds what was recorded meanwhile to usage.
func (r *Recorder) advance(m mark, usage bucketing.Usage) {
	for table := r.newest.Load(); table != nil; table = table.older {
		if m[table] == nil {
			m[table] = make([]int64, len(table.cells))
		}
		seen := m[table]
		for i := range table.cells {
			c := &table.cells[i]
			if count := c.count.Load(); count > seen[i] {
				usage[unpack(c.key.Load())] += count - seen[i]
				seen[i] = count
			}
		}
	}
}

// The positions of a shape's fields in a key. A valid shape has a batch, so its key is not 0.
const (
	queryShift = 24
	batchShift = queryShift + 23
	phaseShift = batchShift + 16
)

func pack(s bucketing.Shape) uint64 {
	return uint64(s.Phase)<<phaseShift | uint64(s.Batch)<<batchShift | uint64(s.Query)<<queryShift | uint64(s.Blocks)
}

func unpack(key uint64) bucketing.Shape {
	return bucketing.Shape{
		Phase:  bucketing.Phase(key >> phaseShift),
		Batch:  int(key >> batchShift & bucketing.MaxBatch),
		Query:  int(key >> queryShift & bucketing.MaxQuery),
		Blocks: int(key & bucketing.MaxBlocks),
	}
}
