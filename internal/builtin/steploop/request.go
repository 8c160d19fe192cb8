package steploop

import (
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// MaxChoices is the most sequences that one request may ask for.
const MaxChoices = 1024

// Request asks for N continuations of each prompt. Choice i continues prompt i/N.
type Request struct {
	Prompts   [][]int32
	N         int
	MaxTokens int
	IgnoreEOS bool
	Sampling  Sampling
	// Seed fixes the tokens that are drawn, whatever else is in the batch.
	Seed uint64
}

// validate names the field that is wrong as the completions API does, since clients see the error.
func (r Request) validate(limits bucketing.Limits, vocab, maxChoices int) error {
	switch {
	case len(r.Prompts) == 0:
		return errors.New("prompt is missing or empty")
	case r.MaxTokens < 1:
		return fmt.Errorf("max_tokens is %d: want 1 or more", r.MaxTokens)
	case r.N < 1 || r.N > maxChoices/len(r.Prompts):
		return fmt.Errorf("n is %d for %d prompts: want 1 to %d choices in all", r.N, len(r.Prompts), maxChoices)
	}
	outsideVocab := func(id int32) bool { return id < 0 || int(id) >= vocab }
	for _, prompt := range r.Prompts {
		if err := scheduler.Check(limits, len(prompt), r.MaxTokens); err != nil {
			return err
		}
		if i := slices.IndexFunc(prompt, outsideVocab); i >= 0 {
			return fmt.Errorf("prompt token %d is outside the vocabulary, 0 to %d", prompt[i], vocab-1)
		}
	}
	return r.Sampling.validate()
}
