package review

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Plan is a new set, ready to be written.
type Plan struct {
	// Result says how the set was arrived at.
	plan.Result
	// Subject has the set as its File, with the origin and the criteria that it was made for, so
	// that the file alone is judged as it is here.
	Subject Subject
	// Verdict is that of Subject, and is always safe.
	Verdict Verdict
}

// Plan chooses a safe set for the usage, by the subject's PlanCriteria. Those take the place of
// options.Criteria.
func (s Subject) Plan(options plan.Options) (Plan, error) {
	if err := s.checkUsageKind(); err != nil {
		return Plan{}, fmt.Errorf("%w: record on that engine, or plan from a trace", err)
	}
	cost := s.PlanCriteria.Cost
	if options.MaxWarmup > 0 && !cost.Compile.Known() {
		return Plan{}, errors.New("a budget of warmup needs measured compile times: record a warmup, or give --cost")
	}
	if options.MaxMemoryBytes > 0 && !cost.Memory.Known() {
		return Plan{}, errors.New("a budget of memory needs measured graph memory: record a warmup, or give --cost")
	}
	options.Criteria = s.PlanCriteria
	result, err := plan.Plan(s.Rules, s.Recording.Usage, options)
	if err != nil {
		return Plan{}, err
	}
	s.File = configfiles.File{
		Origin:    s.Origin,
		Variables: s.variables,
		Criteria:  s.PlanCriteria,
		Buckets:   result.Buckets,
		Planned:   true,
	}
	s.FilePath = ""
	s.Criteria = s.PlanCriteria
	verdict := s.Assess()
	if !verdict.Safe {
		failures := strings.Join(verdict.Failures, ", and ")
		return Plan{}, fmt.Errorf("%w was found: in the best, %s", plan.ErrNoSafeSet, failures)
	}
	return Plan{Result: result, Subject: s, Verdict: verdict}, nil
}

// Write saves the plan as a bucket file. It waits for any recorder that is saving there. Unless
// output says to force it, it refuses to replace a file that a person wrote, or one of another kind.
func (p Plan) Write(ctx context.Context, output configfiles.Output) error {
	return output.WriteFile(ctx, p.Subject.File)
}
