package workload

import "math/rand/v2"

// Token ids run from 100 to 227: every vocabulary has them, and its special tokens lie elsewhere.
const firstToken, tokenBits = 100, 7

// Tokens returns a prompt of exactly r.Input random token ids. It starts like another request's
// only as far as their Prefix says, or by chance for a token or two.
func (r Request) Tokens(seed uint64) []int {
	tokens := make([]int, 0, r.Input)
	fill := func(random *rand.PCG, end int) {
		for len(tokens) < min(end, r.Input) {
			tokens = append(tokens, firstToken+int(random.Uint64()>>(64-tokenBits)))
		}
	}
	for i, name := range r.Prefix {
		fill(rand.NewPCG(seed, name), (i+1)*r.PrefixTokens)
	}
	fill(rand.NewPCG(^seed, uint64(r.ID)), r.Input)
	return tokens
}
