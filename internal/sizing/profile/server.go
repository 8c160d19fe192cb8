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
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Sender sends requests to a server at their arrival times, as package loadgen does.
type Sender func(context.Context, iter.Seq[workload.Request]) ([]results.Record, error)

// Outside reports whether requests alone can make a server run shape. They cannot choose where a
// prompt is split, nor which prompts share a step.
func Outside(shape bucketing.Shape) bool {
	return shape.Phase == bucketing.Decode || shape.Batch == 1 && shape.Blocks == 0
}

// ServerLimits fills in what is not known of a server with values that keep a sweep short.
// listedLen is the longest sequence that the server says it takes, or 0.
func ServerLimits(known bucketing.Limits, listedLen int) bucketing.Limits {
	limits := known.Or(bucketing.Limits{MaxNumSeqs: 32, MaxModelLen: 4096}).Or(builtin.DefaultLimits())
	if listedLen > 0 {
		limits.MaxModelLen = min(limits.MaxModelLen, listedLen)
	}
	return limits
}

const (
	// stepsPerRound is the fewest decode steps in a round. One batch serves for all the rounds,
	// since its prompts cost far more than its steps.
	stepsPerRound = 5
	// maxStretch is how many times as long as the first try the replies of a decode may get.
	maxStretch = 4
)

type server struct {
	send   Sender
	limits bucketing.Limits
	rounds Rounds
	sent   int // each request has its own id, and so a prompt that is in no prefix cache
}

// Server times the steps of an otherwise idle server by its streamed replies. A prefill is the
// time to the first token of one prompt. A decode is the time between tokens while all the
// requests of a batch are past their prompts and none has ended.
func Server(send Sender, limits bucketing.Limits, rounds Rounds) Probe {
	s := &server{send: send, limits: limits, rounds: rounds}
	return func(ctx context.Context, shape bucketing.Shape) (fit.Measurement, error) {
		if !Outside(shape) {
			return fit.Measurement{}, fmt.Errorf("%w from outside the server", errSkipped)
		}
		measure := s.prefill
		if shape.Phase == bucketing.Decode {
			measure = s.decode
		}
		millis, err := measure(ctx, shape)
		if err != nil {
			return fit.Measurement{}, err
		}
		return fit.Measurement{StepMillis: fit.Median(millis)}, nil
	}
}

func (s *server) prefill(ctx context.Context, shape bucketing.Shape) (millis []float64, err error) {
	for range s.rounds.Warmup + s.rounds.Measured {
		records, err := s.batch(ctx, 1, min(shape.Query, s.limits.MaxModelLen-1), 1)
		if err != nil {
			return nil, err
		}
		millis = append(millis, results.Millis(records[0].TTFT))
	}
	return millis[s.rounds.Warmup:], nil
}

func (s *server) decode(ctx context.Context, shape bucketing.Shape) ([]float64, error) {
	length := min(shape.Blocks*s.limits.BlockSize/shape.Batch, s.limits.MaxModelLen-1)
	// The first reply has to outlast the others' prompts, which may each take steps of their own.
	enough := stepsPerRound*(s.rounds.Warmup+s.rounds.Measured+2) + shape.Batch*bucketing.CeilDiv(length, s.limits.MaxNumBatchedTokens)
	for _, output := range ladder(enough, 2, min(maxStretch*enough, length-1)) {
		records, err := s.batch(ctx, shape.Batch, length-output, output)
		if err != nil {
			return nil, err
		}
		if millis := s.sharedSteps(records); millis != nil {
			return millis, nil
		}
	}
	return nil, fmt.Errorf("%w: the server did not decode %d sequences of %d tokens together for long enough", errSkipped, shape.Batch, length)
}

// sharedSteps splits the time in which all requests were decoding into rounds, and gives each
// request's mean step in each measured round. It is nil if that time was too short.
func (s *server) sharedSteps(records []results.Record) (millis []float64) {
	from, to := time.Duration(0), time.Duration(math.MaxInt64)
	for _, r := range records {
		from, to = max(from, r.Start+r.TTFT), min(to, r.Start+r.Latency)
	}
	rounds := s.rounds.Warmup + s.rounds.Measured
	for _, r := range records {
		var shared []time.Duration // when its pieces came
		at := r.Start + r.TTFT
		for _, gap := range r.ITLs {
			if at += gap; from <= at && at <= to {
				shared = append(shared, at)
			}
		}
		pieces := (len(shared) - 1) / rounds
		if pieces < stepsPerRound {
			return nil
		}
		steps := float64(pieces) * max(float64(r.OutputTokens-1)/float64(len(r.ITLs)), 1) // a piece can hold several tokens
		for round := s.rounds.Warmup; round < rounds; round++ {
			millis = append(millis, results.Millis(shared[(round+1)*pieces]-shared[round*pieces])/steps)
		}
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
		} else if r.TTFT == 0 {
			return nil, errors.New("the server does not stream its replies, so its steps cannot be timed")
		}
	}
	return records, nil
}
