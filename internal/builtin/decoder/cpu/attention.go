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
	return cache{config, limits.BlockSize, make([]float32, size), make([]float32, size)}
}

func (c *cache) store(blocks []int32, position int, key, value []float32) {
	at := int(blocks[position/c.blockSize])*c.KVWidth()*c.blockSize + position%c.blockSize
	for i := range key {
		c.keys[at+i*c.blockSize], c.values[at+i*c.blockSize] = key[i], value[i]
	}
}

// page is the first tokens of one KV head in one block of pool.
func (c *cache) page(pool []float32, block int32, head, tokens int) matrix {
	at := (int(block)*c.KVHeads + head) * c.HeadWidth * c.blockSize
	return matrix{Rows: c.HeadWidth, Cols: min(tokens, c.blockSize), Stride: c.blockSize, Data: pool[at:]}
}

// attend adds to out what one token's query draws from the first length tokens in blocks.
// scores has room for length values for each head that shares a KV head.
func (c *cache) attend(out, query, scores []float32, blocks []int32, length int) {
	group := c.Heads / c.KVHeads
	scale := float32(1 / math.Sqrt(float64(c.HeadWidth)))
	for head := range c.KVHeads {
		queries := asMatrix(group, c.HeadWidth, query[head*group*c.HeadWidth:])
		results := asMatrix(group, c.HeadWidth, out[head*group*c.HeadWidth:])
		clear(scores)
		for i := 0; i < length; i += c.blockSize {
			keys := c.page(c.keys, blocks[i/c.blockSize], head, length-i)
			blas32.Gemm(blas.NoTrans, blas.NoTrans, scale, queries, keys, 1, matrix{Rows: group, Cols: keys.Cols, Stride: length, Data: scores[i:]})
		}
		for i := range group {
			softmax(scores[i*length:][:length])
		}
		for i := 0; i < length; i += c.blockSize {
			values := c.page(c.values, blocks[i/c.blockSize], head, length-i)
			blas32.Gemm(blas.NoTrans, blas.Trans, 1, matrix{Rows: group, Cols: values.Cols, Stride: length, Data: scores[i:]}, values, 1, results)
		}
	}
}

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
	c, step := &o.caches[layer], o.step
	for i, position := range step.Positions {
		if position != model.Padding {
			c.store(step.Sequences[i/step.Bucket.Query].Blocks, int(position), row(keys, i), row(values, i))
		}
	}

	out := newMatrix(queries.Rows, queries.Cols)
	group, rowsPerSequence := c.Heads/c.KVHeads, queries.Rows/step.Bucket.Batch
	longest := int(slices.Max(positions.Data)) + 1
	workers := min(runtime.GOMAXPROCS(0), queries.Rows, 1+queries.Rows*c.Heads*longest/scoresPerWorker)
	// Rows are dealt out in turn, since each takes longer than the one before.
	work := func(first int) {
		scores := make([]float32, group*longest)
		for i := first; i < queries.Rows; i += workers {
			if length := int(positions.Data[i]) + 1; length > 0 {
				c.attend(row(out, i), row(queries, i), scores[:group*length], step.Sequences[i/rowsPerSequence].Blocks, length)
			}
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
