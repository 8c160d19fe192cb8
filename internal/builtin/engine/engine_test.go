package engine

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

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/warmup"
)

var small = bucketing.Limits{MaxNumSeqs: 4, MaxNumBatchedTokens: 32, MaxModelLen: 128, BlockSize: 8, KVBlocks: 64}

type runnerFunc func(context.Context, bucketing.Shape, decoder.Batch) (decoder.Logits, error)

func (f runnerFunc) Run(ctx context.Context, shape bucketing.Shape, batch decoder.Batch) (decoder.Logits, error) {
	return f(ctx, shape, batch)
}

// counting is a model of ten tokens, in which each is followed by the next.
func counting(_ context.Context, _ bucketing.Shape, batch decoder.Batch) (decoder.Logits, error) {
	var logits decoder.Logits
	for _, row := range batch {
		scores := make([]float32, 10)
		scores[(row.Tokens[len(row.Tokens)-1]+1)%10] = 1
		logits = append(logits, scores)
	}
	return logits, nil
}

// start runs an engine until stop is called or the test ends. A nil runner is the real decoder.
func start(t *testing.T, limits bucketing.Limits, runner Runner) (e *Engine, stop func()) {
	t.Helper()
	rules, err := builtin.New(limits, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	model := decoder.Description{Vocab: 10, EOS: []int32{9}}
	if runner == nil {
		backend, err := decoder.Open(decoder.Options{Limits: limits})
		if err != nil {
			t.Fatal(err)
		}
		runner, model = warmup.New(rules, rules.Default(), zerolog.Nop(), backend), decoder.Description{Vocab: 256}
	}
	if e, err = New(Config{Rules: rules, Model: model, MaxQueue: 4}); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { e.Run(ctx, runner) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return e, stop
}

func greedy(maxTokens int, prompts ...[]int32) Request {
	return Request{Prompts: prompts, N: 1, MaxTokens: maxTokens, Sampling: Sampling{TopP: 1}}
}

func submit(t *testing.T, e *Engine, request Request) *Stream {
	t.Helper()
	stream, err := e.Submit(request)
	if err != nil {
		t.Fatal(err)
	}
	return stream
}

func drain(ctx context.Context, stream *Stream) ([][]int32, []Finish, error) {
	defer stream.Close()
	choices, finishes := make([][]int32, len(stream.sequences)), make([]Finish, len(stream.sequences))
	for {
		tokens, err := stream.Next(ctx)
		if errors.Is(err, io.EOF) {
			return choices, finishes, nil
		} else if err != nil {
			return choices, finishes, err
		}
		for _, token := range tokens {
			choices[token.Choice], finishes[token.Choice] = append(choices[token.Choice], token.ID), token.Finish
		}
	}
}

func TestAChoiceEndsAtEOSOrItsLength(t *testing.T) {
	e, _ := start(t, small, runnerFunc(counting))
	request := greedy(4, []int32{1}, []int32{7})
	got, finishes, err := drain(t.Context(), submit(t, e, request))
	if err != nil || !slices.Equal(got[0], []int32{2, 3, 4, 5}) || !slices.Equal(got[1], []int32{8, 9}) || !slices.Equal(finishes, []Finish{Length, Stop}) {
		t.Errorf("got %v, %v, %v", got, finishes, err)
	}
	request.IgnoreEOS = true
	if got, _, err = drain(t.Context(), submit(t, e, request)); err != nil || !slices.Equal(got[1], []int32{8, 9, 0, 1}) {
		t.Errorf("ignoring EOS gave %v, %v", got, err)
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
	tight, whole := small, small
	tight.KVBlocks, tight.MaxPrefillBatch, whole.MaxNumBatchedTokens = 18, 2, 128
	crowded, _ := start(t, tight, nil)
	alone, _ := start(t, whole, nil)

	together, _, err := drain(t.Context(), submit(t, crowded, greedy(50, prompts...)))
	if err != nil {
		t.Fatal(err)
	}
	for i, prompt := range prompts {
		if want, _, err := drain(t.Context(), submit(t, alone, greedy(50, prompt))); err != nil || !slices.Equal(together[i], want[0]) {
			t.Errorf("prompt %d gave %v in a crowd and %v alone (%v)", i, together[i], want[0], err)
		}
	}
}

func TestQueueFillsAndAClosedStreamFreesItsBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		passes := make(chan struct{})
		e, _ := start(t, small, runnerFunc(func(ctx context.Context, shape bucketing.Shape, batch decoder.Batch) (decoder.Logits, error) {
			<-passes
			return counting(ctx, shape, batch)
		}))
		request := greedy(100, []int32{1, 2})
		request.N, request.IgnoreEOS = 8, true
		stream := submit(t, e, request)
		for range 5 {
			passes <- struct{}{}
		}
		synctest.Wait()
		if _, err := e.Submit(greedy(1, []int32{1})); !errors.Is(err, ErrQueueFull) || e.Load() != (Load{8, 4, 59}) {
			t.Errorf("at %+v one more request got %v", e.Load(), err)
		}
		stream.Close()
		close(passes)
		synctest.Wait()
		if e.Load() != (Load{FreeBlocks: 63}) || len(stream.unread) > 12 {
			t.Errorf("after Close the load is %+v, with %d tokens made", e.Load(), len(stream.unread))
		}
	})
}

func TestAFailedPassEndsOnlyItsRequests(t *testing.T) {
	broken := errors.New("broken")
	e, stop := start(t, small, runnerFunc(func(ctx context.Context, shape bucketing.Shape, batch decoder.Batch) (decoder.Logits, error) {
		if shape.Query == 3 {
			return nil, broken
		}
		return counting(ctx, shape, batch)
	}))
	good, bad := submit(t, e, greedy(3, []int32{1})), submit(t, e, greedy(3, []int32{1, 2, 3}))
	if _, _, err := drain(t.Context(), bad); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
	if got, _, err := drain(t.Context(), good); err != nil || !slices.Equal(got[0], []int32{2, 3, 4}) {
		t.Errorf("got %v, %v", got, err)
	}
	stop()
	if _, err := e.Submit(greedy(1, []int32{1})); !errors.Is(err, ErrStopped) {
		t.Errorf("a stopped engine said %v", err)
	}
}

func TestSubmitNamesWhatIsWrong(t *testing.T) {
	e, _ := start(t, small, runnerFunc(counting))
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
		if _, err := e.Submit(request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSamplingFollowsTheDistribution(t *testing.T) {
	var logits []float32
	for _, p := range []float64{0.1, 0.4, 0.2, 0.3} {
		logits = append(logits, float32(math.Log(p)))
	}
	for sampling, want := range map[Sampling][]float64{
		{0, 0, 1}:    {0, 1, 0, 0},
		{1, 0, 1}:    {0.1, 0.4, 0.2, 0.3},
		{0.5, -1, 1}: {1. / 30, 16. / 30, 4. / 30, 9. / 30},
		{1, 3, 1}:    {0, 4. / 9, 2. / 9, 3. / 9},
		{1, 0, 0.6}:  {0, 4. / 7, 0, 3. / 7},
	} {
		const draws = 20000
		var s sampler
		random, got := rand.New(rand.NewPCG(3, 4)), make([]float64, len(logits))
		for range draws {
			got[s.sample(logits, sampling, random)] += 1.0 / draws
		}
		if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) <= 0.06*b }) {
			t.Errorf("%+v drew %.3f, want %.3f", sampling, got, want)
		}
	}
}

func TestAFinishedRequestMakesRoomAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		passes := make(chan struct{})
		defer close(passes)
		e, _ := start(t, small, runnerFunc(func(ctx context.Context, shape bucketing.Shape, batch decoder.Batch) (decoder.Logits, error) {
			<-passes
			return counting(ctx, shape, batch)
		}))
		// These fill the queue, and each prompt has a pass of its own in the first step.
		stream := submit(t, e, greedy(1, slices.Repeat([][]int32{{1}}, 8)...))
		passes <- struct{}{}
		if tokens, err := stream.Next(t.Context()); err != nil || tokens[0].Finish != Length {
			t.Fatalf("got %v, %v", tokens, err)
		}
		if _, err := e.Submit(greedy(1, []int32{1})); err != nil {
			t.Errorf("with one of them finished: %v", err)
		}
	})
}
