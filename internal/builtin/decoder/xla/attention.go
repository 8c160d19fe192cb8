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
	entries := must(stablehlo.Concatenate(1, keys, values))
	overwrite := o.combiner(func(_, entry value) (value, error) { return entry, nil })
	slots := reshape(o.feed.slots, dims(entries)[0], 2)
	if dims(entries)[0] == 1 {
		// XLA turns a scatter of one row into an update that copies the whole cache. Two stay in place.
		slots, entries = must(stablehlo.Concatenate(0, slots, slots)), must(stablehlo.Concatenate(0, entries, entries))
	}
	o.caches[layer] = must(stablehlo.Scatter(o.caches[layer], slots, entries, []int{1}, []int{0, 1}, nil, nil, []int{0, 1}, 1, false, false, overwrite))

	sizes := dims(queries)
	queries = mul(queries, o.fill(float32(1/math.Sqrt(float64(o.HeadWidth))), sizes))
	keys, values = o.visible(layer, 0, keys), o.visible(layer, o.KVWidth(), values)
	if o.bucket.Phase == bucketing.Decode {
		return reshape(o.attendBlocks(queries, keys, values), sizes...)
	}
	return reshape(o.attendPrompts(queries, positions, keys, values), sizes...)
}

// visible gives the keys or the values that a step can attend to: by block in decode and by
// sequence in prefill, then by KV head, token and element. They start at column in the cache, and
// fresh are the step's own.
func (o *ops) visible(layer, column int, fresh value) value {
	groups := o.bucket.Batch
	byToken := func(x value) value {
		return reshape(x, groups, x.Shape().Size()/groups/o.KVWidth(), o.KVHeads, o.HeadWidth)
	}
	all := byToken(fresh)
	if o.bucket.Blocks > 0 {
		cache, blocks := o.caches[layer], dims(o.feed.blocks)[0]
		starts := must(stablehlo.Pad(reshape(o.feed.blocks, blocks, 1), o.integer(column), []int{0, 0}, []int{0, 1}, []int{0, 0}))
		cached := must(stablehlo.Gather(cache, starts, 1, []int{1, 2}, []int{0}, nil, nil, []int{0, 2}, []int{1, dims(cache)[1], o.KVWidth()}, false))
		if o.bucket.Phase == bucketing.Decode {
			groups = blocks
			all = byToken(cached)
		} else {
			all = must(stablehlo.Concatenate(1, byToken(cached), all))
		}
	}
	return must(stablehlo.Transpose(all, 0, 2, 1, 3))
}

// attendPrompts is attention in prefill.
func (o *ops) attendPrompts(queries, positions, keys, values value) value {
	batch, length, group := o.bucket.Batch, dims(queries)[0]/o.bucket.Batch, o.Heads/o.KVHeads
	keyPositions := reshape(o.feed.keyPositions, batch, dims(keys)[2])
	queries, positions = reshape(queries, batch, length, o.KVHeads, group, o.HeadWidth), reshape(positions, batch, length)
	if length <= queryTile {
		return o.attendCausally(queries, positions, keys, values, keyPositions)
	}
	// XLA moves a last tile that overhangs back inside, where it repeats some queries.
	return o.loop(length, queryTile, o.fill(0, dims(queries)), func(body scope, offset, results value) value {
		zero := body.integer(0)
		at := []value{zero, offset, zero, zero, zero}
		tile := func(x value) value {
			sizes := dims(x)
			sizes[1] = queryTile
			return must(stablehlo.DynamicSlice(body.outer(x), at[:len(sizes)], sizes))
		}
		result := body.attendCausally(tile(queries), tile(positions), body.outer(keys), body.outer(values), body.outer(keyPositions))
		return must(stablehlo.DynamicUpdateSlice(results, result, at))
	})
}

// attendCausally takes and returns values by sequence, query, KV head, head and element.
func (s scope) attendCausally(queries, positions, keys, values, keyPositions value) value {
	scores := dot(queries, 4, []int{0, 2}, keys, 3, []int{0, 1}) // by sequence, KV head, query, head and key
	sizes := dims(scores)
	scores = s.mask(compare(spread(keyPositions, sizes, 0, 4), types.CompareLE, spread(positions, sizes, 0, 2)), scores)
	weights := exp(sub(scores, spread(s.max(scores, 4), sizes, 0, 1, 2, 3)))
	drawn := dot(weights, 4, []int{0, 1}, values, 2, []int{0, 1})
	return must(stablehlo.Transpose(div(drawn, spread(s.sum(weights, 4), dims(drawn), 0, 1, 2, 3)), 0, 2, 1, 3, 4))
}

// attendBlocks is attention in decode. Each block is scored against its owner's query and the
// blocks of a sequence are then combined, so the work follows the batch's total blocks and not
// its longest sequence.
func (o *ops) attendBlocks(queries, keys, values value) value {
	batch, blocks, group := o.bucket.Batch, o.bucket.Blocks, o.Heads/o.KVHeads
	queries = reshape(take(queries, o.feed.owners), blocks, o.KVHeads, group, o.HeadWidth)
	scores := dot(queries, 3, []int{0, 1}, keys, 3, []int{0, 1}) // by block, KV head, head and token
	sizes := dims(scores)
	scores = o.mask(compare(o.iota(sizes, 3), types.CompareLT, spread(o.feed.filled, sizes, 0)), scores)

	pairs := []int{batch, blocks}
	owns := compare(o.iota(pairs, 0), types.CompareEQ, spread(o.feed.owners, pairs, 1))
	byOwner := append([]int{batch}, sizes[:3]...)
	top := o.max(o.mask(spread(owns, byOwner, 0, 1), spread(o.max(scores, 3), byOwner, 1, 2, 3)), 1)
	weights := exp(sub(scores, spread(take(top, o.feed.owners), sizes, 0, 1, 2)))

	combine := func(x value) value { return dot(must(stablehlo.Convert(owns, dtypes.Float32)), 1, nil, x, 0, nil) }
	drawn, total := combine(dot(weights, 3, []int{0, 1}, values, 2, []int{0, 1})), combine(o.sum(weights, 3))
	// A real sequence's top score adds exactly one to its total. Padding has a total of zero.
	total = must(stablehlo.Maximum(total, o.fill(1, dims(total))))
	return div(drawn, spread(total, dims(drawn), 0, 1, 2))
}
