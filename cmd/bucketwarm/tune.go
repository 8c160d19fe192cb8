package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/sizing/tune"
)

func newTuneCommand() *cobra.Command {
	var options tune.Options
	cmd := &cobra.Command{
		Use:   "tune [--engine NAME] [--tokens-per-seq N] -- ENGINE...",
		Short: "Find the max_num_seqs that serves the most sequences at once",
		Long: `Find the max_num_seqs that maximises the smaller of itself and the sequences that the KV cache holds.

Each probe starts the engine without warmup, and stops it once it has logged its KV size. Probes
are kept in BUCKETWARM_STATE_DIR, so the same command resumes. Exit 1 means that no sequence fits.`,
		Example: `  bucketwarm tune --tokens-per-seq 2048 -- vllm serve meta-llama/Llama-3.1-8B
  bucketwarm tune -- bucketwarm serve --memory-limit 256MiB`,
		RunE: func(cmd *cobra.Command, args []string) error { return runTune(cmd, args, options) },
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	addEngineFlag(cmd, &options.EngineName)
	flags.Var((*count)(&options.TokensPerSeq), "tokens-per-seq",
		"tokens that every sequence must have room for (default: one block)")
	flags.Var((*count)(&options.Max), "max", "the largest max_num_seqs to try")
	flags.Var((*seconds)(&options.Timeout), "probe-timeout",
		"when a probe counts as hung (default: 30m for the first, then five times the slowest start)")
	flags.BoolVar(&options.Fresh, "fresh", false, "forget the probes of earlier runs")
	addJSONFlag(cmd)
	return cmd
}

func runTune(cmd *cobra.Command, args []string, options tune.Options) error {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return err
	}
	options.CacheDir = env.StateDir
	options.Log = newLogger(cmd)
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	result, err := tune.Run(ctx, cmdline.Command{Args: args, Env: os.Environ()}, options)
	if err != nil {
		return err
	}
	if err := printResult(cmd, result, func(w io.Writer) { describeTuning(w, result) }); err != nil {
		return err
	}
	if result.MaxNumSeqs == 0 {
		return exitNegative
	}
	return nil
}

func describeTuning(w io.Writer, result tune.Result) {
	fmt.Fprintln(w, "max_num_seqs\tKV blocks\tProbe")
	for _, p := range result.History {
		blocks := "-"
		if p.Outcome == tune.Started {
			blocks = fmt.Sprint(p.KVBlocks)
		}
		source := fmt.Sprintf("%.1f s", p.Seconds)
		if p.Cached {
			source = "cached"
		}
		fmt.Fprintf(w, "%d\t%s\t%s (%s)\n", p.MaxNumSeqs, blocks, p.Outcome, source)
	}
	if result.MaxNumSeqs == 0 {
		fmt.Fprintf(w, "\nNo sequence fits: the cache has only %d blocks of %d tokens.\n", result.KVBlocks, result.BlockSize)
		return
	}
	fmt.Fprintf(w, "\nUse max_num_seqs %d, which leaves %d KV blocks of %d tokens. Limited by: %s.\n",
		result.MaxNumSeqs, result.KVBlocks, result.BlockSize, result.LimitedBy)
}
