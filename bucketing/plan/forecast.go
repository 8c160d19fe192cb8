package plan

import (
	"math"
	"math/rand/v2"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A scenario is one way of weighting steps, by which a plan is compared with the default set.
type scenario int

const (
	recorded scenario = iota // device time, for the steps as they ran
	usual                    // request latency at the recorded rate of arrivals
	night                    // and at other rates
	slack
	lull
	rush
	peak
	anywhere // device time, spread evenly on a log scale over all admissible shapes
	scenarios
)

// demand holds a number for each scenario.
type demand [scenarios]float64

var loads = [scenarios]struct {
	// rate is that of arrivals, against the recording. It is 0 where latency is not forecast.
	rate float64
	// tolerance is how much slower than the default set a plan may be.
	tolerance float64
	// weight is how much a further gain counts.
	weight float64
}{
	recorded: {0, 0.02, 0.35},
	usual:    {1, 0, 0.2},
	night:    {0.1, 0.035, 0.07},
	slack:    {0.5, 0.035, 0.07},
	lull:     {0.85, 0.035, 0.1},
	rush:     {1.15, 0.035, 0.1},
	peak:     {1.3, 0.025, 0.1},
	anywhere: {0, math.Inf(1), 0.01},
}

// traffic is what usage tells of the queue that produced it, on the default set.
//
// By Little's law the decode batch is the rate of output tokens times the time between decode
// steps, and that time grows with the batch and with the share of time that prefills take.
type traffic struct {
	// batch is the mean decode batch that a prefill holds up. Prefills come with the output
	// tokens, so this is the mean over tokens and not over steps.
	batch float64
	// prefillShare is the share of the busy time that goes to prefills.
	prefillShare float64
	// batchShare is the share of a decode step that grows with its batch.
	batchShare float64
}

// maxLoad keeps the model of the queue short of saturation, where it would grow without bound.
const maxLoad = 0.85

// at gives how the decode batch scales at another rate of arrivals, the share of time that prefills
// then take, and how many times over a slower step shows in latency, as it makes batches larger still.
func (t traffic) at(rate float64) (scale, prefillShare, gain float64) {
	growing := t.batchShare * (1 - t.prefillShare)
	load := t.prefillShare + growing
	busy := min(rate*load, max(maxLoad, load))
	scale = min(rate*(1-load)/(1-busy), 3)
	return scale, t.prefillShare * busy / load, min(1+rate*growing/(1-busy), 3)
}

// forecast calls add with the weight that each scenario of latency gives to each shape, and
// returns each scenario's gain.
//
// The latency of all requests together is the time of each step times the requests that wait on
// it. At another rate the same prompts and the same output tokens run, in other decode batches.
func forecast(job *job, shapes []bucketing.Shape, add func(shape bucketing.Shape, s scenario, weight float64)) (gain demand) {
	t := measure(job, shapes)
	rng := rand.New(rand.NewPCG(3, 4))
	// Each shape is drawn several times if there are few, so that the spread shows.
	draws := 1 + 20_000/max(1, len(shapes))
	for s, load := range loads {
		s := scenario(s)
		gain[s] = 1
		if load.rate == 0 {
			continue
		}
		var scale, prefillShare float64
		scale, prefillShare, gain[s] = t.at(load.rate)
		waiting := min(t.batch*scale, float64(job.rules.Limits().MaxNumSeqs)) + 1/(1-min(prefillShare, maxLoad))
		for _, shape := range shapes {
			count := float64(job.usage[shape])
			if shape.Phase == bucketing.Prefill {
				// Half stay as they are: a pile of prompts of one length is usually a template, and lasts.
				add(shape, s, count*waiting/2)
				for range draws {
					add(stretch(shape, job.rules.Limits(), rng), s, count*waiting/2/float64(draws))
				}
				continue
			}
			for range draws {
				add(rebatch(shape, scale, job.rules.Limits(), rng), s, count*float64(shape.Batch)/float64(draws))
			}
		}
	}
	return gain
}

func measure(job *job, shapes []bucketing.Shape) traffic {
	var prefill, decode, fixed, tokens, batches float64
	smallest, _ := job.defaultMillis(bucketing.DecodeShape(1, 1))
	for _, shape := range shapes {
		count := float64(job.usage[shape])
		millis, _ := job.defaultMillis(shape)
		if shape.Phase == bucketing.Prefill {
			prefill += count * millis
			continue
		}
		decode += count * millis
		tokens += count * float64(shape.Batch)
		batches += count * float64(shape.Batch*shape.Batch)
		fixed += count * min(smallest, millis)
	}
	if decode == 0 {
		return traffic{prefillShare: maxLoad}
	}
	return traffic{batch: batches / tokens, prefillShare: max(1e-6, prefill/(prefill+decode)), batchShare: 1 - fixed/decode}
}

// drift is how much batches and lengths are taken to vary from one day to the next, on a log scale.
// It keeps a plan from fitting the accidents of one recording.
const drift = 0.15

// rebatch draws the decode step that one token of shape would run in if the other requests in the
// batch were scale times as many.
func rebatch(shape bucketing.Shape, scale float64, limits bucketing.Limits, rng *rand.Rand) bucketing.Shape {
	others := float64(shape.Batch-1) * scale * math.Exp(drift*rng.NormFloat64())
	others += math.Sqrt(others*max(0, 1-scale)) * rng.NormFloat64() // the chance of who is left
	batch := min(max(1, 1+int(others+rng.Float64())), limits.MaxNumSeqs)

	// Fewer sequences average their lengths less. Lengths vary by about as much as their mean.
	spread := math.Sqrt(drift*drift + 0.5*max(0, 1/float64(batch)-1/float64(shape.Batch)))
	blocks := float64(shape.Blocks*batch) / float64(shape.Batch) * math.Exp(spread*rng.NormFloat64()-spread*spread/2)
	most := min(batch*bucketing.CeilDiv(limits.MaxModelLen, limits.BlockSize), max(limits.KVBlocks, shape.Blocks))
	return bucketing.DecodeShape(batch, max(batch, min(int(blocks+0.5), most)))
}

// stretch draws a prefill like shape, for a prompt that is somewhat longer or shorter. A chunk that
// nearly fills the step keeps its length, since the limit set it and not the prompt.
func stretch(shape bucketing.Shape, limits bucketing.Limits, rng *rand.Rand) bucketing.Shape {
	by := func(n int) int { return int(math.Round(float64(n) * math.Exp(drift*rng.NormFloat64()))) }
	if tokens := limits.MaxNumBatchedTokens; shape.Batch*shape.Query < tokens-limits.MaxNumSeqs {
		shape.Query = min(max(1, by(shape.Query)), tokens/shape.Batch)
	}
	shape.Blocks = by(shape.Blocks)
	return shape
}
