package configfiles

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/kelseyhightower/envconfig"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Env is the configuration that environment variables give. ParseEnv(nil) has the defaults.
type Env struct {
	// Calibrate is VLLM_HPU_CALIBRATE_BUCKETS.
	Calibrate bool
	// BucketPath is VLLM_HPU_BUCKET_CFG: the file to save to when calibrating, which then has a
	// default, and otherwise the file to load, if any.
	BucketPath string
	// RecordPath is BUCKETWARM_RECORD: a usage table to add the traffic to.
	RecordPath string
	// AutoDir is BUCKETWARM_AUTO: a folder to record to, and to plan from at each start.
	AutoDir string
	// StateDir is BUCKETWARM_STATE_DIR, for scratch files. It defaults to the temporary directory.
	StateDir string
	// PJRTPlugin is BUCKETWARM_PJRT_PLUGIN, the default plugin of the xla device.
	PJRTPlugin string
	// NoCover is BUCKETWARM_COVER=false: add no bucket for safety, when saving or loading.
	NoCover bool
	// SkipWarmup is VLLM_SKIP_WARMUP. It defaults to Calibrate.
	SkipWarmup bool
	// Defaults holds the range overrides and the strategy, which is VLLM_BUCKETING_STRATEGY unless
	// VLLM_EXPONENTIAL_BUCKETING is set.
	Defaults bucketing.Defaults
	// GraphReservedMem is VLLM_GRAPH_RESERVED_MEM: the share of the device's memory for graphs, 0.1 by default.
	GraphReservedMem float64
	// GraphPromptRatio is VLLM_GRAPH_PROMPT_RATIO: prefill's share of that, 0.3 by default.
	GraphPromptRatio float64
	// The values of VLLM_GRAPH_{PROMPT,DECODE}_STRATEGY, by default min_tokens and max_bs.
	GraphPromptStrategy, GraphDecodeStrategy bucketing.GraphOrder

	overrides []override
}

// ReadEnv reads the environment of this process. An empty variable counts as unset, and the error
// names every one that has a bad value.
func ReadEnv() (Env, error) {
	var v variables
	if err := envconfig.Process("", &v); err != nil {
		return Env{}, fmt.Errorf("read the environment: %w", err)
	}
	return v.env()
}

// ParseEnv is [ReadEnv] for a list of NAME=value, in which the last of a name counts.
func ParseEnv(environ []string) (Env, error) {
	var v variables
	byName := v.byName()
	for _, entry := range environ {
		name, text, _ := strings.Cut(entry, "=")
		if field, known := byName[name]; known {
			if err := field.Decode(text); err != nil {
				return Env{}, err
			}
		}
	}
	return v.env()
}

// variables is what envconfig fills.
type variables struct {
	Calibrate      switchVariable   `envconfig:"VLLM_HPU_CALIBRATE_BUCKETS"`
	BucketPath     textVariable     `envconfig:"VLLM_HPU_BUCKET_CFG"`
	InstanceID     textVariable     `envconfig:"VLLM_INSTANCE_ID"`
	Strategy       strategyVariable `envconfig:"VLLM_BUCKETING_STRATEGY"`
	Exponential    textVariable     `envconfig:"VLLM_EXPONENTIAL_BUCKETING"`
	SkipWarmup     switchVariable   `envconfig:"VLLM_SKIP_WARMUP"`
	ReservedMem    shareVariable    `envconfig:"VLLM_GRAPH_RESERVED_MEM"`
	PromptRatio    shareVariable    `envconfig:"VLLM_GRAPH_PROMPT_RATIO"`
	PromptStrategy orderVariable    `envconfig:"VLLM_GRAPH_PROMPT_STRATEGY"`
	DecodeStrategy orderVariable    `envconfig:"VLLM_GRAPH_DECODE_STRATEGY"`
	Prompt         phaseVariables   `envconfig:"VLLM_PROMPT"`
	Decode         phaseVariables   `envconfig:"VLLM_DECODE"`
	Record         textVariable     `envconfig:"BUCKETWARM_RECORD"`
	Auto           textVariable     `envconfig:"BUCKETWARM_AUTO"`
	StateDir       textVariable     `envconfig:"BUCKETWARM_STATE_DIR"`
	PJRTPlugin     textVariable     `envconfig:"BUCKETWARM_PJRT_PLUGIN"`
	Cover          switchVariable   `envconfig:"BUCKETWARM_COVER"`
}

// byName lists the fields of v for [ParseEnv], since envconfig reads only this process's environment.
func (v *variables) byName() map[string]variable {
	byName := map[string]variable{
		"VLLM_HPU_CALIBRATE_BUCKETS": &v.Calibrate,
		"VLLM_HPU_BUCKET_CFG":        &v.BucketPath,
		"VLLM_INSTANCE_ID":           &v.InstanceID,
		"VLLM_BUCKETING_STRATEGY":    &v.Strategy,
		"VLLM_EXPONENTIAL_BUCKETING": &v.Exponential,
		"VLLM_SKIP_WARMUP":           &v.SkipWarmup,
		"VLLM_GRAPH_RESERVED_MEM":    &v.ReservedMem,
		"VLLM_GRAPH_PROMPT_RATIO":    &v.PromptRatio,
		"VLLM_GRAPH_PROMPT_STRATEGY": &v.PromptStrategy,
		"VLLM_GRAPH_DECODE_STRATEGY": &v.DecodeStrategy,
		"BUCKETWARM_RECORD":          &v.Record,
		"BUCKETWARM_AUTO":            &v.Auto,
		"BUCKETWARM_STATE_DIR":       &v.StateDir,
		"BUCKETWARM_PJRT_PLUGIN":     &v.PJRTPlugin,
		"BUCKETWARM_COVER":           &v.Cover,
	}
	for _, r := range v.rangeValues(&bucketing.Defaults{}) {
		byName[r.name] = r.variable
	}
	return byName
}

func (v *variables) env() (Env, error) {
	env := Env{
		Calibrate:           v.Calibrate.or(false),
		BucketPath:          v.BucketPath.value,
		RecordPath:          v.Record.value,
		AutoDir:             v.Auto.value,
		StateDir:            cmp.Or(v.StateDir.value, os.TempDir()),
		PJRTPlugin:          v.PJRTPlugin.value,
		NoCover:             !v.Cover.or(true),
		SkipWarmup:          v.SkipWarmup.or(v.Calibrate.value),
		Defaults:            bucketing.Defaults{Strategy: v.strategy()},
		GraphReservedMem:    v.ReservedMem.or(0.1),
		GraphPromptRatio:    v.PromptRatio.or(0.3),
		GraphPromptStrategy: v.PromptStrategy.or(bucketing.FewestTokens),
		GraphDecodeStrategy: v.DecodeStrategy.or(bucketing.WidestBatch),
	}
	env.overrides = v.override(&env.Defaults)
	if env.Calibrate && env.BucketPath == "" {
		id := cmp.Or(strings.TrimSpace(v.InstanceID.value), "vllm-instance-"+NewRunID())
		env.BucketPath = "hpu-buckets-" + id + ".yaml"
		if strings.ContainsRune(id, os.PathSeparator) {
			v.InstanceID.err = fmt.Errorf("%s cannot be part of a file name: set VLLM_HPU_BUCKET_CFG", table.Quote(id))
		}
	}

	var faults []error
	byName := v.byName()
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		if err := byName[name].fault(); err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", name, err))
		}
	}
	if faults != nil {
		return Env{}, errors.Join(faults...)
	}
	return env, nil
}

// strategy follows the engine. There the older variable wins, and any value of it that is not on,
// even an empty one, selects the linear strategy.
func (v *variables) strategy() bucketing.Strategy {
	switch {
	case !v.Exponential.set:
		return v.Strategy.value
	case IsOn(v.Exponential.value):
		return bucketing.Exponential
	}
	return bucketing.Linear
}
