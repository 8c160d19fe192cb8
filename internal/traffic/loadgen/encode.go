package loadgen

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// call is a request that is ready to send.
type call struct {
	workload.Request
	body []byte
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

type streamOptions struct {
	IncludeUsage bool `json:"include_usage"`
}

type requestBody struct {
	Model         string        `json:"model"`
	Prompt        string        `json:"prompt,omitzero"`
	Messages      []message     `json:"messages,omitzero"`
	MaxTokens     int           `json:"max_tokens"`
	N             int           `json:"n,omitzero"`
	Temperature   int           `json:"temperature"`
	BeamSearch    bool          `json:"use_beam_search,omitzero"`
	IgnoreEOS     bool          `json:"ignore_eos,omitzero"`
	Stream        bool          `json:"stream"`
	StreamOptions streamOptions `json:"stream_options,omitzero"`
}

func (c *Client) encode(request workload.Request) call {
	streamed := !request.Beam // no beam is known to be the best before the end
	body := requestBody{
		Model:         c.Model,
		MaxTokens:     request.Output,
		N:             request.Samples,
		BeamSearch:    request.Beam,
		IgnoreEOS:     !c.config.StopAtEOS,
		Stream:        streamed,
		StreamOptions: streamOptions{IncludeUsage: streamed},
	}
	if request.Samples > 1 && !request.Beam {
		body.Temperature = 1 // vLLM refuses several greedy samples
	}

	text := request.Text
	if text == "" && c.wording.tokensPerWord > 0 {
		text = c.wording.spell(request.Tokens(c.config.Seed))
	}
	if c.config.Chat {
		body.Messages = []message{{Role: "user", Content: text}}
	} else {
		body.Prompt = text
	}
	encoded, _ := json.Marshal(body) // strings and numbers cannot fail
	if text == "" {
		encoded = withTokenPrompt(encoded, request.Tokens(c.config.Seed))
	}
	return call{Request: request, body: encoded}
}

// withTokenPrompt adds a prompt of token ids to an encoded body. The ids are most of the work of
// sending, and package json would take three times as long over them.
func withTokenPrompt(object []byte, tokens []int) []byte {
	const (
		start         = `,"prompt":[`
		end           = `]}`
		bytesPerToken = len("100,")
	)
	body := make([]byte, 0, len(object)+len(start)+bytesPerToken*len(tokens)+len(end))
	body = append(body, object[:len(object)-1]...) // without its closing brace
	body = append(body, start...)
	for i, token := range tokens {
		if i > 0 {
			body = append(body, ',')
		}
		body = strconv.AppendInt(body, int64(token), 10)
	}
	return append(body, end...)
}

// wording is how a server counts the tokens of a text of one-letter words. It is zero for a server
// that is sent token ids.
type wording struct {
	tokensPerWord  int // 1, unless the tokenizer works on bytes
	templateTokens int // that it adds to any text
}

// spell returns a text that the server counts as len(tokens), if its template leaves room. Its
// letters follow from the tokens, so prompts that share a prefix of tokens share one of text.
func (w wording) spell(tokens []int) string {
	room := max(len(tokens)-w.templateTokens, w.tokensPerWord)
	var text strings.Builder
	for i := 0; i+w.tokensPerWord <= room; i += w.tokensPerWord {
		if i > 0 { // a template might trim a space before the first word
			text.WriteByte(' ')
		}
		token := tokens[min(i, len(tokens)-1)]
		text.WriteByte(byte('a' + token%26))
	}
	// Only a tokenizer of bytes leaves a remainder, and there each further letter is a token.
	text.WriteString(strings.Repeat("x", room%w.tokensPerWord))
	return text.String()
}

// learnWording sends two texts of different lengths, and solves for the wording from their counts.
func (c *Client) learnWording(ctx context.Context) error {
	const words = 8
	short, err := c.countTokens(ctx, words)
	if err != nil {
		return err
	}
	long, err := c.countTokens(ctx, 2*words)
	if err != nil {
		return err
	}
	c.wording.tokensPerWord = max(1, (long-short)/words)
	c.wording.templateTokens = short - words*c.wording.tokensPerWord
	return nil
}

// countTokens asks the server how many tokens a prompt of that many words has.
func (c *Client) countTokens(ctx context.Context, words int) (int, error) {
	request := workload.Request{ID: -1, Input: words, Output: 1}
	request.Text = wording{tokensPerWord: 1}.spell(request.Tokens(c.config.Seed))
	record := c.send(ctx, c.encode(request), 0)
	if record.Error != "" {
		return 0, fmt.Errorf("a first request failed: %s", record.Error)
	}
	return record.InputTokens, nil
}
