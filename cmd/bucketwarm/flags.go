package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// addSettingsFlags binds the flags of [addOriginFlags] and --cost to settings, for [openSubject].
func addSettingsFlags(cmd *cobra.Command, settings *review.Settings) {
	addOriginFlags(cmd, &settings.Origin)
	cmd.Flags().StringVar(&settings.CostPath, "cost", "",
		"cost `FILE`, as fit writes it (default: the plan's own cost, or one fitted to the recorded times)")
}

// addOriginFlags binds --engine, --engine-version and the LIMITS flags to origin.
func addOriginFlags(cmd *cobra.Command, origin *configfiles.Origin) {
	addEngineFlag(cmd, &origin.Engine)
	cmd.Flags().StringVar(&origin.EngineVersion, "engine-version", "",
		"`RELEASE` whose default set to assume, such as 0.26 or main (default: the file's, or the newest)")
	addLimitFlags(cmd, &origin.Limits)
}

// addEngineFlag binds --engine to name.
func addEngineFlag(cmd *cobra.Command, name *string) {
	cmd.Flags().Var((*engineName)(name), "engine", "one of "+strings.Join(known.Names(), ", "))
	offerChoices(cmd, "engine", known.Names()...)
}

// addLimitFlags binds the LIMITS flags to limits. One that is not given stays zero, for
// [bucketing.Limits.Or] to fill in.
func addLimitFlags(cmd *cobra.Command, limits *bucketing.Limits) {
	for _, field := range limits.Fields() {
		cmd.Flags().Var((*count)(field.Value), flagName(field.Name), field.Help)
	}
	cmd.Flags().BoolVar(&limits.ContiguousPA, "contiguous-pa", false, "the engine runs with VLLM_CONTIGUOUS_PA=true")
	cmd.Flags().StringVar((*string)(&limits.GraphMode), "graph-mode", "",
		"`MODE` of an engine that captures graphs, if not the usual one: mixed or decode-only")
	offerChoices(cmd, "graph-mode", string(bucketing.MixedGraphs), string(bucketing.DecodeGraphs))
}

// addSlowdownFlag binds --max-slowdown to criteria. It stays zero unless it is given.
func addSlowdownFlag(cmd *cobra.Command, criteria *bucketing.Criteria) {
	cmd.Flags().Var((*slowdown)(&criteria.MaxSlowdown), "max-slowdown",
		"most times that any shape may cost against the default set (default: the plan's own bound, or 1.5)")
}

// addBudgetFlags binds --prefer, --max-graphs, --max-warmup and --max-memory to options.
func addBudgetFlags(cmd *cobra.Command, options *plan.Options) {
	flags := cmd.Flags()
	flags.Var((*preference)(&options.Prefer), "prefer",
		"start, for the fewest graphs that are no slower (the default), or latency, for as many as pay")
	offerChoices(cmd, "prefer", string(plan.PreferStart), string(plan.PreferLatency))
	flags.Var((*graphBudget)(&options.MaxGraphs), "max-graphs", "the fastest set of at most this many graphs")
	flags.Var((*seconds)(&options.MaxWarmup), "max-warmup", "the fastest set that warms in this long, as in 5m")
	flags.Var((*byteSize)(&options.MaxMemoryBytes), "max-memory", "the fastest set whose graphs fit this, as in 2GiB")
}

// offerChoices lets a shell complete the value of a flag.
func offerChoices(cmd *cobra.Command, flag string, choices ...string) {
	complete := cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, complete))
}

// flagName is the flag for a key in a file.
func flagName(key string) string { return strings.ReplaceAll(key, "_", "-") }
