// Package vllm describes vLLM on CUDA, which takes its capture sizes by flags.
package vllm

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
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
	stepsFlag       = "--enable-logging-iteration-details"
)

// The keys of [compilationFlag] that hold a list or a ceiling. Those for one phase came with 0.34.
const (
	sizesKey             = "cudagraph_capture_sizes"
	maxSizeKey           = "max_cudagraph_capture_size"
	maxPrefillKey        = "max_prefill_cudagraph_capture_tokens"
	maxDecodeTokensKey   = "max_decode_cudagraph_capture_tokens"
	maxDecodeRequestsKey = "max_decode_cudagraph_capture_requests"
)

var (
	phaseKeys = []string{
		listrules.PrefillListKey, maxPrefillKey, listrules.DecodeListKey, maxDecodeTokensKey, maxDecodeRequestsKey,
	}
	sizeKeys = append([]string{sizesKey, maxSizeKey}, phaseKeys...)
)

var spellings = vllmserve.Spellings(
	"--api-server-count -asc", "--disable-log-stats", "--optimization-level", "--nnodes -n", "--headless",
	sizesFlag+" --cuda-graph-sizes", maxSizeFlag, compilationFlag+" -cc -O", stepsFlag,
)

// Definition is vLLM on CUDA.
var Definition = engines.Definition{
	Name:      listrules.Name,
	NewRules:  engines.Rules(listrules.New),
	Starts:    vllmserve.Starts,
	Hardware:  engines.Hardware{Name: "NVIDIA", Tool: "nvidia-smi", Present: hasNVIDIADevice},
	Read:      read,
	LogFormat: logFormat,
	LimitFlags: map[string]string{
		"kv_blocks":                "--num-gpu-blocks-override",
		"speculative_tokens":       "--speculative-config",
		"max_capture_size":         maxSizeFlag,
		"max_prefill_capture_size": "-cc." + maxPrefillKey,
		"graph_mode":               "-cc.cudagraph_mode",
		"size_multiple":            "--tensor-parallel-size",
	},
	// vLLM keys its torch.compile cache by its settings and code, and has no bound for it.
	CacheEnv: func(dir string, _ int64) []string { return []string{"VLLM_CACHE_ROOT=" + dir} },
	Saved: &engines.SavedFiles{
		Advice: "start the engine with --enable-logging-iteration-details, at log level INFO, " +
			"with one API server and without --disable-log-stats",
		Steps: engines.Channel{Name: "step lines"},
	},
}

func hasNVIDIADevice(root fs.FS) bool {
	_, err := fs.Stat(root, "dev/nvidiactl")
	return err == nil
}

type deployment struct {
	flags    cmdline.Flags
	settings engines.Settings
}

var _ engines.ByFlags = deployment{}

func read(cmd cmdline.Command) (engines.Deployment, error) {
	flags, settings, err := vllmserve.Read(cmd, spellings)
	settings.Version = cmd.InstalledVersion("vllm")
	limits := &settings.Limits
	limits.MaxCaptureSize, limits.MaxPrefillCaptureSize = userCeilings(flags, settings)
	passes := cmdline.ParseObject(flags.Object(compilationFlag)["pass_config"])
	if ranks := flags.Number("--tensor-parallel-size"); ranks > 1 && strings.EqualFold(passes.Text("enable_sp"), "true") {
		limits.SizeMultiple = ranks
	}
	var unknownMode error
	limits.GraphMode, unknownMode = graphMode(modeName(cmd, flags))
	settings.Unmodelled = cmp.Or(unknownMode, unknownSetting(flags, *limits))
	return deployment{flags, settings}, err
}

// userCeilings are [bucketing.Limits.MaxCaptureSize] and MaxPrefillCaptureSize. The end of a list
// that the user gave is a ceiling too.
func userCeilings(flags cmdline.Flags, settings engines.Settings) (decode, prefill int) {
	config := flags.Object(compilationFlag)
	number := func(key string) int { return cmdline.ParseNumber(config.Text(key)) }
	largest := func(key string) int { return slices.Max(append(config.Numbers(key), 0)) }

	both := cmp.Or(flags.Number(maxSizeFlag), number(maxSizeKey), flags.Largest(sizesFlag), largest(sizesKey))
	requests := cmp.Or(number(maxDecodeRequestsKey), largest(listrules.DecodeListKey))
	decode = lowestSet(both, number(maxDecodeTokensKey), requests*(1+settings.Limits.SpeculativeTokens))
	prefill = cmp.Or(number(maxPrefillKey), largest(listrules.PrefillListKey))
	if listrules.HasSeparateLists(settings.Version) {
		prefill = lowestSet(both, prefill)
	}
	return decode, prefill
}

// lowestSet is the lowest of the ceilings that are not zero, or zero if all are.
func lowestSet(ceilings ...int) int {
	set := slices.DeleteFunc(ceilings, func(ceiling int) bool { return ceiling == 0 })
	if len(set) == 0 {
		return 0
	}
	return slices.Min(set)
}

// modeName is the cudagraph_mode that the command asks for, by name or through its optimization level.
func modeName(cmd cmdline.Command, flags cmdline.Flags) string {
	hasLevel := func(level string) bool {
		return flags.Text("--optimization-level") == level || flags.Text(compilationFlag) == level ||
			slices.Contains(cmd.Args, "-O"+level)
	}
	named := strings.ToUpper(flags.Object(compilationFlag).Text("cudagraph_mode"))
	switch {
	case flags.Has("--enforce-eager"):
		return "NONE"
	case named != "" && named != "NULL":
		return named
	case hasLevel("0"):
		return "NONE"
	case hasLevel("1"):
		return "PIECEWISE"
	}
	return "FULL_AND_PIECEWISE"
}

// graphMode translates a cudagraph_mode, which may be given by its number.
func graphMode(name string) (bucketing.GraphMode, error) {
	switch name {
	case "FULL_AND_PIECEWISE":
		return "", nil
	case "PIECEWISE", "1", "FULL", "2":
		return bucketing.MixedGraphs, nil
	case "FULL_DECODE_ONLY":
		return bucketing.DecodeGraphs, nil
	case "NONE", "0":
		return "", engines.Unsupported("its settings turn vLLM's CUDA graphs off")
	}
	return "", engines.Unsupported(fmt.Sprintf("cudagraph_mode %.30s is not modelled", name))
}

// unknownSetting names a setting that bears on the sizes in a way that the rules do not model.
func unknownSetting(flags cmdline.Flags, limits bucketing.Limits) error {
	for _, key := range slices.Sorted(maps.Keys(flags.Object(compilationFlag))) {
		if strings.Contains(key, "cudagraph_capture") && !slices.Contains(sizeKeys, key) {
			return engines.Unsupported(fmt.Sprintf("%.60s in %s is not modelled", key, compilationFlag))
		}
	}
	speculation := flags.Object("--speculative-config")
	speculates := len(speculation) > 0 || flags.Has("--spec-method") || flags.Has("--spec-model")
	switch {
	case speculation["num_speculative_tokens_per_batch_size"] != nil:
		return engines.Unsupported("a number of draft tokens that varies with the batch is not modelled")
	case speculates && limits.SpeculativeTokens == 0:
		return engines.Unsupported("the sizes depend on the number of draft tokens: give vLLM --spec-tokens")
	}
	return nil
}

func (d deployment) Settings() engines.Settings { return d.settings }

func (d deployment) Expect(file bucketing.Limits) bucketing.Limits {
	return withUsualSequences(d.settings.Limits.Or(file), 0)
}

// withUsualSequences fills in vLLM's default limit on sequences, which depends on the GPU and is not
// logged. It is 256 with 2048 tokens, which gives at most 35 full graphs, and 1024 with more.
// fullGraphs is 0 if it is unknown.
func withUsualSequences(limits bucketing.Limits, fullGraphs int) bucketing.Limits {
	if limits.GraphMode == bucketing.MixedGraphs {
		fullGraphs = 0 // there is one for every size, or for none
	}
	switch {
	case limits.MaxNumSeqs > 0 || limits.MaxNumBatchedTokens == 0:
	case fullGraphs > 35 || fullGraphs == 0 && limits.MaxNumBatchedTokens > 2048:
		limits.MaxNumSeqs = 1024
	default:
		limits.MaxNumSeqs = 256
	}
	return limits
}

func (d deployment) Record(cmd cmdline.Command) (cmdline.Command, enginelog.Options, error) {
	if err := d.checkLogsSteps(cmd); err != nil {
		return cmd, enginelog.Options{}, err
	}
	if d.flags.Has(stepsFlag) {
		return cmd, enginelog.Options{}, nil
	}
	return cmd.WithArgs(stepsFlag), enginelog.Options{HideSteps: true}, nil
}

func (d deployment) checkLogsSteps(cmd cmdline.Command) error {
	release, tooOld := cmd.InstalledBefore("vllm", cmdline.Version{0, 14, 0})
	switch {
	case tooOld:
		return fmt.Errorf("vLLM %v cannot log its steps: that takes 0.14 or later", release)
	case d.flags.Has("--disable-log-stats"):
		return errors.New("--disable-log-stats silences vLLM's steps: leave it out while recording")
	case quietingVariable(cmd) != "":
		return fmt.Errorf("%s silences vLLM's steps: unset it while recording", quietingVariable(cmd))
	case cmp.Or(d.flags.Number("--api-server-count"), d.flags.Number("--data-parallel-size")) > 1:
		return errors.New("vLLM logs no steps with several API servers, which --data-parallel-size implies: " +
			"add --api-server-count 1 while recording")
	}
	return nil
}

// quietingVariable names the variable that turns off vLLM's lines at level INFO, or returns "".
func quietingVariable(cmd cmdline.Command) string {
	switch {
	case !slices.Contains([]string{"", "INFO", "DEBUG"}, strings.ToUpper(cmd.Getenv("VLLM_LOGGING_LEVEL"))):
		return "VLLM_LOGGING_LEVEL"
	case cmd.Getenv("VLLM_CONFIGURE_LOGGING") == "0":
		return "VLLM_CONFIGURE_LOGGING"
	}
	return ""
}

func (deployment) SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command {
	return cmd.WithFlag(spellings, "--max-num-seqs", strconv.Itoa(maxNumSeqs))
}

func (d deployment) KVCache(facts enginelog.Facts) engines.KVCache {
	const usualBlockSize = 16
	blockSize := cmp.Or(facts.Limits.BlockSize, d.settings.Limits.BlockSize, usualBlockSize)
	return engines.KVCache{
		Blocks:     facts.KVTokens / blockSize,
		BlockSize:  blockSize,
		StepTokens: cmp.Or(d.settings.Limits.MaxNumBatchedTokens, facts.Limits.MaxNumBatchedTokens),
	}
}
