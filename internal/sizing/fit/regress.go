package fit

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

const (
	// noise is the relative error below which a residual counts by its square. Above, it counts
	// by its size, so that a few wild points cannot drag the fit.
	noise = 0.05
	// rounds of reweighting are enough for that loss to settle.
	rounds = 12
	// pull is the weight of the prior, against 1 for a point. It decides only what the points
	// leave open: a feature that never varied, or two that varied together.
	pull = 0.02
	// hingeSupport is the fewest points that must lie beyond a hinge. With one, the hinge would
	// fit that point's noise and multiply it for every larger shape.
	hingeSupport = 2
)

// regression is the least squares problem of fitting the rates of some terms to some points.
type regression struct {
	points []point
	terms  []bucketing.Term // their rates are the prior
	pull   float64

	design *mat.Dense // a row a point, a column a term, in units of unit
	unit   []float64  // the rate at which a term alone would just account for some point
	rates  []float64  // in units of unit
}

func newRegression(points []point, terms []bucketing.Term, pull float64) *regression {
	r := &regression{
		points: points, terms: terms, pull: pull,
		design: mat.NewDense(len(points), len(terms), nil),
		unit:   make([]float64, len(terms)),
		rates:  make([]float64, len(terms)),
	}
	column, shares := make([]float64, len(points)), make([]float64, len(points))
	sizes := make([]float64, len(points))
	for i, p := range points {
		sizes[i] = max(p.median, p.predict(terms)) // so that a point that is far too fast sets no unit
	}
	for j, term := range terms {
		for i, p := range points {
			column[i] = max(0, term.Feature.Of(p.shape, p.blockSize)-term.Above)
			shares[i] = column[i] / sizes[i]
		}
		r.unit[j] = 1
		if largest := floats.Max(shares); largest > 0 {
			r.unit[j] = 1 / largest
		}
		floats.Scale(r.unit[j], column)
		r.design.SetCol(j, column)
	}
	return r
}

// solve minimises the sum of the squared errors, each multiplied by its weight.
func (r *regression) solve(weights []float64) {
	var (
		weighted mat.Dense
		gram     mat.SymDense
	)
	weighted.CloneFrom(r.design)
	moments := make([]float64, len(r.terms))
	for i, p := range r.points {
		row := weighted.RawRowView(i)
		floats.Scale(weights[i], row)
		floats.AddScaled(moments, weights[i]*p.median, row)
	}
	gram.SymOuterK(1, weighted.T())
	for j, term := range r.terms {
		gram.SetSym(j, j, gram.At(j, j)+r.pull*r.pull)
		moments[j] += r.pull * r.pull * term.Rate / r.unit[j]
	}
	nnls(&gram, moments, r.rates)
}

// solveRelative minimises the sum of the squared relative errors.
func (r *regression) solveRelative() {
	weights := make([]float64, len(r.points))
	for i, p := range r.points {
		weights[i] = 1 / p.median
	}
	r.solve(weights)
}

// solveRobust minimises the relative errors by reweighting, from the prior on. An error is taken relative to the
// larger of prediction and measurement, or else one point that is far too fast would outweigh
// all the rest. A median of several repeats counts for more than a single reading.
func (r *regression) solveRobust() {
	for j, term := range r.terms {
		r.rates[j] = term.Rate / r.unit[j]
	}
	weights := make([]float64, len(r.points))
	for range rounds {
		for i, p := range r.points {
			predicted := floats.Dot(r.design.RawRowView(i), r.rates)
			scale := max(predicted, p.median)
			trust := float64(p.repeats) / float64(p.repeats+1)
			weights[i] = math.Sqrt(trust/math.Hypot(1, (predicted-p.median)/scale/noise)) / scale
		}
		r.solve(weights)
	}
}

// result lists the terms that have a rate. The first term must be the fixed one, which is kept
// above zero so that no shape is free.
func (r *regression) result() []bucketing.Term {
	terms := slices.Clone(r.terms)
	for j := range terms {
		terms[j].Rate = r.rates[j] * r.unit[j]
	}
	terms[0].Rate = max(terms[0].Rate, r.unit[0]/100)
	return slices.DeleteFunc(terms, func(t bucketing.Term) bool { return t.Rate == 0 })
}

// hingeTerms lists the terms on offer for some points of one phase: each feature, and hinges at
// powers of two where a device turns from waiting for memory to computing. Their rates are those
// of prior, scaled to the points.
func hingeTerms(points []point, prior []bucketing.Term) []bucketing.Term {
	linear, hinged := []bucketing.Feature{bucketing.Fixed, bucketing.Sequences, bucketing.Context}, bucketing.Sequences
	if points[0].shape.Phase == bucketing.Prefill {
		linear, hinged = append(linear, bucketing.Tokens, bucketing.Attention), bucketing.Tokens
	}
	var terms []bucketing.Term
	scale := scaleOf(points, prior)
	for _, feature := range linear {
		term := bucketing.Term{Feature: feature}
		if i := slices.IndexFunc(prior, func(t bucketing.Term) bool { return t.Feature == feature }); i >= 0 {
			term.Rate = scale * prior[i].Rate
		}
		terms = append(terms, term)
	}
	if len(points) <= len(linear)+hingeSupport {
		return terms
	}
	values := make([]float64, len(points))
	for i, p := range points {
		values[i] = hinged.Of(p.shape, p.blockSize)
	}
	slices.Sort(values)
	for knot := 2.0; knot < values[len(values)-hingeSupport]; knot *= 2 {
		if knot > values[0] {
			terms = append(terms, bucketing.Term{Feature: hinged, Above: knot})
		}
	}
	return terms
}

// scaleOf is the typical ratio of the points to what terms predict.
func scaleOf(points []point, terms []bucketing.Term) float64 {
	ratios := make([]float64, len(points))
	for i, p := range points {
		ratios[i] = p.median / p.predict(terms)
	}
	return Median(ratios)
}

// fitHinges fits the terms of [hingeTerms] to the points that are not outliers, and returns those that are.
func fitHinges(points []point, prior []bucketing.Term) (terms []bucketing.Term, outliers map[point]bool) {
	robust := func(points []point) []bucketing.Term {
		r := newRegression(points, hingeTerms(points, prior), pull)
		r.solveRobust()
		return r.result()
	}
	terms = robust(points)
	if outliers = findOutliers(points, terms); len(outliers) > 0 {
		terms = robust(slices.DeleteFunc(slices.Clone(points), func(p point) bool { return outliers[p] }))
	}
	return terms, outliers
}

// findOutliers picks the points that terms miss by more than half, and by four standard
// deviations of the rest. Those are always fewer than half of them.
func findOutliers(points []point, terms []bucketing.Term) map[point]bool {
	const fewestPoints, sigmaPerMedian = 6, 1.4826
	if len(points) < fewestPoints {
		return nil
	}
	misses := make([]float64, len(points))
	for i, p := range points {
		misses[i] = math.Abs(math.Log(p.median / p.predict(terms)))
	}
	limit := max(math.Log(1.5), 4*sigmaPerMedian*Median(slices.Clone(misses)))
	outliers := map[point]bool{}
	for i, p := range points {
		if misses[i] > limit {
			outliers[p] = true
		}
	}
	return outliers
}
