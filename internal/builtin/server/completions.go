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

	"github.com/bucketwarm/bucketwarm/internal/builtin/steploop"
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
	Index        int              `json:"index"`
	Text         string           `json:"text"`
	TokenIDs     []int32          `json:"token_ids"`
	FinishReason *steploop.Finish `json:"finish_reason"`
}

func (c *choice) add(token steploop.Token) {
	c.Index = token.Choice
	c.TokenIDs = append(c.TokenIDs, token.ID)
	if token.Finish != "" {
		c.FinishReason = new(token.Finish)
	}
}

type usage struct {
	PromptTokens     int `json:"prompt_tokens"`
	CompletionTokens int `json:"completion_tokens"`
	TotalTokens      int `json:"total_tokens"`
}

// complete is the handler of POST /v1/completions.
func (s *Server) complete(w http.ResponseWriter, r *http.Request) {
	if err := s.admit(); err != nil {
		writeError(w, err, http.StatusServiceUnavailable)
		return
	}
	defer s.requests.Done()

	// An answer may take any time to compute, so the clock runs only while it is being written.
	connection := http.NewResponseController(w)
	a := &answer{server: s, w: w, connection: connection}
	a.stopWriteClock()
	defer a.startWriteClock() // for what the HTTP server still has to send
	if err := s.uploads.read(w, r, a.request.parse); err != nil {
		a.refuse(err)
		return
	}
	if a.request.Prompt.hasText && !s.tokensAreBytes() {
		a.refuse(errors.New("this server has no tokenizer for its model: send the prompt as a list of token ids"))
		return
	}
	stream, err := s.loop.Submit(a.request.forLoop())
	if err != nil {
		a.refuse(err)
		return
	}
	defer stream.Close()

	a.completion = completion{
		ID:      "cmpl-" + rand.Text(),
		Object:  "text_completion",
		Created: time.Now().Unix(),
		Model:   s.runtimeConfig.Model,
	}
	if a.request.Stream {
		err = a.sendEvents(r.Context(), stream)
	} else {
		err = a.sendWhole(r.Context(), stream)
	}
	if err != nil && r.Context().Err() == nil {
		s.config.Log.Error().Err(err).Str("request", a.completion.ID).Msg("request failed")
	}
}

// answer is the reply to one request, while it is being made.
type answer struct {
	server     *Server
	w          http.ResponseWriter
	connection *http.ResponseController
	request    completionRequest
	completion completion
	generated  int // tokens so far
}

// startWriteClock limits the time of the writes that follow, so that a client which has stopped
// reading does not keep its answer in memory for ever. A broken connection shows in the write itself.
func (a *answer) startWriteClock() {
	_ = a.connection.SetWriteDeadline(time.Now().Add(a.server.uploads.patience.transfer))
}

func (a *answer) stopWriteClock() { _ = a.connection.SetWriteDeadline(time.Time{}) }

// refuse answers a request that was not queued.
func (a *answer) refuse(err error) {
	a.startWriteClock()
	writeError(a.w, err, http.StatusBadRequest)
}

// sendWhole waits for the last token, and sends one JSON document.
func (a *answer) sendWhole(ctx context.Context, stream *steploop.Stream) error {
	choices := make([]choice, a.request.N*len(a.request.Prompt.tokens))
	tokens, err := stream.Next(ctx)
	for err == nil {
		a.generated += len(tokens)
		for _, token := range tokens {
			choices[token.Choice].add(token)
		}
		tokens, err = stream.Next(ctx)
	}

	a.startWriteClock()
	if !errors.Is(err, io.EOF) {
		writeError(a.w, err, http.StatusInternalServerError)
		return err
	}
	for i := range choices {
		choices[i].Text = a.server.text(choices[i].TokenIDs)
	}
	a.completion.Choices = choices
	a.completion.Usage = a.usage()
	writeJSON(a.w, http.StatusOK, a.completion)
	return nil
}

// sendEvents sends an event for each token, with one write for all that are ready together.
func (a *answer) sendEvents(ctx context.Context, stream *steploop.Stream) error {
	a.w.Header().Set("Content-Type", "text/event-stream")
	a.w.Header().Set("Cache-Control", "no-cache")
	a.completion.Choices = make([]choice, 1)
	for {
		tokens, err := stream.Next(ctx)
		a.startWriteClock()
		if err != nil {
			return a.endEvents(err)
		}
		a.generated += len(tokens)
		for _, token := range tokens {
			c := &a.completion.Choices[0]
			*c = choice{TokenIDs: c.TokenIDs[:0]}
			c.add(token)
			c.Text = a.server.text(c.TokenIDs)
			writeEvent(a.w, &a.completion)
		}
		if a.connection.Flush() != nil {
			return nil // the client has left, or has stopped reading
		}
		a.stopWriteClock()
	}
}

// endEvents ends a streamed answer whose stream gave err, and returns err unless it is the normal end.
func (a *answer) endEvents(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		if a.request.StreamOptions.IncludeUsage {
			a.completion.Choices = []choice{}
			a.completion.Usage = a.usage()
			writeEvent(a.w, &a.completion)
		}
		fmt.Fprint(a.w, "data: [DONE]\n\n")
		return nil
	case a.generated == 0: // nothing has been sent, so the status can still say it
		writeError(a.w, err, http.StatusInternalServerError)
	default:
		writeEvent(a.w, newErrorBody(err, http.StatusInternalServerError))
	}
	return err
}

func (a *answer) usage() *usage {
	prompt := 0
	for _, tokens := range a.request.Prompt.tokens {
		prompt += len(tokens)
	}
	return &usage{PromptTokens: prompt, CompletionTokens: a.generated, TotalTokens: prompt + a.generated}
}

// tokensAreBytes is true of the built-in model, which therefore needs no tokenizer.
func (s *Server) tokensAreBytes() bool { return s.config.Decoder.Model == "" }

// text shows each of the built-in model's tokens as the character with its number, since random
// bytes are not UTF-8. Another model's tokens are shown as numbers.
func (s *Server) text(ids []int32) string {
	if s.tokensAreBytes() {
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
	_ = json.NewEncoder(w).Encode(body) // it fails only if the client has left
}
