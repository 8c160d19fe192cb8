// Package vllm describes vLLM on CUDA, which takes its list of capture sizes by a flag.
package vllm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllmserve"
)

const (
	sizesFlag       = "--cudagraph-capture-sizes"
	maxSizeFlag     = "--max-cudagraph-capture-size"
	compilationFlag = "--compilation-config"
	sizesKey        = "cudagraph_capture_sizes"
	maxSizeKey      = "max_cudagraph_capture_size"
	stepsFlag       = "--enable-logging-iteration-details"
)

var spellings = vllmserve.Spellings(
	"--api-server-count -asc", "--disable-log-stats", "--optimization-level",
	sizesFlag+" --cuda-graph-sizes", maxSizeFlag, compilationFlag+" -cc -O", stepsFlag,
)

// Definition is vLLM on CUDA.
var Definition = engines.Definition{
	Name:     listrules.Name,
	NewRules: engines.Rules(listrules.New),
	Starts:   vllmserve.Starts,
	Hardware: engines.Hardware{Name: "NVIDIA", Tool: "nvidia-smi", Present: func(root fs.FS) bool {
		_, err := fs.Stat(root, "dev/nvidiactl")
		return err == nil
	}},
	Read:      read,
	LogFormat: func() enginelog.Format { return enginelog.Format{Rules: slices.Concat(logRules, vllmserve.LogRules)} },
	LimitFlags: map[string]string{
		"kv_blocks": "--num-gpu-blocks-override", "speculative_tokens": "--speculative-config",
		"max_capture_size": maxSizeFlag, "size_multiple": "--tensor-parallel-size",
	},
	Saved: &engines.SavedFiles{
		Advice: "start the engine with --enable-logging-iteration-details, at log level INFO, " +
			"with one API server and without --disable-log-stats",
		Steps: engines.Channel{Name: "step lines"},
	},
}

type deployment struct {
	flags    cmdline.Flags
	settings engines.Settings
}

var _ engines.ByFlags = deployment{}

func read(cmd cmdline.Command) (engines.Deployment, error) {
	flags, settings, err := vllmserve.Read(cmd, spellings)
	compilation := flags.Object(compilationFlag)
	settings.Limits.MaxCaptureSize = cmp.Or(flags.Number(maxSizeFlag), cmdline.ParseNumber(compilation.Text(maxSizeKey)))
	if strings.EqualFold(cmdline.ParseObject(compilation["pass_config"]).Text("enable_sp"), "true") {
		settings.Limits.SizeMultiple = flags.Number("--tensor-parallel-size")
	}
	mode := strings.ToUpper(compilation.Text("cudagraph_mode"))
	unoptimized := flags.Text("--optimization-level") == "0" || flags.Text(compilationFlag) == "0" ||
		slices.Contains(cmd.Args, "-O0")
	switch {
	case flags.Has("--enforce-eager") || mode == "NONE" || mode == "0" || mode == "" && unoptimized:
		settings.Unmodelled = engines.Unsupported("its flags turn vLLM's CUDA graphs off")
	case mode != "" && mode != "FULL_AND_PIECEWISE":
		settings.Unmodelled = engines.Unsupported("cudagraph_mode " + mode + " is not modelled")
	}
	return deployment{flags, settings}, err
}

func (v deployment) Settings() engines.Settings { return v.settings }

func (v deployment) Expect(file bucketing.Limits) bucketing.Limits {
	return v.assume(v.settings.Limits.Or(file), enginelog.Facts{})
}

func (v deployment) Started(facts enginelog.Facts, expected bucketing.Limits, _ bool) engines.Report {
	return engines.Report{Model: facts.Model, Limits: v.assume(facts.Limits.Or(v.settings.Limits).Or(expected), facts)}
}

func (v deployment) KVCache(facts enginelog.Facts) engines.KVCache {
	const usualBlockSize = 16
	blockSize := cmp.Or(facts.Limits.BlockSize, v.settings.Limits.BlockSize, usualBlockSize)
	return engines.KVCache{
		Blocks:     facts.KVTokens / blockSize,
		BlockSize:  blockSize,
		StepTokens: cmp.Or(v.settings.Limits.MaxNumBatchedTokens, facts.Limits.MaxNumBatchedTokens),
	}
}

// assume tells the two tiers of vLLM's defaults apart, which depend on the GPU. It does not log
// its limit on sequences, but 256 gives at most 35 full graphs and comes with 2048 tokens.
func (v deployment) assume(known bucketing.Limits, facts enginelog.Facts) bucketing.Limits {
	switch {
	case known.MaxNumSeqs > 0 || known.MaxNumBatchedTokens == 0:
	case facts.FullGraphs > 35 || facts.FullGraphs == 0 && known.MaxNumBatchedTokens > 2048:
		known.MaxNumSeqs = 1024
	default:
		known.MaxNumSeqs = 256
	}
	return known
}

func (v deployment) Record(cmd cmdline.Command) (cmdline.Command, enginelog.Options, error) {
	level := strings.ToUpper(cmd.Getenv("VLLM_LOGGING_LEVEL"))
	switch release, old := cmd.InstalledBefore("vllm", cmdline.Version{0, 14, 0}); {
	case old:
		return cmd, enginelog.Options{}, fmt.Errorf("vLLM %v cannot log its steps: that takes 0.14 or later", release)
	case v.flags.Has("--disable-log-stats"):
		return cmd, enginelog.Options{}, errors.New("--disable-log-stats silences vLLM's steps: leave it out while recording")
	case !slices.Contains([]string{"", "INFO", "DEBUG"}, level):
		return cmd, enginelog.Options{}, errors.New("VLLM_LOGGING_LEVEL silences vLLM's steps: set it to INFO while recording")
	case cmd.Getenv("VLLM_CONFIGURE_LOGGING") == "0":
		return cmd, enginelog.Options{}, errors.New("VLLM_CONFIGURE_LOGGING=0 silences vLLM's steps: unset it while recording")
	case cmp.Or(v.flags.Number("--api-server-count"), v.flags.Number("--data-parallel-size")) > 1:
		return cmd, enginelog.Options{}, errors.New("vLLM logs no steps with several API servers, which --data-parallel-size implies: add --api-server-count 1 while recording")
	}
	if v.flags.Has(stepsFlag) {
		return cmd, enginelog.Options{}, nil
	}
	return cmd.WithArgs(stepsFlag), enginelog.Options{HideSteps: true}, nil
}

func (v deployment) Apply(_ context.Context, cmd cmdline.Command, given bucketing.Rules, buckets bucketing.Set) (cmdline.Command, bucketing.Set, error) {
	flags, _ := cmdline.Parse(cmd.Args, spellings) // Read has reported a bad file
	compilation := flags.Object(compilationFlag)
	if release, old := cmd.InstalledBefore("vllm", cmdline.Version{0, 11, 1}); old {
		return cmdline.Command{}, nil, engines.Unsupported(fmt.Sprintf("vLLM %v has no %s: that takes 0.11.1 or later", release, sizesFlag))
	}
	rules, ok := given.(*listrules.Rules)
	if !ok {
		return cmdline.Command{}, nil, fmt.Errorf("the rules of %s do not suit vLLM", given.Engine())
	}

	// vLLM refuses a size to compile that is within the list's range and not in it.
	held, _ := rules.Load(buckets)
	largest := slices.Max(append(held.Sizes(bucketing.Prefill), 0))
	for _, size := range compilation.Numbers("compile_sizes") {
		if size < largest {
			held, _ = rules.Load(held.Union(rules.Buckets(size)))
		}
	}

	// It also refuses a list or a maximum that is given twice, and a maximum that is not the list's.
	if compilation[sizesKey] == nil && compilation[maxSizeKey] == nil {
		cmd = flags.Without(cmd, sizesFlag, maxSizeFlag)
	} else {
		delete(compilation, sizesKey)
		delete(compilation, maxSizeKey)
		// -O with a level is another option, which shares a name with an old spelling.
		flags = slices.DeleteFunc(flags, func(o cmdline.Flag) bool {
			return o.Name == compilationFlag && len(o.Path) == 0 && len(o.Values) > 0 && !strings.Contains(o.Values[0], "{")
		})
		cmd = flags.Without(cmd, sizesFlag, maxSizeFlag, compilationFlag).WithArgs(compilationFlag, string(cmdline.Encode(compilation)))
	}
	if flags.InFile(maxSizeFlag) {
		cmd = cmd.WithArgs(maxSizeFlag, strconv.Itoa(largest))
	}
	return cmd.WithArgs(rules.Args(held)...), held, nil
}

func (deployment) SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command {
	return cmd.WithFlag(spellings, "--max-num-seqs", strconv.Itoa(maxNumSeqs))
}
