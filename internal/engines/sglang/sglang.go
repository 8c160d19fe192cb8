// Package sglang describes SGLang, which takes its two lists of sizes by flags.
package sglang

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

const (
	decodeFlag     = "--cuda-graph-bs-decode"
	prefillFlag    = "--cuda-graph-bs-prefill"
	oldDecodeFlag  = "--cuda-graph-bs"
	oldPrefillFlag = "--piecewise-cuda-graph-tokens"
	maxDecodeFlag  = "--cuda-graph-max-bs-decode"
	maxPrefillFlag = "--cuda-graph-max-bs-prefill"
	graphsFlag     = "--cuda-graph-config"
	intervalFlag   = "--decode-log-interval"
)

var spellings = cmdline.Spelled(
	"--config", "--model-path --model", "--host", "--port", "--max-running-requests", "--chunked-prefill-size", "--context-length",
	"--page-size", "--tp-size --tensor-parallel-size --tp", "--dp-size --data-parallel-size --dp", "--enable-dp-attention",
	"--enable-two-batch-overlap", "--speculative-algorithm", "--speculative-num-draft-tokens", "--log-level",
	"--disable-cuda-graph", "--disable-decode-cuda-graph", "--disable-cuda-graph-padding",
	"--disable-prefill-cuda-graph --disable-piecewise-cuda-graph", "--cuda-graph-backend-decode", "--cuda-graph-backend-prefill",
	decodeFlag+" "+oldDecodeFlag, prefillFlag+" "+oldPrefillFlag, maxDecodeFlag+" --cuda-graph-max-bs",
	maxPrefillFlag+" --piecewise-cuda-graph-max-tokens", graphsFlag, intervalFlag,
)

// Definition is SGLang.
var Definition = engines.Definition{
	Name:      listrules.Name,
	NewRules:  engines.Rules(listrules.New),
	Starts:    func(cmd cmdline.Command) bool { return cmd.Runs("sglang") || cmd.RunsModule("sglang") },
	Read:      read,
	LogFormat: logFormat,
	LimitFlags: map[string]string{
		"max_num_seqs": "--max-running-requests", "max_num_batched_tokens": "--chunked-prefill-size",
		"max_model_len": "--context-length", "block_size": "--page-size",
		"speculative_tokens": "--speculative-num-draft-tokens", "max_capture_size": maxDecodeFlag, "size_multiple": "--tp-size",
	},
	Saved: &engines.SavedFiles{
		Advice: "start the engine with --decode-log-interval 1 at --log-level info, and save its standard error",
		Steps:  engines.Channel{Name: "step lines"},
	},
}

type deployment struct {
	flags    cmdline.Flags
	settings engines.Settings
}

var _ engines.ByFlags = deployment{}

func (s deployment) Settings() engines.Settings { return s.settings }

func (s deployment) Expect(file bucketing.Limits) bucketing.Limits {
	return s.assume(s.settings.Limits.Or(file))
}

func (s deployment) Started(facts enginelog.Facts, expected bucketing.Limits, _ bool) engines.Report {
	return engines.Report{Model: facts.Model, Limits: s.assume(facts.Limits.Or(s.settings.Limits).Or(expected))}
}

// KVCache gives no limit on a step's tokens, since SGLang's is on prefill alone.
func (s deployment) KVCache(facts enginelog.Facts) engines.KVCache {
	blockSize := cmp.Or(facts.Limits.BlockSize, s.settings.Limits.BlockSize, 1)
	return engines.KVCache{Blocks: facts.KVTokens / blockSize, BlockSize: blockSize}
}

func disabled(flags cmdline.Flags, phase string) bool {
	backend := cmp.Or(cmdline.ParseObject(flags.Object(graphsFlag)[phase]).Text("backend"), flags.Text("--cuda-graph-backend-"+phase))
	return flags.Has("--disable-cuda-graph") || flags.Has("--disable-"+phase+"-cuda-graph") || backend == "disabled"
}

func read(cmd cmdline.Command) (engines.Deployment, error) {
	flags, err := cmdline.Parse(cmd.Args, spellings)
	e := engines.Settings{Model: enginelog.ModelName(flags.Text("--model-path")), URL: flags.ServerURL("30000")}
	switch {
	case disabled(flags, "decode"):
		e.Unmodelled = engines.Unsupported("its flags turn SGLang's CUDA graphs off")
	case flags.Has("--disable-cuda-graph-padding"):
		e.Unmodelled = engines.Unsupported("with --disable-cuda-graph-padding, only a batch of exactly a listed size has a graph")
	}
	e.Limits = bucketing.Limits{
		MaxNumSeqs:          flags.Number("--max-running-requests"),
		MaxNumBatchedTokens: flags.Number("--chunked-prefill-size"),
		MaxModelLen:         flags.Number("--context-length"),
		BlockSize:           flags.Number("--page-size"),
		MaxCaptureSize:      cmp.Or(flags.Largest(decodeFlag), flags.Number(maxDecodeFlag)),
	}
	if flags.Has("--speculative-algorithm") {
		e.Limits.SpeculativeTokens = cmp.Or(flags.Number("--speculative-num-draft-tokens"), 1)
	}
	multiple := 1
	if groups := flags.Number("--dp-size"); groups > 1 && flags.Has("--enable-dp-attention") {
		// Each group takes its share of the limits, and splits a batch evenly among its ranks.
		e.Limits.MaxNumSeqs /= groups
		e.Limits.MaxNumBatchedTokens /= groups
		multiple = max(1, flags.Number("--tp-size")/groups)
	}
	if flags.Has("--enable-two-batch-overlap") {
		multiple *= 2
	}
	if multiple > 1 {
		e.Limits.SizeMultiple = multiple
	}
	return deployment{flags, e}, err
}

// assume adds nothing, since SGLang logs its defaults. But left to itself it sizes its request pool
// by the memory that happens to be free, which must not make two starts differ.
func (s deployment) assume(known bucketing.Limits) bucketing.Limits {
	const smallestUsualPool = 2048
	if !s.flags.Has("--max-running-requests") {
		known.MaxNumSeqs = min(known.MaxNumSeqs, smallestUsualPool)
	}
	return known
}

func (s deployment) Record(cmd cmdline.Command) (cmdline.Command, enginelog.Options, error) {
	if !slices.Contains([]string{"", "info", "debug"}, strings.ToLower(s.flags.Text("--log-level"))) {
		return cmd, enginelog.Options{}, errors.New("--log-level silences SGLang's steps: set it to info while recording")
	}
	// A health check would otherwise generate a token, and count as traffic.
	if cmd.Getenv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION") == "" {
		cmd = cmd.WithEnv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=false")
	}
	asked := cmp.Or(s.flags.Number(intervalFlag), defaultDecodeLogInterval)
	options := enginelog.Options{DecodeLogInterval: 1, HideSteps: true, ShowDecodeEvery: asked}
	return cmd.WithFlag(spellings, intervalFlag, "1"), options, nil
}

func (deployment) Apply(ctx context.Context, cmd cmdline.Command, given bucketing.Rules, buckets bucketing.Set) (cmdline.Command, bucketing.Set, error) {
	flags, _ := cmdline.Parse(cmd.Args, spellings) // Read has reported a bad file
	graphs := flags.Object(graphsFlag)
	decode, prefill := listFlags(ctx, cmd)
	if decode == "" {
		return cmdline.Command{}, nil, engines.Unsupported("this SGLang is too old to take a list of batch sizes")
	}
	rules, ok := given.(*listrules.Rules)
	if !ok {
		return cmdline.Command{}, nil, fmt.Errorf("the rules of %s do not suit SGLang", given.Engine())
	}
	held, _ := rules.Load(buckets)
	replaced := []string{decodeFlag, maxDecodeFlag, graphsFlag}
	if prefill == "" || disabled(flags, "prefill") {
		held = held.Phase(bucketing.Decode)
	} else {
		replaced = append(replaced, prefillFlag, maxPrefillFlag)
	}
	cmd = flags.Without(cmd, replaced...)

	if len(graphs) > 0 { // it wins over the flags
		for _, phase := range []string{"decode", "prefill"} {
			if settings := cmdline.ParseObject(graphs[phase]); len(settings) > 0 {
				delete(settings, "bs")
				delete(settings, "max_bs")
				graphs[phase] = cmdline.Encode(settings)
			}
		}
		cmd = cmd.WithArgs(graphsFlag, string(cmdline.Encode(graphs)))
	}
	spelling := map[string]string{decodeFlag: decode, prefillFlag: prefill}
	for _, arg := range rules.Args(held) {
		cmd = cmd.WithArgs(cmp.Or(spelling[arg], arg))
	}
	return cmd, held, nil
}

// listFlags returns the installed version's flags for its two lists, or "" for one that it lacks.
func listFlags(ctx context.Context, cmd cmdline.Command) (decode, prefill string) {
	var text string
	for _, path := range cmd.Installed("sglang", "sglang/srt/server_args.py") {
		if source, err := os.ReadFile(path); err == nil {
			text = strings.ReplaceAll(string(source), "_", "-")
		}
	}
	mentions := func(flag string) bool { return strings.Contains(text, flag[len("--"):]) }
	if !mentions(oldDecodeFlag) {
		text = helpText(ctx, cmd)
	}
	switch {
	case mentions(decodeFlag) || !mentions("--cuda-graph") && !mentions("--disable-cuda-graph"): // new, or not known
		return decodeFlag, prefillFlag
	case mentions(oldPrefillFlag):
		return oldDecodeFlag, oldPrefillFlag
	case mentions(oldDecodeFlag):
		return oldDecodeFlag, ""
	}
	return "", ""
}

// helpTime allows for Python's imports from a cold disk.
const helpTime = time.Minute

// helpText returns the lines about graphs that the command prints with --help.
func helpText(ctx context.Context, cmd cmdline.Command) string {
	ctx, cancel := context.WithTimeout(ctx, helpTime)
	defer cancel()
	var text strings.Builder
	log := enginelog.New(logFormat(), enginelog.Options{})
	child, err := supervisor.Start(supervisor.Command{Args: cmd.WithArgs("--help").Args, Env: cmd.Env, Watch: func(line []byte) bool {
		log.Line(line)
		if facts := log.Facts(); facts.Model != "" || facts.Ready { // a script has dropped the flag
			cancel()
		} else if strings.Contains(string(line), "--") && text.Len() < 1<<20 {
			text.Write(line)
		}
		return true
	}})
	if err != nil {
		return "" // the start itself will report it
	}
	defer context.AfterFunc(ctx, func() { child.Stop(syscall.SIGKILL) })()
	child.Wait()
	return text.String()
}

func (deployment) SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command {
	return cmd.WithFlag(spellings, "--max-running-requests", strconv.Itoa(maxNumSeqs))
}
