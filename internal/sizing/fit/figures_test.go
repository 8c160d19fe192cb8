package fit

import (
	"math"
	"slices"
	"strings"
	"testing"

	"gonum.org/v1/gonum/mat"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/sizing/regress"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

// publishedError is the mean error, with each point left out in turn, of DistServe's formula as
// it fits it: ordinary least squares on relative errors, with coefficients of either sign.
func publishedError(t *testing.T, points []regress.Point, terms []bucketing.Term) (meanPct float64) {
	row := func(p regress.Point) (cells []float64) {
		for _, term := range terms {
			cells = append(cells, term.Feature.Of(p.Shape, p.BlockSize)/p.Value)
		}
		return cells
	}
	n := len(points) - 1
	for i, left := range points {
		a := mat.NewDense(n, len(terms), nil)
		for j, p := range slices.Concat(points[:i], points[i+1:]) {
			a.SetRow(j, row(p))
		}
		var x mat.VecDense
		if err := x.SolveVec(a, mat.NewVecDense(n, slices.Repeat([]float64{1}, n))); err != nil {
			t.Fatal(err)
		}
		meanPct += 100 * math.Abs(mat.Dot(&x, mat.NewVecDense(len(terms), row(left)))-1) / float64(len(points))
	}
	return meanPct
}

// TestFiguresSplitwise prints the error table of docs/costs.md.
func TestFiguresSplitwise(t *testing.T) {
	measurements, err := ReadFile(sharedtest.Path(t, "latency", "splitwise", "perf_model.csv"))
	if err != nil {
		t.Fatal(err)
	}
	const format = "%v: prefill %.1f%% (DistServe %.1f%%), decode %.2f%% (DistServe %.2f%%)"
	var mean [4]float64
	var groups int
	for _, group := range byGroup(measurements) {
		if strings.HasSuffix(group[0].Group.Device, "pcap") { // computed, not measured
			continue
		}
		result := mustFit(t, group)
		if result.Group.TensorParallel == 2 {
			t.Logf("%v: %v", result.Group, result.Outliers)
			if len(result.Outliers) != 1 || result.Outliers[0].Shape != bucketing.PrefillShape(64, 512, 0) {
				t.Error("want the prefill of batch 64 as the one outlier")
			}
			continue
		}
		if len(result.Outliers) > 0 {
			t.Errorf("%v: the figures leave out %v", result.Group, result.Outliers)
		}
		points := stepTime.points(group)
		row := [4]float64{
			result.Accuracy[0].MeanErrorPct,
			publishedError(t, regress.OfPhase(points, bucketing.Prefill), prefillTerms([3]float64{})),
			result.Accuracy[1].MeanErrorPct,
			publishedError(t, regress.OfPhase(points, bucketing.Decode), decodeTerms([3]float64{}, 0, 0)[:3]),
		}
		t.Logf(format, result.Group, row[0], row[1], row[2], row[3])
		for i := range mean {
			mean[i] += row[i] / 6
		}
		groups++
	}
	t.Logf(format, "mean", mean[0], mean[1], mean[2], mean[3])
	if groups != 6 || mean[0] > 7.5 || mean[2] > mean[3] {
		t.Errorf("over %d groups: want 6, with prefill within 7.5%% and decode no worse than DistServe's", groups)
	}
}
