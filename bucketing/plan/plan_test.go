package plan_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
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
		if set := mustPlan(t, rules, usage, plan.Options{MaxPaddingPct: target}).Buckets; padding(rules, set, usage) > target {
			t.Errorf("%s: asked for %v%% and got %v%%", engine, target, padding(rules, set, usage))
		}
		if _, err := plan.Plan(rules, usage, plan.Options{MaxPaddingPct: target, MaxGraphs: least}); !errors.Is(err, plan.ErrNoSafeSet) {
			t.Errorf("%s: half the padding in the least graphs gave %v", engine, err)
		}
		if set := mustPlan(t, rules, usage, plan.Options{MaxSlowdown: 1.2, MaxGraphs: 4 * least}).Buckets; !check(rules, set).Safe(1.2) {
			t.Errorf("%s: got %+v", engine, check(rules, set))
		}
	}
}

func TestPreviousStaysUnlessTheGainIsWorthACompile(t *testing.T) {
	rules := newRules(t, vllm.Name, bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048})
	previous := mustPlan(t, rules, decodes(10, 20), plan.Options{}).Buckets
	if result := mustPlan(t, rules, decodes(9, 19), plan.Options{Previous: previous}); !result.KeptPrevious || !slices.Equal(result.Buckets, previous) {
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
		"below 1":                {usage, plan.Options{MaxSlowdown: math.NaN()}},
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
	if _, err := plan.Complete(newRules(t, "builtin", bucketing.Limits{}), huge, plan.Options{}); err == nil || !strings.Contains(err.Error(), "over the limit") {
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
	for want, shape := range map[string]bucketing.Shape{"max_num_seqs": decode(8, 20), "KV cache": decode(6, 39), "thin": decode(2, 4)} {
		usage := bucketing.Usage{shape: 5000}
		if want != "thin" {
			usage[prefill(1, 100, 0)] = 500
		}
		if got := mustPlan(t, rules, usage, plan.Options{}).Warnings; len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("got %q, want one about %q", got, want)
		}
	}
}

func TestListsAreSafeOnRandomLimits(t *testing.T) {
	slow(t)
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 3))
		limits := bucketing.Limits{
			MaxNumSeqs: between(rng, 4, 700), MaxNumBatchedTokens: between(rng, 40, 3000),
			SpeculativeTokens: rng.IntN(2) * rng.IntN(4), MaxCaptureSize: rng.IntN(2) * between(rng, 16, 600),
		}
		if limits.SpeculativeTokens == 0 {
			limits.SizeMultiple = 1 << rng.IntN(3)
		}
		rules := newRules(t, []string{vllm.Name, sglang.Name}[seed%2], limits)
		usage := randomUsage(rng, rules, between(rng, 1, 50))
		given, _ := rules.Load(bucketing.NewSet(usage.Shapes()...))
		done := mustComplete(t, rules, given...)
		if len(given.Without(done.Buckets)) > 0 {
			t.Fatalf("%+v: completing %v gave %v", limits, given, done.Buckets)
		}
		for _, set := range []bucketing.Set{mustPlan(t, rules, usage, plan.Options{}).Buckets, done.Buckets} {
			loaded, problems := rules.Load(set)
			if len(problems) > 0 || !slices.Equal(loaded, set) {
				t.Fatalf("%+v: %v loads as %v: %v", limits, set, loaded, problems)
			}
			lookup, lookupDefault, cost := rules.Lookup(set), rules.Lookup(rules.Default()), reference(rules)
			for _, region := range rules.Admissible() {
				for size := region.Smallest().Size(); size <= region.Largest().Size(); size++ {
					shape := bucketing.SizeBucket(region.Phase, size)
					i, d := lookup(shape), lookupDefault(shape)
					if i < 0 || d >= 0 && cost.StepMillis(set[i]) > 1.5*cost.StepMillis(rules.Default()[d]) {
						t.Fatalf("%+v: %v is not safe in %v", limits, shape, set)
					}
				}
			}
		}
	}
}

// chatUsage has about rows distinct shapes, spread log-normally.
func chatUsage(l bucketing.Limits, rows int) bucketing.Usage {
	rng := rand.New(rand.NewPCG(5, 5))
	around := func(mean, most int) int { return min(most, 1+int(float64(mean)*math.Exp(0.7*rng.NormFloat64()))) }
	usage := bucketing.Usage{}
	for len(usage) < rows {
		batch := around(l.MaxNumSeqs/5, l.MaxNumSeqs)
		usage[decode(batch, max(batch, around(batch*l.MaxModelLen/l.BlockSize/10, min(l.KVBlocks, batch*l.MaxModelLen/l.BlockSize))))] += 10
		usage[prefill(1, around(l.MaxNumBatchedTokens/6, l.MaxNumBatchedTokens), rng.IntN(2)*around(l.MaxModelLen/l.BlockSize/16, l.MaxModelLen/l.BlockSize/2))]++
	}
	return usage
}

func BenchmarkPlan(b *testing.B) {
	for _, size := range []struct {
		engine       string
		rows, length int
	}{
		{gaudi.Name, 10_000, 16384}, {gaudi.Name, 100_000, 16384}, {gaudi.Name, 10_000, 163840},
		{vllm.Name, 10_000, 16384}, {sglang.Name, 10_000, 16384},
	} {
		limits := gaudiLimits(256, 8192, size.length, 8000)
		rules, usage := newRules(b, size.engine, limits), chatUsage(limits, size.rows)
		b.Run(fmt.Sprintf("%s/rows=%d/length=%d", size.engine, size.rows, size.length), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				mustPlan(b, rules, usage, plan.Options{})
			}
		})
	}
}

func BenchmarkComplete(b *testing.B) {
	for _, length := range []int{16384, 163840} {
		limits := gaudiLimits(256, 8192, length, 8000)
		rules := newRules(b, gaudi.Name, limits)
		used := bucketing.Used(rules, rules.Default(), chatUsage(limits, 200))
		b.Run(fmt.Sprint("length=", length), func(b *testing.B) {
			for b.Loop() {
				if _, err := plan.Complete(rules, used, plan.Options{}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
