package configfiles

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/kelseyhightower/envconfig"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/warmup"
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
	// Defaults holds VLLM_BUCKETING_STRATEGY and the range overrides.
	Defaults bucketing.Defaults
	// GraphReservedMem is VLLM_GRAPH_RESERVED_MEM: the share of the device's memory for graphs, 0.1 by default.
	GraphReservedMem float64
	// GraphPromptRatio is VLLM_GRAPH_PROMPT_RATIO: prefill's share of that, 0.3 by default.
	GraphPromptRatio float64
	// The values of VLLM_GRAPH_{PROMPT,DECODE}_STRATEGY, by default min_tokens and max_bs.
	GraphPromptStrategy, GraphDecodeStrategy warmup.Strategy

	overrides []override
}

// variables is the environment as text: envconfig's own numbers read 010 as 8.
type variables struct {
	Calibrate      string         `envconfig:"VLLM_HPU_CALIBRATE_BUCKETS"`
	BucketPath     string         `envconfig:"VLLM_HPU_BUCKET_CFG"`
	InstanceID     string         `envconfig:"VLLM_INSTANCE_ID"`
	Strategy       string         `envconfig:"VLLM_BUCKETING_STRATEGY"`
	SkipWarmup     string         `envconfig:"VLLM_SKIP_WARMUP"`
	ReservedMem    string         `envconfig:"VLLM_GRAPH_RESERVED_MEM"`
	PromptRatio    string         `envconfig:"VLLM_GRAPH_PROMPT_RATIO"`
	PromptStrategy string         `envconfig:"VLLM_GRAPH_PROMPT_STRATEGY"`
	DecodeStrategy string         `envconfig:"VLLM_GRAPH_DECODE_STRATEGY"`
	Prompt         phaseVariables `envconfig:"VLLM_PROMPT"`
	Decode         phaseVariables `envconfig:"VLLM_DECODE"`
	Record         string         `envconfig:"BUCKETWARM_RECORD"`
	Auto           string         `envconfig:"BUCKETWARM_AUTO"`
	StateDir       string         `envconfig:"BUCKETWARM_STATE_DIR"`
	PJRTPlugin     string         `envconfig:"BUCKETWARM_PJRT_PLUGIN"`
	Cover          string         `envconfig:"BUCKETWARM_COVER"`
}

// ReadEnv reads the environment of this process. An empty variable counts as unset, and the error
// names every one that has a bad value.
func ReadEnv() (Env, error) {
	var v variables
	if err := envconfig.Process("", &v); err != nil {
		return Env{}, fmt.Errorf("read the environment: %w", err)
	}
	return v.parse()
}

// ParseEnv is [ReadEnv] for a list of NAME=value, in which the last of a name counts.
func ParseEnv(environ []string) (Env, error) {
	values := map[string]string{}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		values[name] = value
	}
	var v variables
	fill(reflect.ValueOf(&v).Elem(), "", values)
	return v.parse()
}

// fill names fields as envconfig does, which can read only the process's own environment.
func fill(spec reflect.Value, prefix string, values map[string]string) {
	for field, value := range spec.Fields() {
		name := prefix + cmp.Or(field.Tag.Get("envconfig"), strings.ToUpper(field.Name))
		if value.Kind() == reflect.Struct {
			fill(value, name+"_", values)
		} else {
			value.SetString(values[name])
		}
	}
}

func (v variables) parse() (Env, error) {
	var faults []error
	env := Env{BucketPath: v.BucketPath, RecordPath: v.Record, AutoDir: v.Auto, StateDir: cmp.Or(v.StateDir, os.TempDir()), PJRTPlugin: v.PJRTPlugin}
	env.Calibrate = setting(&faults, "VLLM_HPU_CALIBRATE_BUCKETS", v.Calibrate, false, parseBool)
	env.SkipWarmup = setting(&faults, "VLLM_SKIP_WARMUP", v.SkipWarmup, env.Calibrate, parseBool)
	env.NoCover = !setting(&faults, "BUCKETWARM_COVER", v.Cover, true, parseBool)
	env.GraphReservedMem = setting(&faults, "VLLM_GRAPH_RESERVED_MEM", v.ReservedMem, 0.1, parseShare)
	env.GraphPromptRatio = setting(&faults, "VLLM_GRAPH_PROMPT_RATIO", v.PromptRatio, 0.3, parseShare)
	env.GraphPromptStrategy = setting(&faults, "VLLM_GRAPH_PROMPT_STRATEGY", v.PromptStrategy, warmup.MinTokens, oneOf(warmup.MinTokens, warmup.MaxBatch))
	env.GraphDecodeStrategy = setting(&faults, "VLLM_GRAPH_DECODE_STRATEGY", v.DecodeStrategy, warmup.MaxBatch, oneOf(warmup.MinTokens, warmup.MaxBatch))
	env.Defaults.Strategy = setting(&faults, "VLLM_BUCKETING_STRATEGY", v.Strategy, "", oneOf(bucketing.Exponential, bucketing.Linear, bucketing.PaddingAware))
	env.parseOverrides(&faults, v)
	if env.Calibrate && env.BucketPath == "" {
		env.BucketPath = "hpu-buckets-" + setting(&faults, "VLLM_INSTANCE_ID", v.InstanceID, "vllm-instance-"+NewRunID(), parseName) + ".yaml"
	}
	if len(faults) > 0 {
		return Env{}, errors.Join(faults...)
	}
	return env, nil
}

// setting parses one variable, and adds any error to faults.
func setting[T any](faults *[]error, name, text string, unset T, parse func(string) (T, error)) T {
	if text = strings.TrimSpace(text); text == "" {
		return unset
	}
	value, err := parse(text)
	if err != nil {
		*faults = append(*faults, fmt.Errorf("%s: %w", name, err))
	}
	return value
}

func parseShare(text string) (float64, error) {
	share, err := table.ParseFloat(text)
	if share > 1 {
		return 0, fmt.Errorf("%s is outside 0 to 1", table.Quote(text))
	}
	return share, err
}

func parseName(text string) (string, error) {
	if strings.ContainsRune(text, os.PathSeparator) {
		return "", fmt.Errorf("%s cannot be part of a file name: set VLLM_HPU_BUCKET_CFG", table.Quote(text))
	}
	return text, nil
}

func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		if choice := T(strings.ToLower(text)); slices.Contains(choices, choice) {
			return choice, nil
		}
		return "", fmt.Errorf("%s is not one of %v", table.Quote(text), choices)
	}
}
