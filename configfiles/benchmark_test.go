package configfiles

import (
	"path/filepath"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func manyShapes(count int) bucketing.Usage {
	usage := bucketing.Usage{}
	for i := range count {
		usage[[]bucketing.Shape{decode(1+i%128, i/7), prefill(1, 2+i%2047, i/2047)}[i%2]] += int64(1 + i%50)
	}
	return usage
}

// atTwoSizes times what prepare returns, for a usual number of shapes and for ten times as many.
func atTwoSizes(b *testing.B, usual int, prepare func(b *testing.B, usage bucketing.Usage) func() error) {
	for i, name := range []string{"1x", "10x"} {
		b.Run(name, func(b *testing.B) {
			work := prepare(b, manyShapes(usual*(1+9*i)))
			for b.Loop() {
				must(b, work())
			}
		})
	}
}

func BenchmarkReadFile(b *testing.B) {
	for _, format := range formats {
		b.Run(format[1:], func(b *testing.B) {
			atTwoSizes(b, 240, func(b *testing.B, usage bucketing.Usage) func() error {
				path := filepath.Join(b.TempDir(), "b"+format)
				must(b, WriteFile(path, File{Origin: running, Buckets: usage.Shapes()}))
				return func() error {
					_, err := ReadFile(path)
					return err
				}
			})
		})
	}
}

func BenchmarkReadUsage(b *testing.B) {
	atTwoSizes(b, 20_000, func(b *testing.B, usage bucketing.Usage) func() error {
		path := filepath.Join(b.TempDir(), "b.usage.csv")
		must(b, WriteUsage(path, NewRecording(running, "a", usage)))
		return func() error {
			_, err := ReadUsage(path)
			return err
		}
	})
}

// BenchmarkUpdate is the save that a calibration makes every second.
func BenchmarkUpdate(b *testing.B) {
	atTwoSizes(b, 20_000, func(b *testing.B, usage bucketing.Usage) func() error {
		store := newStore(filepath.Join(b.TempDir(), "b.yaml"))
		_, err := store.Add(b.Context(), Traffic{Usage: usage, Used: manyShapes(100).Shapes()})
		must(b, err)
		return func() error {
			_, err := step(b, store, 1)
			return err
		}
	})
}

// BenchmarkUpdateWithTimes is that save with a linear own list, and times for a hundredth of the shapes.
func BenchmarkUpdateWithTimes(b *testing.B) {
	atTwoSizes(b, 20_000, func(b *testing.B, usage bucketing.Usage) func() error {
		store := newStore(filepath.Join(b.TempDir(), "b.yaml"))
		store.Origin.OwnList = linearList()
		times := bucketing.Times{}
		for bucket := range manyShapes(len(usage) / 100) {
			histogram := bucketing.Histogram{}
			for bin := range 20 {
				histogram[bin] = 1000
			}
			times[bucket] = bucketing.Timing{Steps: histogram, WarmupSeconds: 1.5, GraphBytes: 1 << 20}
		}
		_, err := store.Add(b.Context(), Traffic{Usage: usage, Times: times, Used: manyShapes(100).Shapes()})
		must(b, err)
		return func() error {
			_, err := step(b, store, 1)
			return err
		}
	})
}

func BenchmarkMerge(b *testing.B) {
	atTwoSizes(b, 20_000, func(_ *testing.B, usage bucketing.Usage) func() error {
		replicas := make([]Input[Recording], 8)
		for i := range replicas {
			replicas[i].Value = NewRecording(running, NewRunID(), usage)
		}
		return func() error {
			_, _, err := Merge(replicas...)
			return err
		}
	})
}
