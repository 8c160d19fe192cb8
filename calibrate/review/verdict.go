package review

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
)

// Verdict is the [bucketing.Assessment] of a set, beside that of the engine's own list, with what
// both were judged by.
type Verdict struct {
	bucketing.Assessment
	Default bucketing.Assessment `json:"default,omitzero"`
	// LatencyPct is the modelled change in mean request latency against the own list. It is nil if
	// there is no usage.
	LatencyPct *float64 `json:"forecast_latency_pct,omitzero"`

	Engine string           `json:"engine"`
	Limits bucketing.Limits `json:"limits"`
	// Estimate is [bucketing.Traits.Estimate]: the release that the own list was estimated for.
	Estimate    string  `json:"default_estimated_for,omitzero"`
	Cost        string  `json:"cost_model"`
	CostBasis   Basis   `json:"cost_basis"`
	MaxSlowdown float64 `json:"max_slowdown"`

	// Remeasured is nil unless the usage has step times that the file's cost does not explain.
	Remeasured *Remeasured `json:"by_recorded_times,omitzero"`
}

// Remeasured is how a set fares by the times in its usage. It does not change the verdict, but shows
// when it is time to plan again.
type Remeasured struct {
	Safe          bool    `json:"safe"`
	WorstSlowdown float64 `json:"worst_slowdown"`
	PaddingPct    float64 `json:"padding_pct"`
	LatencyPct    float64 `json:"forecast_latency_pct"`
}

// Basis says how much of a cost is known.
type Basis string

const (
	// OneModel means that one cost model is trusted for every shape.
	OneModel Basis = "model"
	// Measured means that some buckets were timed, and that any plausible cost may hold elsewhere.
	Measured Basis = "measured"
	// Unmeasured means that nothing was timed, so any plausible cost may hold.
	Unmeasured Basis = "unmeasured"
	// MeasuredSince means that the set was made while nothing was timed, and is still judged so, but
	// that padding and latency are by the times recorded since.
	MeasuredSince Basis = "measured since"
)

func basisOf(cost *bucketing.CostModel) Basis {
	switch {
	case !cost.Assumed:
		return OneModel
	case len(cost.Measured) > 0:
		return Measured
	}
	return Unmeasured
}

// Assess judges the file by its Criteria, on its usage if it has any.
func (s Subject) Assess() Verdict {
	var (
		verdict    Verdict
		own        bucketing.Assessment
		latencyPct float64
		remeasured *Remeasured
		work       sync.WaitGroup
	)
	usage := s.Usage()
	work.Go(func() { verdict = s.AssessAlone() })
	work.Go(func() { own = s.assess(s.Rules.Default()) })
	if len(usage) > 0 {
		latencyPct = plan.Forecast(s.Rules, usage, s.Pricing(), s.File.Buckets, s.Rules.Default())
		remeasured = s.remeasure()
	}
	work.Wait()

	verdict.Default = own
	if verdict.HasTraffic() {
		verdict.LatencyPct = &latencyPct
		verdict.Remeasured = remeasured
	}
	return verdict
}

// AssessAlone is [Subject.Assess] without Default, LatencyPct and Remeasured, which take most of its
// time.
func (s Subject) AssessAlone() Verdict {
	return Verdict{
		Assessment:  s.assess(s.File.Buckets),
		Engine:      s.Rules.Engine(),
		Limits:      s.Rules.Limits(),
		Estimate:    bucketing.TraitsOf(s.Rules).Estimate,
		Cost:        s.Pricing().Cost.Name,
		CostBasis:   s.basis(),
		MaxSlowdown: s.Criteria.MaxSlowdown,
	}
}

func (s Subject) assess(buckets bucketing.Set) bucketing.Assessment {
	assessment := bucketing.Assess(s.Rules, buckets, s.Usage(), s.Criteria)
	if s.basis() == MeasuredSince {
		assessment.Evaluation = bucketing.Evaluate(s.Rules, s.Pricing().Cost, buckets, s.Usage())
	}
	return assessment
}

// contradiction is the [costfit.Misfit] past which recorded times speak against a file's cost. It is
// well above the tenth by which a bucket varies from run to run.
const contradiction = 0.25

// remeasure returns nil if the recorded times tell nothing new. A plan goes right up to its bound, so
// by any new fit it is over, and every plan would be outdated as soon as it had served.
func (s Subject) remeasure() *Remeasured {
	stored, fitted := s.Criteria.Cost, s.PlanCriteria.Cost
	if slices.Equal(fitted.Measured, stored.Measured) {
		return nil
	}
	if basisOf(stored) != Unmeasured && costfit.Misfit(stored, fitted) <= contradiction {
		return nil
	}
	assessment := bucketing.Assess(s.Rules, s.File.Buckets, s.Usage(), s.PlanCriteria)
	return &Remeasured{
		Safe:          assessment.Safe,
		WorstSlowdown: assessment.WorstSlowdown,
		PaddingPct:    assessment.PaddingPct,
		LatencyPct:    plan.Forecast(s.Rules, s.Usage(), s.PlanCriteria, s.File.Buckets, s.Rules.Default()),
	}
}

// HasTraffic reports whether the set was judged on any step. If not, its padding is unknown.
func (v Verdict) HasTraffic() bool { return v.Steps > v.OutsideLimits }

// Grounds says, a sentence at a time, what the verdict rests on and what it leaves out.
func (v Verdict) Grounds() []string {
	grounds := []string{"Cost model: " + v.Cost + "."}
	switch v.CostBasis {
	case Measured:
		grounds = append(grounds,
			"Step times were measured. Where no step ran, the bound is held against every plausible cost.")
	case Unmeasured:
		grounds = append(grounds, "No step times were measured, so the bound is held against every plausible cost.")
	case MeasuredSince:
		grounds = append(grounds,
			"The set was made without those times, so the bound is held against every plausible cost.")
	}
	if since := v.Remeasured; since != nil {
		grounds = append(grounds, fmt.Sprintf(
			"By the times recorded since, padding is %.1f%%, latency %+.1f%% and the worst slowdown %.2fx.",
			since.PaddingPct, since.LatencyPct, since.WorstSlowdown))
		if v.Safe && !since.Safe {
			grounds = append(grounds, "That is above the bound, so plan again.")
		}
	}
	if v.Estimate != "" {
		grounds = append(grounds, fmt.Sprintf(
			"The default set is an estimate for %s %s: the engine has not reported its own under these limits.",
			v.Engine, v.Estimate))
	}
	if v.OutsideLimits > 0 {
		grounds = append(grounds, fmt.Sprintf("%d of the %d recorded steps cannot run under these limits, and are left out.",
			v.OutsideLimits, v.Steps))
	}
	return grounds
}

// GroundsBeside is [Verdict.Grounds] for a comparison with the verdict on an earlier set.
func (v Verdict) GroundsBeside(earlier Verdict) []string {
	grounds := v.Grounds()
	if earlier.Cost != v.Cost {
		grounds = append(grounds, "The earlier set is judged by its own cost model, so the times do not compare: "+
			earlier.Cost+". Give --cost to judge both by one.")
	}
	return grounds
}

// StepsIn is the number of steps that run in bucket. It is 0 if the engine does not load it.
func (v Verdict) StepsIn(bucket bucketing.Shape) int64 {
	i, found := slices.BinarySearchFunc(v.Buckets, bucket, func(load bucketing.BucketLoad, bucket bucketing.Shape) int {
		return load.Bucket.Compare(bucket)
	})
	if !found {
		return 0
	}
	return v.Buckets[i].Steps
}

// Thresholds are what a set must keep to besides being safe.
type Thresholds struct {
	// MaxGraphs sets no threshold if it is zero, and MaxPaddingPct none if it is nil.
	MaxGraphs     int
	MaxPaddingPct *float64
}

// Missed says, a sentence at a time, which thresholds the set misses.
func (v Verdict) Missed(thresholds Thresholds) ([]string, error) {
	var missed []string
	if thresholds.MaxGraphs > 0 && v.Graphs > thresholds.MaxGraphs {
		missed = append(missed, fmt.Sprintf("%d graphs are more than %d", v.Graphs, thresholds.MaxGraphs))
	}
	switch most := thresholds.MaxPaddingPct; {
	case most == nil:
	case !(*most >= 0):
		return nil, fmt.Errorf("the threshold of padding is %v, and must be 0 or more", *most)
	case !v.HasTraffic():
		return nil, errors.New("a threshold of padding needs traffic to measure: give --usage")
	case v.PaddingPct > *most:
		missed = append(missed, fmt.Sprintf("%.2f%% of padding is more than %g%%", v.PaddingPct, *most))
	}
	return missed, nil
}
