package bucketing

import "fmt"

// Range is a rising list of sizes: Min doubled while it is below Step, then the multiples of Step up
// to Max.
type Range struct {
	Min  int `json:"min"`
	Step int `json:"step"`
	Max  int `json:"max"`
}

// MaxBuckets is the most buckets that ranges may expand to, or a file may list.
const MaxBuckets = 1 << 20

// Validate refuses a range that is malformed or has more than [MaxBuckets] sizes.
func (r Range) Validate() error {
	switch {
	case r.Min < 0 || r.Step < 1 || r.Max > MaxBlocks:
		return fmt.Errorf("range %v needs a min of 0 or more, a step of 1 or more and a max of at most %d",
			r, MaxBlocks)
	case r.Min > r.Max:
		return fmt.Errorf("range %v has its min above its max", r)
	case (r.Max-r.Min)/r.Step > MaxBuckets:
		return fmt.Errorf("range %v has more than %d sizes", r, MaxBuckets)
	}
	return nil
}

// Sizes lists the sizes of a valid range. A Max that is not a multiple of Step is left out.
func (r Range) Sizes() []int {
	var sizes []int
	if r.Min == 0 {
		sizes = append(sizes, 0)
		r.Min = r.Step
	}
	for size := r.Min; size < r.Step && size <= r.Max; size *= 2 {
		sizes = append(sizes, size)
	}
	for size := RoundUp(r.Min, r.Step); size <= r.Max; size += r.Step {
		sizes = append(sizes, size)
	}
	return sizes
}

func (r Range) String() string {
	return fmt.Sprintf("{min: %d, step: %d, max: %d}", r.Min, r.Step, r.Max)
}

// Ranges are the four ranges of a file's bucket_cfg, which comes from HabanaAI/vllm-fork PR 345.
type Ranges struct {
	PromptBatch  Range `json:"prompt_bs_bucket_cfg"`
	PromptQuery  Range `json:"prompt_seq_bucket_cfg"`
	DecodeBatch  Range `json:"decode_bs_bucket_cfg"`
	DecodeBlocks Range `json:"decode_block_bucket_cfg"`
}

// Buckets expands r as PR 345 does. It leaves out prefills with more tokens than a step may have,
// and decodes with fewer blocks than sequences or over a step more than the cache holds. An
// unknown limit leaves nothing out.
func (r Ranges) Buckets(limits Limits) (Set, error) {
	for _, each := range []Range{r.PromptBatch, r.PromptQuery, r.DecodeBatch, r.DecodeBlocks} {
		if err := each.Validate(); err != nil {
			return nil, err
		}
	}
	prefill, err := Product(Prefill, r.PromptBatch.Sizes(), r.PromptQuery.Sizes(), []int{0})
	if err != nil {
		return nil, err
	}
	decode, err := Product(Decode, r.DecodeBatch.Sizes(), []int{1}, r.DecodeBlocks.Sizes())
	if err != nil {
		return nil, err
	}
	lastBlocks := r.lastBlocks(limits.KVBlocks)
	var set Set
	for _, bucket := range prefill {
		if limits.MaxNumBatchedTokens == 0 || bucket.Size() <= limits.MaxNumBatchedTokens {
			set = append(set, bucket)
		}
	}
	for _, bucket := range decode {
		if bucket.Batch <= bucket.Blocks && bucket.Blocks <= lastBlocks {
			set = append(set, bucket)
		}
	}
	return NewSet(set...), nil
}

// lastBlocks is the most blocks that a decode bucket keeps with a cache of that size, if it is known.
func (r Ranges) lastBlocks(cache int) int {
	step := r.DecodeBlocks.Step
	switch {
	case cache == 0:
		return MaxBlocks
	case cache < step:
		return cache
	}
	return (cache/step + 1) * step
}

// Product lists every combination of the sizes. It refuses an invalid shape, and more than
// [MaxBuckets] of them.
func Product(phase Phase, batches, queries, blocks []int) ([]Shape, error) {
	size := float64(len(batches)) * float64(len(queries)) * float64(len(blocks))
	if size > MaxBuckets {
		return nil, fmt.Errorf("the ranges expand to %.0f buckets; the limit is %d", size, MaxBuckets)
	}
	shapes := make([]Shape, 0, int(size))
	for _, batch := range batches {
		for _, query := range queries {
			for _, block := range blocks {
				shape := Shape{Phase: phase, Batch: batch, Query: query, Blocks: block}
				if err := shape.Validate(); err != nil {
					return nil, err
				}
				shapes = append(shapes, shape)
			}
		}
	}
	return shapes, nil
}
