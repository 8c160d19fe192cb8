// Package fit turns a table of measured forward passes into a cost model, and says how far to
// trust it. It reads the tables of the profile command and of Splitwise, and DistServe's
// coefficients. The times in a recording are fitted by package costfit, with the same solver.
package fit

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/sizing/regress"
)

// ErrNothingMeasured is the error for measurements that hold no value.
var ErrNothingMeasured = errors.New("no step time, compile time or graph memory was measured")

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

// newResult has empty lists, which JSON shows as such and not as null.
func newResult(group Group) Result {
	return Result{Group: group, Accuracy: []Accuracy{}, Outliers: []Outlier{}, Warnings: []string{}}
}

func (r *Result) warnf(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

// Accuracy is the relative error on shapes that were left out of the fit, each in its turn.
type Accuracy struct {
	// Quantity is step_ms, compile_seconds or graph_bytes.
	Quantity string          `json:"quantity"`
	Phase    bucketing.Phase `json:"phase"`
	Shapes   int             `json:"shapes"`
	// HeldOut is the number of shapes behind the errors. It is 0 if there were too few to leave any out.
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
	return fmt.Sprintf("%v has %s %.4g where the other shapes suggest %.4g",
		o.Shape, o.Quantity, o.Measured, o.Expected)
}

// quantity is one of the three things that a cost model predicts.
type quantity struct {
	column string // in a table, and in JSON
	label  string // in a sentence
	of     func(Measurement) float64
	// prior has the proportions to keep where the measurements do not give them.
	prior bucketing.Formula
}

var (
	stepTime = quantity{
		column: "step_ms",
		label:  "step time",
		of:     func(m Measurement) float64 { return m.StepMillis },
		prior:  bucketing.ReferenceCost(0).Step,
	}
	compileTime = quantity{
		column: "compile_seconds",
		label:  "compile time",
		of:     func(m Measurement) float64 { return m.CompileSeconds },
		prior:  regress.Flat(),
	}
	graphMemory = quantity{
		column: "graph_bytes",
		label:  "graph memory",
		of:     func(m Measurement) float64 { return float64(m.GraphBytes) },
		prior:  regress.Flat(),
	}
)

// points gives the median of q for each shape that has a value, in the order of the shapes.
func (q quantity) points(measurements []Measurement) []regress.Point {
	repeats := map[regress.Point][]float64{}
	for _, m := range measurements {
		value := q.of(m)
		if value > 0 && !m.OutOfMemory {
			key := regress.Point{Shape: m.Shape, BlockSize: m.BlockSize}
			repeats[key] = append(repeats[key], value)
		}
	}
	points := slices.SortedFunc(maps.Keys(repeats), func(a, b regress.Point) int {
		return cmp.Or(a.Shape.Compare(b.Shape), a.BlockSize-b.BlockSize)
	})
	for i, key := range points {
		points[i].Value = regress.Median(repeats[key])
		points[i].Repeats = int64(len(repeats[key]))
	}
	return points
}

// Fit fits a model to the measurements of one group, taking the median of each shape's repeats.
// Without step times the model has those of [bucketing.UnmeasuredCost], and its name says so.
// The result does not depend on the order of the measurements.
func Fit(measurements []Measurement) (Result, error) { return fitWith(regress.Robust, measurements) }

func fitWith(stepMethod regress.Method, measurements []Measurement) (Result, error) {
	if len(measurements) == 0 {
		return Result{}, ErrNothingMeasured
	}
	result := newResult(measurements[0].Group)
	model := &result.Model
	for _, m := range measurements {
		if m.Group != result.Group {
			return Result{}, fmt.Errorf("measurements of both %v and %v: each needs a model of its own",
				result.Group, m.Group)
		}
		if err := m.validate(); err != nil {
			return Result{}, err
		}
		model.BlockSize = max(model.BlockSize, m.BlockSize)
	}

	var fitted []string
	fit := func(q quantity, method regress.Method) bucketing.Formula {
		points := q.points(measurements)
		if len(points) == 0 {
			return bucketing.Formula{}
		}
		fitted = append(fitted, q.label)
		return result.fitQuantity(q, method, points)
	}
	model.Step = fit(stepTime, stepMethod)
	model.Compile = fit(compileTime, regress.Robust)
	model.Memory = fit(graphMemory, regress.Robust)
	if len(fitted) == 0 {
		return Result{}, ErrNothingMeasured
	}

	source := "fitted to measured " + strings.Join(fitted, ", ")
	if !model.Step.Known() {
		model.Step = bucketing.UnmeasuredCost(model.BlockSize).Step
		model.Assumed = true
		source += "; step time is the reference estimate, not a measurement"
	}
	model.Name = fmt.Sprintf("%v (%s)", result.Group, source)
	return result, nil
}

// fitQuantity fits one formula, and adds its outliers, accuracy and warnings to r.
func (r *Result) fitQuantity(q quantity, method regress.Method, points []regress.Point) bucketing.Formula {
	formula, outliers := regress.Formula(method, points, q.prior)
	for _, p := range outliers {
		expected := formula.At(p.Shape, p.BlockSize)
		r.Outliers = append(r.Outliers, Outlier{Quantity: q.column, Shape: p.Shape, Measured: p.Value, Expected: expected})
	}

	kept := slices.DeleteFunc(points, func(p regress.Point) bool { return slices.Contains(outliers, p) })
	for _, phase := range []bucketing.Phase{bucketing.Prefill, bucketing.Decode} {
		ofPhase := regress.OfPhase(kept, phase)
		if len(ofPhase) == 0 {
			r.warnf("no %v %s was measured: it is estimated from that of %v", phase, q.label, kept[0].Shape.Phase)
			continue
		}
		accuracy := crossValidate(method, ofPhase, q.prior.Terms(phase))
		accuracy.Quantity = q.column
		accuracy.Phase = phase
		r.Accuracy = append(r.Accuracy, accuracy)
		if accuracy.HeldOut == 0 {
			r.warnf("%v %s rests on too few shapes (%d) to tell its error: measure at least %d",
				phase, q.label, accuracy.Shapes, fewestToHoldOut)
		}
	}
	return formula
}

const fewestToHoldOut = 4

// crossValidate predicts each point from a fit that did not see it. Up to 44 points are left out
// one at a time. More are left out in fewer, larger parts, which bounds the work.
func crossValidate(method regress.Method, points []regress.Point, prior []bucketing.Term) Accuracy {
	accuracy := Accuracy{Shapes: len(points)}
	if len(points) < fewestToHoldOut {
		return accuracy
	}
	accuracy.HeldOut = len(points)
	folds := min(len(points), max(5, 2000/len(points)))
	for fold := range folds {
		var kept, heldOut []regress.Point
		for i, p := range points {
			if i%folds == fold {
				heldOut = append(heldOut, p)
			} else {
				kept = append(kept, p)
			}
		}
		terms, _ := method(kept, prior)
		for _, p := range heldOut {
			errorPct := 100 * math.Abs(p.Predict(terms)/p.Value-1)
			accuracy.MeanErrorPct += errorPct / float64(len(points))
			accuracy.MaxErrorPct = max(accuracy.MaxErrorPct, errorPct)
		}
	}
	return accuracy
}
