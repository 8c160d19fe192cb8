package cpu

import (
	"math"
	"runtime"
	"slices"
	"sync"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// cache is one layer's keys and values. Within a block each token is a column, so that the
// vector kernels run along the block and not along a short head.
type cache struct {
	model.Config
	blockSize    int
	keys, values []float32 // by block, KV head, element of the head, and token
}

func newCache(config model.Config, limits bucketing.Limits) cache {
	size := limits.KVBlocks * config.KVWidth() * limits.BlockSize
	return cache{Config: config, blockSize: limits.BlockSize, keys: make([]float32, size), values: make([]float32, size)}
}

// store caches the key and the value of the token at a position of the sequence that holds blocks.
func (c *cache) store(blocks []int32, position int, key, value []float32) {
	block := int(blocks[position/c.blockSize])
	first := block*c.KVWidth()*c.blockSize + position%c.blockSize
	for i := range key {
		c.keys[first+i*c.blockSize] = key[i]
		c.values[first+i*c.blockSize] = value[i]
	}
}

// page is up to tokens columns of one KV head in one block. pool is the cache's keys or its values.
func (c *cache) page(pool []float32, block int32, head, tokens int) matrix {
	first := (int(block)*c.KVHeads + head) * c.HeadWidth * c.blockSize
	return matrix{Rows: c.HeadWidth, Cols: min(tokens, c.blockSize), Stride: c.blockSize, Data: pool[first:]}
}

// attend adds to out what one token's query draws from the first length tokens in blocks.
// scores has room for length values for each head that shares a KV head.
func (c *cache) attend(out, query, scores []float32, blocks []int32, length int) {
	group := c.Heads / c.KVHeads
	scale := float32(1 / math.Sqrt(float64(c.HeadWidth)))
	scoresOf := func(firstToken, tokens int) matrix {
		return matrix{Rows: group, Cols: tokens, Stride: length, Data: scores[firstToken:]}
	}
	for head := range c.KVHeads {
		queries := asMatrix(group, c.HeadWidth, query[head*group*c.HeadWidth:])
		results := asMatrix(group, c.HeadWidth, out[head*group*c.HeadWidth:])
		clear(scores)
		for token := 0; token < length; token += c.blockSize {
			keys := c.page(c.keys, blocks[token/c.blockSize], head, length-token)
			blas32.Gemm(blas.NoTrans, blas.NoTrans, scale, queries, keys, 1, scoresOf(token, keys.Cols))
		}
		for i := range group {
			softmax(scores[i*length:][:length])
		}
		for token := 0; token < length; token += c.blockSize {
			values := c.page(c.values, blocks[token/c.blockSize], head, length-token)
			blas32.Gemm(blas.NoTrans, blas.Trans, 1, scoresOf(token, values.Cols), values, 1, results)
		}
	}
}

// softmax turns scores into weights that add up to one, in place.
func softmax(scores []float32) {
	top := scores[0]
	for _, score := range scores {
		if score > top {
			top = score
		}
	}
	var sum float32
	for i, score := range scores {
		scores[i] = exp(score - top)
		sum += scores[i]
	}
	for i := range scores {
		scores[i] *= 1 / sum
	}
}

// scoresPerWorker is the least attention work that repays starting a goroutine.
const scoresPerWorker = 1 << 14

func (o ops) Attend(layer int, queries, positions, keys, values matrix) matrix {
	c := &o.caches[layer]
	step := o.step
	for i, position := range step.Positions {
		if position != model.Padding {
			sequence := step.Sequences[i/step.Bucket.Query]
			c.store(sequence.Blocks, int(position), row(keys, i), row(values, i))
		}
	}

	out := newMatrix(queries.Rows, queries.Cols)
	group := c.Heads / c.KVHeads
	rowsPerSequence := queries.Rows / step.Bucket.Batch // the last layer has one
	longest := int(slices.Max(positions.Data)) + 1
	workers := min(runtime.GOMAXPROCS(0), queries.Rows, 1+queries.Rows*c.Heads*longest/scoresPerWorker)

	// Rows are dealt out in turn, since each takes longer than the one before.
	work := func(firstRow int) {
		scores := make([]float32, group*longest)
		for i := firstRow; i < queries.Rows; i += workers {
			position := int(positions.Data[i])
			if position == model.Padding {
				continue
			}
			length := position + 1
			sequence := step.Sequences[i/rowsPerSequence]
			c.attend(row(out, i), row(queries, i), scores[:group*length], sequence.Blocks, length)
		}
	}
	var others sync.WaitGroup
	for worker := 1; worker < workers; worker++ {
		others.Go(func() { work(worker) })
	}
	work(0)
	others.Wait()
	return out
}
