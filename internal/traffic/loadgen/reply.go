package loadgen

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// event is one part of a streamed reply, or all of another.
type event struct {
	Choices []piece
	Usage   *usage
	Error   *json.RawMessage
}

// piece is what an event adds to one sample. Completions have Text, and chat has Delta.
type piece struct {
	Index        int
	Text         string
	FinishReason string `json:"finish_reason"`
	Delta        struct {
		Role, Content, Reasoning string
		ReasoningContent         string `json:"reasoning_content"`
	}
}

type usage struct {
	PromptTokens     int `json:"prompt_tokens"`
	CompletionTokens int `json:"completion_tokens"`
}

// choice is the progress of one sample.
type choice struct {
	pieces    int           // that had tokens
	lastPiece time.Duration // when the latest of those came
	finish    string        // its finish_reason, once it has ended
}

// hasTokens reports whether p adds tokens to c. A token can have no text, so an empty piece counts,
// unless it only names the role or only ends a reply that has had tokens.
func (c choice) hasTokens(p piece) bool {
	switch {
	case cmp.Or(p.Text, p.Delta.Content, p.Delta.Reasoning, p.Delta.ReasoningContent) != "":
		return true
	case c.finish != "":
		return c.pieces == 0
	}
	return p.Delta.Role == ""
}

// reply builds the record of one request as its events arrive.
type reply struct {
	results.Record
	client   *Client
	due      time.Duration
	choices  []choice
	streamed bool
	usage    *usage
}

func (r *reply) read(response *http.Response) error {
	r.streamed = !strings.HasPrefix(response.Header.Get("Content-Type"), "application/json")
	if r.streamed {
		return r.readStream(response.Body)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
	if err != nil {
		return fmt.Errorf("the reply was cut: %w", rootCause(err))
	}
	return r.addEvent(body)
}

func (r *reply) readStream(body io.Reader) error {
	for data, err := range serverEvents(body) {
		if err != nil {
			return fmt.Errorf("the reply was cut: %w", rootCause(err))
		}
		if string(data) == "[DONE]" {
			break
		}
		if err := r.addEvent(data); err != nil {
			return err
		}
	}
	return nil
}

func (r *reply) addEvent(data []byte) error {
	now := r.client.clock.now() - r.due
	var e event
	if err := json.Unmarshal(data, &e); err != nil {
		return errors.New("the reply is not a completion in JSON")
	}
	if e.Error != nil {
		return fmt.Errorf("the reply ended in an error: %s", r.client.errorMessage(data))
	}
	if e.Usage != nil {
		r.usage = e.Usage
	}
	for _, p := range e.Choices {
		if err := r.addPiece(p, now); err != nil {
			return err
		}
	}
	return nil
}

func (r *reply) addPiece(p piece, now time.Duration) error {
	if p.Index < 0 || p.Index >= len(r.choices) {
		return errors.New("the reply has a choice that was not asked for")
	}
	c := &r.choices[p.Index]
	c.finish = cmp.Or(p.FinishReason, c.finish)
	if c.finish == "abort" || c.finish == "error" {
		return fmt.Errorf("the server gave up, with finish_reason %q", c.finish)
	}
	r.Latency = now
	if !c.hasTokens(p) {
		return nil
	}

	switch {
	case c.pieces > 0:
		r.ITLs = append(r.ITLs, now-c.lastPiece)
	case r.TTFT == 0 && r.streamed:
		r.TTFT = max(now, 1) // zero would mean that it is unknown
	}
	c.pieces++
	c.lastPiece = now
	return nil
}

// finish counts the tokens of a reply that has ended, and says what it lacks.
func (r *reply) finish(asked workload.Request) error {
	for _, c := range r.choices {
		if c.finish == "" {
			return errors.New("the reply was cut: it ended with no finish_reason")
		}
	}
	r.OutputTokens = r.outputTokens(asked)
	if r.usage != nil {
		r.InputTokens = r.usage.PromptTokens
		r.Resized = asked.Text == "" && r.InputTokens != asked.Input
	}
	if r.OutputTokens < asked.Output*asked.Sequences() && !r.client.config.StopAtEOS {
		return errors.New("the reply is short: fewer tokens than max_tokens, despite ignore_eos")
	}
	return nil
}

// outputTokens is the server's own count or, from a server that gives none, the number of pieces.
func (r *reply) outputTokens(asked workload.Request) int {
	pieces := 0
	allFull := true
	for _, c := range r.choices {
		pieces += c.pieces
		allFull = allFull && c.finish == "length"
	}
	if r.usage == nil {
		return pieces
	}
	counted := r.usage.CompletionTokens
	if len(r.choices) == 1 {
		return counted
	}
	// llama.cpp counts only one of several samples.
	if allFull && counted == asked.Output {
		counted *= len(r.choices)
	}
	return max(counted, pieces)
}
