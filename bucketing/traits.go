package bucketing

import "slices"

// Traits are the facts about an engine that its lookup and its admissible shapes do not show. Rules
// state them with a method Traits() Traits, and the zero value suits most engines.
type Traits struct {
	// QueryStep is what planned query lengths should be multiples of. Zero means the block size, or
	// 1 on an engine without blocks.
	QueryStep int
	// PrefillFirst means that the scheduler runs waiting prompts in steps of their own, before any
	// decode. Otherwise it mixes chunks of prompts into the decode steps.
	PrefillFirst bool
	// ReusesFallbacks means that a bucket which is compiled on a miss joins the set, so that later
	// steps are padded to it too.
	ReusesFallbacks bool
	// Pinned are buckets of the engine's own list that every safe set must have.
	Pinned Set
	// Estimate names the engine release whose formulas gave [Rules.Default]. It is empty if the
	// list is certain, or the same in every release.
	Estimate string
}

// TraitsOf returns the traits of rules, with QueryStep filled in.
func TraitsOf(rules Rules) Traits {
	var traits Traits
	if described, ok := rules.(interface{ Traits() Traits }); ok {
		traits = described.Traits()
	}
	if traits.QueryStep == 0 {
		traits.QueryStep = max(1, rules.Limits().BlockSize)
	}
	return traits
}

// CompilesMisses reports whether a step without a bucket waits for a compile. If not, the engine
// runs that step without a graph, every time.
func CompilesMisses(rules Rules) bool {
	_, compiles := rules.Fallback(DecodeShape(1, 1))
	return compiles
}

// CountsBlocks reports whether KV blocks are a dimension of the engine's buckets. If not, the engine
// runs each step as one pass, and sees only its [Shape.Size].
func CountsBlocks(rules Rules) bool {
	return slices.ContainsFunc(rules.Admissible(), func(r Region) bool { return r.Blocks.Max > 0 })
}

// Graphs lists what the engine warms for a loaded set. That is the set itself, unless the rules have
// a method Graphs(loaded Set) Set, as they do where one bucket stands for several graphs.
func Graphs(rules Rules, loaded Set) Set {
	if expanding, ok := rules.(interface{ Graphs(loaded Set) Set }); ok {
		return expanding.Graphs(loaded)
	}
	return loaded
}

// HasGraph reports whether a warm bucket runs at full speed. Every bucket does, unless the rules
// have a method HasGraph(bucket Shape) bool, as they do where the engine keeps device graphs only up
// to some size. If a bucket has a graph, so has every bucket that fits in it.
func HasGraph(rules Rules, bucket Shape) bool {
	if limited, ok := rules.(interface{ HasGraph(bucket Shape) bool }); ok {
		return limited.HasGraph(bucket)
	}
	return true
}

// Runnable returns the test of whether the engine can run a step of some shape at all. Rules answer
// that with a method CanRun(shape Shape) bool. Without one, it can run what fits an admissible shape.
func Runnable(rules Rules) func(Shape) bool {
	if bounded, ok := rules.(interface{ CanRun(shape Shape) bool }); ok {
		return bounded.CanRun
	}
	return withinAdmissible(rules)
}

// Outliers lists, in order, the recorded shapes that a set must hold besides the admissible ones:
// those past every admissible shape that the engine can run, and would have to compile for.
func Outliers(rules Rules, usage Usage) []Shape {
	if !CompilesMisses(rules) {
		return nil
	}
	admissible := withinAdmissible(rules)
	runnable := Runnable(rules)
	var outliers []Shape
	for shape, count := range usage {
		if count > 0 && !admissible(shape) && runnable(shape) {
			outliers = append(outliers, shape)
		}
	}
	return NewSet(outliers...)
}

// withinAdmissible returns the test of whether a shape fits some admissible shape.
func withinAdmissible(rules Rules) func(Shape) bool {
	var corners []Shape
	for _, region := range rules.Admissible() {
		corners = append(corners, region.Largest())
	}
	lookup := FirstFit(NewSet(corners...), Shape.Compare)
	return func(shape Shape) bool { return lookup(shape) >= 0 }
}
