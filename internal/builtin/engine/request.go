package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// MaxChoices is the most sequences that one request may ask for.
const MaxChoices = 1024

// Request asks for N continuations of each prompt. Choice i continues prompt i/N.
type Request struct {
	Prompts   [][]int32
	N         int
	MaxTokens int
	IgnoreEOS bool
	Sampling  Sampling
	// Seed fixes the tokens that are drawn, whatever else is in the batch.
	Seed uint64
}

func (r Request) validate(limits bucketing.Limits, vocab, maxChoices int) error {
	switch {
	case len(r.Prompts) == 0:
		return errors.New("prompt is missing or empty")
	case r.MaxTokens < 1:
		return fmt.Errorf("max_tokens is %d: want 1 or more", r.MaxTokens)
	case r.N < 1 || r.N > maxChoices/len(r.Prompts):
		return fmt.Errorf("n is %d for %d prompts: want 1 to %d choices in all", r.N, len(r.Prompts), maxChoices)
	}
	for _, prompt := range r.Prompts {
		if err := scheduler.Check(limits, len(prompt), r.MaxTokens); err != nil {
			return err
		}
		if i := slices.IndexFunc(prompt, func(id int32) bool { return id < 0 || int(id) >= vocab }); i >= 0 {
			return fmt.Errorf("prompt token %d is outside the vocabulary, 0 to %d", prompt[i], vocab-1)
		}
	}
	return r.Sampling.validate()
}

// Finish is why a choice ended, in OpenAI's words.
type Finish string

// The reasons.
const (
	Length Finish = "length"
	Stop   Finish = "stop"
)

// Token is one token of a choice. The last has a Finish.
type Token struct {
	Choice int
	ID     int32
	Finish Finish
}

// sequence is one choice. Its ID is its index in the request.
type sequence struct {
	scheduler.Sequence
	stream *Stream
	tokens []int32 // the prompt and what follows it
	random *rand.Rand
}

// Stream gives one reader the tokens of a request. They wait here, so a slow reader delays no step.
type Stream struct {
	engine    *Engine
	request   Request
	sequences []*sequence
	wake      chan struct{}

	mu           sync.Mutex
	unread, read []Token
	unfinished   int
	err          error
}

func newStream(e *Engine, request Request) *Stream {
	s := &Stream{engine: e, request: request, wake: make(chan struct{}, 1), unfinished: request.N * len(request.Prompts)}
	for i := range s.unfinished {
		prompt := request.Prompts[i/request.N]
		s.sequences = append(s.sequences, &sequence{
			Sequence: scheduler.Sequence{ID: i, Prompt: len(prompt), Output: request.MaxTokens},
			stream:   s,
			tokens:   slices.Clip(prompt), // so that the first new token copies it
			random:   rand.New(rand.NewPCG(request.Seed, uint64(i))),
		})
	}
	return s
}

// Next waits for tokens, and returns all that there are; they are valid until the next call. When
// every choice has finished, the error is [io.EOF].
func (s *Stream) Next(ctx context.Context) ([]Token, error) {
	for {
		if tokens, err := s.take(); len(tokens) > 0 || err != nil {
			return tokens, err
		}
		select {
		case <-s.wake:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *Stream) take() ([]Token, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case len(s.unread) > 0:
		s.read, s.unread = s.unread, s.read[:0]
		return s.read, nil
	case s.unfinished == 0:
		return nil, io.EOF
	}
	return nil, s.err
}

// Close ends the choices that have not finished, and frees their blocks.
func (s *Stream) Close() {
	s.mu.Lock()
	unfinished := s.unfinished
	s.mu.Unlock()
	if unfinished > 0 {
		s.engine.abandon(s.sequences)
	}
}

func (s *Stream) send(token Token) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unread = append(s.unread, token)
	if token.Finish != "" {
		s.unfinished--
	}
	signal(s.wake)
}

func (s *Stream) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
	signal(s.wake)
}
