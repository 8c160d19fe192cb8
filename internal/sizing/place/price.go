package place

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// hopMillis is the time assumed for handing a batch to the next stage of a pipeline.
const hopMillis = 1

// features has the value of each [bucketing.Feature] for a batch of unequal lengths, which no
// shape describes.
type features [bucketing.Attention + 1]float64

func (f *features) millis(terms []bucketing.Term) float64 {
	var sum float64
	for _, term := range terms {
		if excess := f[term.Feature] - term.Above; excess > 0 {
			sum += term.Rate * excess
		}
	}
	return sum
}

// pricer prices the steps of an instance, without padding.
//
// A sequence must leave the last stage of a pipeline before it enters the first again, so a
// pipeline has room for a batch in each stage. A step is then one round of those batches. They
// cannot overtake, so the round takes as long as the slowest needs for the whole model.
type pricer struct {
	cost       bucketing.Formula
	hopsMillis float64
	maxNumSeqs int  // of one batch
	onePass    bool // or else each chunk has a pass of its own
	// sharedMillis is what one pass of prompts and decodes saves by reading the weights only once.
	sharedMillis float64
	prompts      []features // of each batch; kept here so that a step does not allocate
}

func (p *Problem) newPricer(parallel Parallel, batches int) *pricer {
	cost := p.Costs[parallel.Tensor].Step
	prices := &pricer{
		cost:       cost,
		hopsMillis: hopMillis * float64(parallel.Pipeline-1),
		maxNumSeqs: p.Limits.MaxNumSeqs,
		onePass:    p.onePass,
		prompts:    make([]features, batches),
	}
	if p.onePass {
		empty := features{bucketing.Fixed: 1}
		prices.sharedMillis = min(empty.millis(cost.Prefill), empty.millis(cost.Decode))
	}
	return prices
}

func (p *pricer) stepMillis(step *scheduler.Step) float64 {
	millis := p.hopsMillis
	if len(step.Prefills) > 0 {
		millis += p.prefillMillis(step.Prefills)
	}
	if len(step.Decodes) > 0 {
		millis += p.decodeMillis(step.Decodes)
	}
	if len(step.Prefills) > 0 && len(step.Decodes) > 0 {
		millis -= p.sharedMillis
	}
	return millis
}

// prefillMillis puts each chunk in the batch that has the fewest tokens so far, and prices the slowest.
func (p *pricer) prefillMillis(chunks []scheduler.Chunk) float64 {
	clear(p.prompts)
	for _, chunk := range chunks {
		batch := &p.prompts[0]
		for i := range p.prompts {
			if p.prompts[i][bucketing.Tokens] < batch[bucketing.Tokens] {
				batch = &p.prompts[i]
			}
		}
		query := float64(chunk.Tokens)
		context := float64(chunk.Computed())
		if !p.onePass || batch[bucketing.Fixed] == 0 {
			batch[bucketing.Fixed]++
		}
		batch[bucketing.Sequences]++
		batch[bucketing.Tokens] += query
		batch[bucketing.Context] += context
		batch[bucketing.Attention] += query * (query + context)
	}
	var slowest float64
	for i := range p.prompts {
		slowest = max(slowest, p.prompts[i].millis(p.cost.Prefill))
	}
	return slowest
}

// decodeMillis prices the largest batch of decodes. That takes all the sequences that it has room
// for, since a scheduler does not hold any back for the next batch.
func (p *pricer) decodeMillis(sequences []*scheduler.Sequence) float64 {
	tokens := len(sequences) // each reads its new token too
	for _, seq := range sequences {
		tokens += seq.Computed()
	}
	size := min(len(sequences), p.maxNumSeqs)
	return p.batchMillis(size, float64(tokens)*float64(size)/float64(len(sequences)))
}

// batchMillis prices one pass of decodes that read contextTokens between them.
func (p *pricer) batchMillis(sequences int, contextTokens float64) float64 {
	if sequences == 0 {
		return 0
	}
	batch := features{
		bucketing.Fixed:     1,
		bucketing.Sequences: float64(sequences),
		bucketing.Tokens:    float64(sequences),
		bucketing.Context:   contextTokens,
		bucketing.Attention: contextTokens,
	}
	return batch.millis(p.cost.Decode)
}
