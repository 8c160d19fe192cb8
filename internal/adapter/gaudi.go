package adapter

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// GaudiEnv are the settings that make vllm-gaudi warm the buckets in a .txt file. Sliced attention
// leaves out the mask beyond the padding that its own strategy gives, and a file can pad further.
func GaudiEnv(file string) []string {
	return []string{"VLLM_BUCKETING_FROM_FILE=" + file, "VLLM_HPU_FSDPA_SLICE_ENABLED=false"}
}

// SkipGaudiWarmup turns vllm-gaudi's warmup off, unless the user has said either way.
func SkipGaudiWarmup(cmd Command) Command {
	if cmd.Getenv("VLLM_SKIP_WARMUP") != "" {
		return cmd
	}
	return cmd.withEnv("VLLM_SKIP_WARMUP=true")
}

// SkipsGaudiWarmup reports whether vllm-gaudi will warm nothing.
func SkipsGaudiWarmup(cmd Command) bool { return isOn(cmd.Getenv("VLLM_SKIP_WARMUP")) }

// plugin is vLLM with vllm-gaudi.
type plugin struct {
	// otherShapes names a mode whose steps are not looked up as the rules say.
	otherShapes string
	parallel    bool
}

// isOn reads a switch as vllm-gaudi does.
func isOn(value string) bool {
	return slices.Contains([]string{"true", "t", "1", "yes", "y", "on"}, strings.ToLower(value))
}

func inspectGaudi(e *Engine, cmd Command) (dialect, error) {
	flags, err := readServe(e, cmd)
	e.Limits.ContiguousPA = isOn(cmd.Getenv("VLLM_CONTIGUOUS_PA"))
	if batch := parseNumber(cmd.Getenv("VLLM_PROMPT_BS_BUCKET_MAX")); batch > 1 {
		e.Limits.MaxPrefillBatch = batch
	}
	p := plugin{parallel: flags.number("--data-parallel-size") > 1}
	switch bucketed := cmd.Getenv("VLLM_ENABLE_BUCKETING"); {
	case bucketed != "" && !isOn(bucketed):
		p.otherShapes = "VLLM_ENABLE_BUCKETING=false"
	case isOn(cmd.Getenv("VLLM_MERGED_PREFILL")):
		p.otherShapes = "VLLM_MERGED_PREFILL"
	case isOn(cmd.Getenv("VLLM_UNIFIED_ATTN")):
		p.otherShapes = "VLLM_UNIFIED_ATTN"
	case isOn(cmd.Getenv("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")):
		p.otherShapes = "PT_HPU_SDPA_QKV_SLICE_MODE_FWD"
	case len(flags.object("--speculative-config")) > 0:
		p.otherShapes = "speculative decoding"
	}
	return p, err
}

// assume gives the defaults of vllm serve, which on Gaudi do not depend on the device.
func (plugin) assume(known bucketing.Limits, _ enginelog.Facts) bucketing.Limits {
	return known.Or(bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048, BlockSize: enginelog.DefaultGaudiBlockSize})
}

func (p plugin) unmodelled() error {
	if p.otherShapes == "" {
		return nil
	}
	return unsupported(fmt.Sprintf("with %s, vllm-gaudi pads steps in a way that bucketwarm does not model", p.otherShapes))
}

// record switches on both channels: the profiler has the unpadded shapes, and the [fwd] lines
// stand in when its files cannot be written or are on another machine.
func (p plugin) record(cmd Command) (Recording, error) {
	if err := p.unmodelled(); err != nil {
		return Recording{}, err
	}
	r := Recording{Command: cmd}
	switch asked := cmd.Getenv("VLLM_PROFILER_ENABLED"); {
	case isOn(asked):
		r.Profiles = true
	case asked != "full" && atomicfile.CheckWritable("server_events.json") == nil: // or the engine would crash
		r.Profiles, r.OwnProfiles = true, true
		r.Command = r.Command.withEnv("VLLM_PROFILER_ENABLED=true")
	}

	_, old := installedBefore(cmd, "vllm_gaudi", version{0, 11, 2})
	quiet := slices.Contains([]string{"ERROR", "CRITICAL"}, strings.ToUpper(cmd.Getenv("VLLM_LOGGING_LEVEL")))
	areas := strings.FieldsFunc(cmd.Getenv("VLLM_DEBUG"), func(r rune) bool { return r == ',' })
	switch {
	case (old || quiet) && !r.Profiles:
		return Recording{}, unsupported("vllm-gaudi can write no profiler file here, and its version or log level rules out VLLM_DEBUG=fwd: start in a writable folder")
	case !old && !slices.Contains(areas, "fwd"):
		r.Command = r.Command.withEnv("VLLM_DEBUG=" + strings.Join(append(areas, "fwd"), ","))
		r.Log.HideSteps = true
	}
	return r, nil
}

func (p plugin) apply(_ context.Context, cmd Command, set Set) (Command, bucketing.Set, error) {
	if err := p.unmodelled(); err != nil {
		return Command{}, nil, err
	}
	if p.parallel {
		return Command{}, nil, unsupported("data-parallel ranks pad to each other's shapes, which takes vllm-gaudi's full grid of buckets")
	}
	if release, old := installedBefore(cmd, "vllm_gaudi", version{0, 19, 0}); old {
		return Command{}, nil, unsupported(fmt.Sprintf("vllm-gaudi %v ignores a bucket file or drops its covering buckets: that takes 0.19 or later", release))
	}
	held, _ := set.Rules.Load(set.Buckets)
	return cmd.withEnv(GaudiEnv(set.File)...), held, nil
}

func (plugin) probe(cmd Command, maxNumSeqs int) Command {
	return setOption(cmd, vllmSpellings, "--max-num-seqs", strconv.Itoa(maxNumSeqs)).withEnv("VLLM_SKIP_WARMUP=true")
}
