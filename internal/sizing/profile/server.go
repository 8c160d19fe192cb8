package profile

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/sizing/regress"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

const (
	// stepsPerRound is the fewest decode steps in a round. One batch serves for all the rounds,
	// since its prompts cost far more than its steps.
	stepsPerRound = 5
	// spareRounds allow for the steps before all requests decode, and after the first has ended.
	spareRounds = 2
	// maxStretch is how many times as long as at the first try the replies of a decode may get.
	maxStretch = 4
)

// sender sends requests to a server at their arrival times, as package loadgen does.
type sender func(context.Context, iter.Seq[workload.Request]) ([]results.Record, error)

// needsInsideControl reports whether requests alone cannot make a server run shape. They cannot
// choose where a prompt is split, nor which prompts share a step.
func needsInsideControl(shape bucketing.Shape) bool {
	return shape.Phase == bucketing.Prefill && (shape.Batch > 1 || shape.Blocks > 0)
}

// remote is a server that is measured from outside.
type remote struct {
	send   sender
	limits bucketing.Limits
	rounds Rounds
	sent   int // each request has its own id, and so a prompt that is in no prefix cache
}

// serverMeter times the steps of an otherwise idle server by its streamed replies. A prefill is the
// time to the first token of one prompt. A decode is the time between tokens while all the
// requests of a batch are past their prompts and none has ended.
func serverMeter(send sender, limits bucketing.Limits, rounds Rounds) Meter {
	r := &remote{send: send, limits: limits, rounds: rounds}
	return func(ctx context.Context, shape bucketing.Shape) (fit.Measurement, error) {
		if needsInsideControl(shape) {
			return fit.Measurement{}, fmt.Errorf("%w from outside the server", errSkipped)
		}
		measure := r.timePrefill
		if shape.Phase == bucketing.Decode {
			measure = r.timeDecode
		}
		millis, err := measure(ctx, shape)
		if err != nil {
			return fit.Measurement{}, err
		}
		return fit.Measurement{StepMillis: regress.Median(millis)}, nil
	}
}

func (r *remote) allRounds() int { return r.rounds.Warmup + r.rounds.Measured }

func (r *remote) timePrefill(ctx context.Context, shape bucketing.Shape) ([]float64, error) {
	prompt := min(shape.Query, r.limits.MaxModelLen-1) // the reply takes a token
	var millis []float64
	for range r.allRounds() {
		records, err := r.sendBatch(ctx, 1, prompt, 1)
		if err != nil {
			return nil, err
		}
		millis = append(millis, results.Millis(records[0].TTFT))
	}
	return millis[r.rounds.Warmup:], nil
}

// timeDecode sends a batch whose sequences end at the length that shape stands for. If they do not
// decode together for long enough, it tries again with longer replies.
func (r *remote) timeDecode(ctx context.Context, shape bucketing.Shape) ([]float64, error) {
	length := min(shape.Blocks*r.limits.BlockSize/shape.Batch, r.limits.MaxModelLen-1)
	// The first reply has to outlast the others' prompts, which may each take steps of their own.
	promptSteps := shape.Batch * bucketing.CeilDiv(length, r.limits.MaxNumBatchedTokens)
	shortest := promptSteps + stepsPerRound*(r.allRounds()+spareRounds)
	for _, output := range ladder(shortest, 2, min(maxStretch*shortest, length-1)) {
		records, err := r.sendBatch(ctx, shape.Batch, length-output, output)
		if err != nil {
			return nil, err
		}
		if millis := r.sharedSteps(records); millis != nil {
			return millis, nil
		}
	}
	return nil, fmt.Errorf("%w: the server did not decode %d sequences of %d tokens together for long enough",
		errSkipped, shape.Batch, length)
}

// sharedSteps splits the time in which all requests were decoding into rounds, and gives each
// request's mean step in each measured round. It is nil if that time was too short.
func (r *remote) sharedSteps(records []results.Record) []float64 {
	from := time.Duration(0)
	to := time.Duration(math.MaxInt64)
	for _, record := range records {
		from = max(from, record.Start+record.TTFT)
		to = min(to, record.Start+record.Latency)
	}

	var millis []float64
	for _, record := range records {
		arrivals := piecesBetween(record, from, to)
		piecesInRound := (len(arrivals) - 1) / r.allRounds()
		if piecesInRound < stepsPerRound {
			return nil
		}
		tokensInPiece := max(1, float64(record.OutputTokens-1)/float64(len(record.ITLs)))
		for round := r.rounds.Warmup; round < r.allRounds(); round++ {
			took := arrivals[(round+1)*piecesInRound] - arrivals[round*piecesInRound]
			millis = append(millis, results.Millis(took)/(float64(piecesInRound)*tokensInPiece))
		}
	}
	return millis
}

// piecesBetween lists when the pieces of a reply came, after its first and within a span of the run.
func piecesBetween(record results.Record, from, to time.Duration) []time.Duration {
	var arrivals []time.Duration
	at := record.Start + record.TTFT
	for _, gap := range record.ITLs {
		at += gap
		if from <= at && at <= to {
			arrivals = append(arrivals, at)
		}
	}
	return arrivals
}

// sendBatch sends like requests all at once, and fails if any does.
func (r *remote) sendBatch(ctx context.Context, size, input, output int) ([]results.Record, error) {
	requests := make([]workload.Request, size)
	for i := range requests {
		requests[i] = workload.Request{ID: r.sent, Input: max(input, 1), Output: output}
		r.sent++
	}
	records, err := r.send(ctx, slices.Values(requests))
	if err != nil {
		return nil, err
	}
	return records, batchFailure(records)
}

// batchFailure says why the records of a batch cannot be used, if they cannot.
func batchFailure(records []results.Record) error {
	// When a server runs out of memory, only some of its replies may say so.
	for _, record := range records {
		cause := strings.ToLower(record.Error)
		if strings.Contains(cause, "out of memory") || strings.Contains(cause, device.ErrOutOfMemory.Error()) {
			return fmt.Errorf("%w: %s", device.ErrOutOfMemory, record.Error)
		}
	}
	for _, record := range records {
		switch {
		case strings.Contains(record.Error, "HTTP 400") || strings.Contains(record.Error, "HTTP 413"):
			return fmt.Errorf("%w: %s", errSkipped, record.Error) // the shape is past the server's limits
		case record.Error != "":
			return errors.New(record.Error)
		case record.TTFT == 0:
			return errors.New("the server does not stream its replies, so its steps cannot be timed")
		}
	}
	return nil
}
