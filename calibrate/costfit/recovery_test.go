package costfit

import (
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

const blockSize = 128

// costFunc is a device, as the true time of each bucket.
type costFunc func(bucketing.Shape) float64

// madeUp is a device that is nothing like the reference: a hundred times faster, and bound by compute.
var madeUp = &bucketing.CostModel{
	BlockSize: blockSize,
	Step: bucketing.Formula{
		Prefill: []bucketing.Term{
			{Rate: 0.3}, {Feature: bucketing.Tokens, Rate: 0.004}, {Feature: bucketing.Attention, Rate: 1e-6},
		},
		Decode: []bucketing.Term{
			{Rate: 0.2}, {Feature: bucketing.Sequences, Rate: 0.01}, {Feature: bucketing.Context, Rate: 1e-5},
		},
	},
}

// withCliffs makes a device much slower past some sizes, as when a kernel stops fitting in a cache.
func withCliffs(cost costFunc) costFunc {
	return func(bucket bucketing.Shape) float64 {
		millis := cost(bucket)
		if bucket.Batch > 16 || bucket.Query > 512 {
			millis *= 1.6
		}
		if bucket.Phase == bucketing.Decode && bucket.Blocks > 700 {
			millis *= 1.3
		}
		return millis
	}
}

// A host turns the true time of a step into the one that is reported.
type host func(random *rand.Rand, millis float64) float64

func quietHost(random *rand.Rand, millis float64) float64 {
	return millis * math.Exp(0.02*random.NormFloat64())
}

// busyHost also delays two steps in five, on average by their own length.
func busyHost(random *rand.Rand, millis float64) float64 {
	if random.Float64() < 0.4 {
		millis += millis * random.ExpFloat64()
	}
	return quietHost(random, millis)
}

// lateHost is busy while the device works ahead of it. It sees two steps in five end late, on average
// by a third of their length, and so sees the next step take that much less.
func lateHost() host {
	var wasLate float64
	return func(random *rand.Rand, millis float64) float64 {
		var late float64
		if random.Float64() < 0.4 {
			late = millis * random.ExpFloat64() / 3
		}
		seen := max(quietHost(random, millis)+late-wasLate, millis/10)
		wasLate = late
		return seen
	}
}

// scheduleSteps returns the buckets of each step that the built-in engine runs under a load that
// rises from idle to saturation.
func scheduleSteps(t testing.TB, count int) [][]bucketing.Shape {
	t.Helper()
	rules, err := builtin.New(bucketing.Limits{}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	queue, err := scheduler.New(scheduler.Config{Limits: rules.Limits()})
	if err != nil {
		t.Fatal(err)
	}
	router := bucketing.NewRouter(rules, rules.Default())
	splitter := scheduler.NewSplitter(rules)
	random := rand.New(rand.NewPCG(1, 2))

	steps := make([][]bucketing.Shape, count)
	for i := range steps {
		arrivalChance := 0.01 + 0.5*math.Pow(float64(i)/float64(count), 2)
		if queue.Idle() || random.Float64() < arrivalChance {
			sequence := &scheduler.Sequence{Prompt: 1 + random.IntN(3000), Output: 1 + random.IntN(500)}
			if err := queue.Add(sequence); err != nil {
				t.Fatal(err)
			}
		}
		for _, pass := range splitter.Split(queue.Schedule()) {
			steps[i] = append(steps[i], router.Route(pass.Shape).Bucket)
		}
		queue.Complete()
	}
	return steps
}

// record times whole steps, as an engine with its warmup off reports them: the first step in a bucket
// holds its compile. It takes the times as often as a saver would.
func record(steps [][]bucketing.Shape, truth costFunc, disturb host) bucketing.Times {
	const compileMillis, stepsPerSave = 5000, 500

	random := rand.New(rand.NewPCG(3, 4))
	collector := NewCollector(blockSize)
	compiled := map[bucketing.Shape]bool{}
	times := bucketing.Times{}
	for i, buckets := range steps {
		var millis float64
		for _, bucket := range buckets {
			millis += truth(bucket)
			if !compiled[bucket] {
				millis += compileMillis
				compiled[bucket] = true
			}
		}
		collector.AddStep(buckets, duration(disturb(random, millis)))
		if i%stepsPerSave == 0 {
			times.Add(collector.Take())
		}
	}
	times.Add(collector.Take())
	return times
}

func duration(millis float64) time.Duration { return time.Duration(millis * float64(time.Millisecond)) }

// checkRecovery wants every bucket that ran at least 30 times within 10% of its true time, and the
// error over all buckets, weighted by their time, within 3%.
func checkRecovery(t *testing.T, steps [][]bucketing.Shape, smooth costFunc) {
	const often = 30

	passes := bucketing.Usage{}
	for _, buckets := range steps {
		for _, bucket := range buckets {
			passes[bucket]++
		}
	}
	for _, scenario := range []struct {
		name  string
		truth costFunc
		host  host
	}{
		{"smooth and quiet", smooth, quietHost},
		{"cliffs and quiet", withCliffs(smooth), quietHost},
		{"cliffs and busy", withCliffs(smooth), busyHost},
		{"cliffs and late", withCliffs(smooth), lateHost()},
	} {
		model := FromTimes(record(steps, scenario.truth, scenario.host), blockSize)
		var worst, apart, total float64
		for _, bucket := range passes.Shapes() {
			got, want := model.StepMillis(bucket), scenario.truth(bucket)
			apart += float64(passes[bucket]) * math.Abs(got-want)
			total += float64(passes[bucket]) * want
			if passes[bucket] < often {
				continue
			}
			worst = max(worst, math.Abs(got/want-1))
			if math.Abs(got/want-1) > 0.1 {
				t.Errorf("%s: %v ran %d times, and costs %.4g, want %.4g", scenario.name, bucket, passes[bucket], got, want)
			}
		}
		t.Logf("%s: %d buckets; mean error %.1f%%, worst %.1f%%", scenario.name, len(passes), 100*apart/total, 100*worst)
		if apart > 0.03*total {
			t.Errorf("%s: the mean error is over 3%%", scenario.name)
		}
	}
}

func TestRecoversAMadeUpDevice(t *testing.T) {
	checkRecovery(t, scheduleSteps(t, 20_000), madeUp.StepMillis)
}

// TestFiguresRecovery prints the errors that docs/costs.md gives.
func TestFiguresRecovery(t *testing.T) {
	paths, err := filepath.Glob(filepath.Join(sharedtest.Path(t, "costs"), "*.yaml"))
	if err != nil || len(paths) == 0 {
		t.Fatalf("found %v: %v", paths, err)
	}
	steps := scheduleSteps(t, 20_000)
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			cost, err := configfiles.ReadCost(path, blockSize)
			if err != nil {
				t.Fatal(err)
			}
			checkRecovery(t, steps, cost.StepMillis)
		})
	}
}

func BenchmarkCollect(b *testing.B) {
	for _, count := range []int{10_000, 100_000} {
		steps := scheduleSteps(b, count)
		b.Run(fmt.Sprint("steps=", count), func(b *testing.B) {
			for b.Loop() {
				record(steps, madeUp.StepMillis, busyHost)
			}
		})
	}
}

func BenchmarkFromTimes(b *testing.B) {
	times := record(scheduleSteps(b, 20_000), madeUp.StepMillis, busyHost)
	for b.Loop() {
		FromTimes(times, blockSize)
	}
}

func BenchmarkStepMillis(b *testing.B) {
	steps := scheduleSteps(b, 20_000)
	model := FromTimes(record(steps, madeUp.StepMillis, busyHost), blockSize)
	for i := 0; b.Loop(); i++ {
		model.StepMillis(steps[i%len(steps)][0])
	}
	b.ReportMetric(float64(len(model.Measured)), "measured")
}
