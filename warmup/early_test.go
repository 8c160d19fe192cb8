package warmup_test

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/warmup"
)

var atCover = warmup.Options{ReadyAt: warmup.ReadyAtCover}

// untilWarm lets the fake clock run until any warmup behind the traffic has ended.
func untilWarm() { time.Sleep(24 * time.Hour) }

func TestTwoGraphsMakeTheDefaultSetReadyAndNoPassWaitsForACompile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &card{compileTime: time.Second}
		cache := newCache(rules.Default(), zerolog.Nop(), c)
		ctx, cancel := context.WithCancel(t.Context())
		if err := cache.Warm(ctx, atCover); err != nil {
			t.Fatal(err)
		}
		cancel() // it was for the start alone
		if s := cache.Status(); !s.Ready || !s.Warming || s.Graphs != 2 || s.ReadySeconds != 2 || s.WarmupSeconds != 0 {
			t.Fatalf("at ready the status is %+v", s)
		}

		for cache.Status().Warming {
			before := time.Now()
			for _, region := range rules.Admissible() {
				if got := mustRun(t, cache, region.Largest()); !region.Largest().Fits(got) {
					t.Fatalf("%v ran in %v", region.Largest(), got)
				}
			}
			if waited := time.Since(before); waited > 0 {
				t.Fatalf("the passes waited for %v", waited)
			}
			time.Sleep(700 * time.Millisecond)
		}

		// The end is that of a plain warmup: the merged bucket is gone, and each pass has its own.
		total := len(rules.Default())
		s := cache.Status()
		if s.RuntimeCompiles != 0 || s.Graphs != total || s.Done != total || c.used != int64(100*total) {
			t.Errorf("the device holds %d bytes, status %+v", c.used, s)
		}
		if s.ReadySeconds != 2 || s.WarmupSeconds != float64(total+1) || !slices.Equal(s.Buckets, rules.Default()) {
			t.Errorf("status %+v", s)
		}
		for _, bucket := range rules.Default() {
			if got := mustRun(t, cache, bucket); got != bucket {
				t.Errorf("%v ran in %v", bucket, got)
			}
		}
	})
}

func TestTheBucketsThatTrafficNeedsAreWarmedFirst(t *testing.T) {
	lookup := rules.Lookup(rules.Default())
	bucketOf := func(pass shape) shape { return rules.Default()[lookup(pass)] }
	earlier, now := decode(3, 40), prefill(1, 700, 0)

	synctest.Test(t, func(t *testing.T) {
		c := &card{compileTime: time.Second}
		cache := newCache(rules.Default(), zerolog.Nop(), c)
		options := atCover
		options.Expected = bucketing.Usage{earlier: 5000}
		mustWarm(t, cache, options)
		synctest.Wait() // the first compile behind the traffic has begun
		for range 50 {
			mustRun(t, cache, now)
		}
		untilWarm()
		want := []shape{bucketOf(earlier), bucketOf(now)}
		if got := c.warmedSoFar()[2:4]; !slices.Equal(got, want) {
			t.Errorf("after the cover came %v, want %v", got, want)
		}
	})
}

func TestAPassTakesTheCheapestWarmBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := newCache(largestFirst, zerolog.Nop(), &card{compileTime: time.Second})
		options := atCover
		options.Expected = bucketing.Usage{prefill(1, 500, 0): 1}
		mustWarm(t, cache, options)
		if got := mustRun(t, cache, prefill(1, 100, 0)); got != prefill(1, 2048, 0) {
			t.Errorf("at ready the pass ran in %v", got)
		}
		time.Sleep(1500 * time.Millisecond)
		if got := mustRun(t, cache, prefill(1, 100, 0)); got != prefill(1, 512, 0) {
			t.Errorf("one bucket later it ran in %v", got)
		}
		untilWarm()
	})
}

func TestStepsBesideAWarmupAreNotTimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := newCache(largestFirst, zerolog.Nop(), &card{compileTime: time.Second, runTime: time.Millisecond})
		timed := 0
		cache.OnTimed = func([]shape, time.Duration) { timed++ }
		mustWarm(t, cache, atCover)
		synctest.Wait()
		mustRun(t, cache, decode(128, 1024))
		untilWarm()
		mustRun(t, cache, decode(128, 1024))
		if timed != 1 {
			t.Errorf("%d passes were timed, want only the last", timed)
		}
	})
}

func TestReadyEarlyKeepsToTheBudgetAndNeverOverlapsAPass(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		buckets, budget := drawBucketsAndBudget(t)
		c := &card{size: growingSize}
		cache := newCache(buckets, zerolog.Nop(), c)
		options := atCover
		options.Budget.Bytes = budget
		mustWarm(t, cache, options)
		for warming := true; warming; runtime.Gosched() {
			status := cache.Status()
			warming = status.Warming
			if status.GraphBytes > budget {
				t.Fatalf("holds %d of %d bytes", status.GraphBytes, budget)
			}
			for _, bucket := range buckets {
				mustRun(t, cache, bucket)
			}
		}
		s := cache.Status()
		if s.RuntimeCompiles != 0 || c.overlapped || c.used != s.GraphBytes || s.Done != len(buckets) {
			t.Fatalf("holds %d bytes, overlapped: %t, status %+v", c.used, c.overlapped, s)
		}
		if s.Graphs != len(s.Buckets) {
			t.Fatalf("holds %d graphs for %v", s.Graphs, s.Buckets)
		}
	})
}

func TestACoverThatDoesNotFitMeansAPlainWarmup(t *testing.T) {
	var log strings.Builder
	staircase := []shape{prefill(1, 2048, 48), prefill(1, 128, 63), prefill(1, 128, 0)}
	c := &card{fail: func(bucket shape) error {
		if !slices.Contains(staircase, bucket) {
			return device.ErrOutOfMemory
		}
		return nil
	}}
	cache := newCache(staircase, zerolog.New(&log), c)
	mustWarm(t, cache, atCover)
	if s := cache.Status(); !s.Ready || s.Warming || s.Graphs != 3 || !strings.Contains(log.String(), "ready early") {
		t.Errorf("status %+v after:\n%s", s, &log)
	}
}

func TestAFailureBehindTheTrafficLeavesAServingCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		c := &card{compileTime: time.Second}
		c.fail = func(shape) error {
			if len(c.compiled) == 5 {
				return errBroken
			}
			return nil
		}
		cache := newCache(rules.Default(), zerolog.New(&log).Level(zerolog.ErrorLevel), c)
		mustWarm(t, cache, atCover)
		untilWarm()
		for _, bucket := range rules.Default() {
			mustRun(t, cache, bucket)
		}
		s := cache.Status()
		if !s.Ready || s.Warming || s.Graphs != 5 || s.RuntimeCompiles != 0 || !strings.Contains(log.String(), "broken") {
			t.Errorf("status %+v after:\n%s", s, &log)
		}
	})
}

func TestCloseEndsTheWarmupBehindTheTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &card{compileTime: time.Second}
		cache := newCache(rules.Default(), zerolog.Nop(), c)
		mustWarm(t, cache, atCover)
		time.Sleep(1500 * time.Millisecond)
		if err := cache.Close(); err != nil {
			t.Fatal(err)
		}
		if s := cache.Status(); c.used != 0 || len(c.compiled) != 4 || s.Ready || s.Warming || s.Graphs != 0 {
			t.Errorf("compiled %v and holds %d bytes, status %+v", c.compiled, c.used, s)
		}
	})
}

func TestWarmingAgainWaitsForAllThatIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &card{compileTime: time.Second}
		cache := newCache(rules.Default(), zerolog.Nop(), c)
		mustWarm(t, cache, atCover)
		mustWarm(t, cache, warmup.Options{})
		total := len(rules.Default())
		if s := cache.Status(); s.Warming || s.Graphs != total || len(c.compiled) != total+1 {
			t.Errorf("compiled %d graphs, status %+v", len(c.compiled), s)
		}
	})
}
