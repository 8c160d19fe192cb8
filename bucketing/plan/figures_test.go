package plan_test

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// The tests here give the figures in the docs. Each plans on the first half of a public trace, and
// judges by a simulation of the second. Run them with -v to see the tables.

var workloads = []struct {
	name   string
	limits bucketing.Limits
}{
	{"azure-conv", gaudiLimits(256, 8192, 16384, 3584)},
	{"azure-code", gaudiLimits(128, 2048, 8192, 3584)},
	{"sharegpt", gaudiLimits(128, 2048, 8192, 3584)},
	{"mooncake-conversation", gaudiLimits(64, 8192, 131072, 3584)},
}

// A deployment is one workload on one device.
type deployment struct {
	workload, device string
	rules            bucketing.Rules
	cost             *bucketing.CostModel
	// speed is that of the arrivals. A slower device gets them slowed to match, so that it keeps up.
	speed float64
	// usage is the first half, as the device runs it on the default set.
	usage bucketing.Usage
	// own has the latency of the second half on the default set, by load.
	own map[float64]plan.Latency
}

func sharedUsage(t testing.TB, name string) bucketing.Usage {
	t.Helper()
	recording, err := configfiles.ReadUsage(sharedtest.Path(t, "workloads", name, "first-half.usage.csv"))
	if err != nil {
		t.Fatal(err)
	}
	return recording.Usage
}

// deployments pairs each workload with each shared cost.
func deployments(t *testing.T) []*deployment {
	paths, err := filepath.Glob(filepath.Join(sharedtest.Path(t, "costs"), "*.yaml"))
	if err != nil || len(paths) == 0 {
		t.Fatal("no costs:", err)
	}
	var all []*deployment
	for _, w := range workloads {
		usage := sharedUsage(t, w.name)
		for _, path := range paths {
			cost, err := configfiles.ReadCost(path, w.limits.BlockSize)
			if err != nil {
				t.Fatal(err)
			}
			d := &deployment{
				workload: w.name,
				device:   strings.TrimSuffix(filepath.Base(path), ".yaml"),
				rules:    newRules(t, gaudi.Name, w.limits),
				cost:     cost,
				own:      map[float64]plan.Latency{},
			}
			d.speed = min(1, totalMillis(usage, reference(d.rules))/totalMillis(usage, cost))
			d.usage = d.replay(t, nil, "first", 1).Usage
			all = append(all, d)
		}
	}
	return all
}

func totalMillis(usage bucketing.Usage, cost bucketing.Cost) float64 {
	var millis float64
	for _, shape := range usage.Shapes() {
		millis += float64(usage[shape]) * cost.StepMillis(shape)
	}
	return millis
}

func (d *deployment) replay(t *testing.T, set bucketing.Set, half string, load float64) simulate.Outcome {
	t.Helper()
	trace := sharedtest.Path(t, "workloads", d.workload, half+"-half.requests.csv")
	return replay(t, workload.Spec{Trace: trace, Speed: load * d.speed}, d.rules, d.cost, set)
}

func (d *deployment) ownLatency(t *testing.T, load float64) plan.Latency {
	if _, known := d.own[load]; !known {
		d.own[load] = latencyOf(d.replay(t, nil, "second", load))
	}
	return d.own[load]
}

// changePct is the change in latency on the second half, against the default set.
func (d *deployment) changePct(t *testing.T, set bucketing.Set, load float64) (mean, p99 float64) {
	return changePct(latencyOf(d.replay(t, set, "second", load)), d.ownLatency(t, load))
}

// A figure is how one plan does. Latencies are changes in percent.
type figure struct {
	fewer, slowdown, mean, p99 float64
	// otherLoads is the worst mean at 0.1, 0.5 and 1.3 times the load. A load is left out if the engine
	// cannot carry it, which is if it doubles the default set's latency.
	otherLoads float64
}

// judge plans for each deployment, and logs a row for it. It returns the worst of each figure, except for
// fewer, which is the geometric mean. meanPct is the geometric mean of the changes in mean latency.
func judge(t *testing.T, all []*deployment, options func(*deployment) plan.Options) (summary figure, meanPct float64) {
	var table strings.Builder
	summary = figure{fewer: 1, mean: -100, p99: -100, otherLoads: -100}
	meanRatio := 1.0
	for _, d := range all {
		set := mustPlan(t, d.rules, d.usage, options(d)).Buckets
		f := figure{
			fewer:      float64(len(d.rules.Default())) / float64(len(set)),
			slowdown:   bucketing.Assess(d.rules, set, nil, bucketing.Criteria{Cost: d.cost}).WorstSlowdown,
			otherLoads: -100,
		}
		f.mean, f.p99 = d.changePct(t, set, 1)
		for _, load := range []float64{0.1, 0.5, 1.3} {
			if d.ownLatency(t, load).MeanMillis < 2*d.ownLatency(t, 1).MeanMillis {
				mean, _ := d.changePct(t, set, load)
				f.otherLoads = max(f.otherLoads, mean)
			}
		}
		fmt.Fprintf(&table,
			"%-22s %-30s %3d of %3d graphs, slowdown %.2f, mean %+5.1f%%, p99 %+5.1f%%, other loads %+5.1f%%\n",
			d.workload, d.device, len(set), len(d.rules.Default()), f.slowdown, f.mean, f.p99, f.otherLoads)

		summary.fewer *= math.Pow(f.fewer, 1/float64(len(all)))
		meanRatio *= math.Pow(1+f.mean/100, 1/float64(len(all)))
		summary.slowdown = max(summary.slowdown, f.slowdown)
		summary.mean = max(summary.mean, f.mean)
		summary.p99 = max(summary.p99, f.p99)
		summary.otherLoads = max(summary.otherLoads, f.otherLoads)
	}
	meanPct = 100 * (meanRatio - 1)
	t.Logf("\n%s%.2f times fewer graphs and mean latency %+.1f%% (geometric means); at worst, slowdown %.2f, "+
		"mean %+.1f%%, p99 %+.1f%%, other loads %+.1f%%",
		&table, summary.fewer, meanPct, summary.slowdown, summary.mean, summary.p99, summary.otherLoads)
	return summary, meanPct
}

// The bounds here are what the planner does today, with a little room, so that it cannot get worse unnoticed.
func TestFiguresPublicTraces(t *testing.T) {
	slow(t)
	const bound = bucketing.DefaultMaxSlowdown + 1e-9
	all := deployments(t)
	t.Run("no times", func(t *testing.T) {
		got, _ := judge(t, all, func(*deployment) plan.Options {
			return plan.Options{Criteria: by(bucketing.UnmeasuredCost(128))}
		})
		if got.fewer < 2.6 || got.slowdown > bound || got.mean > 4 || got.p99 > 5 {
			t.Errorf("got %+v", got)
		}
	})
	t.Run("true cost", func(t *testing.T) {
		got, _ := judge(t, all, func(d *deployment) plan.Options { return plan.Options{Criteria: by(d.cost)} })
		if got.fewer < 4.2 || got.slowdown > bound || got.mean > 4 || got.p99 > 5 || got.otherLoads > 5 {
			t.Errorf("got %+v", got)
		}
	})
	t.Run("prefer latency", func(t *testing.T) {
		onReference := slices.DeleteFunc(slices.Clone(all), func(d *deployment) bool { return d.device != "reference" })
		got, meanPct := judge(t, onReference, func(*deployment) plan.Options {
			return plan.Options{Prefer: plan.PreferLatency}
		})
		if got.fewer < 2 || meanPct > -20 {
			t.Errorf("got %+v, and %+.1f%% latency", got, meanPct)
		}
	})
}

func TestFiguresAgentTrace(t *testing.T) {
	slow(t)
	spec := workload.Spec{Trace: sharedtest.Path(t, "traces", "weka", "first40.mooncake.jsonl")}
	rules := newRules(t, gaudi.Name, gaudiLimits(32, 8192, 262144, 16384))
	own := replay(t, spec, rules, reference(rules), nil)
	for name, cost := range map[string]*bucketing.CostModel{
		"true cost": reference(rules), "no times": bucketing.UnmeasuredCost(128),
	} {
		// The plan is not given the replay, so the forecast alone has to get it right.
		set := mustPlan(t, rules, own.Usage, plan.Options{Criteria: by(cost)}).Buckets
		mean, p99 := changePct(latencyOf(replay(t, spec, rules, reference(rules), set)), latencyOf(own))
		t.Logf("%s: %d of %d graphs, mean %+.1f%%, p99 %+.1f%%", name, len(set), len(rules.Default()), mean, p99)
		if !bucketing.Assess(rules, set, own.Usage, by(cost)).Safe || mean > 0 {
			t.Errorf("%s: the plan is unsafe or slower", name)
		}
	}
}

// A row is safe there only with its whole ladder, so the search must be able to add one at once.
func TestContiguousAttentionNeedsFewGraphsToo(t *testing.T) {
	slow(t)
	for _, w := range workloads {
		rules := newRules(t, gaudi.Name, bucketing.Limits{ContiguousPA: true, MaxPrefillBatch: 8}.Or(w.limits))
		if set := mustPlan(t, rules, sharedUsage(t, w.name), plan.Options{}).Buckets; 5*len(set) > len(rules.Default()) {
			t.Errorf("%s: %d graphs against %d", w.name, len(set), len(rules.Default()))
		}
	}
}
