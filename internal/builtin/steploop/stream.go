package steploop

import (
	"context"
	"io"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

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
	loop      *Loop
	request   Request
	sequences []*sequence
	wake      wakeup

	mu sync.Mutex
	// The two buffers change places at each read, so that a long answer allocates little.
	unread, read []Token
	unfinished   int // choices
	err          error
}

func newStream(loop *Loop, request Request) *Stream {
	choices := request.N * len(request.Prompts)
	s := &Stream{loop: loop, request: request, wake: newWakeup(), unfinished: choices}
	for i := range choices {
		prompt := request.Prompts[i/request.N]
		s.sequences = append(s.sequences, &sequence{
			Sequence: scheduler.Sequence{ID: i, Prompt: len(prompt), Output: request.MaxTokens},
			stream:   s,
			tokens:   slices.Clip(prompt), // choices share a prompt, so the first new token must copy it
			random:   rand.New(rand.NewPCG(request.Seed, uint64(i))),
		})
	}
	return s
}

// Next waits for tokens, and returns all that there are; they are valid until the next call. When
// every choice has finished, the error is [io.EOF].
func (s *Stream) Next(ctx context.Context) ([]Token, error) {
	for {
		tokens, err := s.take()
		if len(tokens) > 0 || err != nil {
			return tokens, err
		}
		select {
		case <-s.wake:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// take is Next without the waiting.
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
		s.loop.abandon(s.sequences)
	}
}

func (s *Stream) send(token Token) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unread = append(s.unread, token)
	if token.Finish != "" {
		s.unfinished--
	}
	s.wake.signal()
}

func (s *Stream) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
	s.wake.signal()
}
