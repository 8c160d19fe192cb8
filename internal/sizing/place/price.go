package place

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// features has the value of each [bucketing.Feature] for a batch of unequal lengths, which no
// shape describes.
type features [bucketing.Attention + 1]float64

func (f *features) millis(terms []bucketing.Term) (sum float64) {
	for _, term := range terms {
		if excess := f[term.Feature] - term.Above; excess > 0 {
			sum += term.Rate * excess
		}
	}
	return sum
}

// pricer prices the steps of an instance without padding.
//
// A sequence must leave the last stage of a pipeline before it enters the first again, so a
// pipeline is kept full by a batch for each stage. A step is then one round of those batches. They
// cannot overtake, so the round takes as long as the slowest needs for the whole model.
type pricer struct {
	cost     bucketing.Formula
	overhead float64
	onePass  bool // or else each chunk has a pass of its own
	// shared is what a pass saves by running prompts and decodes at once, reading the weights once.
	shared  float64
	batches []features // the prompts of each
}

func newPricer(cost bucketing.Formula, onePass bool, stages, batches int) *pricer {
	p := &pricer{cost: cost, onePass: onePass, overhead: hopMillis * float64(stages-1), batches: make([]features, batches)}
	if fixed := (features{bucketing.Fixed: 1}); onePass {
		p.shared = min(fixed.millis(cost.Prefill), fixed.millis(cost.Decode))
	}
	return p
}

// hopMillis is the time assumed for handing a batch to the next stage.
const hopMillis = 1

func (p *pricer) stepMillis(step *scheduler.Step) float64 {
	millis := p.overhead
	if len(step.Prefills) > 0 {
		millis += p.prefillMillis(step.Prefills)
	}
	if len(step.Decodes) > 0 {
		millis += p.decodeMillis(step.Decodes)
		if len(step.Prefills) > 0 {
			millis -= p.shared
		}
	}
	return millis
}

// prefillMillis puts each chunk in the batch that has the fewest tokens so far.
func (p *pricer) prefillMillis(chunks []scheduler.Chunk) (slowest float64) {
	clear(p.batches)
	for _, chunk := range chunks {
		f := &p.batches[0]
		for i := range p.batches {
			if p.batches[i][bucketing.Tokens] < f[bucketing.Tokens] {
				f = &p.batches[i]
			}
		}
		query, context := float64(chunk.Tokens), float64(chunk.Computed())
		if !p.onePass || f[bucketing.Fixed] == 0 {
			f[bucketing.Fixed]++
		}
		f[bucketing.Sequences]++
		f[bucketing.Tokens] += query
		f[bucketing.Context] += context
		f[bucketing.Attention] += query * (query + context)
	}
	for i := range p.batches {
		slowest = max(slowest, p.batches[i].millis(p.cost.Prefill))
	}
	return slowest
}

// decodeMillis shares the sequences evenly among the batches.
func (p *pricer) decodeMillis(sequences []*scheduler.Sequence) float64 {
	tokens := len(sequences)
	for _, q := range sequences {
		tokens += q.Computed()
	}
	batch := float64(bucketing.CeilDiv(len(sequences), len(p.batches)))
	context := float64(tokens) * batch / float64(len(sequences))
	f := features{bucketing.Fixed: 1, bucketing.Sequences: batch, bucketing.Tokens: batch, bucketing.Context: context, bucketing.Attention: context}
	return f.millis(p.cost.Decode)
}
