package auto

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Decision is the buckets for one start.
type Decision struct {
	// Subject has the history's traffic, the cost that was fitted to it, and the buckets as its File.
	review.Subject
	// OwnList means that the engine is to keep its own list. File is then zero.
	OwnList bool
	// Reason says why, in words that follow "chose these buckets,".
	Reason string
}

// Decide chooses the buckets for an engine with these rules, and saves them if they are a new plan.
// Of options it uses the preference and the budgets.
//
// It cannot fail. Whatever in the folder is damaged is left out, a plan that cannot be saved is used
// all the same, and if there can be no plan the engine keeps its own list.
func (h History) Decide(ctx context.Context, rules bucketing.Rules, options plan.Options) Decision {
	previous, previousPath := h.lastPlan()
	options.Previous = previous.Buckets
	decision := h.decide(rules, options, previous)
	if decision.OwnList {
		return decision
	}

	sameLimits := previous.Agree(previousPath, decision.Origin, "this run") == nil
	if sameLimits && slices.Equal(decision.File.Buckets, previous.Buckets) {
		decision.FilePath = previousPath
		return decision
	}
	path, err := h.save(ctx, decision)
	if err != nil {
		h.log.Warn().Err(err).Msg("the plan could not be saved, and is used all the same")
		return decision
	}
	decision.FilePath = path
	return decision
}

// decide is [History.Decide] without reading or writing a plan. last is the last plan, or zero.
func (h History) decide(rules bucketing.Rules, options plan.Options, last configfiles.File) Decision {
	settings := review.Settings{Rules: rules, Origin: h.origin}
	subject, err := settings.Resolve(review.Inputs{Recording: h.Traffic(rules)})
	if err != nil {
		return Decision{OwnList: true, Reason: fmt.Sprintf("since the history cannot be used: %v", err)}
	}
	subject.PlanCriteria.Cost = steadyCost(rules, last, subject.PlanCriteria.Cost)
	decision, err := planFrom(subject, options)
	if err != nil {
		return Decision{Subject: subject, OwnList: true, Reason: fmt.Sprintf("since no plan could be made: %v", err)}
	}
	return decision
}

func planFrom(subject review.Subject, options plan.Options) (Decision, error) {
	usage := subject.Recording.Usage
	budgeted := options.MaxGraphs > 0 || options.MaxWarmup > 0 || options.MaxMemoryBytes > 0
	thin := sufficiency(usage) < 1
	reason := fmt.Sprintf("planned from %d recorded steps", usage.Steps())
	switch {
	case thin && !budgeted:
		reason = fmt.Sprintf("since the history has only %d of the %d prompts that a plan needs",
			countPrompts(usage), enoughPrompts)
		return Decision{Subject: subject, OwnList: true, Reason: reason}, nil
	case thin:
		reason = "spread over any traffic within the budget, since the history is too short to plan from"
		subject.Recording.Usage = onlyOutliers(subject.Rules, usage)
	}

	cost := subject.PlanCriteria.Cost
	if options.MaxWarmup > 0 && !cost.Compile.Known() || options.MaxMemoryBytes > 0 && !cost.Memory.Known() {
		return smallestSafe(subject, "the smallest safe set, since nothing has been measured to hold the budget against")
	}
	planned, err := subject.Plan(options)
	if budgeted && errors.Is(err, plan.ErrNoSafeSet) {
		return smallestSafe(subject, fmt.Sprintf("the smallest safe set, which is over the budget (%v)", err))
	}
	if err != nil {
		return Decision{}, err
	}
	if planned.KeptPrevious {
		reason = "the same as last time, since a new plan is not clearly better"
	}
	return Decision{Subject: planned.Subject, Reason: reason}, nil
}

// onlyOutliers keeps the steps of usage that a set would not hold unless it were told of them.
func onlyOutliers(rules bucketing.Rules, usage bucketing.Usage) bucketing.Usage {
	outliers := bucketing.Usage{}
	for _, shape := range bucketing.Outliers(rules, usage) {
		outliers[shape] = usage[shape]
	}
	return outliers
}

// smallestSafe decides on the fewest graphs that are safe. No budget can be met by giving up more.
func smallestSafe(subject review.Subject, reason string) (Decision, error) {
	completion, err := plan.CompleteFor(subject.Rules, nil, subject.Recording.Usage, subject.PlanCriteria)
	if err != nil {
		return Decision{}, err
	}
	subject.Criteria = subject.PlanCriteria
	subject.File = configfiles.File{
		Origin:   subject.Origin,
		Buckets:  completion.Buckets,
		Planned:  true,
		Criteria: subject.Criteria,
	}
	return Decision{Subject: subject, Reason: reason}, nil
}

// lastPlan returns the most recent plan for the running limits or, if there is none, for any. Its
// buckets are stated for the running cache. With no plan that can be read, it returns zero values.
func (h History) lastPlan() (last configfiles.File, path string) {
	for _, e := range h.plans.list() {
		file, err := configfiles.ReadFile(e.path)
		if err == nil {
			file.Buckets, err = configfiles.Env{}.Buckets(file, h.origin.Limits)
		}
		switch {
		case errors.Is(err, os.ErrNotExist): // another replica has made room
		case err != nil:
			h.log.Warn().Err(err).Msg("leaving a damaged plan out of the history")
		case file.Agree(e.path, h.origin, "this run") == nil:
			return file, e.path
		case path == "":
			last, path = file, e.path
		}
	}
	return last, path
}

// save writes a new plan, and beside it the traffic that it was made from, for check and report.
func (h History) save(ctx context.Context, decision Decision) (string, error) {
	path, err := h.plans.reserve()
	if err != nil {
		return "", err
	}
	if len(decision.Recording.Usage) > 0 {
		table := configfiles.Output{Path: configfiles.UsagePath(path)}
		if err := table.WriteUsage(ctx, decision.Recording); err != nil {
			return "", err
		}
	}
	return path, configfiles.Output{Path: path}.WriteFile(ctx, decision.File)
}

// RestartGain is the share of mean request latency that a restart would save against the buckets in
// force, by the step times in the history. It is unknown until steps have been timed.
func (h History) RestartGain(
	rules bucketing.Rules, inForce bucketing.Set, options plan.Options,
) (gain float64, known bool) {
	last, _ := h.lastPlan()
	options.Previous = inForce
	decision := h.decide(rules, options, last)
	if decision.OwnList || len(decision.Criteria.Cost.Measured) == 0 {
		return 0, false
	}
	changePct := plan.Forecast(rules, decision.Recording.Usage, decision.Criteria, decision.File.Buckets, inForce)
	return max(0, -changePct/100), true
}
