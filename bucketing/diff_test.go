package bucketing_test

import (
	"fmt"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func ExampleDiff() {
	kept := bucketing.PrefillShape(1, 512, 0)
	before := bucketing.NewSet(kept, bucketing.DecodeShape(8, 64))
	after := bucketing.NewSet(kept, bucketing.DecodeShape(8, 128))
	d := bucketing.Diff(before, after)
	fmt.Println(d.Removed, d.Added, d.Kept)
	// Output: [(decode, 8, 64)] [(decode, 8, 128)] 1
}

func TestDiffLimits(t *testing.T) {
	type limits = bucketing.Limits
	for _, c := range []struct {
		before, after limits
		want          string
	}{
		{limits{}, limits{MaxNumSeqs: 8, ContiguousPA: true, MaxPrefillBatch: 4}, "[]"},
		{limits{MaxNumSeqs: 8, BlockSize: 16}, limits{MaxNumSeqs: 8, KVBlocks: 9, MaxPrefillBatch: 1}, "[]"},
		{limits{BlockSize: 16}, limits{BlockSize: 128}, "[{block_size 16 128}]"},
		{limits{MaxNumSeqs: 8}, limits{MaxNumSeqs: 8, GraphMode: bucketing.MixedGraphs}, "[{graph_mode default mixed}]"},
		{
			limits{MaxNumSeqs: 8}, limits{MaxNumSeqs: 8, MaxPrefillBatch: 4, SpeculativeTokens: 2, ContiguousPA: true},
			"[{max_prefill_batch 1 4} {speculative_tokens 0 2} {contiguous_pa false true}]",
		},
	} {
		if got := fmt.Sprint(bucketing.DiffLimits(c.before, c.after)); got != c.want {
			t.Errorf("%+v to %+v: got %s, want %s", c.before, c.after, got, c.want)
		}
	}
}
