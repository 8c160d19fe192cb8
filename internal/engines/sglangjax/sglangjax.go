// Package sglangjax describes SGLang-JAX, which takes its two lists of sizes by flags and compiles a
// graph for each size before it serves.
package sglangjax

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/sglangjax"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglangserve"
)

const (
	tokensFlag     = "--precompile-token-paddings"
	requestsFlag   = "--precompile-bs-paddings"
	maxPrefillFlag = "--max-prefill-tokens"
)

var spellings = sglangserve.Spellings(
	tokensFlag, requestsFlag, maxPrefillFlag, "--disable-precompile", "--moe-backend",
	"--enable-sequence-parallel", "--multimodal", "--pd-disaggregation",
)

// The engine's defaults for the two limits on the tokens of a rank.
const (
	usualChunk      = 4096
	usualMaxPrefill = 16384
)

// Definition is SGLang-JAX.
var Definition = engines.Definition{
	Name:       listrules.Name,
	NewRules:   engines.Rules(listrules.New),
	Starts:     func(cmd cmdline.Command) bool { return cmd.RunsModule("sgl_jax") },
	Read:       read,
	LogFormat:  logFormat,
	LimitFlags: limitFlags(),
	CacheEnv:   cacheEnv,
	Saved:      &sglangserve.SavedFiles,
}

func limitFlags() map[string]string {
	flags := sglangserve.LimitFlags()
	flags["size_multiple"] = sglangserve.RanksFlag
	return flags
}

// cacheEnv needs no key of ours: JAX names each entry by a hash of the program, the device and its
// own version. Past the size, it removes the entries that were used longest ago.
func cacheEnv(dir string, maxBytes int64) []string {
	return []string{"JAX_COMPILATION_CACHE_DIR=" + dir, fmt.Sprint("JAX_COMPILATION_CACHE_MAX_SIZE=", maxBytes)}
}

type deployment struct{ sglangserve.Server }

var _ engines.ByFlags = deployment{}

func read(cmd cmdline.Command) (engines.Deployment, error) {
	server, err := sglangserve.Read(cmd, spellings)
	flags := server.Flags
	given := &server.Given
	given.Version = cmd.InstalledVersion("sglang_jax")
	ranks := max(1, flags.Number(sglangserve.RanksFlag))
	if ranks > 1 {
		given.Limits.SizeMultiple = ranks
	}
	if flags.Has(sglangserve.ChunkFlag) || flags.Has(maxPrefillFlag) {
		chunk := usualChunk
		if flags.Has(sglangserve.ChunkFlag) {
			chunk = flags.Number(sglangserve.ChunkFlag)
		}
		given.Limits.MaxNumBatchedTokens = stepTokens(chunk, flags.Number(maxPrefillFlag), ranks)
	}
	switch {
	case given.Limits.SpeculativeTokens > 0:
		given.Unmodelled = engines.Unsupported("speculative decoding on SGLang-JAX is not modelled")
	case flags.Has("--multimodal") || flags.Text("--pd-disaggregation") != "":
		given.Unmodelled = engines.Unsupported("with --multimodal or --pd-disaggregation, SGLang-JAX compiles other graphs")
	}
	return deployment{server}, err
}

// stepTokens is the most tokens in a prefill of all ranks. A chunk of 0 means that prompts are not cut.
func stepTokens(chunk, maxPrefill, ranks int) int {
	maxPrefill = cmp.Or(maxPrefill, usualMaxPrefill)
	return ranks * min(cmp.Or(chunk, maxPrefill), maxPrefill)
}

// Expect takes a file's limit on requests over a larger flag. The engine lowers that flag to what
// its memory and its attention kernel allow, and a recording has the result.
func (d deployment) Expect(file bucketing.Limits) bucketing.Limits {
	limits := d.Given.Limits.Or(file)
	if file.MaxNumSeqs > 0 {
		limits.MaxNumSeqs = min(limits.MaxNumSeqs, file.MaxNumSeqs)
	}
	limits.MaxNumBatchedTokens = cmp.Or(limits.MaxNumBatchedTokens, usualChunk*max(1, limits.SizeMultiple))
	return limits
}

func (d deployment) Apply(
	_ context.Context, cmd cmdline.Command, given bucketing.Rules, buckets bucketing.Set,
) (cmdline.Command, bucketing.Set, error) {
	rules, ok := given.(*listrules.Rules)
	if !ok {
		return cmdline.Command{}, nil, fmt.Errorf("the rules of %s do not suit SGLang-JAX", given.Engine())
	}
	held, _ := rules.Load(buckets)
	if err := cmp.Or(d.CheckTakesList(), d.checkSizes(rules, held)); err != nil {
		return cmdline.Command{}, nil, err
	}
	flags, _ := cmdline.Parse(cmd.Args, spellings) // read has reported any error
	return flags.Without(cmd, tokensFlag, requestsFlag).WithArgs(rules.Args(held)...), held, nil
}

// checkSizes says why the engine cannot be trusted to run some buckets, or returns nil.
func (d deployment) checkSizes(rules *listrules.Rules, held bucketing.Set) error {
	if d.Flags.Has("--disable-precompile") {
		return engines.Unsupported("with --disable-precompile, SGLang-JAX does not log which sizes it keeps")
	}
	// These divide a step among devices, and their kernels take only some sizes.
	divides := strings.HasPrefix(d.Flags.Text("--moe-backend"), "fused") || d.Flags.Has("--enable-sequence-parallel")
	knownToRun := rules.Traits().Estimate == "" && len(held.Without(rules.Default())) == 0
	if divides && !knownToRun {
		return engines.Unsupported("with fused MoE or sequence parallelism, only the sizes that SGLang-JAX " +
			"has listed itself are known to run: record it, and use only sizes of its own list")
	}
	return nil
}

func (d deployment) Started(facts enginelog.Facts, expected bucketing.Limits, applied bool) engines.Report {
	report := engines.Report{Model: facts.Model, Version: d.Given.Version, Device: facts.Device, Limits: facts.Limits}
	if facts.Model == "" { // the log is silent
		report.Limits = d.Expect(expected)
	}
	switch {
	case len(facts.Listed.Phase(bucketing.Prefill)) == 0 || len(facts.Listed.Phase(bucketing.Decode)) == 0:
		report.Unmodelled = engines.Unsupported("SGLang-JAX has not logged its lists")
	case !applied:
		report.OwnList = facts.Listed
	}
	return report
}
