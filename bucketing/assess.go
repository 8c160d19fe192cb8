package bucketing

import "fmt"

// DefaultMaxSlowdown is how much slower than on the engine's own list a safe set may run any shape.
const DefaultMaxSlowdown = 1.5

// Criteria are what a set is planned and judged by. A plan carries its own.
type Criteria struct {
	// Cost prices shapes. Nil means [ReferenceCost].
	Cost *CostModel
	// MaxSlowdown is the most that a shape may cost, as a multiple of its cost on the engine's own
	// list. Zero means [DefaultMaxSlowdown].
	MaxSlowdown float64
}

// For returns c with its defaults filled in, and its cost set to the block size of rules.
func (c Criteria) For(rules Rules) Criteria {
	blockSize := rules.Limits().BlockSize
	if c.Cost == nil {
		c.Cost = ReferenceCost(blockSize)
	}
	if c.Cost.BlockSize != blockSize {
		resized := *c.Cost
		resized.BlockSize = blockSize
		c.Cost = &resized
	}
	if c.MaxSlowdown == 0 {
		c.MaxSlowdown = DefaultMaxSlowdown
	}
	return c
}

// Assessment is the verdict on a set, with the figures behind it.
type Assessment struct {
	Evaluation
	Safety
	PrefillGraphs int `json:"prefill_graphs"`
	DecodeGraphs  int `json:"decode_graphs"`
	// WarmupSeconds and MemoryBytes are zero if the cost model does not know them.
	WarmupSeconds float64 `json:"warmup_seconds,omitzero"`
	MemoryBytes   float64 `json:"graph_memory_bytes,omitzero"`
	// Safe means that the set leaves the engine no worse off than its own list does. It is true
	// exactly if there are no Failures.
	Safe bool `json:"safe"`
	// Failures give each reason why the set is unsafe, in a sentence.
	Failures []string `json:"failures"`
}

// Assess judges the set that the engine loads from buckets. Every command, and every start, takes
// its verdict from here. usage may be nil.
//
// A set is safe if every admissible shape has a bucket, no recorded step would wait for a compile,
// the engine can use every bucket as it is, and no shape is slower than criteria allow.
func Assess(rules Rules, buckets Set, usage Usage, criteria Criteria) Assessment {
	criteria = criteria.For(rules)
	loaded, _ := rules.Load(buckets)
	graphs := Graphs(rules, loaded)
	assessment := Assessment{
		Evaluation:    Evaluate(rules, criteria.Cost, buckets, usage),
		Safety:        check(rules, criteria.Cost.Family(), buckets),
		PrefillGraphs: len(graphs.Phase(Prefill)),
		DecodeGraphs:  len(graphs.Phase(Decode)),
		WarmupSeconds: criteria.Cost.CompileSeconds(graphs...),
		MemoryBytes:   criteria.Cost.MemoryBytes(graphs...),
	}
	assessment.Failures = assessment.failures(criteria.MaxSlowdown)
	assessment.Safe = len(assessment.Failures) == 0
	return assessment
}

func (a Assessment) failures(maxSlowdown float64) []string {
	// A bucket that costs exactly the bound must pass, whatever the rounding of the division.
	const rounding = 1 + 1e-12

	failures := []string{}
	if !a.Covered {
		failures = append(failures, "some shapes have no bucket")
	}
	if a.ColdSteps > 0 {
		failures = append(failures, fmt.Sprintf("%d recorded steps would wait for a compile", a.ColdSteps))
	}
	if len(a.Problems) > 0 {
		failures = append(failures, "the engine cannot use every bucket as it is")
	}
	if a.WorstSlowdown > maxSlowdown*rounding {
		failures = append(failures, fmt.Sprintf("%v runs %.2f times slower than on the default set; the bound is %g",
			a.Slowest, a.WorstSlowdown, maxSlowdown))
	}
	return failures
}
