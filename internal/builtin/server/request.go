package server

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/internal/builtin/engine"
)

// maxRequestBytes holds a prompt of a million token ids.
const maxRequestBytes = 8 << 20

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

func readRequest(w http.ResponseWriter, r *http.Request) (completionRequest, error) {
	// OpenAI's defaults. A null leaves them in place.
	request := completionRequest{MaxTokens: 16, N: 1, Temperature: 1, TopP: 1, Seed: rand.Int64(), RepetitionPenalty: 1}
	if r.ContentLength > maxRequestBytes {
		return request, errTooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequestBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return request, errTooLarge
	} else if err != nil {
		return request, fmt.Errorf("read the request: %w", err)
	}
	err = json.Unmarshal(body, &request)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return request, fmt.Errorf("%s cannot be a JSON %s: want %v", wrong.Field, wrong.Value, wrong.Type.Kind())
	} else if _, syntax := errors.AsType[*json.SyntaxError](err); syntax || ok {
		return request, fmt.Errorf("the body is not a JSON object: %w", err)
	} else if err != nil {
		return request, err
	}
	return request, request.unsupported()
}

func (r *completionRequest) unsupported() error {
	given := func(value json.RawMessage) bool {
		return !slices.Contains([]string{"", "null", `""`, "[]", "{}"}, string(value))
	}
	for _, option := range []struct {
		name  string
		given bool
	}{
		{"stop", given(r.Stop)}, {"logit_bias", given(r.LogitBias)}, {"logprobs", r.Logprobs != nil},
		{"echo", r.Echo}, {"suffix", r.Suffix != ""}, {"best_of", r.BestOf > max(1, r.N)},
		{"presence_penalty", r.PresencePenalty != 0}, {"frequency_penalty", r.FrequencyPenalty != 0},
		{"repetition_penalty", r.RepetitionPenalty != 1}, {"use_beam_search", r.BeamSearch},
	} {
		if option.given {
			return fmt.Errorf("%s is not supported: leave it out", option.name)
		}
	}
	return nil
}

func (r *completionRequest) forEngine() engine.Request {
	return engine.Request{
		Prompts: r.Prompt.tokens, N: r.N, MaxTokens: r.MaxTokens, IgnoreEOS: r.IgnoreEOS, Seed: uint64(r.Seed),
		Sampling: engine.Sampling{Temperature: r.Temperature, TopK: r.TopK, TopP: r.TopP},
	}
}

// prompts is a text or a list of token ids, or a list of either. A text's tokens are its bytes.
type prompts struct {
	tokens  [][]int32
	hasText bool
}

var errPrompt = errors.New("prompt must be a string, a list of token ids, or a list of either")

// UnmarshalJSON relies on its caller having checked the syntax.
func (p *prompts) UnmarshalJSON(value []byte) error {
	if *p = (prompts{}); string(value) == "null" {
		return nil
	}
	inner := bytes.TrimSpace(value[1:])
	if value[0] != '[' || (inner[0] != '[' && inner[0] != '"') {
		return p.add(value)
	}
	list := json.NewDecoder(bytes.NewReader(value))
	if _, err := list.Token(); err != nil {
		return err
	}
	for list.More() {
		if len(p.tokens) == engine.MaxChoices {
			return fmt.Errorf("prompt lists more than %d prompts", engine.MaxChoices)
		}
		var each json.RawMessage
		if err := list.Decode(&each); err != nil {
			return err
		}
		if err := p.add(each); err != nil {
			return err
		}
	}
	return nil
}

// add reads token ids itself: the json package takes null for 0, and is several times slower.
func (p *prompts) add(value []byte) error {
	var tokens []int32
	switch value[0] {
	case '"':
		var text string
		if err := json.Unmarshal(value, &text); err != nil {
			return err
		}
		tokens, p.hasText = make([]int32, len(text)), true
		for i := range tokens {
			tokens[i] = int32(text[i])
		}
	case '[':
		ids := bytes.TrimSpace(value[1 : len(value)-1])
		if len(ids) == 0 {
			break
		}
		tokens = make([]int32, 0, bytes.Count(ids, []byte(","))+1)
		for text := range bytes.SplitSeq(ids, []byte(",")) {
			id, err := strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 32)
			if err != nil {
				return fmt.Errorf("%w: %.20q is not a token id", errPrompt, text)
			}
			tokens = append(tokens, int32(id))
		}
	default:
		return errPrompt
	}
	p.tokens = append(p.tokens, tokens)
	return nil
}
