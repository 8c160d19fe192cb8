package trial

import (
	"math"
	"runtime"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// Prediction holds the cost that was fitted to the recording against the calibrated run, whose
// buckets it had mostly not seen.
type Prediction struct {
	// Step is the mean time of a pass in milliseconds. Each bucket counts with its median, as in the fit.
	Step Estimate `json:"step_ms"`
	// BucketErrorPct is the mean size of the buckets' errors, weighted by their time.
	BucketErrorPct float64  `json:"step_bucket_error_pct"`
	Warmup         Estimate `json:"warmup_seconds"`
}

// Estimate is one quantity, predicted and measured.
type Estimate struct {
	Predicted float64 `json:"predicted"`
	Measured  float64 `json:"measured"`
	ErrorPct  float64 `json:"error_pct"`
}

func estimate(predicted, measured float64) Estimate {
	return Estimate{predicted, measured, 100 * (predicted/measured - 1)}
}

// predict returns nil if the calibrated run timed no step.
func predict(cost *bucketing.CostModel, recording, calibrated *timings, status admin.Status) *Prediction {
	var steps, predicted, measured, apart float64
	for _, g := range calibrated.graphs {
		if n := float64(len(g.stepMillis)); n > 0 {
			model, median := cost.StepMillis(g.bucket), fit.Median(g.stepMillis)
			steps, predicted, measured, apart = steps+n, predicted+n*model, measured+n*median, apart+n*math.Abs(model-median)
		}
	}
	if measured == 0 {
		return nil
	}
	return &Prediction{
		Step:           estimate(predicted/steps, measured/steps),
		BucketErrorPct: 100 * apart / measured,
		Warmup:         estimate(cost.CompileSeconds(status.Buckets...)/recording.speedup(), status.WarmupSeconds),
	}
}

// speedup is how much sooner a warmup ends than its compiles would one after another. Those of a
// recording run alone, so their CPU time shows how much of the machine each leaves for the others.
func (t *timings) speedup() float64 {
	var wall, cpu time.Duration
	for _, g := range t.graphs {
		wall, cpu = wall+g.warmup, cpu+g.warmupCPU
	}
	return max(1, min(float64(t.info.Concurrency), float64(runtime.GOMAXPROCS(0))*wall.Seconds()/cpu.Seconds()))
}
