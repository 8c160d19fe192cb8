package place

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
)

// Plans are the bucket files that were written for a placement.
type Plans struct {
	Paths    []string
	Warnings []string // of the planner, each with its file
}

// WritePlans plans the buckets of each instance of a placement, for the shapes that it runs at its
// rate. It writes them in dir as together.yaml, or as prefill.yaml and decode.yaml. If one of those
// may not be replaced, it writes none.
func WritePlans(ctx context.Context, p Problem, ranked Ranked, dir string, force bool) (Plans, error) {
	instances, err := p.instances(ranked)
	if err != nil {
		return Plans{}, err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return Plans{}, err
	}
	outputs := make([]configfiles.Output, len(instances))
	planned := make([]review.Plan, len(instances))
	for i, in := range instances {
		outputs[i] = configfiles.Output{Path: filepath.Join(dir, in.role+".yaml"), Force: force}
		if err := outputs[i].CheckFile(); err != nil {
			return Plans{}, err
		}
		planned[i], err = in.plan()
		if err != nil {
			return Plans{}, fmt.Errorf("plan the %s instance: %w", in.role, err)
		}
	}

	var written Plans
	for i, output := range outputs {
		if err := planned[i].Write(ctx, output); err != nil {
			return written, err
		}
		written.Paths = append(written.Paths, output.Path)
		for _, warning := range planned[i].Warnings {
			written.Warnings = append(written.Warnings, output.Path+": "+warning)
		}
	}
	return written, nil
}

// instance is one engine of a placement, and the shapes that it runs.
type instance struct {
	role  string // prefill, decode or together
	rules bucketing.Rules
	cost  *bucketing.CostModel
	usage bucketing.Usage
}

func (in instance) plan() (review.Plan, error) {
	origin := configfiles.Origin{Engine: in.rules.Engine(), Limits: in.rules.Limits()}
	settings := review.Settings{Rules: in.rules, Criteria: bucketing.Criteria{Cost: in.cost}}
	subject, err := settings.Resolve(review.Inputs{Recording: configfiles.NewSimulation(origin, in.usage)})
	if err != nil {
		return review.Plan{}, err
	}
	return subject.Plan(plan.Options{})
}

// instances simulates a placement at its rate, for the shapes of its forward passes. A round of a
// pipeline is not a forward pass, so this follows a single batch, with the engine's own limits.
func (p Problem) instances(ranked Ranked) ([]instance, error) {
	if err := p.prepare(); err != nil {
		return nil, err
	}
	requests := p.arrivals(ranked.Requests, ranked.Rate)
	observe := func(role string, parallel Parallel, run func(simulate.Config) (simulate.Result, error)) (instance, error) {
		rules, err := p.rules(p.limits(parallel))
		if err != nil {
			return instance{}, err
		}
		config := p.instanceConfig(parallel, 1, requests)
		config.Rules = rules
		result, err := run(config)
		return instance{role: role, rules: rules, cost: p.Costs[parallel.Tensor], usage: result.Usage}, err
	}

	if !ranked.Apart {
		both, err := observe("together", ranked.Prefill, func(config simulate.Config) (simulate.Result, error) {
			return simulate.Run(slices.Values(requests), config)
		})
		return []instance{both}, err
	}

	prefill, err := observe("prefill", ranked.Prefill, func(config simulate.Config) (simulate.Result, error) {
		// The first stage takes a new batch as soon as it has run its share of the layers.
		config.StepMillis = newPrefillPipeline(ranked.Prefill, config.StepMillis).firstStageMillis
		return runPrefill(requests, config)
	})
	if err != nil {
		return nil, err
	}
	firstTokens, err := p.replayPrefill(ranked.Prefill, requests)
	if err != nil {
		return nil, err
	}
	decode, err := observe("decode", ranked.Decode, func(config simulate.Config) (simulate.Result, error) {
		return p.runDecode(ranked.Placement, afterPrefill(requests, firstTokens), config)
	})
	return []instance{prefill, decode}, err
}
