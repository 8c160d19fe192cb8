package server

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/builtin/engine"
)

// completion is an answer, or one event of a streamed answer.
type completion struct {
	ID      string   `json:"id"`
	Object  string   `json:"object"`
	Created int64    `json:"created"`
	Model   string   `json:"model"`
	Choices []choice `json:"choices"`
	Usage   *usage   `json:"usage,omitempty"`
}

type choice struct {
	Index        int            `json:"index"`
	Text         string         `json:"text"`
	TokenIDs     []int32        `json:"token_ids"`
	FinishReason *engine.Finish `json:"finish_reason"`
}

type usage struct {
	PromptTokens     int `json:"prompt_tokens"`
	CompletionTokens int `json:"completion_tokens"`
	TotalTokens      int `json:"total_tokens"`
}

func (s *Server) complete(w http.ResponseWriter, r *http.Request) {
	if err := s.enter(); err != nil {
		writeError(w, err, http.StatusServiceUnavailable)
		return
	}
	defer s.requests.Done()
	request, stream, err := s.submit(w, r)
	if err != nil {
		writeError(w, err, http.StatusBadRequest)
		return
	}
	defer stream.Close()

	answer := completion{ID: "cmpl-" + rand.Text(), Object: "text_completion", Created: time.Now().Unix(), Model: s.runtimeConfig.Model}
	if request.Stream {
		err = s.streamAnswer(r.Context(), w, &request, stream, answer)
	} else {
		err = s.wholeAnswer(r.Context(), w, &request, stream, answer)
	}
	if err != nil && r.Context().Err() == nil {
		s.config.Log.Error().Err(err).Str("request", answer.ID).Msg("request failed")
	}
}

func (s *Server) submit(w http.ResponseWriter, r *http.Request) (completionRequest, *engine.Stream, error) {
	request, err := readRequest(w, r)
	if err != nil {
		return request, nil, err
	}
	if request.Prompt.hasText && !s.speaksBytes() {
		return request, nil, errors.New("this server has no tokenizer for its model: send the prompt as a list of token ids")
	}
	stream, err := s.engine.Submit(request.forEngine())
	return request, stream, err
}

func (s *Server) wholeAnswer(ctx context.Context, w http.ResponseWriter, request *completionRequest, stream *engine.Stream, answer completion) error {
	answer.Choices = make([]choice, request.N*len(request.Prompt.tokens))
	generated := 0
	for {
		tokens, err := stream.Next(ctx)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			writeError(w, err, http.StatusInternalServerError)
			return err
		}
		generated += len(tokens)
		for _, token := range tokens {
			answer.Choices[token.Choice].add(token)
		}
	}
	for i := range answer.Choices {
		answer.Choices[i].Text = s.text(answer.Choices[i].TokenIDs)
	}
	answer.Usage = request.usage(generated)
	writeJSON(w, http.StatusOK, answer)
	return nil
}

// streamAnswer sends an event for each token, and one write for all that are ready together.
func (s *Server) streamAnswer(ctx context.Context, w http.ResponseWriter, request *completionRequest, stream *engine.Stream, answer completion) error {
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-cache")
	connection := http.NewResponseController(w)
	answer.Choices = make([]choice, 1)
	for generated := 0; ; {
		tokens, err := stream.Next(ctx)
		switch {
		case errors.Is(err, io.EOF):
			if request.StreamOptions.IncludeUsage {
				answer.Choices, answer.Usage = []choice{}, request.usage(generated)
				writeEvent(w, &answer)
			}
			fmt.Fprint(w, "data: [DONE]\n\n")
			return nil
		case err != nil && generated == 0:
			writeError(w, err, http.StatusInternalServerError)
			return err
		case err != nil:
			writeEvent(w, describe(err, http.StatusInternalServerError))
			return err
		}
		generated += len(tokens)
		for _, token := range tokens {
			c := &answer.Choices[0]
			*c = choice{TokenIDs: c.TokenIDs[:0]}
			c.add(token)
			c.Text = s.text(c.TokenIDs)
			writeEvent(w, &answer)
		}
		if connection.Flush() != nil {
			return nil // the client has left
		}
	}
}

func (c *choice) add(token engine.Token) {
	c.Index, c.TokenIDs = token.Choice, append(c.TokenIDs, token.ID)
	if token.Finish != "" {
		c.FinishReason = new(token.Finish)
	}
}

func (r *completionRequest) usage(generated int) *usage {
	prompt := 0
	for _, tokens := range r.Prompt.tokens {
		prompt += len(tokens)
	}
	return &usage{prompt, generated, prompt + generated}
}

func (s *Server) speaksBytes() bool { return s.config.Decoder.Model == "" }

// text shows each of the built-in model's tokens as the character with its number, since random
// bytes are not UTF-8. Another model's tokens are shown as numbers.
func (s *Server) text(ids []int32) string {
	if s.speaksBytes() {
		return string(ids)
	}
	var text strings.Builder
	for _, id := range ids {
		text.WriteString(" " + strconv.Itoa(int(id)))
	}
	return text.String()
}

func writeEvent[T any](w io.Writer, event T) {
	fmt.Fprint(w, "data: ")
	_ = json.NewEncoder(w).Encode(event) // a broken connection shows at the next flush
	fmt.Fprint(w, "\n")
}

func writeJSON[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has left
}
