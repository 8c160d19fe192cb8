package calibrate

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func TestRecorderCountsAnyValidShape(t *testing.T) {
	shapes := rapid.Custom(func(t *rapid.T) bucketing.Shape {
		return bucketing.Shape{
			Phase: bucketing.Phase(rapid.IntRange(0, 1).Draw(t, "phase")), Batch: rapid.IntRange(0, bucketing.MaxBatch+1).Draw(t, "batch"),
			Query: rapid.IntRange(1, bucketing.MaxQuery+1).Draw(t, "query"), Blocks: rapid.IntRange(-1, bucketing.MaxBlocks+1).Draw(t, "blocks"),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		var recorder Recorder
		want := bucketing.Usage{}
		for _, shape := range rapid.SliceOf(shapes).Draw(t, "shapes") {
			if recorder.Record(shape); shape.Validate() == nil {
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
		if shapes[i] = bucketing.DecodeShape(batch, batch+random.IntN(20*batch)); i%10 == 0 {
			shapes[i] = bucketing.PrefillShape(1, 1+random.IntN(2048), random.IntN(32))
		}
	}
	return shapes
}

// BenchmarkStep takes its shapes in random order. An hour of a production trace has about 5,000.
func BenchmarkStep(b *testing.B) {
	config, err := NewConfig(envOf(b), bucketing.Limits{})
	if err != nil {
		b.Fatal(err)
	}
	for _, n := range []int{5000, 50000} {
		shapes := traffic(n)
		each := func(b *testing.B, step func(bucketing.Shape)) {
			for _, shape := range shapes {
				step(shape)
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				if i == n {
					i = 0
				}
				step(shapes[i])
			}
		}
		b.Run(fmt.Sprintf("lookup+record/shapes=%d", n), func(b *testing.B) {
			var recorder Recorder
			lookup := config.Rules.Lookup(config.Rules.Default())
			each(b, func(shape bucketing.Shape) {
				if lookup(shape) >= 0 {
					recorder.Record(shape)
				}
			})
		})
		b.Run(fmt.Sprintf("Runtime.Run/shapes=%d", n), func(b *testing.B) {
			r, ctx := start(b, config), b.Context()
			each(b, func(shape bucketing.Shape) {
				if _, err := r.Run(ctx, shape, 0); err != nil {
					b.Fatal(err)
				}
			})
		})
	}
}
