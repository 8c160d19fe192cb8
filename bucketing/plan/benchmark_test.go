package plan_test

import (
	"fmt"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

func BenchmarkPlan(b *testing.B) {
	for _, size := range []struct {
		engine       string
		rows, length int
	}{
		{gaudi.Name, 10_000, 16384}, {gaudi.Name, 100_000, 16384}, {gaudi.Name, 10_000, 163840},
		{gaudi.Name, 10_000, 1 << 20},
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
				if _, err := plan.CompleteFor(rules, used, nil, bucketing.Criteria{}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkPlanUnmeasured plans for the whole family of costs.
func BenchmarkPlanUnmeasured(b *testing.B) {
	for _, length := range []int{16384, 1 << 20} {
		limits := gaudiLimits(256, 8192, length, 8000)
		rules, usage := newRules(b, gaudi.Name, limits), chatUsage(limits, 10_000)
		b.Run(fmt.Sprint("length=", length), func(b *testing.B) {
			for b.Loop() {
				mustPlan(b, rules, usage, plan.Options{Criteria: by(bucketing.UnmeasuredCost(limits.BlockSize))})
			}
		})
	}
}

// BenchmarkPlanBudget follows the curve much further than a default plan does.
func BenchmarkPlanBudget(b *testing.B) {
	limits := gaudiLimits(256, 8192, 131072, 8000)
	rules, usage := newRules(b, gaudi.Name, limits), chatUsage(limits, 10_000)
	options := plan.Options{Criteria: by(bucketing.UnmeasuredCost(limits.BlockSize)), MaxGraphs: 200}
	for b.Loop() {
		mustPlan(b, rules, usage, options)
	}
}

func BenchmarkPlanPublicTraces(b *testing.B) {
	for _, w := range workloads {
		rules, usage := newRules(b, gaudi.Name, w.limits), sharedUsage(b, w.name)
		b.Run(w.name, func(b *testing.B) {
			for b.Loop() {
				mustPlan(b, rules, usage, plan.Options{})
			}
		})
	}
}
