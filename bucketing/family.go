package bucketing

import "slices"

// A device is a plausible way for step time to grow. Its unit is the time of the smallest step, in
// which the weights are read once, so each rate is one over the amount that takes as long as that.
type device struct{ prefill, decode []Term }

// plausibleDevices are the extremes that real devices lie between. Each is bound by one resource. A
// set that keeps its slowdown bound on all of them also keeps it on any weighted sum of them.
//
// The amounts come from rooflines. An accelerator does 100 to 300 operations in the time that it
// reads a byte, so about that many tokens cost as much as reading the weights. The KV cache is as
// large as the weights at about 30,000 tokens without grouped-query attention, and at 100,000 or more
// with it. Attention doubles the arithmetic of a token at a context of 20,000 tokens or more, and
// sooner with a kernel that builds its mask in memory. Past a few thousand tokens, a chunk's activations
// outgrow the device's caches, and each further token costs more.
var plausibleDevices = []device{
	{ // Host-bound: launching kernels hides most of the work, and the host pays for each sequence.
		prefill: []Term{{Fixed, 0, 1}, {Tokens, 0, 1.0 / 1024}},
		decode:  []Term{{Fixed, 0, 1}, {Sequences, 0, 1.0 / 96}},
	},
	{ // Memory-bound: a step takes as long as reading the weights and a large KV cache.
		prefill: []Term{{Fixed, 0, 1}, {Tokens, 0, 1.0 / 256}, {Context, 0, 1.0 / 32768}},
		decode:  []Term{{Fixed, 0, 1}, {Sequences, 0, 1.0 / 512}, {Context, 0, 1.0 / 32768}},
	},
	{ // Compute-bound: past a knee, time is in proportion to the tokens.
		prefill: []Term{{Fixed, 0, 1}, {Tokens, 128, 1.0 / 128}, {Tokens, 2048, 1.0 / 256}},
		decode:  []Term{{Fixed, 0, 1}, {Sequences, 32, 1.0 / 64}},
	},
	{ // Attention-heavy: a long context slows every token.
		prefill: []Term{{Fixed, 0, 1}, {Tokens, 128, 1.0 / 128}, {Attention, 0, 1.0 / 128 / 16384}},
		decode:  []Term{{Fixed, 0, 1}, {Sequences, 0, 1.0 / 256}, {Context, 0, 1.0 / 65536}},
	},
}

// Family lists the costs by which a set's slowdown is bounded. The first is m itself, and a model
// that is not [CostModel.Assumed] has no others.
//
// The others are a host-bound, a memory-bound, a compute-bound and an attention-heavy device. Each is
// bent to agree with m.Measured, so they differ only where the measurements leave room.
func (m *CostModel) Family() []Cost {
	family := []Cost{m}
	if !m.Assumed {
		return family
	}
	for _, device := range plausibleDevices {
		member := *m
		member.Assumed = false
		member.Step = Formula{
			Prefill: m.bend(device.prefill, m.Step.Prefill, Prefill),
			Decode:  m.bend(device.decode, m.Step.Decode, Decode),
		}
		family = append(family, &member)
	}
	return family
}

// bend returns the terms of a device, in milliseconds, changed as little as it takes to agree with
// the measurements of one phase. fitted are the model's own terms for that phase.
func (m *CostModel) bend(device, fitted []Term, phase Phase) []Term {
	// The fitted terms start small. They grow only if the device's own cannot explain the times.
	const fittedShare = 0.05

	measured := slices.DeleteFunc(slices.Clone(m.Measured), func(each Measurement) bool {
		return each.Bucket.Phase != phase || each.Millis <= 0
	})
	terms := scaled(device, m.Step.At(DecodeShape(1, 0), m.BlockSize))
	if len(measured) == 0 {
		return terms
	}
	terms = slices.Concat(terms, scaled(fitted, fittedShare))
	fitRates(terms, measured, m.BlockSize)
	return terms
}

func scaled(terms []Term, factor float64) []Term {
	terms = slices.Clone(terms)
	for i := range terms {
		terms[i].Rate *= factor
	}
	return terms
}

// fitRates moves the rates of terms toward the measurements. Each round multiplies a rate by the
// mean of measured over predicted time, taken over the buckets to which that term adds. So no rate
// turns negative, terms that the measurements cannot tell apart keep their proportions, and a term
// that adds to no measured bucket stays as it is.
func fitRates(terms []Term, measured []Measurement, blockSize int) {
	const rounds = 100

	// amounts[i][j] is how much of term j bucket i has, for each millisecond that it took.
	amounts := make([][]float64, len(measured))
	totals := make([]float64, len(terms))
	for i, each := range measured {
		for j, term := range terms {
			amount := max(0, term.Feature.Of(each.Bucket, blockSize)-term.Above) / each.Millis
			amounts[i] = append(amounts[i], amount)
			totals[j] += amount
		}
	}

	corrections := make([]float64, len(terms))
	for range rounds {
		clear(corrections)
		for _, bucket := range amounts {
			var predicted float64 // as a share of the measured time
			for j, amount := range bucket {
				predicted += terms[j].Rate * amount
			}
			for j, amount := range bucket {
				corrections[j] += amount / predicted
			}
		}
		for j, total := range totals {
			if total > 0 {
				terms[j].Rate *= corrections[j] / total
			}
		}
	}
}

// UnmeasuredCost is the model for a device that nothing was measured on.
func UnmeasuredCost(blockSize int) *CostModel {
	model := ReferenceCost(blockSize)
	model.Name = "unmeasured (any of five plausible devices; figures are for a roofline estimate of an 8B model)"
	model.Assumed = true
	return model
}
