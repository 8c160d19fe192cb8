package plan

import (
	"math"
	"math/rand/v2"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A queue is what usage tells of the engine's load.
//
// By Little's law, the decode batch is the rate of output tokens times the time between two decode
// steps. That time is a fixed part, a part that grows with the batch, and the prefills in between.
// The last two are in proportion to the arrivals, and together they are the engine's utilization.
type queue struct {
	// batch is the mean decode batch that a prefill holds up. Prefills come with the output tokens,
	// so this is the mean over tokens and not over steps.
	batch float64
	// prefillShare is the share of the busy time that goes to prefills, and batchShare the share that
	// goes to the part of a decode that grows with its batch.
	prefillShare, batchShare float64
}

// measureQueue reads the queue off the recorded steps, as they ran on the engine's own list.
func measureQueue(p *problem, recorded []step) queue {
	cost := p.family[0]
	smallest := p.own.Route(bucketing.DecodeShape(1, 1)).Millis(cost)
	millis := map[bucketing.Route]float64{}
	var busy, prefill, growing, tokens, batches float64
	for _, s := range recorded {
		route := p.own.Route(s.shape)
		took, known := millis[route]
		if !known {
			took = route.Millis(cost)
			millis[route] = took
		}
		busy += s.weight * took
		if s.shape.Phase == bucketing.Prefill {
			prefill += s.weight * took
			continue
		}
		batch := float64(s.shape.Batch)
		growing += s.weight * max(0, took-smallest)
		tokens += s.weight * batch
		batches += s.weight * batch * batch
	}
	if tokens == 0 {
		return queue{prefillShare: 1}
	}
	return queue{batch: batches / tokens, prefillShare: prefill / busy, batchShare: growing / busy}
}

// A load is the state of a queue at some rate of arrivals.
type load struct {
	// batchScale is the decode batch over the recorded one.
	batchScale float64
	// waiting is how many requests wait on a prefill: those that decode, and those in line for one.
	waiting float64
	// feedback is how many times over a slower step shows in latency, since batches and the line for
	// prefills grow with it. As in any queue, that is one over the share of time that is not utilized.
	feedback float64
}

// at gives the load when requests arrive rate times as often as they did.
func (q queue) at(rate float64, limits bucketing.Limits) load {
	recorded := q.prefillShare + q.batchShare
	utilization := min(rate*recorded, max(maxUtilization, recorded))
	idle := 1 - min(utilization, maxUtilization)
	scale := min(rate*(1-min(recorded, maxUtilization))/idle, maxFeedback)

	decoding := q.batch * scale
	if limits.MaxNumSeqs > 0 {
		decoding = min(decoding, float64(limits.MaxNumSeqs))
	}
	inLine := 1 / (1 - min(rate*q.prefillShare, maxUtilization))
	return load{
		batchScale: scale,
		waiting:    decoding + inLine,
		feedback:   min(1/idle, maxFeedback),
	}
}

// rebatch draws the decode step that one token of shape would run in, if the other requests in its
// batch were scale times as many.
func rebatch(shape bucketing.Shape, scale float64, limits bucketing.Limits, rng *rand.Rand) bucketing.Shape {
	others := float64(shape.Batch-1) * scale * math.Exp(drift*rng.NormFloat64())
	// When the batch thins out, it is chance which requests are left.
	others += math.Sqrt(others*max(0, 1-scale)) * rng.NormFloat64()
	batch := max(1, 1+int(others+rng.Float64()))
	batch = min(batch, max(limits.MaxNumSeqs, shape.Batch))
	if shape.Blocks == 0 {
		return bucketing.DecodeShape(batch, 0)
	}

	// A full cache admits no more requests.
	mostBlocks := max(limits.KVBlocks, shape.Blocks)
	batch = min(batch, mostBlocks*shape.Batch/shape.Blocks)
	// Fewer sequences average their lengths less.
	variance := drift*drift + lengthVariance*max(0, 1/float64(batch)-1/float64(shape.Batch))
	factor := math.Exp(math.Sqrt(variance)*rng.NormFloat64() - variance/2)
	blocks := int(math.Round(factor * float64(shape.Blocks*batch) / float64(shape.Batch)))
	return bucketing.DecodeShape(batch, max(batch, min(blocks, mostBlocks)))
}

// relength draws a prefill like shape, for a prompt that is somewhat longer or shorter. Half of all
// draws are shape itself: a pile of prompts of one length is usually a template, and lasts.
func relength(shape bucketing.Shape, limits bucketing.Limits, rng *rand.Rand) bucketing.Shape {
	if rng.IntN(2) == 0 {
		return shape
	}
	vary := func(n int) int { return int(math.Round(float64(n) * math.Exp(drift*rng.NormFloat64()))) }
	// A chunk that fills its step keeps its length, since the limit set that and not the prompt.
	if shape.Size() < limits.MaxNumBatchedTokens-limits.MaxNumSeqs {
		shape.Query = min(max(1, vary(shape.Query)), limits.MaxNumBatchedTokens/shape.Batch)
	}
	shape.Blocks = vary(shape.Blocks)
	return shape
}
