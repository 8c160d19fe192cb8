package server

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

	"github.com/bucketwarm/bucketwarm/internal/builtin/steploop"
)

// prompts is the prompt field of a request: a text or a list of token ids, or a list of either. A
// text's tokens are its bytes.
type prompts struct {
	tokens  [][]int32
	hasText bool
}

var errPrompt = errors.New("prompt must be a string, a list of token ids, or a list of either")

// UnmarshalJSON relies on its caller having checked the syntax.
func (p *prompts) UnmarshalJSON(value []byte) error {
	*p = prompts{}
	if string(value) == "null" {
		return nil
	}
	if !isListOfPrompts(value) {
		return p.add(value)
	}

	list := json.NewDecoder(bytes.NewReader(value))
	if _, err := list.Token(); err != nil { // the opening bracket
		return err
	}
	for list.More() {
		if len(p.tokens) == steploop.MaxChoices {
			return fmt.Errorf("prompt lists more than %d prompts", steploop.MaxChoices)
		}
		var prompt json.RawMessage
		if err := list.Decode(&prompt); err != nil {
			return err
		}
		if err := p.add(prompt); err != nil {
			return err
		}
	}
	return nil
}

// isListOfPrompts tells a list of prompts from one prompt's list of ids, by its first element.
func isListOfPrompts(value []byte) bool {
	if value[0] != '[' {
		return false
	}
	first := bytes.TrimSpace(value[1:])[0]
	return first == '[' || first == '"'
}

// add appends one prompt.
func (p *prompts) add(value []byte) (err error) {
	var tokens []int32
	switch value[0] {
	case '"':
		p.hasText = true
		tokens, err = parseText(value)
	case '[':
		tokens, err = parseTokenIDs(value)
	default:
		err = errPrompt
	}
	if err != nil {
		return err
	}
	p.tokens = append(p.tokens, tokens)
	return nil
}

func parseText(value []byte) ([]int32, error) {
	var text string
	if err := json.Unmarshal(value, &text); err != nil {
		return nil, err
	}
	tokens := make([]int32, len(text))
	for i := range tokens {
		tokens[i] = int32(text[i])
	}
	return tokens, nil
}

// parseTokenIDs reads a list of ids itself: the json package takes null for 0, and is several times
// slower.
func parseTokenIDs(list []byte) ([]int32, error) {
	ids := bytes.TrimSpace(list[1 : len(list)-1])
	if len(ids) == 0 {
		return nil, nil
	}
	comma := []byte(",")
	tokens := make([]int32, 0, bytes.Count(ids, comma)+1)
	for text := range bytes.SplitSeq(ids, comma) {
		id, err := strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 32)
		if err != nil {
			return nil, fmt.Errorf("%w: %.20q is not a token id", errPrompt, text)
		}
		tokens = append(tokens, int32(id))
	}
	return tokens, nil
}
