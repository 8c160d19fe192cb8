package trial

import (
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// Verdict is how the file's buckets compare with the engine's own list.
type Verdict string

// The verdicts. WithinNoise means that no difference was shown, and not that there is none.
const (
	Faster      Verdict = "faster"
	Slower      Verdict = "slower"
	WithinNoise Verdict = "within noise"
)

// Comparison is the verdict on the latency of requests, and the figures behind it.
type Comparison struct {
	Verdict Verdict `json:"verdict"`
	// Reason says in a sentence how the verdict follows.
	Reason string `json:"reason"`
	// Change is nil if too few requests succeeded to tell.
	Change *Change `json:"latency_change_pct,omitzero"`
	// Busy means that other work held up the engine's steps, so that latencies cannot be compared.
	// It is nil if too few steps were timed to tell.
	Busy *bool `json:"busy_machine,omitzero"`
}

// Change is the latency on the file against that on the own list, in percent. Negative is faster.
// Noise could put the true figure anywhere from Low to High.
type Change struct {
	Estimate float64 `json:"estimate"`
	Low      float64 `json:"low"`
	High     float64 `json:"high"`
}

// sample is what a comparison needs of a run.
type sample struct {
	records []results.Record // in the order of the workload
	times   bucketing.Times
}

const (
	// Requests that are in flight together share their luck, so they are not independent samples.
	// Long stretches of consecutive requests nearly are.
	stretches      = 10
	fewestRequests = 2 * stretches
	// studentT is the two-sided 95% point of Student's t distribution with stretches-1 degrees of freedom.
	studentT = 2.262

	// Whole starts differ too, as in where their memory lies. The two runs on the file show that only
	// once, so their difference counts twice, and a margin is added for when they agree by chance.
	repeatWeight = 2
	leastMargin  = 0.02

	// A machine is busy if the steps of one run took busyAlone times their best time, or if those of
	// one run were held up busyBetween times as much as those of another. The first is lenient, since
	// very short steps vary by half on any machine.
	busyAlone   = 2.0
	busyBetween = 1.25
	// fewestTimed steps must have run in a bucket to tell its best time, and in a run to judge it.
	fewestTimedInBucket = 10
	fewestTimedInRun    = 50
)

// compare judges two runs on the file against the run on the own list that came between them. All
// three served the same requests. recording ran on the own list too, and helps to show a busy machine.
func compare(before, ownList, after, recording sample) Comparison {
	comparison := Comparison{Verdict: WithinNoise, Change: latencyChange(before, ownList, after)}
	delays := stepDelays([]sample{before, ownList, after}, recording)
	if delays != nil {
		least, most := slices.Min(delays), slices.Max(delays)
		comparison.Busy = new(most > busyAlone || most > busyBetween*least)
		if *comparison.Busy {
			comparison.Reason = fmt.Sprintf("the machine was busy: steps took %.2f to %.2f times their best time "+
				"in the three runs, so compare again on a quiet one", least, most)
			return comparison
		}
	}

	change := comparison.Change
	if change == nil {
		comparison.Reason = fmt.Sprintf("fewer than %d requests succeeded in all three runs: send more", fewestRequests)
		return comparison
	}
	comparison.Reason = fmt.Sprintf("latency differs by %+.1f%%, and noise allows %+.1f%% to %+.1f%%",
		change.Estimate, change.Low, change.High)
	if delays == nil {
		comparison.Reason += "; too few steps were timed to tell whether the machine was busy"
	}
	if change.High < 0 {
		comparison.Verdict = Faster
	}
	if change.Low > 0 {
		comparison.Verdict = Slower
	}
	return comparison
}

// latencyChange compares the runs stretch by stretch, on the requests that succeeded in all three.
// It works in logarithms, so that a ratio and its inverse count alike. It returns nil for too few.
func latencyChange(before, ownList, after sample) *Change {
	var succeeded []int
	for i := range min(len(before.records), len(ownList.records), len(after.records)) {
		if before.records[i].Error == "" && ownList.records[i].Error == "" && after.records[i].Error == "" {
			succeeded = append(succeeded, i)
		}
	}
	if len(succeeded) < fewestRequests {
		return nil
	}

	var changes, repeatChanges []float64
	for i := range stretches {
		stretch := succeeded[i*len(succeeded)/stretches : (i+1)*len(succeeded)/stretches]
		first := before.logLatency(stretch)
		second := after.logLatency(stretch)
		changes = append(changes, (first+second)/2-ownList.logLatency(stretch))
		repeatChanges = append(repeatChanges, second-first)
	}
	change := mean(changes)
	margin := studentT*standardError(changes) + repeatWeight*math.Abs(mean(repeatChanges)) + leastMargin
	percent := func(logRatio float64) float64 { return 100 * math.Expm1(logRatio) }
	return &Change{Estimate: percent(change), Low: percent(change - margin), High: percent(change + margin)}
}

// logLatency is the logarithm of the mean latency of the requests at some indices.
func (s sample) logLatency(indices []int) float64 {
	var sum float64
	for _, i := range indices {
		sum += s.records[i].Latency.Seconds()
	}
	return math.Log(sum / float64(len(indices)))
}

// stepDelays gives, for each run, the time that its steps took over the time that they would have
// taken at each bucket's best. A bucket does the same work in every run, so the rest is the machine's
// doing. It returns nil if some run has too few timed steps.
func stepDelays(runs []sample, other sample) []float64 {
	bestMillis := map[bucketing.Shape]float64{}
	for _, s := range slices.Concat(runs, []sample{other}) {
		for bucket, timing := range s.times {
			typical := costfit.TypicalMillis(timing.Steps)
			best, found := bestMillis[bucket]
			if timing.Steps.Count() >= fewestTimedInBucket && (!found || typical < best) {
				bestMillis[bucket] = typical
			}
		}
	}

	var delays []float64
	for _, s := range runs {
		var steps int64
		var took, atBest float64
		for bucket, timing := range s.times {
			if best, found := bestMillis[bucket]; found {
				steps += timing.Steps.Count()
				took += timing.Steps.TotalMillis()
				atBest += float64(timing.Steps.Count()) * best
			}
		}
		if steps < fewestTimedInRun {
			return nil
		}
		delays = append(delays, took/atBest)
	}
	return delays
}

func mean(values []float64) float64 {
	var sum float64
	for _, value := range values {
		sum += value
	}
	return sum / float64(len(values))
}

// standardError is that of the mean of two or more independent values.
func standardError(values []float64) float64 {
	centre := mean(values)
	var squares float64
	for _, value := range values {
		squares += (value - centre) * (value - centre)
	}
	n := float64(len(values))
	return math.Sqrt(squares / (n - 1) / n)
}
