package plan

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A problem is one request to the planner, with what all three stages need to know of it.
type problem struct {
	rules   bucketing.Rules
	usage   bucketing.Usage
	options Options
	// family has the costs that a set must suit. The first is the one that figures are given in.
	family []bucketing.Cost
	// own sends a shape to its bucket on the engine's own list.
	own          *bucketing.Router
	ownFootprint footprint
	// ownMillis has the time of each bucket of the own list, by each cost of the family.
	ownMillis [][]float64
	// bounds has the most slowdown that the search allows by each of them.
	bounds []float64
	// outliers are the recorded shapes that need a bucket although they are not admissible.
	outliers []bucketing.Shape
	// pinned are the buckets that every set must have.
	pinned bucketing.Set
}

func newProblem(rules bucketing.Rules, usage bucketing.Usage, options Options) (*problem, error) {
	options.Criteria = options.Criteria.For(rules)
	if err := options.validate(); err != nil {
		return nil, err
	}
	for shape, count := range usage {
		if err := shape.Validate(); err != nil {
			return nil, fmt.Errorf("the usage has an invalid shape: %w", err)
		}
		if count < 0 {
			return nil, fmt.Errorf("the usage has a negative count for %v", shape)
		}
	}
	p := &problem{
		rules:    rules,
		usage:    usage,
		options:  options,
		family:   options.Criteria.Cost.Family(),
		own:      bucketing.NewRouter(rules, rules.Default()),
		outliers: bucketing.Outliers(rules, usage),
		pinned:   bucketing.TraitsOf(rules).Pinned,
	}
	p.bounds = slices.Repeat([]float64{options.Criteria.MaxSlowdown}, len(p.family))
	p.ownFootprint = p.footprint(rules.Default())
	for _, bucket := range rules.Default() {
		millis := make([]float64, len(p.family))
		for member, cost := range p.family {
			millis[member] = cost.StepMillis(bucket)
		}
		p.ownMillis = append(p.ownMillis, millis)
	}
	return p, nil
}

// leaveMargin tightens the bounds for the costs that are only plausible.
func (p *problem) leaveMargin() {
	for member := 1; member < len(p.bounds); member++ {
		p.bounds[member] = 1 + (p.bounds[member]-1)*(1-familyMargin)
	}
}

// assess gives the verdict on a set. Its figures for the usage may be missing.
func (p *problem) assess(set bucketing.Set) bucketing.Assessment {
	usage := p.usage
	if _, problems := p.rules.Load(set); len(problems) == 0 {
		// Every bucket is warm, so of all the usage only the outliers can add to the verdict.
		usage = bucketing.Usage{}
		for _, shape := range p.outliers {
			usage[shape] = p.usage[shape]
		}
	}
	return bucketing.Assess(p.rules, set, usage, p.options.Criteria)
}

// A footprint is what a set takes to warm. In a budget, zero is no limit.
type footprint struct {
	graphs         int
	seconds, bytes float64
}

func (p *problem) footprint(set bucketing.Set) footprint {
	graphs := bucketing.Graphs(p.rules, set)
	cost := p.options.Criteria.Cost
	return footprint{len(graphs), cost.CompileSeconds(graphs...), cost.MemoryBytes(graphs...)}
}

func (f footprint) within(budget footprint) bool {
	return (budget.graphs == 0 || f.graphs <= budget.graphs) &&
		(budget.seconds == 0 || f.seconds <= budget.seconds) &&
		(budget.bytes == 0 || f.bytes <= budget.bytes)
}

// size is the one number by which the search weighs a footprint. It is the number of graphs, unless
// seconds or bytes are budgeted. Then those count, in units of the own list's mean graph.
func (p *problem) size(f footprint) float64 {
	own := p.ownFootprint
	var sum, measures float64
	if p.options.MaxWarmup > 0 && own.seconds > 0 {
		sum += f.seconds / own.seconds * float64(own.graphs)
		measures++
	}
	if p.options.MaxMemoryBytes > 0 && own.bytes > 0 {
		sum += f.bytes / own.bytes * float64(own.graphs)
		measures++
	}
	if p.options.MaxGraphs > 0 || measures == 0 {
		sum += float64(f.graphs)
		measures++
	}
	return sum / measures
}

// overBudget is the error for a budget that the smallest safe set, of this footprint, exceeds.
func (p *problem) overBudget(least footprint) error {
	const mebibyte = 1 << 20
	const advice = "the smallest budget that works is"

	budget := p.options.budget()
	switch {
	case !least.within(footprint{graphs: budget.graphs}):
		return fmt.Errorf("%w in %d graphs: %s %d", ErrNoSafeSet, budget.graphs, advice, least.graphs)
	case !least.within(footprint{seconds: budget.seconds}):
		needed := time.Duration(math.Ceil(least.seconds*10)) * time.Second / 10
		return fmt.Errorf("%w in %v of warmup: %s %v", ErrNoSafeSet, p.options.MaxWarmup, advice, needed)
	}
	return fmt.Errorf("%w in %.0f MiB of graphs: %s %.0f MiB",
		ErrNoSafeSet, budget.bytes/mebibyte, advice, math.Ceil(least.bytes/mebibyte))
}
