package gaudi

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Strategy is a value of VLLM_BUCKETING_STRATEGY.
type Strategy string

// The strategies. The empty Strategy is Exponential.
const (
	Exponential  Strategy = "exp"
	Linear       Strategy = "lin"
	PaddingAware Strategy = "pad"
)

// Override replaces the values of a range that are not nil.
type Override struct{ Min, Step, Max *int }

// Apply returns r with the overridden values.
func (o Override) Apply(r bucketing.Range) bucketing.Range {
	return bucketing.Range{Min: *cmp.Or(o.Min, &r.Min), Step: *cmp.Or(o.Step, &r.Step), Max: *cmp.Or(o.Max, &r.Max)}
}

// Defaults selects the default set, as the engine's environment does. The overrides are the
// VLLM_{PROMPT,DECODE}_*_BUCKET_{MIN,STEP,MAX} variables, which Exponential ignores.
type Defaults struct {
	Strategy Strategy

	PromptBatch, PromptQuery, PromptContext Override
	DecodeBatch, DecodeBlocks               Override
}

// From this length on, the engine gives each query length its own largest context.
const longContext = 8192

// ladders are the sizes of each dimension that a strategy combines.
type ladders struct{ promptBatch, query, context, decodeBatch, blocks []int }

func (d Defaults) ladders(l bucketing.Limits) (ladders, error) {
	switch d.Strategy {
	case "", Exponential:
		return exponential(l), nil
	case Linear, PaddingAware:
		return d.stepped(l)
	}
	return ladders{}, fmt.Errorf("unknown bucketing strategy %q: want exp, lin or pad", d.Strategy)
}

func exponential(l bucketing.Limits) ladders {
	ladder := func(first, step, last, count int) []int {
		return geometric(bucketing.Range{Min: first, Step: step, Max: last}, count, l.ContiguousPA)
	}
	shortest := l.BlockSize
	if l.MaxModelLen >= longContext {
		shortest = l.MaxNumBatchedTokens
	}
	context := max(1, (l.MaxModelLen-shortest)/l.BlockSize)
	blocks := min(sequenceBlocks(l)*l.MaxNumSeqs, cacheBlocks(l))
	return ladders{
		promptBatch: ladder(1, 2, l.MaxPrefillBatch, ceilLog2(l.MaxPrefillBatch)+1),
		query:       ladder(l.BlockSize, l.BlockSize, l.MaxNumBatchedTokens, ceilLog2(l.MaxNumBatchedTokens)),
		context:     ladder(0, 1, context, max(2, ceilLog2(context)+1)),
		decodeBatch: ladder(1, 2, l.MaxNumSeqs, ceilLog2(l.MaxNumSeqs)+1),
		blocks:      ladder(1, l.MaxNumSeqs, blocks, ceilLog2(blocks)+1),
	}
}

// geometric spaces count sizes evenly on a log scale and rounds them up to the step.
func geometric(r bucketing.Range, count int, exactLast bool) []int {
	if count <= 1 {
		return []int{r.Max}
	}
	var sizes []int
	if r.Min <= 1 {
		sizes, r.Min = []int{r.Min}, r.Step
	}
	for i := range count {
		size := float64(r.Min) * pow(float64(r.Max)/float64(r.Min), 1/float64(count-1)*float64(i))
		sizes = append(sizes, int(math.Ceil(size/float64(r.Step)))*r.Step)
	}
	if exactLast {
		sizes[len(sizes)-1] = r.Max
	}
	slices.Sort(sizes)
	sizes = slices.Compact(sizes)
	sizes[len(sizes)-1] = min(sizes[len(sizes)-1], r.Max)
	slices.Sort(sizes)
	return sizes
}

// stepped gives the ladders of Linear and PaddingAware, which differ only in their defaults and in
// which steps they keep.
func (d Defaults) stepped(l bucketing.Limits) (ladders, error) {
	type span = bucketing.Range
	seqs, tokens, block := l.MaxNumSeqs, l.MaxNumBatchedTokens, l.BlockSize
	query := d.PromptQuery.Apply(span{Min: block, Step: block, Max: tokens})
	room := max(0, l.MaxModelLen-query.Min)
	context := span{Min: 0, Step: 1, Max: room / block}
	batch := span{Min: 1, Step: 32, Max: seqs}
	blocks := span{Min: 1, Step: block, Max: max(l.MaxModelLen*seqs/block, block)}
	if d.Strategy == PaddingAware {
		context = span{Min: 0, Step: 2, Max: bucketing.CeilDiv(room, block)}
		batch.Step = 2
		blocks.Min, blocks.Max = block, max(bucketing.CeilDiv(l.MaxModelLen*seqs, block), block)
	}
	if l.ContiguousPA {
		blocks.Max = l.KVBlocks
	}
	blockPadding := bucketing.CeilDiv(blocks.Max, 4)
	blocks = d.DecodeBlocks.Apply(blocks)
	if l.ContiguousPA {
		blocks.Max = min(blocks.Max, l.KVBlocks)
	}
	ceiling := blocks.Max
	if d.Strategy == PaddingAware {
		ceiling = l.KVBlocks
	}
	if blocks.Min > ceiling {
		blocks.Min = max(1, ceiling-blocks.Step)
	}

	var all ladders
	for _, dimension := range []struct {
		name       string
		sizes      *[]int
		span       span
		maxPadding int
	}{
		{"prompt batch", &all.promptBatch, d.PromptBatch.Apply(span{Min: 1, Step: 1, Max: l.MaxPrefillBatch}), bucketing.CeilDiv(l.MaxPrefillBatch, 4)},
		{"prompt query", &all.query, query, bucketing.CeilDiv(tokens, 4)},
		{"prompt context", &all.context, d.PromptContext.Apply(context), bucketing.CeilDiv(tokens, block)},
		{"decode batch", &all.decodeBatch, d.DecodeBatch.Apply(batch), bucketing.CeilDiv(seqs, 4)},
		{"decode block", &all.blocks, blocks, blockPadding},
	} {
		if err := dimension.span.Validate(); err != nil {
			return ladders{}, fmt.Errorf("%s %w", dimension.name, err)
		}
		if d.Strategy == PaddingAware {
			*dimension.sizes = paddingAware(dimension.span, dimension.maxPadding)
		} else if *dimension.sizes = dimension.span.Sizes(); len(*dimension.sizes) == 0 {
			return ladders{}, fmt.Errorf("%s range %v is empty", dimension.name, dimension.span)
		}
	}
	return all, nil
}

// paddingAware doubles up to the step, then keeps a step only if skipping it could pad by more
// than maxPadding or a quarter, or if it is a multiple of maxPadding.
func paddingAware(r bucketing.Range, maxPadding int) []int {
	sizes := []int{r.Min}
	size := r.Min
	for size <= min(r.Step, r.Max) {
		if size = max(1, 2*size); size <= r.Max {
			sizes = append(sizes, size)
		}
	}
	for ; size <= r.Max; size += r.Step {
		next := size + r.Step
		padding := next - sizes[len(sizes)-1] - 1
		if 4*padding > next || padding > maxPadding || size%maxPadding == 0 {
			sizes = append(sizes, size)
		}
	}
	return slices.Compact(append(sizes, r.Max))
}

// buckets combines the ladders, before the engine's filters.
func (d Defaults) buckets(l bucketing.Limits) (bucketing.Set, error) {
	all, err := d.ladders(l)
	if err != nil {
		return nil, err
	}
	if l.ContiguousPA && slices.Max(all.blocks) < l.KVBlocks {
		all.blocks = append(all.blocks, l.KVBlocks)
	}
	prefill, err := bucketing.Product(bucketing.Prefill, all.promptBatch, all.query, all.context)
	if err != nil {
		return nil, err
	}
	decode, err := bucketing.Product(bucketing.Decode, all.decodeBatch, []int{1}, all.blocks)
	if err != nil {
		return nil, err
	}
	longest, ceiling := slices.Max(all.context), *cmp.Or(d.PromptContext.Max, new(math.MaxInt))
	for i, bucket := range prefill {
		room := l.MaxModelLen - bucket.Query
		if l.MaxModelLen >= longContext && bucket.Blocks == longest && room >= 0 && room/l.BlockSize < ceiling {
			prefill[i].Blocks = room / l.BlockSize
		}
	}
	return bucketing.NewSet(append(prefill, decode...)...), nil
}

func ceilLog2(n int) int { return bits.Len(uint(n - 1)) }
