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
	var (
		name    string
		options tune.Options
	)
	cmd := &cobra.Command{
		Use:   "tune [--engine NAME] [--tokens-per-seq N] -- ENGINE...",
		Short: "Find the max_num_seqs that serves the most sequences at once",
		Long: `Find the max_num_seqs that maximises the smaller of itself and the sequences that the KV cache holds.

Each probe starts the engine without warmup, and stops it once it has logged its KV size. Probes
are kept in BUCKETWARM_STATE_DIR, so the same command resumes. Exit 1 means that no sequence fits.`,
		Example: `  bucketwarm tune --tokens-per-seq 2048 -- vllm serve meta-llama/Llama-3.1-8B
  bucketwarm tune -- bucketwarm serve --memory-limit 256MiB`,
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := untilSignal(cmd.Context())
			defer stop()
			env, err := configfiles.ReadEnv()
			if err != nil {
				return err
			}
			engine, err := tune.NewEngine(name, cmdline.Command{Args: args, Env: os.Environ()})
			if err != nil {
				return err
			}
			options.CacheDir, options.Log = env.StateDir, newLogger(cmd)
			result, err := tune.Run(ctx, engine, options)
			if err != nil {
				return err
			}
			if err := printResult(cmd, result, func(w io.Writer) { describeTuning(w, result) }); err != nil || result.MaxNumSeqs > 0 {
				return err
			}
			return exitNegative
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	addEngineFlag(cmd, &name)
	flags.Var((*count)(&options.TokensPerSeq), "tokens-per-seq", "tokens that every sequence must have room for (default: one block)")
	flags.Var((*count)(&options.Max), "max", "the largest max_num_seqs to try")
	flags.Var((*seconds)(&options.Timeout), "probe-timeout", "when a probe counts as hung (default: 30m for the first, then five times the slowest start)")
	flags.BoolVar(&options.Fresh, "fresh", false, "forget the probes of earlier runs")
	addJSONFlag(cmd)
	return cmd
}

func describeTuning(w io.Writer, result tune.Result) {
	fmt.Fprintln(w, "max_num_seqs\tKV blocks\tProbe")
	for _, p := range result.History {
		blocks, source := "-", fmt.Sprintf("%.1f s", p.Seconds)
		if p.Outcome == tune.Started {
			blocks = fmt.Sprint(p.KVBlocks)
		}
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
