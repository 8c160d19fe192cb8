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
	"github.com/bucketwarm/bucketwarm/internal/fit"
	"github.com/bucketwarm/bucketwarm/internal/results"
	"github.com/bucketwarm/bucketwarm/internal/workload"
)

// Sender sends requests to a server at their arrival times, as package loadgen does.
type Sender func(context.Context, iter.Seq[workload.Request]) ([]results.Record, error)

// Outside reports whether requests alone can make a server run shape. They cannot choose where a
// prompt is split, nor which prompts share a step.
func Outside(shape bucketing.Shape) bool {
	return shape.Phase == bucketing.Decode || shape.Batch == 1 && shape.Blocks == 0
}

const (
	// minGaps is the fewest decode steps that a request must share with all the others.
	minGaps = 8
	// maxStretch is how many times as long as the first try the replies of a decode may get.
	maxStretch = 4
)

type server struct {
	send   Sender
	limits bucketing.Limits
	sent   int // each request has its own id, and so a prompt that is in no prefix cache
}

// Server times the steps of an otherwise idle server by its streamed replies. A prefill is the
// time to the first token of one prompt. A decode is the time between tokens while all the
// requests of a batch are past their prompts and none has ended.
func Server(send Sender, limits bucketing.Limits, rounds Rounds) Probe {
	s := &server{send: send, limits: limits}
	return func(ctx context.Context, shape bucketing.Shape) (fit.Measurement, error) {
		if !Outside(shape) {
			return fit.Measurement{}, fmt.Errorf("%w from outside the server", errSkipped)
		}
		step := s.prefill
		if shape.Phase == bucketing.Decode {
			step = s.decode
		}
		millis := make([]float64, rounds.Warmup+rounds.Measured)
		for round := range millis {
			var err error
			if millis[round], err = step(ctx, shape); err != nil {
				return fit.Measurement{}, err
			}
		}
		return fit.Measurement{StepMillis: median(millis[rounds.Warmup:])}, nil
	}
}

func (s *server) prefill(ctx context.Context, shape bucketing.Shape) (float64, error) {
	records, err := s.batch(ctx, 1, min(shape.Query, s.limits.MaxModelLen-1), 1)
	if err != nil {
		return 0, err
	}
	if records[0].TTFT == 0 {
		return 0, errors.New("the server does not stream its replies, so its steps cannot be timed")
	}
	return results.Millis(records[0].TTFT), nil
}

func (s *server) decode(ctx context.Context, shape bucketing.Shape) (float64, error) {
	length := min(shape.Blocks*s.limits.BlockSize/shape.Batch, s.limits.MaxModelLen-1)
	// The first reply has to outlast the others' prompts, which may each take steps of their own.
	enough := 2*minGaps + shape.Batch*bucketing.CeilDiv(length, s.limits.MaxNumBatchedTokens)
	for _, output := range ladder(enough, 2, min(maxStretch*enough, length-1)) {
		records, err := s.batch(ctx, shape.Batch, length-output, output)
		if err != nil {
			return 0, err
		}
		if millis := sharedSteps(records); millis != nil {
			return median(millis), nil
		}
	}
	return 0, fmt.Errorf("%w: the server never decoded %d sequences of %d tokens together", errSkipped, shape.Batch, length)
}

// sharedSteps has each request's mean step while all were decoding, or is nil if that was too short.
// A mean is right even when the network delivers tokens in bursts.
func sharedSteps(records []results.Record) (millis []float64) {
	from, to := time.Duration(0), time.Duration(math.MaxInt64)
	for _, r := range records {
		from, to = max(from, r.Start+r.TTFT), min(to, r.Start+r.Latency)
	}
	for _, r := range records {
		var shared time.Duration
		gaps, at := 0, r.Start+r.TTFT
		for _, gap := range r.ITLs {
			if at >= from && at+gap <= to {
				gaps, shared = gaps+1, shared+gap
			}
			at += gap
		}
		if gaps < minGaps {
			return nil
		}
		tokensPerGap := max(float64(r.OutputTokens-1)/float64(len(r.ITLs)), 1) // a piece can hold several
		millis = append(millis, results.Millis(shared)/float64(gaps)/tokensPerGap)
	}
	return millis
}

// batch sends like requests all at once, and fails if any does.
func (s *server) batch(ctx context.Context, size, input, output int) ([]results.Record, error) {
	requests := make([]workload.Request, size)
	for i := range requests {
		requests[i] = workload.Request{ID: s.sent, Input: max(input, 1), Output: output}
		s.sent++
	}
	records, err := s.send(ctx, slices.Values(requests))
	if err != nil {
		return nil, err
	}
	// When a server runs out of memory, only some of its replies may say so.
	for _, r := range records {
		if strings.Contains(strings.ToLower(r.Error), "out of memory") || strings.Contains(r.Error, device.ErrOutOfMemory.Error()) {
			return nil, fmt.Errorf("%w: %s", device.ErrOutOfMemory, r.Error)
		}
	}
	for _, r := range records {
		if strings.Contains(r.Error, "HTTP 400") || strings.Contains(r.Error, "HTTP 413") {
			return nil, fmt.Errorf("%w: %s", errSkipped, r.Error)
		} else if r.Error != "" {
			return nil, errors.New(r.Error)
		}
	}
	return records, nil
}
