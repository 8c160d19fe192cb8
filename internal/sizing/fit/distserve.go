package fit

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/sizing/regress"
)

// largeBatch is where DistServe changes to its second decode formula.
const largeBatch = 95

// DistServe is [Fit] with step times in the formula of DistServe (Zhong et al., OSDI 2024), under
// its loss, the sum of squared relative errors, and like it without looking for outliers:
//
//	prefill = A + B × tokens + C × query-key pairs
//	decode  = A + B × context + C × batch
//
// So that cost never falls, no coefficient is negative, and its separate decode formula for large
// batches is a hinge on the first.
func DistServe(measurements []Measurement) (Result, error) {
	return fitWith(fitDistServe, measurements)
}

func fitDistServe(points []regress.Point, _ []bucketing.Term) ([]bucketing.Term, []regress.Point) {
	terms := prefillTerms([3]float64{})
	if points[0].Shape.Phase == bucketing.Decode {
		terms = decodeTerms([3]float64{}, largeBatch, 0)
	}
	return regress.LeastSquares(points, terms), nil
}

func prefillTerms(abc [3]float64) []bucketing.Term {
	return []bucketing.Term{{Rate: abc[0]}, {Feature: bucketing.Tokens, Rate: abc[1]}, {Feature: bucketing.Attention, Rate: abc[2]}}
}

func decodeTerms(abc [3]float64, threshold, extraRate float64) []bucketing.Term {
	return []bucketing.Term{
		{Rate: abc[0]}, {Feature: bucketing.Context, Rate: abc[1]}, {Feature: bucketing.Sequences, Rate: abc[2]},
		{Feature: bucketing.Sequences, Above: threshold, Rate: extraRate},
	}
}

// coefficients are one entry of DistServe's JSON, which is keyed by model and then by degree.
type coefficients struct {
	Threshold float64 `json:"decoding_large_small_bs_threshold"`
	Prefill   triple  `json:"prefill"`
	Small     triple  `json:"decoding_smallbs"`
	Large     triple  `json:"decoding_largebs"`
}

// triple is [A, B, C]. Its numbers are pointers so that null does not read as 0.
type triple []*float64

func (t triple) valid() bool     { return len(t) == 3 && !slices.Contains(t, nil) }
func (t triple) abc() [3]float64 { return [3]float64{*t[0], *t[1], *t[2]} }

// readDistServe reads a file of DistServe's fitted coefficients, in the order of [Group.Compare].
// Prefill and small decode batches are priced exactly as it prices them. Its formula for large
// batches need not meet that for small ones, so only its steeper slope in batch size is kept.
func readDistServe(path string) ([]Result, error) {
	text, err := table.ReadText(path, 1<<20)
	if err != nil {
		return nil, err
	}
	return parseDistServe(text, path)
}

func parseDistServe(text []byte, name string) ([]Result, error) {
	var models map[string]map[int]coefficients
	if err := json.Unmarshal(text, &models); err != nil {
		var offset int64
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			offset = syntax.Offset
		} else if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			offset = mismatch.Offset
		}
		line := 1 + bytes.Count(text[:min(int(offset), len(text))], []byte("\n"))
		return nil, &table.Error{File: name, Line: line, Err: fmt.Errorf("want DistServe's coefficients by model and degree: %w", err)}
	}
	var results []Result
	for model, degrees := range models {
		for degree := range degrees {
			results = append(results, Result{Group: Group{Model: model, TensorParallel: degree}})
		}
	}
	if len(results) == 0 {
		return nil, &table.Error{File: name, Err: errors.New("holds no coefficients")}
	}
	slices.SortFunc(results, func(a, b Result) int { return a.Group.Compare(b.Group) })
	for i, r := range results {
		var err error
		if results[i], err = models[r.Group.Model][r.Group.TensorParallel].result(r.Group); err != nil {
			return nil, &table.Error{File: name, Err: fmt.Errorf("%v: %w", r.Group, err)}
		}
	}
	return results, nil
}

func (c coefficients) result(group Group) (Result, error) {
	switch {
	case group.TensorParallel < 1:
		return Result{}, fmt.Errorf("the degree is %d: want 1 or more", group.TensorParallel)
	case !c.Prefill.valid() || !c.Small.valid() || !c.Large.valid():
		return Result{}, errors.New("prefill, decoding_smallbs and decoding_largebs must each be [A, B, C]")
	case c.Threshold < 1:
		return Result{}, errors.New("decoding_large_small_bs_threshold must be 1 or more")
	case *c.Prefill[0] <= 0 || *c.Small[0] <= 0:
		return Result{}, errors.New("the constant A must be above 0, or a small step would take no time")
	}
	result := Result{Group: group, Accuracy: []Accuracy{}, Outliers: []Outlier{}, Warnings: []string{}}
	positive := func(phase bucketing.Phase, terms []bucketing.Term) []bucketing.Term {
		return slices.DeleteFunc(terms, func(t bucketing.Term) bool {
			if t.Rate < 0 {
				result.Warnings = append(result.Warnings, fmt.Sprintf("the %v coefficient %.3g is taken as 0, so that cost never falls", phase, t.Rate))
			}
			return t.Rate <= 0
		})
	}
	result.Model = bucketing.CostModel{
		Name: fmt.Sprintf("%v (DistServe's coefficients)", group),
		Step: bucketing.Formula{
			Prefill: positive(bucketing.Prefill, prefillTerms(c.Prefill.abc())),
			Decode:  positive(bucketing.Decode, decodeTerms(c.Small.abc(), c.Threshold, max(0, *c.Large[2]-max(0, *c.Small[2])))),
		},
	}
	return result, nil
}
