package trial

import (
	"math"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
)

// Prediction sets what the fitted cost predicted beside what the restart measured. Most of the
// restart's buckets are ones that the fit had not seen.
type Prediction struct {
	// Step is the mean time of a pass, in milliseconds. Each pass counts with the typical time of its
	// bucket, as in the fit.
	Step Estimate `json:"step_ms"`
	// BucketErrorPct is the mean size of the buckets' errors, weighted by their time.
	BucketErrorPct float64 `json:"step_bucket_error_pct"`
	// Warmup is zero if the engine reported no warmup times.
	Warmup Estimate `json:"warmup_seconds,omitzero"`
}

// Estimate is one quantity, predicted and measured.
type Estimate struct {
	Predicted float64 `json:"predicted"`
	Measured  float64 `json:"measured"`
	ErrorPct  float64 `json:"error_pct"`
}

func newEstimate(predicted, measured float64) Estimate {
	return Estimate{Predicted: predicted, Measured: measured, ErrorPct: 100 * (predicted/measured - 1)}
}

// predict returns nil if the calibrated run timed no step. Its warmup is taken to end parallelSpeedup
// times sooner than its compiles would one after another.
func predict(cost *bucketing.CostModel, calibrated *run, parallelSpeedup float64) *Prediction {
	var passes, predicted, measured, apart float64
	for bucket, timing := range calibrated.times {
		count := float64(timing.Steps.Count())
		modelled := cost.StepMillis(bucket)
		typical := costfit.TypicalMillis(timing.Steps)
		passes += count
		predicted += count * modelled
		measured += count * typical
		apart += count * math.Abs(modelled-typical)
	}
	if passes == 0 {
		return nil
	}

	prediction := &Prediction{
		Step:           newEstimate(predicted/passes, measured/passes),
		BucketErrorPct: 100 * apart / measured,
	}
	status := calibrated.atEnd
	if cost.Compile.Known() && status.WarmupSeconds > 0 {
		warmup := cost.CompileSeconds(status.Buckets...) / parallelSpeedup
		prediction.Warmup = newEstimate(warmup, status.WarmupSeconds)
	}
	return prediction
}
