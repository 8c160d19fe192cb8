// Package regress fits the terms of a [bucketing.Formula] to measured values. No rate is ever
// negative, so a fitted formula never falls as a shape grows.
//
// The library links this package, so it does its own linear algebra. The problems are small: a few
// hundred points and about twenty terms.
package regress

import (
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Point stands for all the measurements of one quantity on one shape.
type Point struct {
	Shape     bucketing.Shape
	BlockSize int
	// Value is the typical measurement, which is positive. Repeats is how many there were.
	Value   float64
	Repeats int64
}

// Predict evaluates terms on the point's shape.
func (p Point) Predict(terms []bucketing.Term) float64 {
	return bucketing.Formula{Prefill: terms, Decode: terms}.At(p.Shape, p.BlockSize)
}

// OfPhase returns the points of one phase, in their order.
func OfPhase(points []Point, phase bucketing.Phase) []Point {
	return slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return p.Shape.Phase != phase })
}

// A Method fits terms to points of one phase, of which there is at least one. The prior gives the
// proportions to keep where the points leave them open. The outliers are points that it ignored.
type Method func(points []Point, prior []bucketing.Term) (terms []bucketing.Term, outliers []Point)

// Flat is the prior for a quantity of which nothing is known: it is the same for every shape.
func Flat() bucketing.Formula {
	return bucketing.Formula{Prefill: []bucketing.Term{{Rate: 1}}, Decode: []bucketing.Term{{Rate: 1}}}
}

// Formula fits each phase by method. A phase without points keeps its prior, on the scale that the
// other phase shows. With no points at all the formula is unknown.
func Formula(method Method, points []Point, prior bucketing.Formula) (formula bucketing.Formula, outliers []Point) {
	prefills := OfPhase(points, bucketing.Prefill)
	decodes := OfPhase(points, bucketing.Decode)
	var prefillOutliers, decodeOutliers []Point
	if len(prefills) > 0 {
		formula.Prefill, prefillOutliers = method(prefills, prior.Prefill)
	} else if len(decodes) > 0 {
		formula.Prefill = scaled(prior.Prefill, typicalRatio(decodes, prior.Decode))
	}
	if len(decodes) > 0 {
		formula.Decode, decodeOutliers = method(decodes, prior.Decode)
	} else if len(prefills) > 0 {
		formula.Decode = scaled(prior.Decode, typicalRatio(prefills, prior.Prefill))
	}
	return formula, slices.Concat(prefillOutliers, decodeOutliers)
}

// Robust is the usual [Method]. It fits each feature and some hinges, by a loss that a few wild
// points cannot drag, and then fits again without the outliers.
func Robust(points []Point, prior []bucketing.Term) (terms []bucketing.Term, outliers []Point) {
	terms = fitHinges(points, prior)
	kept, outliers := splitOutliers(points, terms)
	if len(outliers) > 0 {
		terms = fitHinges(kept, prior)
	}
	return terms, outliers
}

// LeastSquares fits the rates of the given terms by the sum of squared relative errors. The first
// term must be the fixed one.
func LeastSquares(points []Point, terms []bucketing.Term) []bucketing.Term {
	const priorWeight = 1e-5 // just enough to settle a term that no point shows

	weights := make([]float64, len(points))
	for i, p := range points {
		weights[i] = 1 / p.Value
	}
	problem := newProblem(points, terms, priorWeight)
	problem.solve(weights)
	return problem.fittedTerms()
}

// fitHinges minimises the relative errors by repeated reweighting, starting from the prior.
func fitHinges(points []Point, prior []bucketing.Term) []bucketing.Term {
	const (
		// Below this relative error a residual counts by its square, and above it by its size.
		noise = 0.05
		// That many rounds of reweighting are enough for the loss to settle.
		rounds = 12
		// The prior has this weight, against 1 for a point. It decides only what the points leave
		// open: a feature that never varied, or two that varied together.
		priorWeight = 0.02
	)

	problem := newProblem(points, candidateTerms(points, prior), priorWeight)
	weights := make([]float64, len(points))
	for range rounds {
		for i, p := range points {
			// An error is relative to the larger of the two values. Otherwise one point that is
			// far too fast would outweigh all the rest.
			predicted := problem.predict(i)
			scale := max(predicted, p.Value)
			relativeError := (predicted - p.Value) / scale
			// Several repeats count for more than a single reading.
			trust := float64(p.Repeats) / float64(p.Repeats+1)
			weights[i] = math.Sqrt(trust/math.Hypot(1, relativeError/noise)) / scale
		}
		problem.solve(weights)
	}
	return problem.fittedTerms()
}

// candidateTerms lists the terms on offer for points of one phase: each feature, and hinges at
// powers of two, where a device may turn from waiting for memory to computing. Their rates are those
// of the prior, scaled to the points.
func candidateTerms(points []Point, prior []bucketing.Term) []bucketing.Term {
	// A hinge needs this many points beyond it. With one, it would fit that point's noise and
	// multiply it for every larger shape.
	const hingeSupport = 2

	features := []bucketing.Feature{bucketing.Fixed, bucketing.Sequences, bucketing.Context}
	hinged := bucketing.Sequences
	if points[0].Shape.Phase == bucketing.Prefill {
		features = append(features, bucketing.Tokens, bucketing.Attention)
		hinged = bucketing.Tokens
	}

	prior = scaled(prior, typicalRatio(points, prior))
	var terms []bucketing.Term
	for _, feature := range features {
		term := bucketing.Term{Feature: feature}
		i := slices.IndexFunc(prior, func(t bucketing.Term) bool { return t.Feature == feature })
		if i >= 0 {
			term.Rate = prior[i].Rate
		}
		terms = append(terms, term)
	}
	if len(points) <= len(features)+hingeSupport {
		return terms
	}

	sizes := make([]float64, len(points))
	for i, p := range points {
		sizes[i] = hinged.Of(p.Shape, p.BlockSize)
	}
	slices.Sort(sizes)
	for knot := 2.0; knot < sizes[len(sizes)-hingeSupport]; knot *= 2 {
		if knot > sizes[0] {
			terms = append(terms, bucketing.Term{Feature: hinged, Above: knot})
		}
	}
	return terms
}

// splitOutliers sets apart the points that terms miss by a factor of 1.5, and by four standard
// deviations of the rest. Those are always fewer than half of them.
func splitOutliers(points []Point, terms []bucketing.Term) (kept, outliers []Point) {
	const (
		fewestPoints = 6
		// For normal errors, the standard deviation is this multiple of their median size.
		deviationPerMedian = 1.4826
	)
	if len(points) < fewestPoints {
		return points, nil
	}

	misses := make([]float64, len(points))
	for i, p := range points {
		misses[i] = math.Abs(math.Log(p.Value / p.Predict(terms)))
	}
	deviation := deviationPerMedian * Median(slices.Clone(misses))
	limit := max(math.Log(1.5), 4*deviation)
	for i, p := range points {
		if misses[i] > limit {
			outliers = append(outliers, p)
		} else {
			kept = append(kept, p)
		}
	}
	return kept, outliers
}

// typicalRatio is the median ratio of the points to what terms predict.
func typicalRatio(points []Point, terms []bucketing.Term) float64 {
	ratios := make([]float64, len(points))
	for i, p := range points {
		ratios[i] = p.Value / p.Predict(terms)
	}
	return Median(ratios)
}

// scaled returns a copy of terms with every rate multiplied by factor.
func scaled(terms []bucketing.Term, factor float64) []bucketing.Term {
	terms = slices.Clone(terms)
	for i := range terms {
		terms[i].Rate *= factor
	}
	return terms
}

// Median returns the median of values, of which there must be some. It sorts them.
func Median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
