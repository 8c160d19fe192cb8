package plan_test

import (
	"fmt"
	"math"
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

// A trial plans on the first half of a public trace and is judged on the second.
type trial struct {
	workload string
	limits   bucketing.Limits
	// speed is that of the arrivals. At 0 they are as recorded, and the usage is the shared table.
	speed float64
	// mostGraphs is what plain simulated annealing needs, if that is known.
	mostGraphs int
}

var trials = []trial{
	{"azure-conv", gaudiLimits(256, 8192, 16384, 3584), 0, 37},
	{"azure-code", gaudiLimits(128, 2048, 8192, 3584), 0, 42},
	{"sharegpt", gaudiLimits(128, 2048, 8192, 3584), 0, 35},
	{"mooncake-conversation", gaudiLimits(64, 8192, 131072, 3584), 0, 58},
}

func (tr trial) replay(t testing.TB, rules bucketing.Rules, set bucketing.Set, half string, load float64) simulate.Result {
	t.Helper()
	if tr.speed > 0 {
		load *= tr.speed
	}
	requests := workload.New(workload.Spec{Trace: sharedtest.Path(t, "workloads", tr.workload, half+"-half.requests.csv"), Speed: load})
	// Compiles are free here, or the default set's few holes would flatter the plan.
	result, err := simulate.Run(requests.All(), simulate.Config{Rules: rules, Buckets: set, CompileSeconds: 1e-9})
	if err != nil || requests.Err() != nil {
		t.Fatal(err, requests.Err())
	}
	return result
}

func (tr trial) usage(t testing.TB, rules bucketing.Rules, half string) bucketing.Usage {
	t.Helper()
	if tr.speed > 0 {
		return tr.replay(t, rules, nil, half, 1).Usage
	}
	recording, err := configfiles.ReadUsage(sharedtest.Path(t, "workloads", tr.workload, half+"-half.usage.csv"))
	if err != nil {
		t.Fatal(err)
	}
	return recording.Usage
}

// judge logs a row for each trial, and returns how many times fewer graphs the plans have, and
// each plan's latency against the default's, in percent: at the recorded load and at the worst other.
func judge(t *testing.T, trials []trial) (fewer float64, own, others []float64) {
	var table strings.Builder
	fewer = 1
	for _, tr := range trials {
		rules := newRules(t, gaudi.Name, tr.limits)
		first, second := tr.usage(t, rules, "first"), tr.usage(t, rules, "second")
		result := mustPlan(t, rules, first, plan.Options{})
		set, used := result.Buckets, bucketing.Used(rules, rules.Default(), first)
		var slower, tails []float64
		for _, load := range []float64{1, 0.1, 0.5, 1.3} {
			planned, usual := tr.replay(t, rules, set, "second", load).Summary.E2EL, tr.replay(t, rules, nil, "second", load).Summary.E2EL
			slower, tails = append(slower, 100*(planned.Mean/usual.Mean-1)), append(tails, 100*(planned.Percentiles[99]/usual.Percentiles[99]-1))
		}
		own, others = append(own, slower[0]), append(others, slices.Max(slower[1:]))
		fewer *= math.Pow(float64(len(rules.Default()))/float64(len(set)), 1/float64(len(trials)))
		fmt.Fprintf(&table, "%s: default %d graphs, %.1f%% padding; used only %d, slowdown %.1f; plan %d, %.1f%% padding, latency %+.1f%%, p99 %+.1f%%, at other loads %+.1f%%; smallest safe %d\n",
			tr.workload, len(rules.Default()), padding(rules, rules.Default(), second), len(used), check(rules, used).WorstSlowdown,
			len(set), padding(rules, set, second), slower[0], tails[0], slices.Max(slower[1:]), result.Curve[0].Graphs)
		if !check(rules, set).Safe(1.5) || tr.mostGraphs > 0 && len(set) > tr.mostGraphs {
			t.Errorf("%s: %d graphs, %+v", tr.workload, len(set), check(rules, set))
		}
	}
	t.Logf("%.2f times fewer graphs\n%s", fewer, &table)
	return fewer, own, others
}

func TestFiguresPublicTraces(t *testing.T) {
	slow(t)
	if fewer, own, others := judge(t, trials); fewer < 4 || slices.Max(own) > 1 || slices.Max(others) > 5 {
		t.Error("want 4 times fewer graphs, with latency within 1%, and within 5% at other loads")
	}
}

func TestFiguresOtherLimitsAndLoads(t *testing.T) {
	slow(t)
	fewer, own, _ := judge(t, []trial{
		{"azure-conv", gaudiLimits(128, 2048, 16384, 3000), 0.5, 0},
		{"azure-conv", gaudiLimits(100, 4096, 32768, 5000), 1.2, 0},
		{"azure-code", gaudiLimits(256, 8192, 16384, 4000), 0.3, 0},
		{"azure-code", gaudiLimits(64, 4096, 10000, 2000), 1, 0},
		{"sharegpt", gaudiLimits(256, 8192, 32768, 4000), 0.4, 0},
		{"sharegpt", gaudiLimits(200, 3000, 10000, 6000), 1.15, 0},
		{"mooncake-conversation", gaudiLimits(32, 2048, 131072, 7000), 0.5, 0},
		{"mooncake-conversation", gaudiLimits(128, 16384, 131072, 5000), 1.1, 0},
	})
	if slices.Sort(own); fewer < 4 || own[len(own)/2] > 0 {
		t.Error("want 4 times fewer graphs, and the median latency no worse")
	}
}

// A row is safe there only with its whole ladder, so the search must be able to add one at once.
func TestContiguousAttentionNeedsFewGraphsToo(t *testing.T) {
	slow(t)
	for _, tr := range trials {
		rules := newRules(t, gaudi.Name, bucketing.Limits{ContiguousPA: true, MaxPrefillBatch: 8}.Or(tr.limits))
		if set := mustPlan(t, rules, tr.usage(t, rules, "first"), plan.Options{}).Buckets; 5*len(set) > len(rules.Default()) {
			t.Errorf("%s: %d graphs against %d", tr.workload, len(set), len(rules.Default()))
		}
	}
}

func BenchmarkPlanPublicTraces(b *testing.B) {
	for _, tr := range trials {
		rules := newRules(b, gaudi.Name, tr.limits)
		usage := tr.usage(b, rules, "first")
		b.Run(tr.workload, func(b *testing.B) {
			for b.Loop() {
				mustPlan(b, rules, usage, plan.Options{})
			}
		})
	}
}
