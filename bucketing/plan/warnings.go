package plan

import (
	"errors"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// checkUsage refuses usage that cannot guide a plan.
func (p *problem) checkUsage() error {
	if p.usage.Steps() == 0 {
		if p.options.hasBudget() && p.options.MaxPaddingPct == 0 {
			return nil
		}
		return errors.New("the usage has no steps: record some traffic first")
	}
	runnable := bucketing.Runnable(p.rules)
	for shape, count := range p.usage {
		if count > 0 && runnable(shape) {
			return nil
		}
	}
	return fmt.Errorf("no step of the usage is possible on %s under these limits: "+
		"give the engine and limits that it was recorded with", p.rules.Engine())
}

// A census counts the recorded steps that bear on how far a plan can be trusted.
type census struct {
	prefills, decodes int64
	// outside are the steps that the engine cannot run under its limits.
	outside int64
	// These decodes were at the limit on sequences, at that on blocks, and past the widest own graph.
	fullBatch, fullCache, pastOwnList int64
}

func (p *problem) census() census {
	limits := p.rules.Limits()
	runnable := bucketing.Runnable(p.rules)
	var c census
	for shape, count := range p.usage {
		if shape.Phase == bucketing.Prefill {
			c.prefills += count
		} else {
			c.decodes += count
		}
		switch {
		case !runnable(shape):
			c.outside += count
		case shape.Phase == bucketing.Prefill:
		case shape.Batch == limits.MaxNumSeqs:
			c.fullBatch += count
		case p.own.Route(shape).Eager:
			c.pastOwnList += count
		case limits.KVBlocks > 0 && float64(shape.Blocks) >= (1-pressedShare)*float64(limits.KVBlocks):
			c.fullCache += count
		}
	}
	return c
}

// warnings lists the reasons to doubt a plan.
func (p *problem) warnings() []string {
	c := p.census()
	var all []string
	switch {
	case c.prefills+c.decodes == 0:
		all = append(all, "there is no usage, so this plan suits no traffic in particular; record some and plan again")
	case c.prefills < fewPrefills || c.decodes < fewDecodes:
		all = append(all, fmt.Sprintf("the usage is thin: %d prefill and %d decode steps, "+
			"where a steady plan needs %d and %d; record for longer", c.prefills, c.decodes, fewPrefills, fewDecodes))
	}
	if c.outside > 0 {
		all = append(all, fmt.Sprintf("%d steps lie outside the limits and were not planned for; "+
			"check the limits against the engine's", c.outside))
	}
	pressed := func(count int64, limit string) {
		if share := float64(count) / float64(max(1, c.decodes)); share >= pressedShare {
			all = append(all, fmt.Sprintf("the usage is pressed against %s in %.0f%% of decode steps; "+
				"record again once that has changed", limit, 100*share))
		}
	}
	pressed(c.fullBatch, "max_num_seqs")
	pressed(c.fullCache, "the size of the KV cache")
	pressed(c.pastOwnList, "the widest default graph, past which steps slow down and batches swell,")
	return all
}
