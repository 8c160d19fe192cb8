package regress

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// problem is the least squares problem of fitting the rates of some terms to some points.
//
// Features differ in size by many powers of ten, so each rate is worked out in a unit of its own:
// the smallest rate at which its term alone would account for one of the points.
type problem struct {
	points []Point
	// prior has the terms to fit, with the rates to start from and to lean towards.
	prior       []bucketing.Term
	priorWeight float64

	design [][]float64 // a row for each point, and a column for each term
	units  []float64
	rates  []float64 // in units
}

func newProblem(points []Point, prior []bucketing.Term, priorWeight float64) *problem {
	p := &problem{
		points:      points,
		prior:       prior,
		priorWeight: priorWeight,
		design:      newMatrix(len(points), len(prior)),
		units:       make([]float64, len(prior)),
		rates:       make([]float64, len(prior)),
	}
	largestShares := make([]float64, len(prior))
	for i, point := range points {
		size := max(point.Value, point.Predict(prior)) // so that a point that is far too fast sets no unit
		for j, term := range prior {
			p.design[i][j] = max(0, term.Feature.Of(point.Shape, point.BlockSize)-term.Above)
			largestShares[j] = max(largestShares[j], p.design[i][j]/size)
		}
	}
	for j, term := range prior {
		p.units[j] = 1
		if largestShares[j] > 0 {
			p.units[j] = 1 / largestShares[j]
		}
		p.rates[j] = term.Rate / p.units[j]
		for _, row := range p.design {
			row[j] *= p.units[j]
		}
	}
	return p
}

// predict is the value of the i-th point at the current rates.
func (p *problem) predict(i int) float64 { return dot(p.design[i], p.rates) }

// solve sets the rates that minimise the sum of the squared errors, each multiplied by its weight.
func (p *problem) solve(weights []float64) {
	gram := newMatrix(len(p.prior), len(p.prior))
	moments := make([]float64, len(p.prior))
	for i, row := range p.design {
		for j, cell := range row {
			if cell == 0 {
				continue // most points lie below most hinges
			}
			weighted := weights[i] * weights[i] * cell
			moments[j] += weighted * p.points[i].Value
			for k, other := range row[:j+1] {
				gram[j][k] += weighted * other
			}
		}
	}
	pull := p.priorWeight * p.priorWeight
	for j, term := range p.prior {
		for k := range j {
			gram[k][j] = gram[j][k]
		}
		gram[j][j] += pull
		moments[j] += pull * term.Rate / p.units[j]
	}
	solveNonNegative(gram, moments, p.rates)
}

// fittedTerms lists the terms that have a rate. The first term must be the fixed one. It is kept
// above zero, so that no shape is free.
func (p *problem) fittedTerms() []bucketing.Term {
	terms := slices.Clone(p.prior)
	for j := range terms {
		terms[j].Rate = p.rates[j] * p.units[j]
	}
	terms[0].Rate = max(terms[0].Rate, p.units[0]/100)
	return slices.DeleteFunc(terms, func(t bucketing.Term) bool { return t.Rate == 0 })
}
