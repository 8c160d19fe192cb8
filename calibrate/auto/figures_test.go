package auto

import (
	"slices"
	"testing"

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

func TestFiguresRestarts(t *testing.T) {
	if testing.Short() {
		t.Skip("makes two dozen plans")
	}
	const restarts = 20
	d := deploy(t, t.TempDir(), productionLimits)
	conversation := readDays(t, "AzureLLMInferenceTrace_conv.csv", restarts+1)
	d.serve(0, conversation[0])
	last := d.serve(1, conversation[1])
	changes := 0
	for n := 2; n <= restarts; n++ {
		buckets := d.serve(n, conversation[n])
		if !slices.Equal(buckets, last) {
			changes++
			t.Logf("restart %d: %d graphs, %d of them new", n, len(buckets), len(buckets.Without(last)))
		}
		last = buckets
	}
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
