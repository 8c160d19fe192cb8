package trial

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/cpu"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// How much of the built-in trace is sent by default. The cpu backend has no compile cost to show, so
// it gets a quarter of a minute: fewer requests, at a load that one core keeps up with.
const (
	defaultRequests    = 400
	defaultCPURequests = 150
	defaultCPUSpeed    = 2
)

// Options describe a trial.
type Options struct {
	Engine Engine
	// Environ is the environment, as NAME=value. The trial sets the variables that steer each start.
	Environ  []string
	Workload workload.Spec
	APIKey   string

	// Path is the bucket file to write. The default is VLLM_HPU_BUCKET_CFG, or else buckets.yaml.
	Path string
	// Force replaces a file that a person wrote, and files that cannot be added to.
	Force bool
	// UsedOnly keeps the buckets that ran, made safe, in place of a plan.
	UsedOnly bool
	// Plan has the budgets and the preference of the plan.
	Plan plan.Options
	// CostPath is a cost file to plan with, in place of the recorded times.
	CostPath string
	// SaveCostPath is where a copy of the fitted cost goes. The default is NAME.cost.yaml.
	SaveCostPath string
	// Compare also measures the engine's own list, and gives a verdict.
	Compare bool

	Log zerolog.Logger
	// OnProgress, if set, is called as each request ends.
	OnProgress func(done, total int)
}

// BucketPath is Path, or its default.
func (o Options) BucketPath() string {
	return cmp.Or(o.Path, lookup(o.Environ, bucketPathVariable), "buckets.yaml")
}

func (o Options) bucketOutput() configfiles.Output {
	return configfiles.Output{Path: o.BucketPath(), Force: o.Force}
}

// costOutput is the file for the fitted cost.
func (o Options) costOutput() configfiles.Output {
	if o.SaveCostPath == "" {
		// Nobody named this file, so Force does not extend to it.
		return configfiles.Output{Path: configfiles.CostPath(o.BucketPath())}
	}
	return configfiles.Output{Path: o.SaveCostPath, Force: o.Force}
}

// workload is Workload with a length, if the built-in trace is sent and nothing else gives one.
func (o Options) workload() workload.Spec {
	spec := o.Workload
	if spec.Trace != "" || spec.Duration != 0 {
		return spec
	}
	if builtin, ok := o.Engine.(Builtin); ok && builtin.Decoder.Device == cpu.Name {
		spec.Requests = cmp.Or(spec.Requests, defaultCPURequests)
		if spec.Rate == 0 {
			spec.Speed = cmp.Or(spec.Speed, defaultCPUSpeed)
		}
	}
	spec.Requests = cmp.Or(spec.Requests, defaultRequests)
	return spec
}

// checkInputs finds the faults in the options before an engine spends minutes on starting.
func (o Options) checkInputs() error {
	if _, err := configfiles.ParseEnv(o.Environ); err != nil {
		return err
	}
	if o.UsedOnly && !reflect.ValueOf(o.Plan).IsZero() {
		return errors.New("--max-graphs, --max-warmup, --max-memory and --prefer steer the plan, " +
			"and --used-only makes none: give one or the other")
	}
	if o.CostPath == "" {
		return nil
	}
	_, err := configfiles.ReadCost(o.CostPath, 1)
	return err
}

// checkOutputs refuses now what could not be written at the end.
func (o Options) checkOutputs() error {
	path := o.BucketPath()
	if o.SaveCostPath != "" {
		if atomicfile.SamePath(o.SaveCostPath, path) {
			return fmt.Errorf("%s cannot hold both the buckets and the cost: give --save-cost another file", path)
		}
		if err := o.costOutput().CheckCost(); err != nil {
			return err
		}
	}
	if o.UsedOnly && !isPlan(path) {
		return nil // recording only adds to the file, and checks it at the start
	}
	return o.bucketOutput().CheckFile()
}

// isPlan reports whether there is a plan at path.
func isPlan(path string) bool {
	file, err := configfiles.ReadFile(path)
	return err == nil && file.Planned
}
