package auto

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

var productionLimits = bucketing.Limits{
	MaxNumSeqs: 128, MaxNumBatchedTokens: 2048, MaxModelLen: 16384, BlockSize: 128, KVBlocks: 3584,
}

// readDays cuts a public trace into equal parts, each of which stands for the traffic of one run.
func readDays(t *testing.T, trace string, days int) [][]workload.Request {
	t.Helper()
	requests := workload.New(workload.Spec{Trace: sharedtest.Path(t, "traces", "azure", trace)})
	all := slices.Collect(requests.All())
	check(t, requests.Err())
	return slices.Collect(slices.Chunk(all, bucketing.CeilDiv(len(all), days)))
}

// replay simulates requests on buckets, or on the own list if they are nil. Compiles are free, so
// that the own list's few holes do not flatter a plan.
func (d deployment) replay(requests []workload.Request, buckets bucketing.Set) simulate.Result {
	d.t.Helper()
	config := simulate.Config{Rules: d.rules, Buckets: buckets, CompileSeconds: 1e-9}
	result, err := simulate.Run(slices.Values(requests), config)
	check(d.t, err)
	return result
}

// serve starts the engine for the nth time, and records some traffic on it. The simulated device has
// the reference cost, which the planner learns only from the recorded times.
func (d deployment) serve(n int, requests []workload.Request) (buckets bucketing.Set) {
	d.t.Helper()
	buckets = d.rules.Default()
	if decision := d.start(plan.Options{}); !decision.OwnList {
		buckets = decision.File.Buckets
	}
	usage := d.replay(requests, buckets).Usage
	device := bucketing.ReferenceCost(productionLimits.BlockSize)
	times := bucketing.Times{}
	for _, load := range bucketing.Evaluate(d.rules, device, buckets, usage).Buckets {
		if load.Steps > 0 {
			times.Add(timed(load.Bucket, device.StepMillis(load.Bucket), int(load.Steps)))
		}
	}
	d.record(n, n+1, usage, times)
	return buckets
}

const restarts = 20

// serveEach serves each day's traffic on a start of its own. It returns the last plan, and how often
// the plan changed after the first.
func (d deployment) serveEach(days [][]workload.Request) (last bucketing.Set, changes int) {
	d.t.Helper()
	for n, requests := range days {
		buckets := d.serve(n, requests)
		if n > 1 && !slices.Equal(buckets, last) {
			changes++
		}
		last = buckets
	}
	return last, changes
}

// steady deals the requests of some days out again at random, with Poisson arrivals at their mean
// rate. Each day then has other requests, and all have the same load and the same mix.
func steady(days [][]workload.Request) [][]workload.Request {
	all := slices.Concat(days...)
	meanGap := float64(all[len(all)-1].Arrival) / float64(len(all))
	rng := rand.New(rand.NewPCG(1, 1))
	rng.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	var now time.Duration
	for i := range all {
		now += time.Duration(meanGap * rng.ExpFloat64())
		all[i].Arrival = now
	}
	return slices.Collect(slices.Chunk(all, len(days[0])))
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("makes two dozen plans")
	}
}

func TestFiguresRestartsOnATraceThatVaries(t *testing.T) {
	skipIfShort(t)
	d := deploy(t, t.TempDir(), productionLimits)
	_, changes := d.serveEach(readDays(t, "AzureLLMInferenceTrace_conv.csv", restarts+1))
	t.Logf("the trace as it was recorded: the first plan changed %d times in %d restarts", changes, restarts)
	if changes > restarts/2 {
		t.Error("want most restarts to keep the plan")
	}
}

func TestFiguresRestarts(t *testing.T) {
	skipIfShort(t)
	d := deploy(t, t.TempDir(), productionLimits)
	last, changes := d.serveEach(steady(readDays(t, "AzureLLMInferenceTrace_conv.csv", restarts+1)))
	t.Logf("steady traffic: the first plan changed %d times in %d restarts, and has %d graphs against %d",
		changes, restarts, len(last), len(d.rules.Default()))
	if changes > 2 {
		t.Error("want at most two changes")
	}

	// Three runs see the new traffic. The rest of it judges their plan, and one that never saw the old.
	code := readDays(t, "AzureLLMInferenceTrace_code.csv", 6)
	fresh := deploy(t, t.TempDir(), productionLimits)
	later := slices.Concat(code[3:]...)
	stale := d.replay(later, last).Summary.E2EL.Mean
	for n, requests := range code[:3] {
		d.serve(restarts+1+n, requests)
	}
	fresh.serve(0, slices.Concat(code[:3]...))
	adapted := d.replay(later, d.start(plan.Options{}).File.Buckets).Summary.E2EL.Mean
	wanted := fresh.replay(later, fresh.start(plan.Options{}).File.Buckets).Summary.E2EL.Mean
	t.Logf("after the switch, mean latency against a fresh plan's: %+.1f%% at first, %+.1f%% after three restarts",
		100*(stale/wanted-1), 100*(adapted/wanted-1))
	if adapted > 1.02*wanted {
		t.Error("want it within 2%")
	}
}
