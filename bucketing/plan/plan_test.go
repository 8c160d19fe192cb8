package plan_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/sglangjax"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

func TestPlanRepeatsAndItsCurveIsTrue(t *testing.T) {
	slow(t)
	rules := newRules(t, gaudi.Name, gaudiLimits(64, 2048, 4096, 1000))
	usage := randomUsage(rand.New(rand.NewPCG(1, 1)), rules, 2000)
	result := mustPlan(t, rules, usage, plan.Options{})
	if again := mustPlan(t, rules, usage, plan.Options{}); !slices.Equal(result.Buckets, again.Buckets) {
		t.Errorf("got %v, then %v", result.Buckets, again.Buckets)
	}
	i := slices.IndexFunc(result.Curve, func(p plan.Point) bool { return p.Graphs == len(result.Buckets) })
	if want := padding(rules, result.Buckets, usage); i < 0 || math.Abs(result.Curve[i].PaddingPct-want) > 1e-6 {
		t.Errorf("%d graphs pad %v%%, but the curve is %v", len(result.Buckets), want, result.Curve)
	}
}

func TestBudgets(t *testing.T) {
	slow(t)
	for _, engine := range []string{gaudi.Name, vllm.Name, sglang.Name} {
		rules := newRules(t, engine, gaudiLimits(64, 2048, 4096, 1000))
		usage := randomUsage(rand.New(rand.NewPCG(2, 2)), rules, 500)

		_, err := plan.Plan(rules, usage, plan.Options{MaxGraphs: 2})
		if !errors.Is(err, plan.ErrNoSafeSet) {
			t.Fatalf("%s: two graphs gave %v", engine, err)
		}
		least, _ := strconv.Atoi(err.Error()[strings.LastIndex(err.Error(), " ")+1:])
		tight := mustPlan(t, rules, usage, plan.Options{MaxGraphs: least})
		if engine == gaudi.Name && !strings.Contains(strings.Join(tight.Warnings, "\n"), "slower than the default") {
			t.Errorf("the smallest set came with the warnings %q", tight.Warnings)
		}
		smallest := tight.Buckets
		if _, err := plan.Plan(rules, usage, plan.Options{MaxGraphs: least - 1}); len(smallest) != least || err == nil {
			t.Errorf("%s: %d graphs are said to be the least, but gave %d, and one fewer %v", engine, least, len(smallest), err)
		}

		target := padding(rules, smallest, usage) / 2
		set := mustPlan(t, rules, usage, plan.Options{MaxPaddingPct: target}).Buckets
		if padding(rules, set, usage) > target {
			t.Errorf("%s: asked for %v%% and got %v%%", engine, target, padding(rules, set, usage))
		}
		_, err = plan.Plan(rules, usage, plan.Options{MaxPaddingPct: target, MaxGraphs: least})
		if !errors.Is(err, plan.ErrNoSafeSet) {
			t.Errorf("%s: half the padding in the least graphs gave %v", engine, err)
		}
		tighter := plan.Options{Criteria: bucketing.Criteria{MaxSlowdown: 1.2}, MaxGraphs: 4 * least}
		set = mustPlan(t, rules, usage, tighter).Buckets
		if !check(rules, set).Safe || check(rules, set).WorstSlowdown > 1.2 {
			t.Errorf("%s: got %+v", engine, check(rules, set))
		}
	}
}

func TestPreviousStaysUnlessTheGainIsWorthACompile(t *testing.T) {
	rules := newRules(t, vllm.Name, bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048})
	previous := mustPlan(t, rules, decodes(10, 20), plan.Options{}).Buckets
	result := mustPlan(t, rules, decodes(9, 19), plan.Options{Previous: previous})
	if !result.KeptPrevious || !slices.Equal(result.Buckets, previous) {
		t.Errorf("similar traffic gave %v", result.Buckets)
	}
	if mustPlan(t, rules, bucketing.Usage{prefill(1, 400, 0): 1000}, plan.Options{Previous: previous}).KeptPrevious {
		t.Error("other traffic kept the old list")
	}
	if mustPlan(t, rules, decodes(10, 20), plan.Options{Previous: previous[:len(previous)/4]}).KeptPrevious {
		t.Error("an unsafe list was kept")
	}
}

func TestPlanRefusesWhatItCannotUse(t *testing.T) {
	rules := newRules(t, gaudi.Name, gaudiLimits(8, 512, 1024, 100))
	usage := bucketing.Usage{decode(2, 4): 1}
	for want, test := range map[string]struct {
		usage   bucketing.Usage
		options plan.Options
	}{
		"no steps":               {nil, plan.Options{}},
		"no step of the usage":   {bucketing.Usage{decode(99, 200): 1}, plan.Options{}},
		"invalid shape":          {bucketing.Usage{decode(-1, 2): 1}, plan.Options{}},
		"below 1":                {usage, plan.Options{Criteria: bucketing.Criteria{MaxSlowdown: math.NaN()}}},
		"measured compile times": {usage, plan.Options{MaxWarmup: time.Minute}},
		"measured graph memory":  {usage, plan.Options{MaxMemoryBytes: 1 << 30}},
		"finer alignment":        {usage, plan.Options{Align: 512}},
	} {
		if _, err := plan.Plan(rules, test.usage, test.options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestCompleteRefusesAHugeSet(t *testing.T) {
	sizes := bucketing.Range{Min: 1, Step: 1, Max: 200}.Sizes()
	huge, err := bucketing.Product(bucketing.Decode, sizes, []int{1}, sizes)
	if err != nil {
		t.Fatal(err)
	}
	_, err = plan.CompleteFor(newRules(t, "builtin", bucketing.Limits{}), huge, nil, bucketing.Criteria{})
	if err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Errorf("got %v", err)
	}
}

func TestCompleteRefusesTooManyDifferentSizes(t *testing.T) {
	var scattered []bucketing.Shape
	for i := range 2000 {
		scattered = append(scattered, prefill(1, 2+4*i, i))
	}
	rules := newRules(t, gaudi.Name, gaudiLimits(8, 8192, 262144, 4000))
	_, err := plan.CompleteFor(rules, bucketing.NewSet(scattered...), nil, bucketing.Criteria{})
	if err == nil || !strings.Contains(err.Error(), "too many different sizes") {
		t.Errorf("got %v", err)
	}
}

func TestOtherRulesAreCompletedFromTheirDefaults(t *testing.T) {
	inner := newRules(t, "builtin", gaudiLimits(8, 512, 1024, 100))
	rules := struct{ bucketing.Rules }{inner}
	set := mustComplete(t, rules, decode(3, 9)).Buckets
	if requireSafe(t, inner, reference(rules), set); !set.Contains(decode(3, 9)) || len(set) >= len(rules.Default()) {
		t.Errorf("got %v", set)
	}
	set = mustPlan(t, rules, bucketing.Usage{decode(3, 9): 1}, plan.Options{}).Buckets
	if requireSafe(t, inner, reference(rules), set); len(set) >= len(rules.Default()) {
		t.Errorf("planning gave %v", set)
	}
}

func TestWarnings(t *testing.T) {
	slow(t)
	limits := gaudiLimits(8, 512, 1024, 40)
	rules := newRules(t, gaudi.Name, limits)
	for want, shape := range map[string]bucketing.Shape{
		"max_num_seqs": decode(8, 20), "KV cache": decode(6, 39), "thin": decode(2, 4),
	} {
		usage := bucketing.Usage{shape: 5000}
		if want != "thin" {
			usage[prefill(1, 100, 0)] = 500
		}
		if got := mustPlan(t, rules, usage, plan.Options{}).Warnings; len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("got %q, want one about %q", got, want)
		}
	}
}

func TestBothPreferencesAreOfferedWhicheverIsAsked(t *testing.T) {
	slow(t)
	limits := gaudiLimits(64, 2048, 8192, 2000)
	rules, usage := newRules(t, gaudi.Name, limits), chatUsage(limits, 2000)
	criteria := by(flat(rules, 3, 0))
	start := mustPlan(t, rules, usage, plan.Options{Criteria: criteria})
	latency := mustPlan(t, rules, usage, plan.Options{Criteria: criteria, Prefer: plan.PreferLatency})
	if start.Chosen != start.ForStart || latency.ForStart != start.Chosen || start.ForLatency != latency.Chosen {
		t.Fatalf("got %+v and %+v", start, latency)
	}
	few, many, own := start.Chosen, latency.Chosen, start.Own
	if few.LatencyPct > 0 || many.LatencyPct > few.LatencyPct-1 || 2*many.Graphs > own.Graphs {
		t.Errorf("got %+v and %+v against %+v", few, many, own)
	}
	forecast := plan.Forecast(rules, usage, criteria, latency.Buckets, rules.Default())
	if many.WarmupSeconds != 3*float64(len(latency.Buckets)) || math.Abs(many.LatencyPct-forecast) > 1e-6 {
		t.Errorf("%+v does not describe %d graphs with a forecast of %v", many, len(latency.Buckets), forecast)
	}
}

func TestABudgetNeedsNoUsageAndNeverOutgrowsTheOwnList(t *testing.T) {
	slow(t)
	for _, engine := range []string{gaudi.Name, builtin.Name, vllm.Name, sglang.Name, sglangjax.Name} {
		rules := newRules(t, engine, gaudiLimits(32, 1024, 2048, 400))
		criteria := by(bucketing.UnmeasuredCost(128))
		own := bucketing.Assess(rules, rules.Default(), nil, criteria).Graphs
		for _, budget := range []int{own - 1, 10 * own} {
			result := mustPlan(t, rules, nil, plan.Options{Criteria: criteria, MaxGraphs: budget})
			got := bucketing.Assess(rules, result.Buckets, nil, criteria)
			if !got.Safe || got.Graphs > min(budget, own) || !warned(result, "no usage") {
				t.Errorf("%s, %d of %d graphs: got %+v and %q", engine, budget, own, got, result.Warnings)
			}
		}
	}
}

func TestAWarmupBudgetCountsSecondsAndNotGraphs(t *testing.T) {
	slow(t)
	limits := gaudiLimits(64, 2048, 4096, 1000)
	rules, usage := newRules(t, gaudi.Name, limits), chatUsage(limits, 2000)
	// A planner that counted graphs would give the phases the same shares, whichever of them is dear.
	decodeShare := func(prefillSeconds, decodeSeconds float64) float64 {
		cost := flat(rules, prefillSeconds, 0)
		cost.Compile.Decode = flat(rules, decodeSeconds, 0).Compile.Decode
		set := mustPlan(t, rules, usage, plan.Options{Criteria: by(cost), MaxWarmup: 200 * time.Second}).Buckets
		if seconds := cost.CompileSeconds(set...); seconds > 200 {
			t.Errorf("the plan warms in %v s", seconds)
		}
		return float64(len(set.Phase(bucketing.Decode))) / float64(len(set))
	}
	if cheap, dear := decodeShare(8, 1), decodeShare(1, 8); cheap < 1.5*dear {
		t.Errorf("decodes are %.2f of the graphs where they are cheap, and %.2f where they are dear", cheap, dear)
	}
}

func TestAPlanGrowsUntilItsReplayIsNoSlower(t *testing.T) {
	slow(t)
	limits := gaudiLimits(64, 2048, 4096, 1000)
	rules, usage := newRules(t, gaudi.Name, limits), chatUsage(limits, 2000)
	alone, own := len(mustPlan(t, rules, usage, plan.Options{}).Buckets), len(rules.Default())
	// needing is a replay whose tail is slow on fewer than some graphs.
	needing := func(graphs int) func(bucketing.Set) (plan.Latency, error) {
		return func(set bucketing.Set) (plan.Latency, error) {
			if len(set) < graphs {
				return plan.Latency{MeanMillis: 100, P99Millis: 300}, nil
			}
			return plan.Latency{MeanMillis: 100, P99Millis: 200}, nil
		}
	}

	result := mustPlan(t, rules, usage, plan.Options{Replay: needing(alone + 8)})
	if got := len(result.Buckets); got < alone+8 || got > alone+16 || result.ForStart != result.Chosen {
		t.Errorf("%d graphs grew to %d: %+v", alone, got, result)
	}
	result = mustPlan(t, rules, usage, plan.Options{Replay: needing(own)})
	if len(result.Buckets) < own || len(result.Buckets) > own+3 || !check(rules, result.Buckets).Safe {
		t.Errorf("where only the %d of the own list will do, got %d", own, len(result.Buckets))
	}
	result = mustPlan(t, rules, usage, plan.Options{Replay: needing(own), MaxGraphs: alone + 5})
	if len(result.Buckets) > alone+5 || !warned(result, "slower than the default") {
		t.Errorf("a budget gave %d graphs and %q", len(result.Buckets), result.Warnings)
	}

	broken := errors.New("the trace is gone")
	fail := func(bucketing.Set) (plan.Latency, error) { return plan.Latency{}, broken }
	if _, err := plan.Plan(rules, usage, plan.Options{Replay: fail}); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
}

func TestAPlanStaysPutUntilTheWorkloadChanges(t *testing.T) {
	slow(t)
	rules := newRules(t, gaudi.Name, gaudiLimits(128, 2048, 8192, 3000))
	record := func(spec workload.Spec) bucketing.Usage { return replay(t, spec, rules, reference(rules), nil).Usage }
	var previous bucketing.Set
	changes := -1
	for restart := range uint64(20) {
		// The load swings by a tenth from one start to the next.
		usage := record(workload.Spec{Requests: 600, Rate: 3 + 0.3*float64(restart%3), Seed: restart})
		result := mustPlan(t, rules, usage, plan.Options{Previous: previous})
		if !result.KeptPrevious {
			changes++
		}
		previous = result.Buckets
	}
	if changes > 2 {
		t.Errorf("the plan changed %d times on steady traffic", changes)
	}

	usage := record(workload.Spec{Requests: 600, Rate: 1.5, Input: 4000, Output: 20, RangeRatio: 0.8})
	result := mustPlan(t, rules, usage, plan.Options{Previous: previous})
	unaware := mustPlan(t, rules, usage, plan.Options{}).Buckets
	if result.KeptPrevious || len(result.Buckets.Without(previous)) >= len(unaware.Without(previous)) {
		t.Errorf("another workload has %d buckets to compile, and %d without the previous set",
			len(result.Buckets.Without(previous)), len(unaware.Without(previous)))
	}
}
