package steploop

import (
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/warmup"
)

var small = bucketing.Limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 32, MaxModelLen: 128, BlockSize: 8, KVBlocks: 64}

type (
	backend = device.Backend[decoder.Batch, decoder.Logits]
	cache   = warmup.Cache[decoder.Batch, decoder.Logits]
	runFunc = device.RunFunc[decoder.Batch, decoder.Logits]
)

// counting is a model of ten tokens, in which each is followed by the next. It calls before, if
// that is not nil, at the start of each pass.
func counting(before func(decoder.Batch) error) backend {
	run := func(_ context.Context, batch decoder.Batch) (decoder.Logits, error) {
		if before != nil {
			if err := before(batch); err != nil {
				return nil, err
			}
		}
		var logits decoder.Logits
		for _, row := range batch {
			scores := make([]float32, 10)
			scores[(row.Tokens[len(row.Tokens)-1]+1)%10] = 1
			logits = append(logits, scores)
		}
		return logits, nil
	}
	compile := func(context.Context, bucketing.Shape) (runFunc, error) { return run, nil }
	return device.CompileFunc[decoder.Batch, decoder.Logits](compile)
}

// inTurns is the counting model, with each pass waiting for a value from turns, or for it to close.
func inTurns(turns chan struct{}) backend {
	return counting(func(decoder.Batch) error {
		<-turns
		return nil
	})
}

// running is a loop at work. It stops at the end of the test, if not before.
type running struct {
	*Loop
	cache *cache
	stop  func()
}

func startCounting(t *testing.T, model backend) running {
	return start(t, small, decoder.Description{Vocab: 10, EOS: []int32{9}}, model)
}

func startDecoder(t *testing.T, limits bucketing.Limits) running {
	model, err := decoder.Open(decoder.Options{Limits: limits})
	if err != nil {
		t.Fatal(err)
	}
	return start(t, limits, decoder.Description{Vocab: 256}, model)
}

func start(t *testing.T, limits bucketing.Limits, description decoder.Description, model backend) running {
	rules, err := builtin.New(limits, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	loop, err := New(Config{Rules: rules, Model: description, MaxQueue: 4})
	if err != nil {
		t.Fatal(err)
	}
	graphs := warmup.New(rules, rules.Default(), zerolog.Nop(), model)
	ctx, cancel := context.WithCancel(t.Context())
	var stepping sync.WaitGroup
	stepping.Go(func() { loop.Run(ctx, graphs) })
	stop := func() {
		cancel()
		stepping.Wait()
	}
	t.Cleanup(stop)
	return running{Loop: loop, cache: graphs, stop: stop}
}

func greedy(maxTokens int, prompts ...[]int32) Request {
	return Request{Prompts: prompts, N: 1, MaxTokens: maxTokens, Sampling: Sampling{TopP: 1}}
}

func (r running) submit(t *testing.T, request Request) *Stream {
	t.Helper()
	stream, err := r.Submit(request)
	if err != nil {
		t.Fatal(err)
	}
	return stream
}

// choice is all that a stream gave for one sequence.
type choice struct {
	Tokens []int32
	Finish Finish
}

func readAll(ctx context.Context, stream *Stream) ([]choice, error) {
	defer stream.Close()
	choices := make([]choice, len(stream.sequences))
	for {
		tokens, err := stream.Next(ctx)
		if errors.Is(err, io.EOF) {
			return choices, nil
		}
		if err != nil {
			return nil, err
		}
		for _, token := range tokens {
			c := &choices[token.Choice]
			c.Tokens = append(c.Tokens, token.ID)
			c.Finish = token.Finish
		}
	}
}

func (r running) answer(t *testing.T, request Request) []choice {
	t.Helper()
	choices, err := readAll(t.Context(), r.submit(t, request))
	if err != nil {
		t.Fatal(err)
	}
	return choices
}

func TestAChoiceEndsAtEOSOrItsLength(t *testing.T) {
	loop := startCounting(t, counting(nil))
	request := greedy(4, []int32{1}, []int32{7})
	want := []choice{{[]int32{2, 3, 4, 5}, Length}, {[]int32{8, 9}, Stop}}
	if diff := cmp.Diff(want, loop.answer(t, request)); diff != "" {
		t.Error(diff)
	}

	request.IgnoreEOS = true
	want[1] = choice{[]int32{8, 9, 0, 1}, Length}
	if diff := cmp.Diff(want, loop.answer(t, request)); diff != "" {
		t.Errorf("ignoring EOS: %s", diff)
	}
}

func TestBatchingChunkingAndPreemptionChangeNoAnswer(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	prompts := make([][]int32, 8)
	for i := range prompts {
		for range 1 + random.IntN(70) {
			prompts[i] = append(prompts[i], random.Int32N(256))
		}
	}
	tight := small
	tight.KVBlocks = 18
	tight.MaxPrefillBatch = 2
	unchunked := small
	unchunked.MaxNumBatchedTokens = 128

	together := startDecoder(t, tight).answer(t, greedy(50, prompts...))
	alone := startDecoder(t, unchunked)
	for i, prompt := range prompts {
		want := alone.answer(t, greedy(50, prompt))[0]
		if !slices.Equal(together[i].Tokens, want.Tokens) {
			t.Errorf("prompt %d gave %v in a crowd and %v alone", i, together[i], want)
		}
	}
}

func TestWholeStepsAreTimedWithoutCompilesOrIdleGaps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const passTime = 10 * time.Millisecond
		loop := startCounting(t, counting(func(decoder.Batch) error {
			time.Sleep(passTime)
			return nil
		}))
		var passes []int // of each timed step
		loop.cache.OnTimed = func(buckets []bucketing.Shape, took time.Duration) {
			passes = append(passes, len(buckets))
			if took != time.Duration(len(buckets))*passTime {
				t.Errorf("a step in %v took %v", buckets, took)
			}
		}

		// Each round is a step of two prefills and a step of one decode. The first compiles both buckets.
		for range 2 {
			loop.answer(t, greedy(2, []int32{1}, []int32{2}))
			time.Sleep(time.Minute)
		}
		loop.stop()
		if want := []int{2, 1}; !slices.Equal(passes, want) {
			t.Errorf("timed steps of %v passes, want %v", passes, want)
		}
	})
}

func TestQueueFillsAndAClosedStreamFreesItsBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns := make(chan struct{})
		loop := startCounting(t, inTurns(turns))
		request := greedy(100, []int32{1, 2})
		request.N = 8
		request.IgnoreEOS = true
		stream := loop.submit(t, request)
		for range 5 {
			turns <- struct{}{}
		}
		synctest.Wait()
		_, err := loop.Submit(greedy(1, []int32{1}))
		if !errors.Is(err, ErrQueueFull) || loop.Load() != (Load{Sequences: 8, Running: 4, FreeBlocks: 59}) {
			t.Errorf("at %+v one more request got %v", loop.Load(), err)
		}

		stream.Close()
		close(turns)
		synctest.Wait()
		if loop.Load() != (Load{FreeBlocks: 63}) || len(stream.unread) > 12 {
			t.Errorf("after Close the load is %+v, with %d tokens made", loop.Load(), len(stream.unread))
		}
	})
}

func TestAFinishedRequestMakesRoomAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns := make(chan struct{})
		defer close(turns)
		loop := startCounting(t, inTurns(turns))
		// These fill the queue, and each prompt has a pass of its own in the first step.
		stream := loop.submit(t, greedy(1, slices.Repeat([][]int32{{1}}, 8)...))
		turns <- struct{}{}
		tokens, err := stream.Next(t.Context())
		if err != nil || tokens[0].Finish != Length {
			t.Fatalf("got %v, %v", tokens, err)
		}
		if _, err := loop.Submit(greedy(1, []int32{1})); err != nil {
			t.Errorf("with one of them finished: %v", err)
		}
	})
}

func TestAFailedPassEndsOnlyItsRequests(t *testing.T) {
	broken := errors.New("broken")
	loop := startCounting(t, counting(func(batch decoder.Batch) error {
		if len(batch[0].Tokens) == 3 {
			return broken
		}
		return nil
	}))
	good := loop.submit(t, greedy(3, []int32{1}))
	bad := loop.submit(t, greedy(3, []int32{1, 2, 3}))
	if _, err := readAll(t.Context(), bad); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
	if got, err := readAll(t.Context(), good); err != nil || !slices.Equal(got[0].Tokens, []int32{2, 3, 4}) {
		t.Errorf("got %v, %v", got, err)
	}

	loop.stop()
	if _, err := loop.Submit(greedy(1, []int32{1})); !errors.Is(err, ErrStopped) {
		t.Errorf("a stopped loop said %v", err)
	}
}

func TestSubmitNamesWhatIsWrong(t *testing.T) {
	loop := startCounting(t, counting(nil))
	for want, change := range map[string]func(*Request){
		"prompt is missing":    func(r *Request) { r.Prompts = nil },
		"at least one of each": func(r *Request) { r.Prompts = [][]int32{{}} },
		"token 10 is outside":  func(r *Request) { r.Prompts = [][]int32{{10}} },
		"max_tokens is 0":      func(r *Request) { r.MaxTokens = 0 },
		"max_model_len 128":    func(r *Request) { r.MaxTokens = math.MaxInt },
		"1 to 8 choices":       func(r *Request) { r.N = 9 },
		"temperature":          func(r *Request) { r.Sampling.Temperature = -1 },
		"top_p":                func(r *Request) { r.Sampling.TopP = 0 },
	} {
		request := greedy(1, []int32{1})
		change(&request)
		if _, err := loop.Submit(request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
