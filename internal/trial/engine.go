package trial

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/cpu"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// Engine starts the engine under trial, once for each run.
type Engine interface {
	// Start returns when the engine takes requests. It is given a clock for the run that records,
	// and pauses that for every compile that it can see.
	Start(ctx context.Context, environ []string, clock *loadgen.Clock) (Instance, error)
}

// Instance is a running engine. What it reports is final after Close.
type Instance interface {
	admin.Source
	URL() string
	Close() error
}

// EngineOptions say which engine to try.
type EngineOptions struct {
	// Command starts an external engine, and Name says which that is if the command does not.
	// Without a command the engine is the built-in one, which Decoder describes.
	Command []string
	Name    string
	Decoder decoder.Options

	// Log gets the engine's warnings. At debug level it gets all of its log, and Output gets what an
	// external engine prints.
	Log    zerolog.Logger
	Output io.Writer
	// OnWarmup, if set, follows the built-in engine's warmup.
	OnWarmup func(warmup.Progress)
}

// NewEngine returns the engine that options describe.
func NewEngine(options EngineOptions) (Engine, error) {
	log, output := options.Log, options.Output
	if log.GetLevel() > zerolog.DebugLevel {
		// The engine's own news would bury the trial's.
		log = log.Level(max(log.GetLevel(), zerolog.WarnLevel))
		output = io.Discard
	}

	if len(options.Command) == 0 {
		if options.Name != "" && options.Name != known.Builtin {
			return nil, fmt.Errorf("give the command that starts %s after --", options.Name)
		}
		return Builtin{Decoder: options.Decoder, Log: log, OnProgress: options.OnWarmup}, nil
	}
	untouched := decoder.Options{Device: cpu.Name, VisibleGPUs: options.Decoder.VisibleGPUs}
	if options.Decoder != untouched || options.Name == known.Builtin {
		return nil, errors.New("the device, model and limit flags are for the built-in engine, which needs no " +
			"command: give another engine its own flags, after --")
	}
	command := cmdline.Command{Args: options.Command}
	return Wrapped{Engine: options.Name, Command: command, Log: log, Stdout: output, Stderr: output}, nil
}

// The variables that steer a start.
const (
	calibrateVariable  = "VLLM_HPU_CALIBRATE_BUCKETS"
	bucketPathVariable = "VLLM_HPU_BUCKET_CFG"
	skipWarmupVariable = "VLLM_SKIP_WARMUP"
	recordVariable     = "BUCKETWARM_RECORD"
	autoVariable       = "BUCKETWARM_AUTO"
	coverVariable      = "BUCKETWARM_COVER"
)

// lookup returns the last value of a variable that is not empty.
func lookup(environ []string, name string) string {
	for _, entry := range slices.Backward(environ) {
		value, found := strings.CutPrefix(entry, name+"=")
		if found && value != "" {
			return value
		}
	}
	return ""
}

// without returns a copy of environ that lacks the named variables.
func without(environ []string, names ...string) []string {
	return slices.DeleteFunc(slices.Clone(environ), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(names, name)
	})
}

// with returns a copy of environ that has one entry for name.
func with(environ []string, name, value string) []string {
	return append(without(environ, name), name+"="+value)
}
