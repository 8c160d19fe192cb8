// Package sglang describes SGLang, which takes its two lists of sizes by flags.
package sglang

import (
	"cmp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglangserve"
)

// graphsFlag takes the settings of both phases as JSON, which win over their flags.
const graphsFlag = "--cuda-graph-config"

// phaseFlags are the flags for the graphs of one phase.
type phaseFlags struct {
	phase bucketing.Phase
	// list has been the flag for the sizes since June 2026, and oldList was before.
	list, oldList    string
	ceiling          string
	backend, disable string
}

var (
	decodeFlags = phaseFlags{
		phase:   bucketing.Decode,
		list:    "--cuda-graph-bs-decode",
		oldList: "--cuda-graph-bs",
		ceiling: "--cuda-graph-max-bs-decode",
		backend: "--cuda-graph-backend-decode",
		disable: "--disable-decode-cuda-graph",
	}
	prefillFlags = phaseFlags{
		phase:   bucketing.Prefill,
		list:    "--cuda-graph-bs-prefill",
		oldList: "--piecewise-cuda-graph-tokens",
		ceiling: "--cuda-graph-max-bs-prefill",
		backend: "--cuda-graph-backend-prefill",
		disable: "--disable-prefill-cuda-graph",
	}
)

var spellings = sglangserve.Spellings(
	decodeFlags.list+" "+decodeFlags.oldList, prefillFlags.list+" "+prefillFlags.oldList,
	decodeFlags.ceiling+" --cuda-graph-max-bs", prefillFlags.ceiling+" --piecewise-cuda-graph-max-tokens",
	decodeFlags.backend, prefillFlags.backend,
	decodeFlags.disable, prefillFlags.disable+" --disable-piecewise-cuda-graph",
	graphsFlag, "--disable-cuda-graph", "--disable-cuda-graph-padding",
	"--enable-dp-attention", "--enable-two-batch-overlap", "--moe-a2a-backend", "--moe-dense-tp-size",
	"--attn-cp-size --attention-context-parallel-size",
)

// Definition is SGLang.
var Definition = engines.Definition{
	Name:       listrules.Name,
	NewRules:   engines.Rules(listrules.New),
	Starts:     func(cmd cmdline.Command) bool { return cmd.Runs("sglang") || cmd.RunsModule("sglang") },
	Read:       read,
	LogFormat:  logFormat,
	LimitFlags: limitFlags(),
	Saved:      &sglangserve.SavedFiles,
}

func limitFlags() map[string]string {
	flags := sglangserve.LimitFlags()
	flags["max_capture_size"] = decodeFlags.ceiling
	flags["max_prefill_capture_size"] = prefillFlags.ceiling
	flags["graph_mode"] = prefillFlags.backend
	flags["size_multiple"] = "--tp-size"
	return flags
}

type deployment struct{ sglangserve.Server }

var _ engines.ByFlags = deployment{}

func read(cmd cmdline.Command) (engines.Deployment, error) {
	server, err := sglangserve.Read(cmd, spellings)
	flags := server.Flags
	server.Given.Version = cmd.InstalledVersion("sglang")
	switch {
	case decodeFlags.isOff(flags):
		server.Given.Unmodelled = engines.Unsupported("its flags turn SGLang's CUDA graphs off")
	case flags.Has("--disable-cuda-graph-padding"):
		server.Given.Unmodelled = engines.Unsupported("with --disable-cuda-graph-padding, " +
			"only a batch of exactly a listed size has a graph")
	}

	limits := &server.Given.Limits
	limits.MaxCaptureSize = decodeFlags.userCeiling(flags)
	limits.MaxPrefillCaptureSize = prefillFlags.userCeiling(flags)
	if prefillFlags.isOff(flags) {
		limits.GraphMode = bucketing.DecodeGraphs
	}
	// Each attention group takes its share of the limits.
	limits.MaxNumSeqs /= attentionGroups(flags)
	limits.MaxNumBatchedTokens /= attentionGroups(flags)
	if multiple := decodeMultiple(flags, limits.SpeculativeTokens); multiple > 1 {
		limits.SizeMultiple = multiple
	}
	return deployment{server}, err
}

// config is the phase's part of [graphsFlag].
func (p phaseFlags) config(flags cmdline.Flags) cmdline.Object {
	return cmdline.ParseObject(flags.Object(graphsFlag)[p.phase.String()])
}

func (p phaseFlags) isOff(flags cmdline.Flags) bool {
	backend := cmp.Or(p.config(flags).Text("backend"), flags.Text(p.backend))
	return backend == "disabled" || flags.Has(p.disable) || flags.Has("--disable-cuda-graph")
}

// userCeiling is the largest size that the user allows, or 0. A list wins over a maximum.
func (p phaseFlags) userCeiling(flags cmdline.Flags) int {
	config := p.config(flags)
	return cmp.Or(
		slices.Max(append(config.Numbers("bs"), 0)),
		flags.Largest(p.list),
		cmdline.ParseNumber(config.Text("max_bs")),
		flags.Number(p.ceiling),
	)
}

func attentionGroups(flags cmdline.Flags) int {
	if !flags.Has("--enable-dp-attention") {
		return 1
	}
	return max(1, flags.Number(sglangserve.RanksFlag))
}

// decodeMultiple is what SGLang needs the requests of a decode graph to be a multiple of. It drops
// every other size without a word.
func decodeMultiple(flags cmdline.Flags, draftTokens int) int {
	contextRanks := max(1, flags.Number("--attn-cp-size"))
	overlapsHalves := flags.Has("--enable-two-batch-overlap")
	// In these layouts, a step's tokens are divided evenly among the ranks of an attention group.
	dividesTokens := attentionGroups(flags) > 1 || flags.Has("--moe-dense-tp-size") ||
		cmp.Or(flags.Text("--moe-a2a-backend"), "none") != "none"

	multiple := 1
	if overlapsHalves {
		multiple = 2
	}
	if dividesTokens {
		multiple *= max(1, flags.Number("--tp-size")/attentionGroups(flags)/contextRanks)
	}
	if multiple%contextRanks != 0 {
		multiple *= contextRanks
	}
	// It is the tokens that must divide, and under speculative decoding a request has several.
	if draftTokens > 0 && !overlapsHalves {
		multiple /= gcd(multiple, draftTokens)
	}
	return multiple
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

func (d deployment) Expect(file bucketing.Limits) bucketing.Limits {
	return d.steady(d.Given.Limits.Or(file))
}

// steady keeps two starts from differing in their request pool. Left to itself, SGLang sizes that
// by the memory that happens to be free.
func (d deployment) steady(limits bucketing.Limits) bucketing.Limits {
	const smallestUsualPool = 2048
	if !d.Flags.Has(sglangserve.RequestsFlag) {
		limits.MaxNumSeqs = min(limits.MaxNumSeqs, smallestUsualPool)
	}
	return limits
}

func (d deployment) Record(cmd cmdline.Command) (cmdline.Command, enginelog.Options, error) {
	// A health check would otherwise generate a token, and count as traffic.
	return d.Server.Record(cmd.WithDefaultEnv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=false"))
}

func (d deployment) Started(facts enginelog.Facts, expected bucketing.Limits, applied bool) engines.Report {
	report := engines.Report{Model: facts.Model, Version: d.Given.Version}
	report.Limits = d.steady(facts.Limits.Or(d.Given.Limits).Or(expected))
	if len(facts.Listed.Phase(bucketing.Decode)) == 0 {
		report.Unmodelled = engines.Unsupported("SGLang has not logged a list of decode graphs")
		return report
	}
	// The log is the last word on what is off. A file may be from before that changed.
	report.Limits.GraphMode = facts.Limits.GraphMode
	report.Limits.SpeculativeTokens = facts.Limits.SpeculativeTokens
	if !applied {
		report.OwnList = facts.Listed
	}
	return report
}
