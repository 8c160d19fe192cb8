package fit

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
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
	return []bucketing.Term{
		{Feature: bucketing.Fixed, Rate: abc[0]},
		{Feature: bucketing.Tokens, Rate: abc[1]},
		{Feature: bucketing.Attention, Rate: abc[2]},
	}
}

// decodeTerms adds extraRate for each sequence past the threshold.
func decodeTerms(abc [3]float64, threshold, extraRate float64) []bucketing.Term {
	return []bucketing.Term{
		{Feature: bucketing.Fixed, Rate: abc[0]},
		{Feature: bucketing.Context, Rate: abc[1]},
		{Feature: bucketing.Sequences, Rate: abc[2]},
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
		cause := fmt.Errorf("want DistServe's coefficients by model and degree: %w", err)
		return nil, &table.Error{File: name, Line: lineOf(err, text), Err: cause}
	}

	var results []Result
	for _, model := range slices.Sorted(maps.Keys(models)) {
		for _, degree := range slices.Sorted(maps.Keys(models[model])) {
			group := Group{Model: model, TensorParallel: degree}
			result, err := models[model][degree].convert(group)
			if err != nil {
				return nil, &table.Error{File: name, Err: fmt.Errorf("%v: %w", group, err)}
			}
			results = append(results, result)
		}
	}
	if len(results) == 0 {
		return nil, &table.Error{File: name, Err: errors.New("holds no coefficients")}
	}
	return results, nil
}

// lineOf returns the line of text at which a JSON error lies, or 1 if the error has no position.
func lineOf(err error, text []byte) int {
	var offset int64
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		offset = syntax.Offset
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		offset = mismatch.Offset
	}
	return 1 + bytes.Count(text[:min(int(offset), len(text))], []byte("\n"))
}

// convert returns the model that prices steps as the coefficients do.
func (c coefficients) convert(group Group) (Result, error) {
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

	small, large := c.Small.abc(), c.Large.abc()
	extraRate := max(0, large[2]-max(0, small[2]))
	result := newResult(group)
	prefill := result.keepPositive(bucketing.Prefill, prefillTerms(c.Prefill.abc()))
	decode := result.keepPositive(bucketing.Decode, decodeTerms(small, c.Threshold, extraRate))
	result.Model = bucketing.CostModel{
		Name: fmt.Sprintf("%v (DistServe's coefficients)", group),
		Step: bucketing.Formula{Prefill: prefill, Decode: decode},
	}
	return result, nil
}

// keepPositive returns the terms whose rate is above zero, and warns of each that is below.
func (r *Result) keepPositive(phase bucketing.Phase, terms []bucketing.Term) []bucketing.Term {
	var kept []bucketing.Term
	for _, term := range terms {
		if term.Rate > 0 {
			kept = append(kept, term)
		} else if term.Rate < 0 {
			r.warnf("the %v coefficient %.3g is taken as 0, so that cost never falls", phase, term.Rate)
		}
	}
	return kept
}
