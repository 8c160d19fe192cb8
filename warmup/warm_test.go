package warmup_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/warmup"
)

func TestWarmRunsEachBucketOnceLargestFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &card{concurrency: 4, compileTime: time.Second}
		cache := newCache(largestFirst, zerolog.Nop(), c)
		var reported []shape
		mustWarm(t, cache, warmup.Options{OnProgress: func(p warmup.Progress) {
			reported = append(reported, p.Bucket)
			if status := cache.Status(); status.Ready || status.Done != len(reported) || p.Total != 8 {
				t.Errorf("at %+v the status is %+v", p, status)
			}
		}})
		if !slices.Equal(c.warmed, largestFirst) || !slices.Equal(reported, largestFirst) {
			t.Errorf("ran %v and reported %v, want %v", c.warmed, reported, largestFirst)
		}
		s := cache.Status()
		if !s.Ready || s.Graphs != 8 || s.GraphBytes != 800 || s.WarmupSeconds != 2 || s.ReadySeconds != 2 {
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

func TestTheBucketsWarmupTimesAddUpToTheWarmup(t *testing.T) {
	for _, c := range []*card{
		{concurrency: 1, compileTime: time.Second, runTime: time.Millisecond},
		{concurrency: 4, compileTime: time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			cache := newCache(largestFirst, zerolog.Nop(), c)
			var total time.Duration
			var bytes int64
			cache.OnWarm = func(_ shape, took time.Duration, size int64) {
				total += took
				bytes += size
			}
			mustWarm(t, cache, warmup.Options{})
			if status := cache.Status(); total.Seconds() != status.WarmupSeconds || bytes != 800 {
				t.Errorf("%d at once: the buckets took %v and %d bytes, status %+v", c.concurrency, total, bytes, status)
			}
		})
	}
}

func TestBudget(t *testing.T) {
	cover := []shape{prefill(1, 2048, 0), decode(128, 1024)}
	for name, test := range map[string]struct {
		card   *card
		budget warmup.Budget
		extra  []shape // what is kept besides the cover
	}{
		"the cover goes last": {&card{}, warmup.Budget{Bytes: 250}, nil},
		"all to decode": {
			&card{}, warmup.Budget{Bytes: 400, PromptRatio: new(0.0)},
			[]shape{decode(128, 512), decode(8, 128)},
		},
		"all to prompts": {
			&card{}, warmup.Budget{Bytes: 400, PromptRatio: new(1.0)},
			[]shape{prefill(1, 128, 0), prefill(1, 512, 0)},
		},
		"least decode first": {
			&card{}, warmup.Budget{Bytes: 300, DecodeStrategy: warmup.MinTokens},
			[]shape{decode(8, 128)},
		},
		"what decode leaves goes to prompts": {
			&card{}, warmup.Budget{Bytes: 600, PromptRatio: new(0.0)},
			[]shape{decode(128, 512), decode(8, 128), decode(8, 512), prefill(1, 128, 0)},
		},
		"a share of the device": {
			&card{total: 3000}, warmup.Budget{ReservedMem: new(0.1)},
			[]shape{decode(128, 512)},
		},
		"sizes from free memory": {
			&card{total: 340, hidesSizes: true}, warmup.Budget{},
			[]shape{decode(128, 512)},
		},
	} {
		t.Run(name, func(t *testing.T) {
			cache := warmCache(t, largestFirst, test.budget, test.card)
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

// growingSize is a graph size that rises with the bucket.
func growingSize(bucket shape) int64 { return int64(100 + bucket.Batch*bucket.Query + bucket.Blocks) }

// drawBucketsAndBudget draws some default buckets, and a budget that holds those that fit in no other.
func drawBucketsAndBudget(t *rapid.T) (buckets []shape, budget int64) {
	buckets = rapid.SliceOfNDistinct(rapid.SampledFrom(rules.Default()), 1, 40, rapid.ID).Draw(t, "buckets")
	budget = rapid.Int64Range(0, 20000).Draw(t, "spare")
	for _, bucket := range buckets {
		holdsIt := func(other shape) bool { return other != bucket && bucket.Fits(other) }
		if !slices.ContainsFunc(buckets, holdsIt) {
			budget += growingSize(bucket)
		}
	}
	return buckets, budget
}

func TestAnyBudgetThatHoldsTheCoverLeavesNothingToCompile(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		buckets, budget := drawBucketsAndBudget(t)
		c := &card{size: growingSize, concurrency: 2}
		cache := newCache(buckets, zerolog.Nop(), c)
		mustWarm(t, cache, warmup.Options{Budget: warmup.Budget{Bytes: budget}})
		for _, bucket := range buckets {
			mustRun(t, cache, bucket)
		}
		s := cache.Status()
		if s.RuntimeCompiles != 0 || c.used > budget || c.used != s.GraphBytes || s.Done != len(buckets) {
			t.Fatalf("holds %d of %d bytes, status %+v", c.used, budget, s)
		}
	})
}

func TestRanksAgreeWithinTheSmallestBudget(t *testing.T) {
	var log strings.Builder
	first := &card{name: "first", total: 10000}
	small := &card{name: "small", total: 500}
	cache := newCache(largestFirst, zerolog.New(&log), first, small)
	mustWarm(t, cache, warmup.Options{})
	if !slices.Equal(first.warmed, small.warmed) || first.used != 400 || small.used != 400 {
		t.Errorf("rank 0 warmed %v (%d bytes), rank 1 %v (%d)", first.warmed, first.used, small.warmed, small.used)
	}
	if got, err := cache.Run(t.Context(), prefill(1, 2000, 0), "step"); err != nil || got.card != "first" {
		t.Errorf("got %v, %v", got, err)
	}
	for _, want := range []string{
		`"shape":"(prefill, 1, 2000)","bucket":"(prefill, 1, 2048)","rank":1`,
		`"free_bytes":400,"message":"warmed 1/8"`,
		"left out 4 of 8",
	} {
		if !strings.Contains(log.String(), want) {
			t.Errorf("the log lacks %s:\n%s", want, &log)
		}
	}
}

func TestOneRanksFailureFailsTheWarmup(t *testing.T) {
	good := &card{concurrency: 3}
	bad := &card{fail: func(bucket shape) error {
		if bucket == prefill(1, 1024, 0) {
			return fmt.Errorf("allocate: %w", device.ErrOutOfMemory)
		}
		return nil
	}}
	cache := newCache(largestFirst, zerolog.Nop(), good, bad)
	err := cache.Warm(t.Context(), warmup.Options{})
	if !errors.Is(err, device.ErrOutOfMemory) || !strings.Contains(err.Error(), "(prefill, 1, 1024): rank 1") {
		t.Errorf("got %v", err)
	}
	if cache.Status().Ready {
		t.Error("the cache is ready")
	}
	if err := cache.Close(); err != nil || good.used != 0 || bad.used != 0 {
		t.Errorf("Close: %v; the ranks hold %d and %d bytes", err, good.used, bad.used)
	}
}

func TestAStrictWarmupIsNeverReadyWithAHole(t *testing.T) {
	for _, readyAt := range []warmup.ReadyAt{warmup.ReadyAtAll, warmup.ReadyAtCover} {
		for bytes, wantReady := range map[int64]bool{150: false, 250: true} { // the cover takes 200
			cache := newCache(largestFirst, zerolog.Nop(), &card{})
			options := warmup.Options{Strict: true, ReadyAt: readyAt, Budget: warmup.Budget{Bytes: bytes}}
			err := cache.Warm(t.Context(), options)
			if cache.Status().Ready != wantReady || errors.Is(err, device.ErrOutOfMemory) == wantReady {
				t.Errorf("ready at %s with %d bytes: %v, status %+v", readyAt, bytes, err, cache.Status())
			}
			if err := cache.Close(); err != nil {
				t.Error(err)
			}
		}
	}
}

func TestWarmRefusesBadOptions(t *testing.T) {
	for _, options := range []warmup.Options{
		{Budget: warmup.Budget{PromptRatio: new(1.5)}},
		{Budget: warmup.Budget{ReservedMem: new(-0.1)}},
		{Budget: warmup.Budget{DecodeStrategy: "fastest"}},
		{ReadyAt: "once"},
	} {
		if err := newCache(nil, zerolog.Nop(), &card{}).Warm(t.Context(), options); err == nil {
			t.Errorf("%+v passed", options)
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
			c := &card{total: test.total}
			c.fail = func(shape) error {
				if len(c.compiled) == 3 {
					return errBroken
				}
				return nil
			}
			options := warmup.Options{Budget: test.budget}
			cache := newCache(largestFirst, zerolog.Nop(), c)
			if err := cache.Warm(t.Context(), options); err == nil {
				t.Fatal("the first warmup succeeded")
			}

			c.fail = nil
			mustWarm(t, cache, options)
			if c.used != 400 {
				t.Errorf("the device holds %d bytes, want 400", c.used)
			}
			want := warmCache(t, largestFirst, test.budget, &card{total: test.total}).Status().Buckets
			if got := cache.Status().Buckets; !slices.Equal(got, want) {
				t.Errorf("kept %v, where one warmup keeps %v", got, want)
			}
		})
	}
}
