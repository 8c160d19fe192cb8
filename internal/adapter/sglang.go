package adapter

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
	sglangrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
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

var sglangSpellings = spelled(
	"--config", "--model-path --model", "--host", "--port", "--max-running-requests", "--chunked-prefill-size", "--context-length",
	"--page-size", "--tp-size --tensor-parallel-size --tp", "--dp-size --data-parallel-size --dp", "--enable-dp-attention",
	"--enable-two-batch-overlap", "--speculative-algorithm", "--speculative-num-draft-tokens", "--log-level",
	"--disable-cuda-graph", "--disable-decode-cuda-graph", "--disable-cuda-graph-padding",
	"--disable-prefill-cuda-graph --disable-piecewise-cuda-graph", "--cuda-graph-backend-decode", "--cuda-graph-backend-prefill",
	decodeFlag+" "+oldDecodeFlag, prefillFlag+" "+oldPrefillFlag, maxDecodeFlag+" --cuda-graph-max-bs",
	maxPrefillFlag+" --piecewise-cuda-graph-max-tokens", graphsFlag, intervalFlag,
)

type sglang struct{ flags options }

func inspectSGLang(e *Engine, cmd Command) (dialect, error) {
	flags, err := parseOptions(cmd.Args, sglangSpellings)
	e.Model, e.URL = flags.text("--model-path"), serverURL(flags, "30000")
	e.Limits = bucketing.Limits{
		MaxNumSeqs:          flags.number("--max-running-requests"),
		MaxNumBatchedTokens: flags.number("--chunked-prefill-size"),
		MaxModelLen:         flags.number("--context-length"),
		BlockSize:           flags.number("--page-size"),
		MaxCaptureSize:      cmp.Or(flags.largest(decodeFlag), flags.number(maxDecodeFlag)),
	}
	if flags.has("--speculative-algorithm") {
		e.Limits.SpeculativeTokens = cmp.Or(flags.number("--speculative-num-draft-tokens"), 1)
	}
	multiple := 1
	if groups := flags.number("--dp-size"); groups > 1 && flags.has("--enable-dp-attention") {
		// Each group takes its share of the limits, and splits a batch evenly among its ranks.
		e.Limits.MaxNumSeqs /= groups
		e.Limits.MaxNumBatchedTokens /= groups
		multiple = max(1, flags.number("--tp-size")/groups)
	}
	if flags.has("--enable-two-batch-overlap") {
		multiple *= 2
	}
	if multiple > 1 {
		e.Limits.SizeMultiple = multiple
	}
	return sglang{flags}, err
}

// assume adds nothing, since SGLang logs its defaults. But left to itself it sizes its request pool
// by the memory that happens to be free, which must not make two starts differ.
func (s sglang) assume(known bucketing.Limits, _ enginelog.Facts) bucketing.Limits {
	const smallestUsualPool = 2048
	if !s.flags.has("--max-running-requests") {
		known.MaxNumSeqs = min(known.MaxNumSeqs, smallestUsualPool)
	}
	return known
}

func (s sglang) record(cmd Command) (Recording, error) {
	if !slices.Contains([]string{"", "info", "debug"}, strings.ToLower(s.flags.text("--log-level"))) {
		return Recording{}, errors.New("--log-level silences SGLang's steps: set it to info while recording")
	}
	// A health check would otherwise generate a token, and count as traffic.
	if cmd.Getenv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION") == "" {
		cmd = cmd.withEnv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=false")
	}
	asked := cmp.Or(s.flags.number(intervalFlag), enginelog.DefaultDecodeLogInterval)
	return Recording{
		Command: setOption(cmd, sglangSpellings, intervalFlag, "1"),
		Log:     enginelog.Options{DecodeLogInterval: 1, HideSteps: true, ShowDecodeEvery: asked},
	}, nil
}

func (sglang) apply(ctx context.Context, cmd Command, set Set) (Command, bucketing.Set, error) {
	flags, _ := parseOptions(cmd.Args, sglangSpellings) // Inspect has reported a bad file
	graphs := flags.object(graphsFlag)
	disabled := func(phase string) bool {
		return flags.has("--disable-cuda-graph") || flags.has("--disable-"+phase+"-cuda-graph") ||
			cmp.Or(parseObject(graphs[phase]).text("backend"), flags.text("--cuda-graph-backend-"+phase)) == "disabled"
	}
	if disabled("decode") {
		return Command{}, nil, unsupported("its flags turn SGLang's CUDA graphs off")
	}
	if flags.has("--disable-cuda-graph-padding") {
		return Command{}, nil, unsupported("with --disable-cuda-graph-padding, only a batch of exactly a listed size has a graph")
	}
	decode, prefill := listFlags(ctx, cmd)
	if decode == "" {
		return Command{}, nil, unsupported("this SGLang is too old to take a list of batch sizes")
	}
	rules, ok := set.Rules.(*sglangrules.Rules)
	if !ok {
		return Command{}, nil, fmt.Errorf("the rules of %s do not suit SGLang", set.Rules.Engine())
	}
	held, _ := rules.Load(set.Buckets)
	replaced := []string{decodeFlag, maxDecodeFlag, graphsFlag}
	if prefill == "" || disabled("prefill") {
		held = held.Phase(bucketing.Decode)
	} else {
		replaced = append(replaced, prefillFlag, maxPrefillFlag)
	}
	cmd = flags.without(cmd, replaced...)

	if len(graphs) > 0 { // it wins over the flags
		for _, phase := range []string{"decode", "prefill"} {
			if settings := parseObject(graphs[phase]); len(settings) > 0 {
				delete(settings, "bs")
				delete(settings, "max_bs")
				graphs[phase] = encode(settings)
			}
		}
		cmd = cmd.withArgs(graphsFlag, string(encode(graphs)))
	}
	spelling := map[string]string{decodeFlag: decode, prefillFlag: prefill}
	for _, arg := range rules.Args(held) {
		cmd = cmd.withArgs(cmp.Or(spelling[arg], arg))
	}
	return cmd, held, nil
}

// listFlags returns the installed version's flags for its two lists, or "" for one that it lacks.
func listFlags(ctx context.Context, cmd Command) (decode, prefill string) {
	var text string
	for _, path := range installed(cmd, "sglang/srt/server_args.py") {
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
func helpText(ctx context.Context, cmd Command) string {
	ctx, cancel := context.WithTimeout(ctx, helpTime)
	defer cancel()
	var text strings.Builder
	log := enginelog.New(sglangrules.Name, enginelog.Options{})
	child, err := supervisor.Start(supervisor.Command{Args: cmd.withArgs("--help").Args, Env: cmd.Env, Watch: func(line []byte) bool {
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

func (sglang) probe(cmd Command, maxNumSeqs int) Command {
	return setOption(cmd, sglangSpellings, "--max-running-requests", strconv.Itoa(maxNumSeqs))
}
