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

func (c *Client) encode(r workload.Request) call {
	streamed := !r.Beam // no beam is known to be the best before the end
	body := requestBody{
		Model: c.Model, Prompt: r.Text, MaxTokens: r.Output, N: r.Samples, BeamSearch: r.Beam,
		IgnoreEOS: !c.config.StopAtEOS, Stream: streamed, StreamOptions: streamOptions{streamed},
	}
	if r.Samples > 1 && !r.Beam {
		body.Temperature = 1 // vLLM refuses several greedy samples
	}
	if r.Text == "" && c.wording.perWord > 0 {
		body.Prompt = c.wording.spell(r.Tokens(c.config.Seed))
	}
	asText := body.Prompt != ""
	if c.config.Chat {
		body.Prompt, body.Messages = "", []message{{"user", body.Prompt}}
	}
	encoded, _ := json.Marshal(body) // strings and numbers cannot fail
	if asText {
		return call{r, encoded}
	}

	// The ids are most of the work, and reflection would triple it.
	encoded = append(append(make([]byte, 0, len(encoded)+4*r.Input+16), encoded[:len(encoded)-1]...), `,"prompt":[`...)
	for _, token := range r.Tokens(c.config.Seed) {
		encoded = append(strconv.AppendInt(encoded, int64(token), 10), ',')
	}
	return call{r, append(encoded[:len(encoded)-1], "]}"...)}
}

// wording is how a server counts the tokens of a text of one-letter words. A word is one token
// unless the tokenizer works on bytes.
type wording struct{ overhead, perWord int }

// spell returns a text that the server counts as len(tokens), if its template leaves room. The
// first word has no space before it, which a template might trim.
func (w wording) spell(tokens []int) string {
	room := max(len(tokens)-w.overhead, w.perWord)
	var text strings.Builder
	for i := 0; i+w.perWord <= room; i += w.perWord {
		text.WriteByte(' ')
		text.WriteByte(byte('a' + tokens[min(i, len(tokens)-1)]%26))
	}
	return text.String()[1:] + strings.Repeat("x", room%w.perWord)
}

func (c *Client) learnWording(ctx context.Context) error {
	const words = 8
	var counts [2]int
	for i := range counts {
		probe := workload.Request{ID: -1, Input: (i + 1) * words, Output: 1}
		probe.Text = wording{perWord: 1}.spell(probe.Tokens(c.config.Seed))
		r := c.send(ctx, c.encode(probe), 0)
		if r.Error != "" {
			return fmt.Errorf("a first request failed: %s", r.Error)
		}
		counts[i] = r.InputTokens
	}
	c.wording.perWord = max(1, (counts[1]-counts[0])/words)
	c.wording.overhead = counts[0] - words*c.wording.perWord
	return nil
}
