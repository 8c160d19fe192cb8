package plan_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
)

// slow marks a test that searches for a second or more.
func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("a long search")
	}
	t.Parallel()
}

func newRules(t testing.TB, engine string, limits bucketing.Limits) bucketing.Rules {
	t.Helper()
	rules, err := known.NewRules(engine, limits, bucketing.Defaults{Version: gaudi.Main})
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func mustPlan(t testing.TB, rules bucketing.Rules, usage bucketing.Usage, options plan.Options) plan.Result {
	t.Helper()
	result, err := plan.Plan(rules, usage, options)
	if err != nil {
		t.Fatalf("%+v: %v", rules.Limits(), err)
	}
	return result
}

func between(rng *rand.Rand, low, high int) int { return low + rng.IntN(high-low+1) }

func gaudiLimits(seqs, tokens, length, cache int) bucketing.Limits {
	return bucketing.Limits{
		MaxNumSeqs: seqs, MaxNumBatchedTokens: tokens, MaxModelLen: length, BlockSize: 128, KVBlocks: cache,
	}
}

// steady is the usage of requests with these lengths, decoded at each of batches.
func steady(l bucketing.Limits, input, output int, batches ...int) bucketing.Usage {
	usage := bucketing.Usage{}
	for done := 0; done < input; done += l.MaxNumBatchedTokens {
		usage[prefill(1, min(l.MaxNumBatchedTokens, input-done), bucketing.CeilDiv(done, l.BlockSize))] += int64(len(batches))
	}
	for _, batch := range batches {
		for made := range output {
			usage[decode(batch, batch*bucketing.CeilDiv(input+made+1, l.BlockSize))]++
		}
	}
	return usage
}

func reference(rules bucketing.Rules) *bucketing.CostModel {
	return bucketing.ReferenceCost(rules.Limits().BlockSize)
}

// flat is the reference cost, with the same compile time and memory for every graph.
func flat(rules bucketing.Rules, seconds, bytes float64) *bucketing.CostModel {
	formula := func(rate float64) bucketing.Formula {
		terms := []bucketing.Term{{Feature: bucketing.Fixed, Rate: rate}}
		return bucketing.Formula{Prefill: terms, Decode: terms}
	}
	cost := reference(rules)
	cost.Compile, cost.Memory = formula(seconds), formula(bytes)
	return cost
}

func padding(rules bucketing.Rules, set bucketing.Set, usage bucketing.Usage) float64 {
	return bucketing.Evaluate(rules, reference(rules), set, usage).PaddingPct
}

func by(cost *bucketing.CostModel) bucketing.Criteria { return bucketing.Criteria{Cost: cost} }

func check(rules bucketing.Rules, set bucketing.Set) bucketing.Assessment {
	return bucketing.Assess(rules, set, nil, bucketing.Criteria{})
}

func bucketFor(rules bucketing.Rules, set bucketing.Set, shape bucketing.Shape) bucketing.Shape {
	if i := rules.Lookup(set)(shape); i >= 0 {
		return set[i]
	}
	return bucketing.Shape{}
}

func uncovered(rules bucketing.Rules, set bucketing.Set, shape bucketing.Shape) bool {
	return slices.ContainsFunc(check(rules, set).Uncovered, func(r bucketing.Region) bool { return r.Contains(shape) })
}

func mustComplete(t *testing.T, rules bucketing.Rules, buckets ...bucketing.Shape) plan.Completion {
	t.Helper()
	done, err := plan.CompleteFor(rules, bucketing.NewSet(buckets...), nil, bucketing.Criteria{})
	if err != nil {
		t.Fatal(err)
	}
	return done
}

func warned(result plan.Result, about string) bool {
	return strings.Contains(strings.Join(result.Warnings, "\n"), about)
}

// freeCompiles keeps the few holes of a default set from flattering a plan.
const freeCompiles = 1e-9

// replay simulates a workload on set, or on the default set if that is nil.
func replay(
	t testing.TB, spec workload.Spec, rules bucketing.Rules, cost bucketing.Cost, set bucketing.Set,
) simulate.Outcome {
	t.Helper()
	config := simulate.Config{Rules: rules, Buckets: set, Cost: cost, CompileSeconds: freeCompiles, PrefixCaching: true}
	outcome, err := simulate.Replay(spec, config)
	if err != nil {
		t.Fatal(err)
	}
	return outcome
}

func latencyOf(outcome simulate.Outcome) plan.Latency {
	return plan.Latency{MeanMillis: outcome.Run.E2EL.Mean, P99Millis: outcome.Run.E2EL.Percentiles[99]}
}

// changePct is the change from own to planned latency.
func changePct(planned, own plan.Latency) (mean, p99 float64) {
	return 100 * (planned.MeanMillis/own.MeanMillis - 1), 100 * (planned.P99Millis/own.P99Millis - 1)
}

// chatUsage has about rows distinct shapes, spread log-normally.
func chatUsage(l bucketing.Limits, rows int) bucketing.Usage {
	rng := rand.New(rand.NewPCG(5, 5))
	around := func(mean, most int) int { return min(most, 1+int(float64(mean)*math.Exp(0.7*rng.NormFloat64()))) }
	usage := bucketing.Usage{}
	for len(usage) < rows {
		batch := around(l.MaxNumSeqs/5, l.MaxNumSeqs)
		mostBlocks := batch * l.MaxModelLen / l.BlockSize
		usage[decode(batch, max(batch, around(mostBlocks/10, min(l.KVBlocks, mostBlocks))))] += 10
		query := around(l.MaxNumBatchedTokens/6, l.MaxNumBatchedTokens)
		context := rng.IntN(2) * around(l.MaxModelLen/l.BlockSize/16, l.MaxModelLen/l.BlockSize/2)
		usage[prefill(1, query, context)]++
	}
	return usage
}
