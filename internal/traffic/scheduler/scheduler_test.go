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

var usual = bucketing.Limits{
	MaxNumSeqs:          128,
	MaxNumBatchedTokens: 2048,
	MaxModelLen:         8192,
	BlockSize:           128,
	KVBlocks:            3584,
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func started(config Config, sequences ...*Sequence) *Scheduler {
	s := must(New(config))
	for _, seq := range sequences {
		must(seq, s.Add(seq))
	}
	return s
}

// sharedRows reads a table that vLLM's own scheduler produced, without its header.
func sharedRows(t *testing.T, name string) [][]string {
	text := must(os.ReadFile(sharedtest.Path(t, "scheduler", name)))
	return must(csv.NewReader(strings.NewReader(string(text))).ReadAll())[1:]
}

// describe lists chunks as id:tokens:context.
func describe(chunks []Chunk) string {
	var parts []string
	for _, c := range chunks {
		parts = append(parts, fmt.Sprintf("%d:%d:%d", c.ID, c.Tokens, c.Computed()))
	}
	return strings.Join(parts, ";")
}

// history is when a request got its first token and when it finished, in steps, and how often it
// was preempted.
type history struct{ firstToken, finish, preemptions int }

// replaySteps feeds requests to s, a step every stepMicros, and describes each step as a row of the
// tables that vLLM's scheduler produced.
func replaySteps(s *Scheduler, requests [][]string, stepMicros int) (steps []string, histories []history) {
	const id, arrivalMicros, prompt, output = 0, 1, 2, 3 // the columns of a request
	next := func(column int) int { return must(strconv.Atoi(requests[0][column])) }
	histories = make([]history, len(requests))
	for now := 0; len(requests) > 0 || !s.Idle(); now += stepMicros {
		if s.Idle() {
			now = max(now, next(arrivalMicros))
		}
		for len(requests) > 0 && next(arrivalMicros) <= now {
			must(0, s.Add(&Sequence{ID: next(id), Prompt: next(prompt), Output: next(output)}))
			requests = requests[1:]
		}

		number := len(steps)
		step := s.Schedule()
		var preempted []string
		for _, seq := range step.Preempted {
			preempted = append(preempted, strconv.Itoa(seq.ID))
			histories[seq.ID].preemptions++
		}
		steps = append(steps, fmt.Sprintf("%d,%d,%d,%d,%s,%d,%s,%d,%d,%d,%d",
			number, now, len(step.Decodes), step.DecodeBlocks, describe(step.Prefills),
			len(preempted), strings.Join(preempted, ";"), step.Tokens, s.Running(), s.Waiting(), s.FreeBlocks()))
		for _, chunk := range step.Prefills {
			if chunk.Samples() && chunk.Generated() == 0 {
				histories[chunk.ID].firstToken = number
			}
		}
		for _, seq := range s.Complete() {
			histories[seq.ID].finish = number
		}
	}
	return steps, histories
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
			steps, histories := replaySteps(s, sharedRows(t, "requests.csv"), run.stepMicros)
			wantSteps := sharedRows(t, "steps_"+run.name+".csv")
			for i, want := range wantSteps[:min(len(steps), len(wantSteps))] {
				if steps[i] != strings.Join(want, ",") {
					t.Fatalf("got step %s, want %s", steps[i], want)
				}
			}
			if len(steps) != len(wantSteps) {
				t.Fatalf("got %d steps, want %d", len(steps), len(wantSteps))
			}
			for id, want := range sharedRows(t, "finish_"+run.name+".csv") {
				h := histories[id]
				if fmt.Sprint([]int{id, h.firstToken, h.finish, h.preemptions}) != fmt.Sprint(want) {
					t.Fatalf("request %d: got %+v, want %v", id, h, want)
				}
			}
		})
	}
}

const tinyBlock = 4

// modelCache holds the token that was written to each slot of the KV cache. A block that is lost,
// handed out twice or shared by mistake then shows as a wrong token in some sequence's context.
type modelCache []int

// tokenAt is the token of seq at a position. The prompts come in two families, which share prefixes.
func tokenAt(seq *Sequence, position int) int {
	if position < seq.Prompt {
		return -1 - (seq.ID%2*100 + position)
	}
	return seq.ID*100 + position
}

// compute checks the context of seq, and writes its next tokens.
func (c modelCache) compute(t *rapid.T, seq *Sequence, tokens int) {
	for i := range seq.Computed() + tokens {
		slot := int(seq.Blocks()[i/tinyBlock])*tinyBlock + i%tinyBlock
		transferred := seq.Prefilled && i < seq.Prompt
		if i >= seq.Computed() || transferred {
			c[slot] = tokenAt(seq, i)
		} else if c[slot] != tokenAt(seq, i) {
			t.Fatalf("sequence %d reads %d at %d", seq.ID, c[slot], i)
		}
	}
}

func TestEverySequenceFinishesAndReadsItsOwnContext(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		number := func(least, most int) int { return rapid.IntRange(least, most).Draw(t, "n") }
		limits := bucketing.Limits{
			MaxNumSeqs:          number(1, 6),
			MaxNumBatchedTokens: number(1, 40),
			MaxModelLen:         40,
			BlockSize:           tinyBlock,
			KVBlocks:            number(11, 30),
		}
		s := started(Config{limits, rapid.SampledFrom([]Policy{Chunked, Greedy, PrefillFirst}).Draw(t, "policy")})
		cache := make(modelCache, limits.KVBlocks*tinyBlock)

		// One sequence arrives before each of the first steps, and now and then one is removed.
		var kept []*Sequence
		arrivals := number(1, 30)
		for id := 0; id < arrivals || !s.Idle(); id++ {
			if id < arrivals {
				seq := &Sequence{ID: id, Prompt: number(1, 25), Output: number(2, 15), Prefilled: number(0, 5) == 5}
				hash := uint64(id % 2)
				for range seq.Prompt / tinyBlock {
					hash = ChainHash(hash, 1)
					seq.Hashes = append(seq.Hashes, hash)
				}
				must(seq, s.Add(seq))
				kept = append(kept, seq)
			}
			step := s.Schedule()
			if step.Tokens < 1 || step.Tokens > limits.MaxNumBatchedTokens || s.Running() > limits.MaxNumSeqs || id > 1e5 {
				t.Fatalf("step %d has %d tokens and %d running", id, step.Tokens, s.Running())
			}
			for _, seq := range step.Decodes {
				cache.compute(t, seq, 1)
			}
			for _, chunk := range step.Prefills {
				cache.compute(t, chunk.Sequence, chunk.Tokens)
			}
			s.Complete()
			if id < arrivals && number(0, 4) == 4 {
				i := number(0, len(kept)-1)
				s.Remove(kept[i])
				kept = slices.Delete(kept, i, i+1)
			}
		}

		for _, seq := range kept {
			if seq.Generated() != seq.Output {
				t.Fatalf("sequence %d generated %d of %d", seq.ID, seq.Generated(), seq.Output)
			}
		}
		padding := cache[:tinyBlock]
		if s.FreeBlocks() != limits.KVBlocks-1 || !slices.Equal(padding, make(modelCache, tinyBlock)) {
			t.Fatalf("%d of %d blocks are free, and block 0 holds %v", s.FreeBlocks(), limits.KVBlocks, padding)
		}
	})
}

func TestSteps(t *testing.T) {
	hashes := []uint64{1, 2, 3}
	for name, test := range map[string]struct {
		policy    Policy
		sequences []*Sequence
		want      []string // for each step, the number of decodes and then the chunks
	}{
		"prefill first keeps prompts whole and decodes wait": {
			PrefillFirst,
			[]*Sequence{{Prompt: 1500, Output: 2}, {ID: 1, Prompt: 1500, Output: 2}, {ID: 2, Prompt: 3000, Output: 2}},
			[]string{"0 0:1500:0", "0 1:1500:0", "0 2:2048:0", "0 2:952:2048", "3 "},
		},
		"a cached prompt still computes its last block": {
			Chunked,
			[]*Sequence{
				{Prompt: 384, Output: 1, Hashes: hashes},
				{ID: 1, Prompt: 384, Output: 1, Hashes: hashes},
				{ID: 2, Prompt: 400, Output: 1, Hashes: hashes},
			},
			[]string{"0 0:384:0;1:128:256;2:16:384"},
		},
		"a prefilled sequence only decodes": {
			Chunked,
			[]*Sequence{{Prompt: 5000, Output: 3, Prefilled: true}},
			[]string{"1 ", "1 "},
		},
	} {
		var got []string
		s := started(Config{usual, test.policy}, test.sequences...)
		for !s.Idle() {
			step := s.Schedule()
			got = append(got, fmt.Sprint(len(step.Decodes), " ", describe(step.Prefills)))
			s.Complete()
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestTheLongestRequestRunsAndALongerOneIsRefused(t *testing.T) {
	for want, limits := range map[int]bucketing.Limits{
		8192: usual,
		257:  bucketing.Limits{KVBlocks: 3}.Or(usual), // two usable blocks, and the last token
	} {
		if got := Longest(limits); got != want {
			t.Errorf("got %d, want %d", got, want)
		}
		seq := &Sequence{Prompt: 200, Output: want - 200}
		s := started(Config{Limits: limits}, seq)
		for !s.Idle() {
			if len(s.Schedule().Preempted) > 0 {
				t.Fatalf("a request of %d tokens ran out of blocks", want)
			}
			s.Complete()
		}
		err := s.Add(&Sequence{Prompt: 200, Output: want - 199})
		if !errors.Is(err, ErrTooLong) {
			t.Errorf("a request of %d tokens gave %v", want+1, err)
		}
	}
	if got := Longest(bucketing.Limits{MaxModelLen: 99, BlockSize: 16}); got != 99 {
		t.Errorf("got %d with a cache of unknown size", got)
	}
}

func TestSplit(t *testing.T) {
	const apart = "(prefill, 1, 352, 14) (prefill, 1, 100) (prefill, 1, 120) (prefill, 1, 1100)"
	const merged = "(prefill, 1, 352, 14) (prefill, 2, 120) (prefill, 1, 1100)"
	for _, test := range []struct {
		engine string
		limits bucketing.Limits
		want   string
	}{
		{"builtin", usual, "(decode, 1, 3) " + apart},
		{"builtin", bucketing.Limits{MaxPrefillBatch: 4}, "(decode, 1, 3) " + merged},
		{"vllm-gaudi", bucketing.Limits{ContiguousPA: true}, "(decode, 1, 32) " + apart},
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
	s := started(Config{limits, Greedy})
	splitter := NewSplitter(must(known.NewRules(known.Builtin, limits, bucketing.Defaults{})))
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
