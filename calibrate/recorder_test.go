package calibrate

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

func TestRecorderCountsAnyValidShape(t *testing.T) {
	shapes := rapid.Custom(func(t *rapid.T) bucketing.Shape {
		return bucketing.Shape{
			Phase:  bucketing.Phase(rapid.IntRange(0, 1).Draw(t, "phase")),
			Batch:  rapid.IntRange(0, bucketing.MaxBatch+1).Draw(t, "batch"),
			Query:  rapid.IntRange(1, bucketing.MaxQuery+1).Draw(t, "query"),
			Blocks: rapid.IntRange(-1, bucketing.MaxBlocks+1).Draw(t, "blocks"),
		}
	})
	seeded.Check(t, func(t *rapid.T) {
		var recorder Recorder
		want := bucketing.Usage{}
		for _, shape := range rapid.SliceOf(shapes).Draw(t, "shapes") {
			recorder.Record(shape)
			if shape.Validate() == nil {
				want[shape]++
			}
		}
		if got := recorder.Usage(); !maps.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestRecorderLosesNothingWhileItGrows(t *testing.T) {
	const writers = 8
	shapes, want := traffic(40000), bucketing.Usage{}
	for _, shape := range shapes {
		want[shape] += writers
	}
	var recorder Recorder
	var all sync.WaitGroup
	for range writers {
		all.Go(func() {
			for _, shape := range shapes {
				recorder.Record(shape)
			}
		})
		all.Go(func() { recorder.Usage() })
	}
	all.Wait()
	if got := recorder.Usage(); !maps.Equal(got, want) {
		t.Errorf("got %d steps of %d shapes, want %d of %d", got.Steps(), len(got), want.Steps(), len(want))
	}
}

func TestAStepAllocatesNothing(t *testing.T) {
	r, shape := start(t, configFor(t)), bucketing.DecodeShape(3, 7)
	if n := testing.AllocsPerRun(100, func() { run(t, r, shape) }); n != 0 {
		t.Errorf("%v allocations a step", n)
	}
}

// traffic draws shapes that are admissible under the built-in limits, a tenth of them prefills.
func traffic(n int) []bucketing.Shape {
	random, shapes := rand.New(rand.NewPCG(1, 2)), make([]bucketing.Shape, n)
	for i := range shapes {
		batch := 1 + random.IntN(128)
		shapes[i] = bucketing.DecodeShape(batch, batch+random.IntN(20*batch))
		if i%10 == 0 {
			shapes[i] = bucketing.PrefillShape(1, 1+random.IntN(2048), random.IntN(32))
		}
	}
	return shapes
}

// scheduled lists the shapes of n passes as a busy server runs them, one after another.
func scheduled(rules bucketing.Rules, n int) (shapes []bucketing.Shape) {
	random := rand.New(rand.NewPCG(1, 2))
	s := must(scheduler.New(scheduler.Config{Limits: rules.Limits()}))
	splitter := scheduler.NewSplitter(rules)
	for len(shapes) < n {
		load := 0.02 + 0.4*float64(len(shapes))/float64(n)
		if s.Idle() || random.Float64() < load {
			must(0, s.Add(&scheduler.Sequence{Prompt: 1 + random.IntN(3000), Output: 1 + random.IntN(500)}))
		}
		for _, pass := range splitter.Split(s.Schedule()) {
			shapes = append(shapes, pass.Shape)
		}
		s.Complete()
	}
	return shapes[:n]
}

// BenchmarkStep times a step's bookkeeping, alone and as all of [Runtime.Run] around a graph that
// does nothing. Shapes in random order are the worst case for the processor's caches.
func BenchmarkStep(b *testing.B) {
	config := must(NewConfig(envOf(b), bucketing.Limits{}))
	for _, steps := range []struct {
		name   string
		shapes []bucketing.Shape
	}{
		{"scheduled-1x", scheduled(config.Rules, 50_000)},
		{"scheduled-10x", scheduled(config.Rules, 500_000)},
		{"random", traffic(50_000)},
	} {
		each := func(b *testing.B, step func(bucketing.Shape)) {
			for _, shape := range slices.Repeat(steps.shapes, 2) { // until the tables have stopped growing
				step(shape)
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				if i == len(steps.shapes) {
					i = 0
				}
				step(steps.shapes[i])
			}
			b.ReportMetric(float64(len(bucketing.NewSet(steps.shapes...))), "shapes")
		}
		b.Run("lookup+record/"+steps.name, func(b *testing.B) {
			var recorder Recorder
			lookup := config.Rules.Lookup(config.Rules.Default())
			each(b, func(shape bucketing.Shape) {
				if lookup(shape) >= 0 {
					recorder.Record(shape)
				}
			})
		})
		b.Run("Runtime.Run/"+steps.name, func(b *testing.B) {
			r, ctx := start(b, config), b.Context()
			each(b, func(shape bucketing.Shape) {
				if _, err := r.Run(ctx, shape, 0); err != nil {
					b.Fatal(err)
				}
			})
		})
	}
}

// BenchmarkSave times the save that a calibration makes each second, when its buckets are unchanged.
func BenchmarkSave(b *testing.B) {
	for _, n := range []int{10_000, 100_000} {
		b.Run(fmt.Sprintf("shapes=%d", n), func(b *testing.B) {
			config := must(NewConfig(calibrating(b, tempPath(b, "b.yaml")).Env, bucketing.Limits{}))
			s := must(NewSaver(config.Env, config.origin(), config.Log))
			must(0, errors.Join(s.Use(config.Rules, config.Rules.Default()), s.Close())) // so that only this loop saves
			for _, shape := range traffic(n) {
				s.Record(shape)
			}
			must(0, errors.Join(s.save()))
			for b.Loop() {
				s.Record(decode(1, 1))
				must(0, errors.Join(s.save()))
			}
		})
	}
}
