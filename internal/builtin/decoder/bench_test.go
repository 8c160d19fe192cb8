package decoder

import (
	"fmt"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
)

// Each phase has a small shape, one ten times as large, and its largest under the default limits.
var benchmarkShapes = []bucketing.Shape{
	bucketing.PrefillShape(1, 128, 0), bucketing.PrefillShape(1, 1280, 0), bucketing.PrefillShape(1, 2048, 48),
	bucketing.DecodeShape(2, 20), bucketing.DecodeShape(20, 200), bucketing.DecodeShape(128, 8192),
}

func forEachShape(b *testing.B, measure func(*testing.B, *rig, bucketing.Shape)) {
	for _, name := range Devices() {
		for _, shape := range benchmarkShapes {
			label := fmt.Sprintf("%s/%v-%dx%d-%d", name, shape.Phase, shape.Batch, shape.Query, shape.Blocks)
			b.Run(label, func(b *testing.B) {
				measure(b, openRig(b, Options{Device: name, Limits: builtin.DefaultLimits()}), shape)
			})
		}
	}
}

func BenchmarkStep(b *testing.B) {
	forEachShape(b, func(b *testing.B, r *rig, shape bucketing.Shape) {
		batch := Fill(shape, r.limits)
		r.run(shape, batch...)
		for b.Loop() {
			r.run(shape, batch...)
		}
		b.ReportMetric(float64(r.graph(shape).Bytes())/(1<<20), "graph-MiB")
	})
}

func BenchmarkCompile(b *testing.B) {
	forEachShape(b, func(b *testing.B, r *rig, shape bucketing.Shape) {
		for b.Loop() {
			if err := r.graph(shape).Free(); err != nil {
				b.Fatal(err)
			}
			clear(r.graphs)
		}
	})
}
