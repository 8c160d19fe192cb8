package scheduler

import (
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

var usual = bucketing.Limits{MaxNumSeqs: 128, MaxNumBatchedTokens: 2048, MaxModelLen: 8192, BlockSize: 128, KVBlocks: 3584}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func started(config Config, sequences ...*Sequence) *Scheduler {
	s := must(New(config))
	for _, q := range sequences {
		must(q, s.Add(q))
	}
	return s
}

func sharedRows(t *testing.T, name string) [][]string {
	text := must(os.ReadFile(sharedtest.Path(t, "scheduler", name)))
	return must(csv.NewReader(strings.NewReader(string(text))).ReadAll())[1:]
}

func describe(chunks []Chunk) string {
	var parts []string
	for _, c := range chunks {
		parts = append(parts, fmt.Sprintf("%d:%d:%d", c.ID, c.Tokens, c.Computed()))
	}
	return strings.Join(parts, ";")
}

func TestMatchesVLLMStepForStep(t *testing.T) {
	for _, run := range []struct {
		name               string
		policy             Policy
		blocks, stepMicros int
	}{
		{"a_ample", Greedy, 16384, 50_000},
		{"a_ample", Chunked, 16384, 50_000},
		{"b_tight", Greedy, 256, 50_000},
		{"b_tight_reserve", Chunked, 256, 50_000},
		{"c_saturated", Greedy, 16384, 250_000},
		{"c_saturated", Chunked, 16384, 250_000},
	} {
		t.Run(run.name+"/"+string(run.policy), func(t *testing.T) {
			s := started(Config{bucketing.Limits{KVBlocks: run.blocks}.Or(usual), run.policy})
			requests := sharedRows(t, "requests.csv")
			cell := func(i int) int { return must(strconv.Atoi(requests[0][i])) }
			type history struct{ first, finish, preemptions int }
			histories := make([]history, len(requests))
			now := 0
			for i, want := range sharedRows(t, "steps_"+run.name+".csv") {
				if s.Idle() {
					now = max(now, cell(1))
				}
				for ; len(requests) > 0 && cell(1) <= now; requests = requests[1:] {
					must(0, s.Add(&Sequence{ID: cell(0), Prompt: cell(2), Output: cell(3)}))
				}
				step := s.Schedule()
				var preempted []string
				for _, q := range step.Preempted {
					preempted = append(preempted, strconv.Itoa(q.ID))
					histories[q.ID].preemptions++
				}
				got := fmt.Sprintf("%d,%d,%d,%d,%s,%d,%s,%d,%d,%d,%d", i, now, len(step.Decodes), step.DecodeBlocks, describe(step.Prefills),
					len(preempted), strings.Join(preempted, ";"), step.Tokens, s.Running(), s.Waiting(), s.FreeBlocks())
				if got != strings.Join(want, ",") {
					t.Fatalf("got step %s, want %s", got, want)
				}
				for _, c := range step.Prefills {
					if c.Samples() && c.Generated() == 0 {
						histories[c.ID].first = i
					}
				}
				for _, q := range s.Complete() {
					histories[q.ID].finish = i
				}
				now += run.stepMicros
			}
			if !s.Idle() || len(requests) > 0 {
				t.Error("work is left after the last step")
			}
			for id, want := range sharedRows(t, "finish_"+run.name+".csv") {
				if h := histories[id]; fmt.Sprint([]int{id, h.first, h.finish, h.preemptions}) != fmt.Sprint(want) {
					t.Fatalf("request %d: got %+v, want %v", id, h, want)
				}
			}
		})
	}
}

// A model of the cache is written as steps run, so a block that is lost, handed out twice or
// shared by mistake shows as a wrong token in some sequence's context.
func TestEverySequenceFinishesAndReadsItsOwnContext(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		number := func(least, most int) int { return rapid.IntRange(least, most).Draw(t, "n") }
		l := bucketing.Limits{MaxNumSeqs: number(1, 6), MaxNumBatchedTokens: number(1, 40), MaxModelLen: 40, BlockSize: 4, KVBlocks: number(11, 30)}
		s := started(Config{l, rapid.SampledFrom([]Policy{Chunked, Greedy, PrefillFirst}).Draw(t, "policy")})
		token := func(q *Sequence, i int) int {
			if i < q.Prompt {
				return -1 - (q.ID%2*100 + i) // two families of prompts
			}
			return q.ID*100 + i
		}
		cache := make([]int, l.KVBlocks*4)
		compute := func(q *Sequence, tokens int) {
			for i := range q.Computed() + tokens {
				slot := &cache[int(q.Blocks()[i/4])*4+i%4]
				if i >= q.Computed() || q.Prefilled && i < q.Prompt {
					*slot = token(q, i)
				} else if *slot != token(q, i) {
					t.Fatalf("sequence %d reads %d at %d", q.ID, *slot, i)
				}
			}
		}
		var live []*Sequence
		for id, arrivals := 0, number(1, 30); id < arrivals || !s.Idle(); id++ {
			if id < arrivals {
				q := &Sequence{ID: id, Prompt: number(1, 25), Output: number(2, 15), Prefilled: number(0, 5) == 5}
				for hash := uint64(id % 2); len(q.Hashes) < q.Prompt/4; q.Hashes = append(q.Hashes, hash) {
					hash = ChainHash(hash, 1)
				}
				must(q, s.Add(q))
				live = append(live, q)
			}
			step := s.Schedule()
			if step.Tokens < 1 || step.Tokens > l.MaxNumBatchedTokens || s.Running() > l.MaxNumSeqs || id > 1e5 {
				t.Fatalf("step %d has %d tokens and %d running", id, step.Tokens, s.Running())
			}
			for _, q := range step.Decodes {
				compute(q, 1)
			}
			for _, c := range step.Prefills {
				compute(c.Sequence, c.Tokens)
			}
			s.Complete()
			if id < arrivals && number(0, 4) == 4 {
				i := number(0, len(live)-1)
				s.Remove(live[i])
				live = slices.Delete(live, i, i+1)
			}
		}
		for _, q := range live {
			if q.Generated() != q.Output {
				t.Fatalf("sequence %d generated %d of %d", q.ID, q.Generated(), q.Output)
			}
		}
		if s.FreeBlocks() != l.KVBlocks-1 || slices.Max(cache[:4]) != 0 || slices.Min(cache[:4]) != 0 {
			t.Fatalf("%d of %d blocks are free, and block 0 holds %v", s.FreeBlocks(), l.KVBlocks, cache[:4])
		}
	})
}

func TestSteps(t *testing.T) {
	hashes := []uint64{1, 2, 3}
	for name, test := range map[string]struct {
		policy    Policy
		sequences []*Sequence
		want      []string // decodes, then chunks
	}{
		"prefill first keeps prompts whole and decodes wait": {
			PrefillFirst,
			[]*Sequence{{Prompt: 1500, Output: 2}, {ID: 1, Prompt: 1500, Output: 2}, {ID: 2, Prompt: 3000, Output: 2}},
			[]string{"0 0:1500:0", "0 1:1500:0", "0 2:2048:0", "0 2:952:2048", "3 "},
		},
		"a cached prompt still computes its last block": {
			Chunked,
			[]*Sequence{{Prompt: 384, Output: 1, Hashes: hashes}, {ID: 1, Prompt: 384, Output: 1, Hashes: hashes}, {ID: 2, Prompt: 400, Output: 1, Hashes: hashes}},
			[]string{"0 0:384:0;1:128:256;2:16:384"},
		},
		"a prefilled sequence only decodes": {Chunked, []*Sequence{{Prompt: 5000, Output: 3, Prefilled: true}}, []string{"1 ", "1 "}},
	} {
		var got []string
		for s := started(Config{usual, test.policy}, test.sequences...); !s.Idle(); s.Complete() {
			step := s.Schedule()
			got = append(got, fmt.Sprint(len(step.Decodes), " ", describe(step.Prefills)))
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestCheck(t *testing.T) {
	small := bucketing.Limits{KVBlocks: 3}.Or(usual)
	if err := errors.Join(Check(usual, 8191, 1), Check(small, 200, 57)); err != nil {
		t.Error(err)
	}
	for _, err := range []error{Check(usual, 8191, 2), Check(small, 200, 58)} {
		if !errors.Is(err, ErrTooLong) {
			t.Errorf("got %v, want ErrTooLong", err)
		}
	}
}

func TestSplit(t *testing.T) {
	for _, test := range []struct {
		engine string
		limits bucketing.Limits
		want   string
	}{
		{"builtin", usual, "(decode, 1, 3) (prefill, 1, 352, 14) (prefill, 1, 100) (prefill, 1, 120) (prefill, 1, 1100)"},
		{"builtin", bucketing.Limits{MaxPrefillBatch: 4}, "(decode, 1, 3) (prefill, 1, 352, 14) (prefill, 2, 120) (prefill, 1, 1100)"},
		{"vllm-gaudi", bucketing.Limits{ContiguousPA: true}, "(decode, 1, 32) (prefill, 1, 352, 14) (prefill, 1, 100) (prefill, 1, 120) (prefill, 1, 1100)"},
		{"vllm", usual, "(prefill, 1, 1673)"},
	} {
		rules := must(known.NewRules(test.engine, test.limits.Or(usual), bucketing.Defaults{}))
		s := started(Config{Limits: usual})
		for _, prompt := range []int{300, 2100, 100, 120, 1100} {
			must(0, s.Add(&Sequence{Prompt: prompt, Output: 5}))
		}
		s.Schedule()
		s.Complete()
		var got []string
		for _, pass := range NewSplitter(rules).Split(s.Schedule()) {
			got = append(got, pass.Shape.String())
		}
		if strings.Join(got, " ") != test.want {
			t.Errorf("%s: got %v, want %s", test.engine, got, test.want)
		}
	}
}

func TestStepsAllocateNothing(t *testing.T) {
	limits := bucketing.Limits{KVBlocks: 200, MaxPrefillBatch: 4}.Or(usual)
	s, splitter := started(Config{limits, Greedy}), NewSplitter(must(known.NewRules("builtin", limits, bucketing.Defaults{})))
	for i := range 1000 {
		must(0, s.Add(&Sequence{Prompt: 300 + i, Output: 400, Hashes: []uint64{0, uint64(1 + i%7)}}))
	}
	preempted := 0
	// Several runs, since the count is of the whole process and is rounded down to a mean.
	allocations := testing.AllocsPerRun(20, func() {
		for range 200 {
			step := s.Schedule()
			preempted += len(step.Preempted)
			splitter.Split(step)
			s.Complete()
		}
	})
	if allocations != 0 || preempted == 0 {
		t.Errorf("%v allocations and %d preemptions, want none and some", allocations, preempted)
	}
}
