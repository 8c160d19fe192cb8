package fit

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Result is a fitted model, and how far to trust it.
type Result struct {
	Group Group               `json:"group"`
	Model bucketing.CostModel `json:"-"`
	// Accuracy has an entry for each quantity and phase that was measured.
	Accuracy []Accuracy `json:"accuracy"`
	// Outliers were left out of both the model and its accuracy.
	Outliers []Outlier `json:"outliers"`
	Warnings []string  `json:"warnings"`
}

// Accuracy is the relative error on shapes that were left out of the fit, each in its turn.
type Accuracy struct {
	Quantity string          `json:"quantity"` // step_ms, compile_seconds or graph_bytes
	Phase    bucketing.Phase `json:"phase"`
	Shapes   int             `json:"shapes"`
	// HeldOut is the number of shapes behind the errors: 0 if there were too few to leave any out.
	HeldOut      int     `json:"held_out"`
	MeanErrorPct float64 `json:"mean_error_pct"`
	MaxErrorPct  float64 `json:"max_error_pct"`
}

// Outlier is a shape whose median the other shapes contradict.
type Outlier struct {
	Quantity string          `json:"quantity"`
	Shape    bucketing.Shape `json:"shape"`
	Measured float64         `json:"measured"`
	Expected float64         `json:"expected"`
}

func (o Outlier) String() string {
	return fmt.Sprintf("%v has %s %.4g where the other shapes suggest %.4g", o.Shape, o.Quantity, o.Measured, o.Expected)
}

// quantity is one of the three things that a cost model predicts.
type quantity struct {
	name    string // its column
	label   string
	of      func(Measurement) float64
	formula func(*bucketing.CostModel) *bucketing.Formula
	prior   bucketing.Formula // its proportions, where the measurements do not give them
}

var (
	flat = bucketing.Formula{Prefill: []bucketing.Term{{Rate: 1}}, Decode: []bucketing.Term{{Rate: 1}}}

	stepTime = quantity{
		"step_ms", "step time", func(m Measurement) float64 { return m.StepMillis },
		func(c *bucketing.CostModel) *bucketing.Formula { return &c.Step }, bucketing.ReferenceCost(0).Step,
	}
	quantities = []quantity{stepTime, {
		"compile_seconds", "compile time", func(m Measurement) float64 { return m.CompileSeconds },
		func(c *bucketing.CostModel) *bucketing.Formula { return &c.Compile }, flat,
	}, {
		"graph_bytes", "graph memory", func(m Measurement) float64 { return float64(m.GraphBytes) },
		func(c *bucketing.CostModel) *bucketing.Formula { return &c.Memory }, flat,
	}}
)

// termsOf points to the terms of one phase.
func termsOf(f *bucketing.Formula, phase bucketing.Phase) *[]bucketing.Term {
	if phase == bucketing.Decode {
		return &f.Decode
	}
	return &f.Prefill
}

// method fits the points of one phase, of which there is at least one.
type method func(points []point, prior []bucketing.Term) (terms []bucketing.Term, outliers map[point]bool)

// ErrNothingMeasured is the error for measurements that hold no value.
var ErrNothingMeasured = errors.New("no step time, compile time or graph memory was measured")

// Fit fits a model to the measurements of one group, taking the median of each shape's repeats.
// Without step times the model keeps those of [bucketing.ReferenceCost], and its name says so.
// The result does not depend on the order of the measurements.
func Fit(measurements []Measurement) (Result, error) { return fitWith(fitHinges, measurements) }

func fitWith(stepMethod method, measurements []Measurement) (Result, error) {
	if len(measurements) == 0 {
		return Result{}, ErrNothingMeasured
	}
	result := Result{Group: measurements[0].Group, Outliers: []Outlier{}, Warnings: []string{}}
	for _, m := range measurements {
		if m.Group != result.Group {
			return Result{}, fmt.Errorf("measurements of both %v and %v: each needs a model of its own", result.Group, m.Group)
		}
		if err := m.validate(); err != nil {
			return Result{}, err
		}
		result.Model.BlockSize = max(result.Model.BlockSize, m.BlockSize)
	}
	var fitted []string
	for _, q := range quantities {
		fit := method(fitHinges)
		if q.name == stepTime.name {
			fit = stepMethod
		}
		if result.add(q, fit, measurements) {
			fitted = append(fitted, q.label)
		}
	}
	if len(fitted) == 0 {
		return Result{}, ErrNothingMeasured
	}
	result.Model.Name = fmt.Sprintf("%v (fitted to measured %s", result.Group, strings.Join(fitted, ", "))
	if !result.Model.Step.Known() {
		result.Model.Step = bucketing.ReferenceCost(0).Step
		result.Model.Name += "; step time is the reference estimate, not a measurement"
	}
	result.Model.Name += ")"
	return result, nil
}

// add fits one quantity, and reports whether it was measured at all.
func (r *Result) add(q quantity, fit method, measurements []Measurement) bool {
	byPhase := [2][]point{points(measurements, q, bucketing.Prefill), points(measurements, q, bucketing.Decode)}
	if len(byPhase[0])+len(byPhase[1]) == 0 {
		return false
	}
	for _, phase := range []bucketing.Phase{bucketing.Prefill, bucketing.Decode} {
		points, prior, terms := byPhase[phase], *termsOf(&q.prior, phase), termsOf(q.formula(&r.Model), phase)
		if len(points) == 0 {
			other := 1 - phase
			scale := scaleOf(byPhase[other], *termsOf(&q.prior, other))
			for _, term := range prior {
				term.Rate *= scale
				*terms = append(*terms, term)
			}
			r.Warnings = append(r.Warnings, fmt.Sprintf("no %v %s was measured: it is estimated from that of %v", phase, q.label, other))
			continue
		}
		var outliers map[point]bool
		*terms, outliers = fit(points, prior)
		for _, p := range points {
			if outliers[p] {
				r.Outliers = append(r.Outliers, Outlier{q.name, p.shape, p.median, p.predict(*terms)})
			}
		}
		accuracy := holdOut(fit, slices.DeleteFunc(points, func(p point) bool { return outliers[p] }), prior)
		accuracy.Quantity, accuracy.Phase = q.name, phase
		r.Accuracy = append(r.Accuracy, accuracy)
		if accuracy.HeldOut == 0 {
			r.Warnings = append(r.Warnings, fmt.Sprintf("%v %s rests on too few shapes (%d) to tell its error: measure at least %d", phase, q.label, accuracy.Shapes, fewestToHoldOut))
		}
	}
	return true
}

const fewestToHoldOut = 4

// holdOut predicts each point from a fit that did not see it. Up to 44 points are left out one
// at a time; more are left out in fewer, larger parts, which bounds the work.
func holdOut(fit method, points []point, prior []bucketing.Term) Accuracy {
	accuracy := Accuracy{Shapes: len(points)}
	if len(points) < fewestToHoldOut {
		return accuracy
	}
	accuracy.HeldOut = len(points)
	folds := min(len(points), max(5, 2000/len(points)))
	for fold := range folds {
		var kept, left []point
		for i, p := range points {
			if i%folds == fold {
				left = append(left, p)
			} else {
				kept = append(kept, p)
			}
		}
		terms, _ := fit(kept, prior)
		for _, p := range left {
			errorPct := 100 * math.Abs(p.predict(terms)/p.median-1)
			accuracy.MeanErrorPct += errorPct / float64(len(points))
			accuracy.MaxErrorPct = max(accuracy.MaxErrorPct, errorPct)
		}
	}
	return accuracy
}
