package plan

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// checkUsage refuses usage that cannot guide a plan for these rules.
func checkUsage(rules bucketing.Rules, usage bucketing.Usage) error {
	usable := false
	for shape, count := range usage {
		if err := shape.Validate(); err != nil || count < 0 {
			return errors.New("the usage has an invalid shape or a negative count")
		}
		usable = usable || count > 0 && inLimits(rules, shape)
	}
	switch {
	case usage.Steps() == 0:
		return errors.New("the usage has no steps: record some traffic first")
	case !usable:
		return fmt.Errorf("no step of the usage is possible on %s under these limits: give the engine and limits that it was recorded with", rules.Engine())
	}
	return nil
}

// inLimits reports whether the engine can run a shape at all.
func inLimits(rules bucketing.Rules, shape bucketing.Shape) bool {
	if _, compiles := rules.Fallback(shape); !compiles {
		limits := rules.Limits()
		return shape.Size() <= limits.MaxNumBatchedTokens && (shape.Phase == bucketing.Prefill || shape.Batch <= limits.MaxNumSeqs)
	}
	// The regions of the built-in rules are in order, which makes this search nearly always enough.
	regions := rules.Admissible()
	i := sort.Search(len(regions), func(i int) bool {
		return regions[i].Largest().Compare(bucketing.Shape{Phase: shape.Phase, Batch: shape.Batch, Query: shape.Query}) >= 0
	})
	return i < len(regions) && regions[i].Contains(shape) || slices.ContainsFunc(regions, func(r bucketing.Region) bool { return r.Contains(shape) })
}

// Below these, the shares of the buckets are mostly chance.
const (
	fewPrefills = 200
	fewDecodes  = 2000
)

// warnings lists the reasons to doubt a plan.
func warnings(rules bucketing.Rules, usage bucketing.Usage, set bucketing.Set) []string {
	limits, defaults := rules.Limits(), rules.Default()
	_, compiles := rules.Fallback(bucketing.DecodeShape(1, 1))
	widest := slices.Max(append(defaults.Sizes(bucketing.Decode), 0))
	var steps [2]int64
	var outside, fullBatch, fullCache, pastDefault int64
	for shape, count := range usage {
		steps[shape.Phase] += count
		switch {
		case !inLimits(rules, shape):
			outside += count
		case shape.Phase == bucketing.Prefill:
		case shape.Batch >= limits.MaxNumSeqs:
			fullBatch += count
		case !compiles && shape.Batch > widest:
			pastDefault += count
		case limits.KVBlocks > 0 && 20*shape.Blocks >= 19*limits.KVBlocks:
			fullCache += count
		}
	}

	var all []string
	if steps[bucketing.Prefill] < fewPrefills || steps[bucketing.Decode] < fewDecodes {
		all = append(all, fmt.Sprintf("the usage is thin: %d prefill and %d decode steps, where a steady plan needs %d and %d; record for longer",
			steps[bucketing.Prefill], steps[bucketing.Decode], fewPrefills, fewDecodes))
	}
	if outside > 0 {
		all = append(all, fmt.Sprintf("%d steps lie outside the limits and were not planned for; check the limits against the engine's, or lower max_num_seqs or max_model_len", outside))
	}
	pressed := func(count int64, against string) {
		if share := 100 * float64(count) / float64(max(1, steps[bucketing.Decode])); share >= 5 {
			all = append(all, fmt.Sprintf("the usage is pressed against %s in %.0f%% of decode steps; record again once that has changed", against, share))
		}
	}
	pressed(fullBatch, "max_num_seqs")
	pressed(fullCache, "the size of the KV cache")
	pressed(pastDefault, "the widest default graph, past which steps slow down and batches swell,")
	if largest, usual := set.Sizes(bucketing.Prefill), defaults.Sizes(bucketing.Prefill); !compiles && len(usual) > 0 && slices.Max(largest) > 2*slices.Max(usual) {
		all = append(all, fmt.Sprintf("the largest size is %d tokens against the default's %d, and the memory pool of the graphs grows with it",
			slices.Max(largest), slices.Max(usual)))
	}
	return all
}
