package warmup_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/warmup"
)

type shape = bucketing.Shape

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	rules   = func() *builtin.Rules {
		rules, err := builtin.New(bucketing.Limits{}, bucketing.Defaults{})
		if err != nil {
			panic(err)
		}
		return rules
	}()
)

// card is a device whose graphs answer with their bucket and the card's name.
type card struct {
	name        string
	total       int64
	concurrency int
	compileTime time.Duration
	size        func(shape) int64 // nil means 100 bytes
	hidesSizes  bool
	fail        func(shape) error

	mu       sync.Mutex
	compiled []shape
	warmed   []shape
	used     int64
}

type answer struct {
	card   string
	bucket shape
}

func (c *card) Info() device.Info { return device.Info{Name: c.name, Concurrency: c.concurrency} }

func (c *card) Memory() device.Memory {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.total == 0 {
		return device.Memory{}
	}
	return device.Memory{TotalBytes: c.total, FreeBytes: c.total - c.used}
}

func (c *card) Compile(_ context.Context, bucket shape) (device.Graph[string, answer], error) {
	time.Sleep(c.compileTime)
	if c.fail != nil {
		if err := c.fail(bucket); err != nil {
			return nil, err
		}
	}
	g := &cardGraph{c, bucket, 100}
	if c.size != nil {
		g.size = c.size(bucket)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.compiled = append(c.compiled, bucket)
	c.used += g.size
	return g, nil
}

type cardGraph struct {
	*card
	bucket shape
	size   int64
}

func (g *cardGraph) Run(_ context.Context, in string) (answer, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if in == "" {
		g.warmed = append(g.warmed, g.bucket)
	}
	return answer{g.name, g.bucket}, nil
}

func (g *cardGraph) Bytes() int64 {
	if g.hidesSizes {
		return 0
	}
	return g.size
}

func (g *cardGraph) Free() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.used -= g.size
	return nil
}

func newCache(buckets []shape, log zerolog.Logger, cards ...*card) *warmup.Cache[string, answer] {
	var ranks []device.Backend[string, answer]
	for _, c := range cards {
		ranks = append(ranks, c)
	}
	return warmup.New(rules, bucketing.NewSet(buckets...), log, ranks...)
}

func warm(t *testing.T, buckets []shape, budget warmup.Budget, cards ...*card) *warmup.Cache[string, answer] {
	t.Helper()
	cache := newCache(buckets, zerolog.Nop(), cards...)
	if err := cache.Warm(t.Context(), warmup.Options{Budget: budget}); err != nil {
		t.Fatal(err)
	}
	return cache
}

var largestFirst = []shape{
	prefill(1, 2048, 0), prefill(1, 1024, 0), prefill(1, 512, 0), decode(128, 1024), decode(128, 512),
	decode(8, 512), prefill(1, 128, 0), decode(8, 128),
}

func TestWarmRunsEachBucketOnceLargestFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &card{concurrency: 4, compileTime: time.Second}
		cache := newCache(largestFirst, zerolog.Nop(), c)
		var reported []shape
		err := cache.Warm(t.Context(), warmup.Options{OnProgress: func(p warmup.Progress) {
			reported = append(reported, p.Bucket)
			if status := cache.Status(); status.Ready || status.Done != len(reported) || p.Total != 8 {
				t.Errorf("at %+v the status is %+v", p, status)
			}
		}})
		if err != nil {
			t.Fatal(err)
		}
		if !slices.Equal(c.warmed, largestFirst) || !slices.Equal(reported, largestFirst) {
			t.Errorf("ran %v and reported %v, want %v", c.warmed, reported, largestFirst)
		}
		if s := cache.Status(); !s.Ready || s.Graphs != 8 || s.GraphBytes != 800 || s.WarmupSeconds != 2 {
			t.Errorf("status %+v, want 8 graphs in two rounds of four compiles", s)
		}
		if err := cache.Close(); err != nil || c.used != 0 || cache.Status().Ready {
			t.Errorf("Close: %v, with %d bytes still held", err, c.used)
		}
		if _, err := cache.Run(t.Context(), decode(1, 1), "step"); !errors.Is(err, warmup.ErrClosed) {
			t.Errorf("Run after Close: %v", err)
		}
	})
}

func TestStepPadsUpToAWarmBucket(t *testing.T) {
	cache := warm(t, largestFirst, warmup.Budget{}, &card{})
	got, err := cache.Run(t.Context(), decode(128, 896), "step")
	if err != nil || got.bucket != decode(128, 1024) || cache.Status().RuntimeCompiles != 0 {
		t.Errorf("ran in %v (%v), status %+v", got.bucket, err, cache.Status())
	}
	if _, err := cache.Run(t.Context(), decode(0, 1), "step"); err == nil {
		t.Error("a batch of 0 ran")
	}
}

func TestAMissCompilesOnceHoweverManyCallersWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		c := &card{compileTime: time.Second}
		cache := newCache(nil, zerolog.New(&log).Level(zerolog.InfoLevel), c)
		var callers sync.WaitGroup
		for i := range 20 {
			callers.Go(func() {
				if got, err := cache.Run(t.Context(), prefill(1, 100+i, 0), "step"); err != nil || got.bucket != prefill(1, 128, 0) {
					t.Errorf("ran in %v: %v", got.bucket, err)
				}
			})
		}
		synctest.Wait()
		impatient, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := cache.Run(impatient, prefill(1, 128, 0), "step"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a caller that gave up got %v", err)
		}
		callers.Wait()
		if len(c.compiled) != 1 || cache.Status().RuntimeCompiles != 1 ||
			strings.Count(log.String(), "Configuration: (prefill, 1, 128) was not warmed-up!") != 1 {
			t.Errorf("compiled %v and logged %s", c.compiled, &log)
		}
	})
}

func TestAFailedCompileIsTriedAgain(t *testing.T) {
	c := &card{fail: func(shape) error { return device.ErrOutOfMemory }}
	cache := newCache(largestFirst, zerolog.Nop(), c)
	if _, err := cache.Run(t.Context(), decode(1, 1), "step"); !errors.Is(err, device.ErrOutOfMemory) {
		t.Fatalf("got %v", err)
	}
	c.fail = nil
	if _, err := cache.Run(t.Context(), decode(1, 1), "step"); err != nil {
		t.Fatal(err)
	}
}

func TestBudget(t *testing.T) {
	cover := []shape{prefill(1, 2048, 0), decode(128, 1024)}
	for name, test := range map[string]struct {
		card   *card
		budget warmup.Budget
		extra  []shape
	}{
		"the cover goes last": {&card{}, warmup.Budget{Bytes: 250}, nil},
		"all to decode":       {&card{}, warmup.Budget{Bytes: 400, PromptRatio: new(0.0)}, []shape{decode(128, 512), decode(8, 128)}},
		"all to prompts":      {&card{}, warmup.Budget{Bytes: 400, PromptRatio: new(1.0)}, []shape{prefill(1, 128, 0), prefill(1, 512, 0)}},
		"least decode first": {&card{}, warmup.Budget{Bytes: 300, DecodeStrategy: warmup.MinTokens},
			[]shape{decode(8, 128)}},
		"what decode leaves goes to prompts": {&card{}, warmup.Budget{Bytes: 600, PromptRatio: new(0.0)},
			[]shape{decode(128, 512), decode(8, 128), decode(8, 512), prefill(1, 128, 0)}},
		"a share of the device":  {&card{total: 3000}, warmup.Budget{ReservedMem: new(0.1)}, []shape{decode(128, 512)}},
		"sizes from free memory": {&card{total: 340, hidesSizes: true}, warmup.Budget{}, []shape{decode(128, 512)}},
	} {
		t.Run(name, func(t *testing.T) {
			cache := warm(t, largestFirst, test.budget, test.card)
			want := bucketing.NewSet(slices.Concat(cover, test.extra)...)
			if diff := cmp.Diff(want, cache.Status().Buckets); diff != "" {
				t.Error(diff)
			}
			if test.card.used != int64(100*len(want)) {
				t.Errorf("the device holds %d bytes", test.card.used)
			}
		})
	}
}

func TestAnyBudgetThatHoldsTheCoverLeavesNothingToCompile(t *testing.T) {
	size := func(b shape) int64 { return int64(100 + b.Batch*b.Query + b.Blocks) }
	seeded.Check(t, func(t *rapid.T) {
		buckets := rapid.SliceOfNDistinct(rapid.SampledFrom(rules.Default()), 1, 40, rapid.ID).Draw(t, "buckets")
		budget := rapid.Int64Range(0, 20000).Draw(t, "spare")
		for _, b := range buckets {
			if !slices.ContainsFunc(buckets, func(other shape) bool { return other != b && b.Fits(other) }) {
				budget += size(b)
			}
		}
		c := &card{size: size, concurrency: 2}
		cache := newCache(buckets, zerolog.Nop(), c)
		if err := cache.Warm(t.Context(), warmup.Options{Budget: warmup.Budget{Bytes: budget}}); err != nil {
			t.Fatal(err)
		}
		for _, b := range buckets {
			if _, err := cache.Run(t.Context(), b, "step"); err != nil {
				t.Fatal(err)
			}
		}
		if s := cache.Status(); s.RuntimeCompiles != 0 || c.used > budget || c.used != s.GraphBytes || s.Done != len(buckets) {
			t.Fatalf("holds %d of %d bytes, status %+v", c.used, budget, s)
		}
	})
}

func TestRanksAgreeWithinTheSmallestBudget(t *testing.T) {
	var log strings.Builder
	first, small := &card{name: "first", total: 10000}, &card{name: "small", total: 500}
	cache := newCache(largestFirst, zerolog.New(&log), first, small)
	if err := cache.Warm(t.Context(), warmup.Options{}); err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(first.warmed, small.warmed) || first.used != 400 || small.used != 400 {
		t.Errorf("rank 0 warmed %v (%d bytes), rank 1 %v (%d)", first.warmed, first.used, small.warmed, small.used)
	}
	if got, err := cache.Run(t.Context(), prefill(1, 2000, 0), "step"); err != nil || got.card != "first" {
		t.Errorf("got %v, %v", got, err)
	}
	for _, want := range []string{`"shape":"(prefill, 1, 2000)","bucket":"(prefill, 1, 2048)","rank":1`, `"free_bytes":400,"message":"warmed 1/8"`, "left out 4 of 8"} {
		if !strings.Contains(log.String(), want) {
			t.Errorf("the log lacks %s:\n%s", want, &log)
		}
	}
}

func TestOneRanksFailureFailsTheWarmup(t *testing.T) {
	good, bad := &card{concurrency: 3}, &card{fail: func(b shape) error {
		if b == prefill(1, 1024, 0) {
			return fmt.Errorf("allocate: %w", device.ErrOutOfMemory)
		}
		return nil
	}}
	cache := newCache(largestFirst, zerolog.Nop(), good, bad)
	err := cache.Warm(t.Context(), warmup.Options{})
	if !errors.Is(err, device.ErrOutOfMemory) || !strings.Contains(err.Error(), "(prefill, 1, 1024): rank 1") || cache.Status().Ready {
		t.Errorf("got %v", err)
	}
	if err := cache.Close(); err != nil || good.used != 0 || bad.used != 0 {
		t.Errorf("Close: %v; the ranks hold %d and %d bytes", err, good.used, bad.used)
	}
}

func TestWarmRefusesABadBudget(t *testing.T) {
	for _, budget := range []warmup.Budget{{PromptRatio: new(1.5)}, {ReservedMem: new(-0.1)}, {DecodeStrategy: "fastest"}} {
		if err := newCache(nil, zerolog.Nop(), &card{}).Warm(t.Context(), warmup.Options{Budget: budget}); err == nil {
			t.Errorf("%+v passed", budget)
		}
	}
}

func TestGraphsThatAreHeldCountAgainstTheBudget(t *testing.T) {
	for name, test := range map[string]struct {
		total  int64
		budget warmup.Budget
	}{
		"bytes":                 {0, warmup.Budget{Bytes: 400}},
		"a share of the device": {4000, warmup.Budget{ReservedMem: new(0.1)}},
		"the free memory":       {470, warmup.Budget{}},
	} {
		t.Run(name, func(t *testing.T) {
			c, options := &card{total: test.total}, warmup.Options{Budget: test.budget}
			c.fail = func(shape) error {
				if len(c.compiled) == 3 {
					return errors.New("broken")
				}
				return nil
			}
			cache := newCache(largestFirst, zerolog.Nop(), c)
			if err := cache.Warm(t.Context(), options); err == nil {
				t.Fatal("the first warmup succeeded")
			}
			c.fail = nil
			if err := cache.Warm(t.Context(), options); err != nil || c.used != 400 {
				t.Errorf("the device holds %d bytes, want 400 (%v)", c.used, err)
			}
			if want := warm(t, largestFirst, test.budget, &card{total: test.total}).Status().Buckets; !slices.Equal(cache.Status().Buckets, want) {
				t.Errorf("kept %v, where one warmup keeps %v", cache.Status().Buckets, want)
			}
		})
	}
}
