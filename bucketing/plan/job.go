package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A job is one request to the planner, with its options filled in.
type job struct {
	Options
	rules  bucketing.Rules
	usage  bucketing.Usage
	pinned bucketing.Set
	// doubts are the solver's own warnings.
	doubts []string

	lookupDefault bucketing.Lookup
	defaultCosts  []float64
}

// A solver finds sets for one family of engines.
type solver interface {
	// complete returns the pinned buckets and the fewest others that make them safe.
	complete() (bucketing.Set, error)
	plan() (bucketing.Set, []Point, error)
}

func newJob(rules bucketing.Rules, usage bucketing.Usage, options Options) (*job, error) {
	j := &job{Options: options, rules: rules, usage: usage, lookupDefault: rules.Lookup(rules.Default())}
	if model, ok := j.Cost.(*bucketing.CostModel); ok {
		j.Criteria.Cost = model
	}
	j.Criteria.MaxSlowdown = cmp.Or(j.Criteria.MaxSlowdown, j.MaxSlowdown)
	j.Criteria = j.Criteria.For(rules)
	j.Cost, j.MaxSlowdown = j.Criteria.Cost, j.Criteria.MaxSlowdown
	j.Align = cmp.Or(j.Align, bucketing.TraitsOf(rules).QueryStep)
	model, _ := j.Cost.(*bucketing.CostModel)
	switch {
	case !(j.MaxSlowdown >= 1):
		return nil, fmt.Errorf("a slowdown bound of %g is below 1", j.MaxSlowdown)
	case !(j.MaxPaddingPct >= 0) || j.MaxGraphs < 0 || j.MaxWarmup < 0 || j.MaxMemoryBytes < 0 || j.Align < 0:
		return nil, errors.New("a budget or the alignment is negative")
	case j.MaxWarmup > 0 && (model == nil || !model.Compile.Known()):
		return nil, errors.New("a warmup budget needs a cost model with measured compile times")
	case j.MaxMemoryBytes > 0 && (model == nil || !model.Memory.Known()):
		return nil, errors.New("a memory budget needs a cost model with measured graph memory")
	}
	for _, bucket := range rules.Default() {
		j.defaultCosts = append(j.defaultCosts, j.Cost.StepMillis(bucket))
	}
	return j, nil
}

func (j *job) solver() solver {
	switch rules := j.rules.(type) {
	case interface{ SizeLists() []bucketing.SizeList }:
		return newLists(j, rules.SizeLists())
	case GridRules:
		return newGrid(j)
	}
	return borrower{j}
}

// defaultMillis is the time of a shape on the default set, and whether it has a bucket there.
func (j *job) defaultMillis(shape bucketing.Shape) (millis float64, found bool) {
	if i := j.lookupDefault(shape); i >= 0 {
		return j.defaultCosts[i], true
	}
	return bucketing.MissMillis(j.rules, j.Cost, shape), false
}

func (j *job) paddingPct(set bucketing.Set) float64 {
	return bucketing.Evaluate(j.rules, j.Cost, set, j.usage).PaddingPct
}

// A footprint is what graphs take besides their number. In a budget, zero is no limit.
type footprint struct{ seconds, bytes float64 }

func (f *footprint) add(other footprint) {
	f.seconds += other.seconds
	f.bytes += other.bytes
}

func (f footprint) exceeds(budget footprint) bool {
	return budget.seconds > 0 && f.seconds > budget.seconds || budget.bytes > 0 && f.bytes > budget.bytes
}

func (j *job) footprint(buckets ...bucketing.Shape) footprint {
	if model, ok := j.Cost.(*bucketing.CostModel); ok {
		return footprint{model.CompileSeconds(buckets...), model.MemoryBytes(buckets...)}
	}
	return footprint{}
}

func (j *job) budget() footprint { return footprint{j.MaxWarmup.Seconds(), float64(j.MaxMemoryBytes)} }

// spendsBudget reports whether the job is to get the most out of a budget, and not to meet a
// target with the fewest graphs.
func (j *job) spendsBudget() bool {
	return j.MaxPaddingPct == 0 && (j.MaxGraphs > 0 || j.budget() != footprint{})
}

// admit refuses a budget that the smallest safe set, of these graphs and this footprint, exceeds.
func (j *job) admit(graphs int, least footprint) error {
	switch budget := j.budget(); {
	case j.MaxGraphs > 0 && graphs > j.MaxGraphs:
		return fmt.Errorf("%w in %d graphs: the smallest budget that works is %d", ErrNoSafeSet, j.MaxGraphs, graphs)
	case least.exceeds(footprint{seconds: budget.seconds}):
		return fmt.Errorf("%w in %v of warmup: the smallest budget that works is %v", ErrNoSafeSet, j.MaxWarmup,
			time.Duration(math.Ceil(least.seconds*10))*time.Second/10)
	case least.exceeds(budget):
		return fmt.Errorf("%w in %.0f MiB of graphs: the smallest budget that works is %.0f MiB", ErrNoSafeSet, budget.bytes/(1<<20), math.Ceil(least.bytes/(1<<20)))
	}
	return nil
}

// verify checks a solver's answer by the engine's own rules.
func (j *job) verify(set bucketing.Set) error {
	if assessment := bucketing.Assess(j.rules, set, j.usage, j.Criteria); !assessment.Safe {
		return fmt.Errorf("%w: in the best found, %s", ErrNoSafeSet, assessment.Failures[0])
	}
	return nil
}

// capturesGraphs reports whether the engine is one on which graphs are cheap.
func (j *job) capturesGraphs() bool {
	_, compiles := j.rules.Fallback(bucketing.DecodeShape(1, 1))
	return !compiles
}
