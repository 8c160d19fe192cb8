package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

func newBucketsCommand() *cobra.Command {
	var origin configfiles.Origin
	var output configfiles.Output
	var strategy string
	cmd := &cobra.Command{
		Use:   "buckets --engine NAME [--engine-version V] [--strategy exp|lin|pad] [LIMITS] -o FILE",
		Short: "Write the set that an engine warms by default",
		Long: `Write the set that an engine warms when it is left alone, as its formulas give it for these limits
and for the variables in this environment. Where that differs between releases, it is an estimate for
the newest one, or for --engine-version.`,
		Example: `  bucketwarm buckets --engine vllm-gaudi --max-num-seqs 128 --max-num-batched-tokens 2048 \
    --max-model-len 8192 --block-size 128 --kv-blocks 3584 -o default.txt`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			file, err := defaultBuckets(origin, bucketing.Strategy(strategy))
			if err != nil {
				return err
			}
			if err := output.WriteFile(cmd.Context(), file); err != nil {
				return err
			}
			return printWritten(cmd, output.Path, file)
		},
	}
	cmd.Flags().StringVar(&strategy, "strategy", "", "exp, lin or pad (default: as the environment selects, or exp)")
	cmd.Flags().StringVarP(&output.Path, "output", "o", "", "bucket `FILE` to write: .yaml, .csv or .txt")
	addOriginFlags(cmd, &origin)
	addForceFlag(cmd, &output.Force)
	addJSONFlag(cmd)
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("engine"), cmd.MarkFlagRequired("output")))
	return cmd
}

// defaultBuckets is the file of an engine's own list. A strategy beats that of the environment.
func defaultBuckets(origin configfiles.Origin, strategy bucketing.Strategy) (configfiles.File, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return configfiles.File{}, err
	}
	if strategy != "" {
		if engine, err := known.Find(origin.Engine); err == nil && !engine.CountsBlocks {
			return configfiles.File{}, fmt.Errorf("--strategy does not apply to %s", origin.Engine)
		}
		env.Defaults.Strategy = strategy
	}
	return review.Settings{Origin: origin, Env: env}.OwnListFile()
}
