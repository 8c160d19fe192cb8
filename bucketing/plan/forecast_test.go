package plan_test

import (
	"math"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// One request at a time makes no queue, so latency is simply the time of its steps.
func TestForecastOfOneRequestAtATimeIsItsStepTime(t *testing.T) {
	rules := newRules(t, vllm.Name, bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 64})
	terms := []bucketing.Term{{Feature: bucketing.Fixed, Rate: 9}, {Feature: bucketing.Tokens, Rate: 1}}
	criteria := by(&bucketing.CostModel{Step: bucketing.Formula{Prefill: terms, Decode: terms}})
	usage := bucketing.Usage{decode(1, 0): 1000}
	exact, padded := bucketing.Set{decode(1, 0)}, bucketing.Set{decode(4, 0)}
	for _, test := range []struct {
		set, baseline bucketing.Set
		want          float64
	}{{padded, exact, 30}, {exact, padded, 100 * (10.0/13 - 1)}, {padded, padded, 0}} {
		if got := plan.Forecast(rules, usage, criteria, test.set, test.baseline); math.Abs(got-test.want) > 1e-6 {
			t.Errorf("%v against %v: got %v%%, want %v%%", test.set, test.baseline, got, test.want)
		}
	}
	if got := plan.Forecast(rules, nil, criteria, padded, exact); got != 0 {
		t.Errorf("no usage gave %v%%", got)
	}
}

func TestForecastFollowsTheSimulator(t *testing.T) {
	slow(t)
	rules := newRules(t, gaudi.Name, gaudiLimits(128, 2048, 8192, 3000))
	for _, rate := range []float64{1, 4} {
		spec := workload.Spec{Requests: 3000, Rate: rate, Input: 900, Output: 200, RangeRatio: 0.9}
		own := replay(t, spec, rules, reference(rules), nil)
		for name, set := range map[string]bucketing.Set{
			"smallest": mustComplete(t, rules).Buckets,
			"start":    mustPlan(t, rules, own.Usage, plan.Options{}).Buckets,
			"latency":  mustPlan(t, rules, own.Usage, plan.Options{Prefer: plan.PreferLatency}).Buckets,
		} {
			forecast := plan.Forecast(rules, own.Usage, bucketing.Criteria{}, set, rules.Default())
			simulated, _ := changePct(latencyOf(replay(t, spec, rules, reference(rules), set)), latencyOf(own))
			t.Logf("%g a second, %s: forecast %+.1f%%, simulated %+.1f%%", rate, name, forecast, simulated)
			if math.Abs(forecast-simulated) > 2+math.Abs(simulated)/4 {
				t.Errorf("%g a second, %s: the forecast is off by over two points and a quarter", rate, name)
			}
		}
	}
}
