package place

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// emptyBatchMillis is how long DistServe's decode loop sleeps when it comes to an empty batch.
const emptyBatchMillis = 3

// decodePipeline prices the rounds of a pipelined instance that only decodes, as DistServe's decode
// loop runs them. Two things in that loop keep a pipeline far from its ideal, and neither has a
// constant to fit:
//
//   - Nothing evens out the batches. A new sequence joins the batch that the loop was waiting for
//     when it arrived, and stays there. The loop mostly waits for the slowest, which so grows further.
//   - To take in a KV cache, the loop waits for every stage. That empties the pipeline, and the
//     slowest batch cannot go round again before the others have left it.
type decodePipeline struct {
	*pricer
	batches []decodeBatch
	batchOf []int // by the ID of a sequence
	joining []*scheduler.Sequence
}

type decodeBatch struct {
	sequences, tokens int
	millis            float64 // for the whole model, in the latest round
	// due is how many new sequences the batch has a claim to. It stands in for chance, so that a
	// replay always gives the same result.
	due float64
}

func (p *Problem) newDecodePipeline(parallel Parallel) *decodePipeline {
	return &decodePipeline{
		pricer:  p.newPricer(parallel, parallel.Pipeline),
		batches: make([]decodeBatch, parallel.Pipeline),
	}
}

func (d *decodePipeline) stepMillis(step *scheduler.Step) float64 {
	d.assign(step.Decodes)
	var slowest, all float64
	for i := range d.batches {
		batch := &d.batches[i]
		batch.millis = d.batchMillis(batch.sequences, float64(batch.tokens))
		slowest = max(slowest, batch.millis)
		all += batch.millis
	}
	millis := d.hopsMillis + slowest
	if len(d.joining) > 0 {
		millis += (all - slowest) / float64(len(d.batches)) // each of the others leaves the last stage
	}
	if len(step.Prefills) > 0 { // sequences that were preempted
		millis += d.prefillMillis(step.Prefills)
	}
	return millis
}

// assign counts each sequence into its batch, and gives one to each new sequence.
func (d *decodePipeline) assign(sequences []*scheduler.Sequence) {
	for i := range d.batches {
		d.batches[i].sequences = 0
		d.batches[i].tokens = 0
	}
	d.joining = d.joining[:0]
	batches := d.batches
	batchOf := d.batchOf
	for _, seq := range sequences {
		isNew := seq.Generated() == 1 || seq.ID >= len(batchOf) // it has only the token of its prefill
		if isNew {
			d.joining = append(d.joining, seq)
		} else {
			batches[batchOf[seq.ID]].add(seq)
		}
	}
	for _, seq := range d.joining {
		for len(d.batchOf) <= seq.ID {
			d.batchOf = append(d.batchOf, 0)
		}
		d.batchOf[seq.ID] = d.choose()
		d.batches[d.batchOf[seq.ID]].add(seq)
	}
}

func (b *decodeBatch) add(seq *scheduler.Sequence) {
	b.sequences++
	b.tokens += seq.Computed() + 1
}

// choose returns the batch for a new sequence: of those that have room, the one with most due.
func (d *decodePipeline) choose() int {
	d.shareOutArrival()
	hasRoom := func(batch decodeBatch) bool { return batch.sequences < d.maxNumSeqs }
	chosen := max(0, slices.IndexFunc(d.batches, hasRoom))
	for i, batch := range d.batches {
		if hasRoom(batch) && batch.due > d.batches[chosen].due {
			chosen = i
		}
	}
	d.batches[chosen].due--
	return chosen
}

// shareOutArrival adds to what each batch is due its share of the time that the loop spent waiting
// in the latest round. A batch that follows the slowest is awaited only while it runs the last
// stage, and the slowest for all the rest of the round.
func (d *decodePipeline) shareOutArrival() {
	slowest := &d.batches[0]
	for i := range d.batches {
		if d.batches[i].millis > slowest.millis {
			slowest = &d.batches[i]
		}
	}
	slowest.due++
	if slowest.millis == 0 {
		return // there has been no round yet
	}
	for i := range d.batches {
		batch := &d.batches[i]
		if batch == slowest {
			continue
		}
		awaitedMillis := max(batch.millis/float64(len(d.batches)), emptyBatchMillis)
		share := min(awaitedMillis/slowest.millis, 1/float64(len(d.batches)))
		batch.due += share
		slowest.due -= share
	}
}
