//go:build cgo

package xla

import (
	"math"

	"github.com/gomlx/go-xla/pkg/stablehlo"
	"github.com/gomlx/go-xla/pkg/types"
	"github.com/gomlx/go-xla/pkg/types/dtypes"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// queryTile is how many queries of a prompt are scored at once. It keeps the scores in the
// processor's cache, and a graph's memory linear in its length.
const queryTile = 128

func (o *ops) Attend(layer int, queries, positions, keys, values value) value {
	o.store(layer, keys, values)
	sizes := dims(queries)
	scale := float32(1 / math.Sqrt(float64(o.HeadWidth)))
	queries = mul(queries, o.fill(scale, sizes))
	keys = o.visible(layer, 0, keys)
	values = o.visible(layer, o.KVWidth(), values)
	if o.bucket.Phase == bucketing.Decode {
		return reshape(o.attendBlocks(queries, keys, values), sizes...)
	}
	return reshape(o.attendPrompts(queries, positions, keys, values), sizes...)
}

// store writes each row's keys and values to its slot in a layer's cache.
func (o *ops) store(layer int, keys, values value) {
	entries := concat(1, keys, values)
	rows := dims(entries)[0]
	slots := reshape(o.feed.slots, rows, 2)
	if rows == 1 {
		// XLA turns a scatter of one row into an update that copies the whole cache. Two stay in place.
		slots = concat(0, slots, slots)
		entries = concat(0, entries, entries)
	}
	overwrite := o.combiner(func(_, entry value) (value, error) { return entry, nil })
	blockAndToken := []int{0, 1}
	o.caches[layer] = must(stablehlo.Scatter(o.caches[layer], slots, entries,
		[]int{1},      // the axis of entries that is written whole
		blockAndToken, // the axes of the cache that entries lack
		nil, nil,      // there are no batch axes
		blockAndToken, // what the two numbers of a slot index
		1,             // the axis of slots that holds them
		false, false,  // the slots are neither sorted nor unique
		overwrite))
}

// cachedBlocks reads the feed's blocks from a layer's cache, by block, token and element. The keys
// start at column 0 and the values after them.
func (o *ops) cachedBlocks(layer, column int) value {
	cache := o.caches[layer]
	blockSize := dims(cache)[1]
	blocks := reshape(o.feed.blocks, dims(o.feed.blocks)[0], 1)
	// Padding each block id on the right makes it the pair of a block and a column.
	starts := must(stablehlo.Pad(blocks, o.integer(column), []int{0, 0}, []int{0, 1}, []int{0, 0}))
	return must(stablehlo.Gather(cache, starts,
		1,           // the axis of starts that holds a pair
		[]int{1, 2}, // the axes of the result that come from a slice
		[]int{0},    // the axis of a slice that is dropped
		nil, nil,    // there are no batch axes
		[]int{0, 2}, // what the two numbers of a pair index
		[]int{1, blockSize, o.KVWidth()},
		false)) // the starts are not sorted
}

// visible gives the keys or the values that a step can attend to: by block in decode and by
// sequence in prefill, then by KV head, token and element. They start at column in the cache, and
// fresh are the step's own.
func (o *ops) visible(layer, column int, fresh value) value {
	byToken := func(groups int, x value) value {
		tokens := x.Shape().Size() / groups / o.KVWidth()
		return reshape(x, groups, tokens, o.KVHeads, o.HeadWidth)
	}
	var all value
	switch batch := o.bucket.Batch; {
	case o.bucket.Blocks == 0:
		all = byToken(batch, fresh)
	case o.bucket.Phase == bucketing.Decode: // the fresh token has just been stored in its block
		all = byToken(o.bucket.Blocks, o.cachedBlocks(layer, column))
	default:
		all = concat(1, byToken(batch, o.cachedBlocks(layer, column)), byToken(batch, fresh))
	}
	return transpose(all, 0, 2, 1, 3)
}

// attendPrompts is attention in prefill.
func (o *ops) attendPrompts(queries, positions, keys, values value) value {
	batch := o.bucket.Batch
	length := dims(queries)[0] / batch
	keyPositions := reshape(o.feed.keyPositions, batch, dims(keys)[2])
	queries = reshape(queries, batch, length, o.KVHeads, o.Heads/o.KVHeads, o.HeadWidth)
	positions = reshape(positions, batch, length)
	if length <= queryTile {
		return o.attendCausally(queries, positions, keys, values, keyPositions)
	}

	// XLA moves a last tile that overhangs back inside, where it repeats some queries.
	attendTile := func(body scope, offset, results value) value {
		zero := body.integer(0)
		start := []value{zero, offset, zero, zero, zero}
		tile := func(x value) value {
			sizes := dims(x)
			sizes[1] = queryTile
			return must(stablehlo.DynamicSlice(body.outer(x), start[:len(sizes)], sizes))
		}
		result := body.attendCausally(
			tile(queries), tile(positions), body.outer(keys), body.outer(values), body.outer(keyPositions))
		return must(stablehlo.DynamicUpdateSlice(results, result, start))
	}
	return o.loop(length, queryTile, o.fill(0, dims(queries)), attendTile)
}

// attendCausally takes queries by sequence, query, KV head, head and element, and returns the same.
func (s scope) attendCausally(queries, positions, keys, values, keyPositions value) value {
	scores := dot(queries, 4, []int{0, 2}, keys, 3, []int{0, 1}) // by sequence, KV head, query, head and key
	sizes := dims(scores)
	notLater := compare(spread(keyPositions, sizes, 0, 4), types.CompareLE, spread(positions, sizes, 0, 2))
	scores = s.mask(notLater, scores)

	top := spread(s.max(scores, 4), sizes, 0, 1, 2, 3)
	weights := exp(sub(scores, top))
	drawn := dot(weights, 4, []int{0, 1}, values, 2, []int{0, 1})
	total := spread(s.sum(weights, 4), dims(drawn), 0, 1, 2, 3)
	return transpose(div(drawn, total), 0, 2, 1, 3, 4)
}

// attendBlocks is attention in decode. Each block is scored against its owner's query and the
// blocks of a sequence are then combined, so the work follows the batch's total blocks and not
// its longest sequence.
func (o *ops) attendBlocks(queries, keys, values value) value {
	batch, blocks := o.bucket.Batch, o.bucket.Blocks
	queries = reshape(take(queries, o.feed.owners), blocks, o.KVHeads, o.Heads/o.KVHeads, o.HeadWidth)
	scores := dot(queries, 3, []int{0, 1}, keys, 3, []int{0, 1}) // by block, KV head, head and token
	sizes := dims(scores)
	holdsToken := compare(o.iota(sizes, 3), types.CompareLT, spread(o.feed.filled, sizes, 0))
	scores = o.mask(holdsToken, scores)

	// Softmax needs the top score of each sequence, which is the highest over the blocks that it owns.
	bySequenceAndBlock := []int{batch, blocks}
	owns := compare(o.iota(bySequenceAndBlock, 0), types.CompareEQ, spread(o.feed.owners, bySequenceAndBlock, 1))
	byOwner := append([]int{batch}, sizes[:3]...)
	blockTops := spread(o.max(scores, 3), byOwner, 1, 2, 3)
	top := o.max(o.mask(spread(owns, byOwner, 0, 1), blockTops), 1)
	weights := exp(sub(scores, spread(take(top, o.feed.owners), sizes, 0, 1, 2)))

	ownership := must(stablehlo.Convert(owns, dtypes.Float32))
	sumBySequence := func(byBlock value) value { return dot(ownership, 1, nil, byBlock, 0, nil) }
	drawn := sumBySequence(dot(weights, 3, []int{0, 1}, values, 2, []int{0, 1}))
	total := sumBySequence(o.sum(weights, 3))
	// A real sequence's top score adds exactly one to its total. Padding has a total of zero.
	total = must(stablehlo.Maximum(total, o.fill(1, dims(total))))
	return div(drawn, spread(total, dims(drawn), 0, 1, 2))
}
