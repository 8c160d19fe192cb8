package gaudi

import (
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// From this length on, the engine gives each query length its own largest context.
const longContext = 8192

// dimensions are the sizes that a strategy combines into buckets.
type dimensions struct{ promptBatch, query, context, decodeBatch, blocks []int }

// buckets is the release's own list, before the engine's filters.
func (r release) buckets(limits bucketing.Limits, defaults bucketing.Defaults) (bucketing.Set, error) {
	sizes, err := r.dimensions(limits, defaults)
	if err != nil {
		return nil, err
	}
	if limits.ContiguousPA && slices.Max(sizes.blocks) < limits.KVBlocks {
		sizes.blocks = append(sizes.blocks, limits.KVBlocks)
	}
	for i, query := range sizes.query {
		sizes.query[i] = bucketing.RoundUp(query, max(1, limits.SizeMultiple))
	}
	prefill, err := bucketing.Product(bucketing.Prefill, sizes.promptBatch, sizes.query, sizes.context)
	if err != nil {
		return nil, err
	}
	decode, err := bucketing.Product(bucketing.Decode, sizes.decodeBatch, []int{1}, sizes.blocks)
	if err != nil {
		return nil, err
	}
	if limits.MaxModelLen >= longContext {
		extendLastContext(prefill, slices.Max(sizes.context), limits, defaults.PromptContext.Max)
	}
	return bucketing.NewSet(append(prefill, decode...)...), nil
}

// extendLastContext gives each bucket with the last context all the room that its query leaves,
// unless that reaches the user's ceiling.
func extendLastContext(prefill []bucketing.Shape, last int, limits bucketing.Limits, ceiling *int) {
	for i, bucket := range prefill {
		room := limits.MaxModelLen - bucket.Query
		if bucket.Blocks != last || room < 0 {
			continue
		}
		if blocks := room / limits.BlockSize; ceiling == nil || blocks < *ceiling {
			prefill[i].Blocks = blocks
		}
	}
}

func (r release) dimensions(limits bucketing.Limits, defaults bucketing.Defaults) (dimensions, error) {
	switch defaults.Strategy {
	case "", bucketing.Exponential:
		return r.exponential(limits), nil
	case bucketing.Linear:
		return r.stepped(limits, defaults)
	case bucketing.PaddingAware:
		if r.lacksPaddingAware {
			return dimensions{}, fmt.Errorf("%s %s has no pad strategy: want exp or lin", Name, r.name())
		}
		return r.stepped(limits, defaults)
	}
	return dimensions{}, fmt.Errorf("unknown bucketing strategy %q: want exp, lin or pad", defaults.Strategy)
}

func (r release) exponential(limits bucketing.Limits) dimensions {
	spread := func(first, step, last, count int) []int {
		return geometric(bucketing.Range{Min: first, Step: step, Max: last}, count, limits.ContiguousPA)
	}
	sequences, tokens, block := limits.MaxNumSeqs, limits.MaxNumBatchedTokens, limits.BlockSize
	shortest := block
	if limits.MaxModelLen >= longContext {
		shortest = tokens
	}
	context := max(1, (limits.MaxModelLen-shortest)/block)
	return dimensions{
		promptBatch: spread(1, 2, limits.MaxPrefillBatch, ceilLog2(limits.MaxPrefillBatch)+1),
		query:       spread(block, block, tokens, ceilLog2(tokens)),
		context:     spread(0, 1, context, max(2, ceilLog2(context)+1)),
		decodeBatch: spread(1, 2, sequences, ceilLog2(sequences)+1),
		blocks:      spread(1, sequences, r.decodeCeiling(limits), r.decodeBlockSizes(limits)),
	}
}

// geometric spaces count sizes evenly on a log scale and rounds them up to the step.
func geometric(r bucketing.Range, count int, exactLast bool) []int {
	if count <= 1 {
		return []int{r.Max}
	}
	var sizes []int
	if r.Min <= 1 {
		sizes = append(sizes, r.Min)
		r.Min = r.Step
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

// stepped gives the sizes of the linear and the padding-aware strategy, which differ only in their
// default ranges and in which steps they keep.
func (r release) stepped(limits bucketing.Limits, defaults bucketing.Defaults) (dimensions, error) {
	sequences, tokens, block := limits.MaxNumSeqs, limits.MaxNumBatchedTokens, limits.BlockSize
	paddingAware := defaults.Strategy == bucketing.PaddingAware

	promptBatch := defaults.PromptBatch.Apply(bucketing.Range{Min: 1, Step: 1, Max: limits.MaxPrefillBatch})
	query := defaults.PromptQuery.Apply(bucketing.Range{Min: block, Step: block, Max: tokens})
	room := max(0, limits.MaxModelLen-query.Min)
	context := bucketing.Range{Min: 0, Step: 1, Max: room / block}
	decodeBatch := bucketing.Range{Min: 1, Step: 32, Max: sequences}
	if paddingAware {
		context = bucketing.Range{Min: 0, Step: 2, Max: bucketing.CeilDiv(room, block)}
		decodeBatch.Step = 2
	}
	blocks, blockPadding := r.decodeBlockRange(limits, defaults)

	var sizes dimensions
	for _, dimension := range []struct {
		name       string
		sizes      *[]int
		span       bucketing.Range
		maxPadding int
	}{
		{"prompt batch", &sizes.promptBatch, promptBatch, bucketing.CeilDiv(limits.MaxPrefillBatch, 4)},
		{"prompt query", &sizes.query, query, bucketing.CeilDiv(tokens, 4)},
		{"prompt context", &sizes.context, defaults.PromptContext.Apply(context), bucketing.CeilDiv(tokens, block)},
		{"decode batch", &sizes.decodeBatch, defaults.DecodeBatch.Apply(decodeBatch), bucketing.CeilDiv(sequences, 4)},
		{"decode block", &sizes.blocks, blocks, blockPadding},
	} {
		if err := dimension.span.Validate(); err != nil {
			return dimensions{}, fmt.Errorf("%s %w", dimension.name, err)
		}
		if paddingAware {
			*dimension.sizes = boundedPadding(dimension.span, dimension.maxPadding)
		} else {
			*dimension.sizes = dimension.span.Sizes()
		}
		if len(*dimension.sizes) == 0 {
			return dimensions{}, fmt.Errorf("%s range %v is empty", dimension.name, dimension.span)
		}
	}
	return sizes, nil
}

// decodeBlockRange is the range of decode blocks for [release.stepped], and the most blocks by which
// the padding-aware strategy pads.
func (r release) decodeBlockRange(limits bucketing.Limits, defaults bucketing.Defaults) (bucketing.Range, int) {
	block, allTokens := limits.BlockSize, limits.MaxModelLen*limits.MaxNumSeqs
	paddingAware := defaults.Strategy == bucketing.PaddingAware

	blocks := bucketing.Range{Min: 1, Step: block, Max: max(allTokens/block, block)}
	if paddingAware {
		blocks = bucketing.Range{Min: block, Step: block, Max: max(bucketing.CeilDiv(allTokens, block), block)}
	}
	if limits.ContiguousPA {
		blocks.Max = limits.KVBlocks
	}
	maxPadding := bucketing.CeilDiv(blocks.Max, 4)

	blocks = defaults.DecodeBlocks.Apply(blocks)
	if limits.ContiguousPA || r.linearStopsAtCache {
		blocks.Max = min(blocks.Max, limits.KVBlocks)
	}
	ceiling := blocks.Max
	if paddingAware {
		ceiling = limits.KVBlocks
	}
	if blocks.Min > ceiling {
		blocks.Min = max(1, ceiling-blocks.Step)
	}
	return blocks, maxPadding
}

// boundedPadding doubles up to the step. From there it keeps a step only if skipping it could pad
// by more than maxPadding or a quarter, or if it is a multiple of maxPadding.
func boundedPadding(r bucketing.Range, maxPadding int) []int {
	sizes := []int{r.Min}
	size := r.Min
	for size <= min(r.Step, r.Max) {
		size = max(1, 2*size)
		if size <= r.Max {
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

func ceilLog2(n int) int { return bits.Len(uint(n - 1)) }
