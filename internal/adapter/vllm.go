package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	vllmrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
)

const (
	sizesFlag       = "--cudagraph-capture-sizes"
	maxSizeFlag     = "--max-cudagraph-capture-size"
	compilationFlag = "--compilation-config"
	sizesKey        = "cudagraph_capture_sizes"
	maxSizeKey      = "max_cudagraph_capture_size"
	stepsFlag       = "--enable-logging-iteration-details"
)

var vllmSpellings = spelled(
	"--config", "--model", "--host", "--port", "--max-num-seqs", "--max-num-batched-tokens", "--max-model-len", "--block-size",
	"--num-gpu-blocks-override", "--speculative-config -sc", "--tensor-parallel-size -tp", "--data-parallel-size -dp",
	"--api-server-count -asc", "--disable-log-stats", "--enforce-eager", "--optimization-level",
	sizesFlag+" --cuda-graph-sizes", maxSizeFlag, compilationFlag+" -cc -O", stepsFlag,
)

// readServe reads what vLLM's command line means on any device.
func readServe(e *Engine, cmd Command) (options, error) {
	flags, err := parseOptions(cmd.Args, vllmSpellings)
	if err != nil {
		return nil, err
	}
	e.Model = flags.text("--model")
	if i := slices.Index(cmd.Args, "serve"); i >= 0 && i+1 < len(cmd.Args) && !isFlag(cmd.Args[i+1]) {
		e.Model = cmd.Args[i+1]
	}
	e.URL = serverURL(flags, "8000")
	e.Limits = bucketing.Limits{
		MaxNumSeqs:          flags.number("--max-num-seqs"),
		MaxNumBatchedTokens: flags.number("--max-num-batched-tokens"),
		MaxModelLen:         flags.number("--max-model-len"),
		BlockSize:           flags.number("--block-size"),
		KVBlocks:            flags.number("--num-gpu-blocks-override"),
		SpeculativeTokens:   parseNumber(flags.object("--speculative-config").text("num_speculative_tokens")),
	}
	return flags, nil
}

// setOption replaces a flag. It goes last, where it also beats a --config file.
func setOption(cmd Command, names spellings, name, value string) Command {
	flags, _ := parseOptions(cmd.Args, names) // Inspect has reported a bad file
	return flags.without(cmd, name).withArgs(name, value)
}

// vllm is vLLM on CUDA.
type vllm struct{ flags options }

func inspectVLLM(e *Engine, cmd Command) (dialect, error) {
	flags, err := readServe(e, cmd)
	compilation := flags.object(compilationFlag)
	e.Limits.MaxCaptureSize = cmp.Or(flags.number(maxSizeFlag), parseNumber(compilation.text(maxSizeKey)))
	if strings.EqualFold(parseObject(compilation["pass_config"]).text("enable_sp"), "true") {
		e.Limits.SizeMultiple = flags.number("--tensor-parallel-size")
	}
	return vllm{flags}, err
}

// assume tells the two tiers of vLLM's defaults apart, which depend on the GPU. It does not log
// its limit on sequences, but 256 gives at most 35 full graphs and comes with 2048 tokens.
func (v vllm) assume(known bucketing.Limits, facts enginelog.Facts) bucketing.Limits {
	switch {
	case known.MaxNumSeqs > 0 || known.MaxNumBatchedTokens == 0:
	case facts.FullGraphs > 35 || facts.FullGraphs == 0 && known.MaxNumBatchedTokens > 2048:
		known.MaxNumSeqs = 1024
	default:
		known.MaxNumSeqs = 256
	}
	return known
}

func (v vllm) record(cmd Command) (Recording, error) {
	level := strings.ToUpper(cmd.Getenv("VLLM_LOGGING_LEVEL"))
	switch release, old := installedBefore(cmd, "vllm", version{0, 14, 0}); {
	case old:
		return Recording{}, fmt.Errorf("vLLM %v cannot log its steps: that takes 0.14 or later", release)
	case v.flags.has("--disable-log-stats"):
		return Recording{}, errors.New("--disable-log-stats silences vLLM's steps: leave it out while recording")
	case !slices.Contains([]string{"", "INFO", "DEBUG"}, level):
		return Recording{}, errors.New("VLLM_LOGGING_LEVEL silences vLLM's steps: set it to INFO while recording")
	case cmd.Getenv("VLLM_CONFIGURE_LOGGING") == "0":
		return Recording{}, errors.New("VLLM_CONFIGURE_LOGGING=0 silences vLLM's steps: unset it while recording")
	case cmp.Or(v.flags.number("--api-server-count"), v.flags.number("--data-parallel-size")) > 1:
		return Recording{}, errors.New("vLLM logs no steps with several API servers, which --data-parallel-size implies: add --api-server-count 1 while recording")
	}
	r := Recording{Command: cmd, Log: enginelog.Options{HideSteps: !v.flags.has(stepsFlag)}}
	if r.Log.HideSteps {
		r.Command = cmd.withArgs(stepsFlag)
	}
	return r, nil
}

func (v vllm) apply(_ context.Context, cmd Command, set Set) (Command, bucketing.Set, error) {
	flags, _ := parseOptions(cmd.Args, vllmSpellings) // Inspect has reported a bad file
	compilation := flags.object(compilationFlag)
	mode := strings.ToUpper(compilation.text("cudagraph_mode"))
	unoptimized := flags.text("--optimization-level") == "0" || flags.text(compilationFlag) == "0" || slices.Contains(cmd.Args, "-O0")
	if flags.has("--enforce-eager") || mode == "NONE" || mode == "0" || mode == "" && unoptimized {
		return Command{}, nil, unsupported("its flags turn vLLM's CUDA graphs off")
	}
	if release, old := installedBefore(cmd, "vllm", version{0, 11, 1}); old {
		return Command{}, nil, unsupported(fmt.Sprintf("vLLM %v has no %s: that takes 0.11.1 or later", release, sizesFlag))
	}
	rules, ok := set.Rules.(*vllmrules.Rules)
	if !ok {
		return Command{}, nil, fmt.Errorf("the rules of %s do not suit vLLM", set.Rules.Engine())
	}

	// vLLM refuses a size to compile that is within the list's range and not in it.
	held, _ := rules.Load(set.Buckets)
	largest := slices.Max(append(held.Sizes(bucketing.Prefill), 0))
	for _, size := range compilation.numbers("compile_sizes") {
		if size < largest {
			held, _ = rules.Load(held.Union(rules.Buckets(size)))
		}
	}

	// It also refuses a list or a maximum that is given twice, and a maximum that is not the list's.
	if compilation[sizesKey] == nil && compilation[maxSizeKey] == nil {
		cmd = flags.without(cmd, sizesFlag, maxSizeFlag)
	} else {
		delete(compilation, sizesKey)
		delete(compilation, maxSizeKey)
		// -O with a level is another option, which shares a name with an old spelling.
		flags = slices.DeleteFunc(flags, func(o option) bool {
			return o.name == compilationFlag && len(o.path) == 0 && len(o.values) > 0 && !strings.Contains(o.values[0], "{")
		})
		cmd = flags.without(cmd, sizesFlag, maxSizeFlag, compilationFlag).withArgs(compilationFlag, string(encode(compilation)))
	}
	if flags.inFile(maxSizeFlag) {
		cmd = cmd.withArgs(maxSizeFlag, strconv.Itoa(largest))
	}
	return cmd.withArgs(rules.Args(held)...), held, nil
}

func (vllm) probe(cmd Command, maxNumSeqs int) Command {
	return setOption(cmd, vllmSpellings, "--max-num-seqs", strconv.Itoa(maxNumSeqs))
}
