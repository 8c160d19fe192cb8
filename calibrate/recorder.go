package calibrate

import (
	"math/bits"
	"sync/atomic"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Recorder counts the shapes of steps. It is safe for concurrent use and takes no lock, so reading
// it never holds up a step. The zero Recorder is ready to use.
type Recorder struct {
	newest atomic.Pointer[countTable]
}

// countTable is an open-addressed hash table from packed shapes to counts. It only ever gains keys.
// When it is half full a larger table takes over, and this one keeps what it has. Counts never move,
// so none can be lost on the way.
type countTable struct {
	cells []cell // a power of two of them
	shift int    // that turns a hash into an index
	keys  atomic.Int64
	older *countTable
}

type cell struct {
	key   atomic.Uint64 // 0 if the cell is empty
	count atomic.Int64
}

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
		// If another goroutine has grown the table first, the next round uses that one.
		r.newest.CompareAndSwap(table, successorOf(table))
	}
}

// successorOf returns an empty table of twice the size, or the first one if older is nil.
func successorOf(older *countTable) *countTable {
	size := 1 << 12
	if older != nil {
		size = 2 * len(older.cells)
	}
	return &countTable{cells: make([]cell, size), shift: 64 - bits.TrailingZeros(uint(size)), older: older}
}

// add reports false if the key is new and the table has no room for it.
func (t *countTable) add(key uint64, steps int64) bool {
	const goldenRatio = 0x9E3779B97F4A7C15 // of 2^64, for Fibonacci hashing

	mask := uint64(len(t.cells) - 1)
	for i := (key * goldenRatio) >> t.shift; ; i = (i + 1) & mask {
		c := &t.cells[i]
		if c.key.Load() == 0 {
			keys := t.keys.Add(1)
			if keys > int64(len(t.cells)/2) {
				return false
			}
			c.key.CompareAndSwap(0, key) // another key may take the cell first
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
	r.collectSince(snapshot{}, usage)
	return usage
}

// snapshot is the count of every cell at some moment. An empty one is the moment before any step.
type snapshot map[*countTable][]int64

// collectSince adds to usage what was recorded after the snapshot, and brings the snapshot up to now.
func (r *Recorder) collectSince(since snapshot, usage bucketing.Usage) {
	for table := r.newest.Load(); table != nil; table = table.older {
		if since[table] == nil {
			since[table] = make([]int64, len(table.cells))
		}
		seen := since[table]
		for i := range table.cells {
			c := &table.cells[i]
			count := c.count.Load()
			if count > seen[i] {
				usage[unpack(c.key.Load())] += count - seen[i]
				seen[i] = count
			}
		}
	}
}

// The positions of a shape's fields in a key, with the blocks lowest. A valid shape has a batch, so
// its key is never 0.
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
		Batch:  int((key >> batchShift) & bucketing.MaxBatch),
		Query:  int((key >> queryShift) & bucketing.MaxQuery),
		Blocks: int(key & bucketing.MaxBlocks),
	}
}
