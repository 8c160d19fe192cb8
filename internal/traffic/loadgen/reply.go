package loadgen

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// event is one piece of a streamed reply, or all of another.
type event struct {
	Choices []struct {
		Index        int
		Text         string
		FinishReason string `json:"finish_reason"`
		Delta        struct {
			Role, Content, Reasoning string
			ReasoningContent         string `json:"reasoning_content"`
		}
	}
	Usage *usage
	Error *json.RawMessage
}

type usage struct {
	PromptTokens     int `json:"prompt_tokens"`
	CompletionTokens int `json:"completion_tokens"`
}

// choice is the progress of one sample.
type choice struct {
	pieces int
	last   time.Duration
	finish string // its finish_reason, once it has ended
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
	if r.streamed = !strings.HasPrefix(response.Header.Get("Content-Type"), "application/json"); r.streamed {
		return r.readStream(response.Body)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
	if err != nil {
		return fmt.Errorf("the reply was cut: %w", rootCause(err))
	}
	return r.add(body)
}

func (r *reply) readStream(body io.Reader) error {
	for data, err := range serverEvents(body) {
		if err != nil {
			return fmt.Errorf("the reply was cut: %w", rootCause(err))
		}
		if string(data) == "[DONE]" {
			break
		}
		if err := r.add(data); err != nil {
			return err
		}
	}
	return nil
}

// serverEvents yields the data of each server-sent event, valid until the next.
func serverEvents(body io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		lines := bufio.NewScanner(body)
		lines.Buffer(make([]byte, 1024), maxReplyBytes)
		var data []byte
		for more := true; more; {
			more = lines.Scan()
			if value, ok := bytes.CutPrefix(lines.Bytes(), []byte("data:")); ok {
				data = append(append(data, value...), '\n')
			}
			switch {
			case !more && lines.Err() != nil:
				yield(nil, lines.Err())
				return
			case len(data) > maxReplyBytes:
				yield(nil, bufio.ErrTooLong)
				return
			case len(lines.Bytes()) == 0:
				if whole := bytes.TrimSpace(data); len(whole) > 0 && !yield(whole, nil) {
					return
				}
				data = data[:0]
			}
		}
	}
}

func (r *reply) add(data []byte) error {
	now := r.client.clock.now() - r.due
	var e event
	if json.Unmarshal(data, &e) != nil {
		return errors.New("the reply is not a completion in JSON")
	}
	if e.Error != nil {
		return fmt.Errorf("the reply ended in an error: %s", r.client.complaint(data))
	}
	if e.Usage != nil {
		r.usage = e.Usage
	}
	for _, piece := range e.Choices {
		if piece.Index < 0 || piece.Index >= len(r.choices) {
			return errors.New("the reply has a choice that was not asked for")
		}
		c, delta := &r.choices[piece.Index], piece.Delta
		if c.finish = cmp.Or(piece.FinishReason, c.finish); c.finish == "abort" || c.finish == "error" {
			return fmt.Errorf("the server gave up, with finish_reason %q", c.finish)
		}
		// A token can have no text. But a piece that only names the role, or only ends the
		// reply, is none.
		empty := piece.Text == "" && delta.Content == "" && delta.Reasoning == "" && delta.ReasoningContent == ""
		if empty && (c.finish != "" && c.pieces > 0 || c.finish == "" && delta.Role != "") {
			r.Latency = now
			continue
		}
		if c.pieces++; c.pieces > 1 {
			r.ITLs = append(r.ITLs, now-c.last)
		} else if r.TTFT == 0 && r.streamed {
			r.TTFT = max(now, 1)
		}
		c.last, r.Latency = now, now
	}
	return nil
}

// check takes the server's token counts, or without them counts pieces, and says what is missing.
func (r *reply) check(asked workload.Request) error {
	pieces, allFull := 0, true
	for _, c := range r.choices {
		if c.finish == "" {
			return errors.New("the reply was cut: it ended with no finish_reason")
		}
		pieces, allFull = pieces+c.pieces, allFull && c.finish == "length"
	}
	wanted := asked.Output * asked.Sequences()
	if r.OutputTokens = pieces; r.usage != nil {
		r.InputTokens, r.OutputTokens = r.usage.PromptTokens, r.usage.CompletionTokens
		if len(r.choices) > 1 { // llama.cpp counts only one of several samples
			if allFull && r.OutputTokens == asked.Output {
				r.OutputTokens = wanted
			}
			r.OutputTokens = max(r.OutputTokens, pieces)
		}
		r.Resized = asked.Text == "" && r.InputTokens != asked.Input
	}
	if r.OutputTokens < wanted && !r.client.config.StopAtEOS {
		return errors.New("the reply is short: fewer tokens than max_tokens, despite ignore_eos")
	}
	return nil
}
