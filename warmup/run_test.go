package warmup_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/warmup"
)

func TestAPassPadsUpToAWarmBucket(t *testing.T) {
	cache := warmCache(t, largestFirst, warmup.Budget{}, &card{})
	got := mustRun(t, cache, decode(128, 896))
	if got != decode(128, 1024) || cache.Status().RuntimeCompiles != 0 {
		t.Errorf("ran in %v, status %+v", got, cache.Status())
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
				got, err := cache.Run(t.Context(), prefill(1, 100+i, 0), "step")
				if err != nil || got.bucket != prefill(1, 128, 0) {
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
		warnings := strings.Count(log.String(), "Configuration: (prefill, 1, 128) was not warmed-up!")
		if len(c.compiled) != 1 || cache.Status().RuntimeCompiles != 1 || warnings != 1 {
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
	mustRun(t, cache, decode(1, 1))
}

// graphless are rules under which a pass that has no bucket runs as it is, without a graph.
type graphless struct{ bucketing.Rules }

func (graphless) Fallback(pass shape) (shape, bool) { return pass, false }

// eagerCard is a card that can run a pass without compiling it.
type eagerCard struct{ *card }

func (c eagerCard) RunEager(_ context.Context, pass shape, _ string) (answer, error) {
	return answer{c.name, pass}, nil
}

func TestPassesWithoutAGraphLeaveTheCacheAsItIs(t *testing.T) {
	const misses = 50
	for name, test := range map[string]struct {
		backend            func(*card) device.Backend[string, answer]
		compiles, warnings int
	}{
		"a backend that runs them eagerly": {
			backend: func(c *card) device.Backend[string, answer] { return eagerCard{c} },
		},
		"a backend that only compiles": {
			backend:  func(c *card) device.Backend[string, answer] { return c },
			compiles: misses,
			warnings: 1,
		},
	} {
		t.Run(name, func(t *testing.T) {
			var log strings.Builder
			c := &card{}
			logger := zerolog.New(&log).Level(zerolog.WarnLevel)
			cache := warmup.New(graphless{rules}, bucketing.Set{prefill(1, 128, 0)}, logger, test.backend(c))
			recorded := 0
			cache.OnStep = func(shape) { recorded++ }
			mustWarm(t, cache, warmup.Options{})

			for i := range misses {
				pass := prefill(1, 200+i, 0)
				if got := mustRun(t, cache, pass); got != pass {
					t.Fatalf("%v ran in %v", pass, got)
				}
			}
			s := cache.Status()
			if s.Graphs != 1 || c.used != 100 || s.RuntimeCompiles != 0 || s.EagerSteps != misses || recorded != misses {
				t.Errorf("the device holds %d bytes, %d passes were recorded, status %+v", c.used, recorded, s)
			}
			if len(c.compiled) != 1+test.compiles || strings.Count(log.String(), "\n") != test.warnings {
				t.Errorf("compiled %d graphs and logged:\n%s", len(c.compiled), &log)
			}
		})
	}
}

// reusing are rules under which a bucket that is compiled on a miss joins the set.
type reusing struct{ bucketing.Rules }

func (reusing) Traits() bucketing.Traits { return bucketing.Traits{ReusesFallbacks: true} }

func TestMissesGoWhereARouterSendsThem(t *testing.T) {
	decodes := bucketing.Set{decode(8, 128)}
	for wantCompiles, rules := range map[int]bucketing.Rules{5: rules, 1: reusing{rules}} {
		cache := warmup.New[string, answer](rules, decodes, zerolog.Nop(), &card{})
		mustWarm(t, cache, warmup.Options{})
		router := bucketing.NewRouter(rules, decodes)
		for _, tokens := range []int{2000, 1000, 500, 250, 100} {
			route := router.Route(prefill(1, tokens, 0))
			router = router.After(route)
			if got := mustRun(t, cache, prefill(1, tokens, 0)); got != route.Bucket {
				t.Errorf("%T: %d tokens ran in %v, want %v", rules, tokens, got, route.Bucket)
			}
		}
		if got := cache.Status().RuntimeCompiles; got != wantCompiles {
			t.Errorf("%T: %d compiles, want %d", rules, got, wantCompiles)
		}
	}
}

// timedStep is one call of [warmup.Cache.OnTimed].
type timedStep struct {
	Buckets []shape
	Took    time.Duration
}

func TestOnlyWholeUndisturbedStepsAreTimed(t *testing.T) {
	const pass = 10 * time.Millisecond
	small, miss := decode(1, 1), prefill(1, 128, 7)
	for name, test := range map[string]struct {
		traffic func(t *testing.T, c *cache)
		want    []timedStep
	}{
		"lone passes, without the gap between them": {
			traffic: func(t *testing.T, c *cache) {
				mustRun(t, c, small)
				time.Sleep(time.Minute)
				mustRun(t, c, small)
			},
			want: []timedStep{{[]shape{decode(8, 128)}, pass}, {[]shape{decode(8, 128)}, pass}},
		},
		"a step, until its results are read": {
			traffic: func(t *testing.T, c *cache) {
				step := c.BeginStep()
				runAll(t, step, "step", small, prefill(1, 500, 0))
				time.Sleep(3 * pass)
				step.End()
			},
			want: []timedStep{{[]shape{decode(8, 128), prefill(1, 512, 0)}, 5 * pass}},
		},
		"not the step that compiles, but the next": {
			traffic: func(t *testing.T, c *cache) {
				for range 2 {
					step := c.BeginStep()
					runAll(t, step, "step", small, miss)
					step.End()
				}
			},
			want: []timedStep{{[]shape{decode(8, 128), fallbackOf(miss)}, 2 * pass}},
		},
		"not a lone pass that compiles": {
			traffic: func(t *testing.T, c *cache) { mustRun(t, c, miss) },
		},
		"not a failure, nor an empty step": {
			traffic: func(t *testing.T, c *cache) {
				step := c.BeginStep()
				runAll(t, step, failingStep, small)
				step.End()
				c.BeginStep().End()
				if _, err := c.Run(t.Context(), small, failingStep); err == nil {
					t.Error("the pass did not fail")
				}
			},
		},
		"not passes that overlap": {
			traffic: func(t *testing.T, c *cache) {
				var callers sync.WaitGroup
				callers.Go(func() { mustRun(t, c, small) })
				time.Sleep(pass / 2)
				mustRun(t, c, small)
				callers.Wait()
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				cache := newCache(largestFirst, zerolog.Nop(), &card{compileTime: time.Second, runTime: pass})
				var got []timedStep
				cache.OnTimed = func(buckets []shape, took time.Duration) {
					got = append(got, timedStep{slices.Clone(buckets), took})
				}
				mustWarm(t, cache, warmup.Options{})
				test.traffic(t, cache)
				if diff := cmp.Diff(test.want, got); diff != "" {
					t.Error(diff)
				}
			})
		})
	}
}

func runAll(t *testing.T, step *warmup.Step[string, answer], in string, passes ...shape) {
	t.Helper()
	for _, pass := range passes {
		if _, err := step.Run(t.Context(), pass, in); (err != nil) != (in == failingStep) {
			t.Fatalf("run %v on %q: %v", pass, in, err)
		}
	}
}

func fallbackOf(pass shape) shape {
	bucket, _ := rules.Fallback(pass)
	return bucket
}

func TestAGraphThatOnlyQueuesItsWorkIsNotTimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := newCache(largestFirst, zerolog.Nop(), &card{runTime: 5 * time.Microsecond})
		cache.OnTimed = func(_ []shape, took time.Duration) { t.Errorf("a pass of %v was timed", took) }
		mustWarm(t, cache, warmup.Options{})
		mustRun(t, cache, decode(1, 1))
	})
}

func TestACompileOnFirstUseIsReportedAsAWarmup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := newCache(largestFirst, zerolog.Nop(), &card{compileTime: time.Second, runTime: time.Millisecond})
		var got []timedStep
		cache.OnWarm = func(bucket shape, took time.Duration, _ int64) {
			got = append(got, timedStep{[]shape{bucket}, took})
		}
		mustWarm(t, cache, warmup.Options{Skip: true})
		mustRun(t, cache, decode(1, 1))
		mustRun(t, cache, decode(1, 1))
		if diff := cmp.Diff([]timedStep{{[]shape{decode(8, 128)}, 1001 * time.Millisecond}}, got); diff != "" {
			t.Error(diff)
		}
	})
}
