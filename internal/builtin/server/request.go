package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/bucketwarm/bucketwarm/internal/builtin/steploop"
)

// completionRequest is the body of POST /v1/completions. Fields that it lacks are ignored, and
// so is the model, of which there is one.
type completionRequest struct {
	Prompt        prompts `json:"prompt"`
	MaxTokens     int     `json:"max_tokens"`
	N             int     `json:"n"`
	Temperature   float64 `json:"temperature"`
	TopP          float64 `json:"top_p"`
	TopK          int     `json:"top_k"`
	Seed          int64   `json:"seed"`
	IgnoreEOS     bool    `json:"ignore_eos"`
	Stream        bool    `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`

	// These would change the answer, so they are refused and not ignored.
	Stop              json.RawMessage `json:"stop"`
	LogitBias         json.RawMessage `json:"logit_bias"`
	Logprobs          *int            `json:"logprobs"`
	Echo              bool            `json:"echo"`
	Suffix            string          `json:"suffix"`
	BestOf            int             `json:"best_of"`
	BeamSearch        bool            `json:"use_beam_search"`
	PresencePenalty   float64         `json:"presence_penalty"`
	FrequencyPenalty  float64         `json:"frequency_penalty"`
	RepetitionPenalty float64         `json:"repetition_penalty"`
}

// parse fills r from the body of a request. The error names the field that is wrong.
func (r *completionRequest) parse(body []byte) error {
	// These are OpenAI's defaults. A null leaves them in place.
	*r = completionRequest{MaxTokens: 16, N: 1, Temperature: 1, TopP: 1, Seed: rand.Int64(), RepetitionPenalty: 1}
	err := json.Unmarshal(body, r)
	mismatch, wrongType := errors.AsType[*json.UnmarshalTypeError](err)
	_, wrongSyntax := errors.AsType[*json.SyntaxError](err)
	switch {
	case wrongType && mismatch.Field != "":
		return fmt.Errorf("%s cannot be a JSON %s: want %v", mismatch.Field, mismatch.Value, mismatch.Type.Kind())
	case wrongType || wrongSyntax:
		return fmt.Errorf("the body is not a JSON object: %w", err)
	case err != nil:
		return err
	}
	return r.refuseUnsupported()
}

func (r *completionRequest) refuseUnsupported() error {
	for _, option := range []struct {
		name  string
		given bool
	}{
		{"stop", !isEmpty(r.Stop)},
		{"logit_bias", !isEmpty(r.LogitBias)},
		{"logprobs", r.Logprobs != nil},
		{"echo", r.Echo},
		{"suffix", r.Suffix != ""},
		{"best_of", r.BestOf > max(1, r.N)},
		{"presence_penalty", r.PresencePenalty != 0},
		{"frequency_penalty", r.FrequencyPenalty != 0},
		{"repetition_penalty", r.RepetitionPenalty != 1},
		{"use_beam_search", r.BeamSearch},
	} {
		if option.given {
			return fmt.Errorf("%s is not supported: leave it out", option.name)
		}
	}
	return nil
}

// isEmpty reports whether a value is absent, or is what a client sends for an option that is off.
func isEmpty(value json.RawMessage) bool {
	return slices.Contains([]string{"", "null", `""`, "[]", "{}"}, string(value))
}

func (r *completionRequest) forLoop() steploop.Request {
	return steploop.Request{
		Prompts:   r.Prompt.tokens,
		N:         r.N,
		MaxTokens: r.MaxTokens,
		IgnoreEOS: r.IgnoreEOS,
		Seed:      uint64(r.Seed),
		Sampling:  steploop.Sampling{Temperature: r.Temperature, TopK: r.TopK, TopP: r.TopP},
	}
}
