package report

import "github.com/bucketwarm/bucketwarm/bucketing"

// view is a flat slice through the shapes of one phase.
type view struct {
	title   string
	phase   bucketing.Phase
	batches bucketing.Interval
	x, y    dimension
	// sizesOnly is for engines whose buckets have one dimension. The view is then a histogram of x.
	sizesOnly bool
}

// dimension is one side of a view.
type dimension struct {
	label string
	least int
	of    func(*bucketing.Shape) *int
}

func batchOf(s *bucketing.Shape) *int  { return &s.Batch }
func queryOf(s *bucketing.Shape) *int  { return &s.Query }
func blocksOf(s *bucketing.Shape) *int { return &s.Blocks }

func viewsOf(rules bucketing.Rules) []view {
	var (
		one     = bucketing.Interval{Min: 1, Max: 1}
		several = bucketing.Interval{Min: 2, Max: bucketing.MaxBatch}
		all     = bucketing.Interval{Min: 1, Max: bucketing.MaxBatch}

		query    = dimension{"query length (tokens)", 1, queryOf}
		batch    = dimension{"batch size", 1, batchOf}
		context  = dimension{"context (blocks)", 0, blocksOf}
		blocks   = dimension{"KV blocks of the batch", 1, blocksOf}
		tokens   = dimension{"tokens in the step", 1, queryOf}
		requests = dimension{"requests in the step", 1, batchOf}
	)
	if !bucketing.CountsBlocks(rules) {
		return []view{
			{title: "Prefill", phase: bucketing.Prefill, batches: all, x: tokens, y: batch, sizesOnly: true},
			{title: "Decode", phase: bucketing.Decode, batches: all, x: requests, y: query, sizesOnly: true},
		}
	}
	return []view{
		{title: "Prefill", phase: bucketing.Prefill, batches: one, x: query, y: context},
		{title: "Decode", phase: bucketing.Decode, batches: all, x: blocks, y: batch},
		{title: "Prefill of several prompts", phase: bucketing.Prefill, batches: several, x: query, y: batch},
	}
}

func (v view) shows(shape bucketing.Shape) bool {
	return shape.Phase == v.phase && v.batches.Min <= shape.Batch && shape.Batch <= v.batches.Max
}

// clip returns the parts of regions that are in the view.
func (v view) clip(regions []bucketing.Region) []bucketing.Region {
	var parts []bucketing.Region
	for _, r := range regions {
		r.Batch = bucketing.Interval{Min: max(r.Batch.Min, v.batches.Min), Max: min(r.Batch.Max, v.batches.Max)}
		if r.Phase == v.phase && r.Batch.Min <= r.Batch.Max {
			parts = append(parts, r)
		}
	}
	return parts
}

// place is where a step or a bucket lies in the view.
func (v view) place(shape bucketing.Shape) (x, y int) {
	if v.sizesOnly {
		return shape.Size(), 1
	}
	return *v.x.of(&shape), *v.y.of(&shape)
}

// loads returns the set's buckets that are in the view, with their traffic.
func (v view) loads(set judged) []bucketing.BucketLoad {
	var loads []bucketing.BucketLoad
	for _, load := range set.verdict.Buckets {
		if v.shows(load.Bucket) {
			loads = append(loads, load)
		}
	}
	return loads
}
