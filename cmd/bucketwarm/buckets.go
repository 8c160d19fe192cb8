package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

func newBucketsCommand() *cobra.Command {
	var origin configfiles.Origin
	var strategy, output string
	cmd := &cobra.Command{
		Use:   "buckets --engine NAME [--strategy exp|lin|pad] [LIMITS] -o FILE",
		Short: "Write the set that an engine warms by default",
		Example: `  bucketwarm buckets --engine vllm-gaudi --max-num-seqs 128 --max-num-batched-tokens 2048 \
    --max-model-len 8192 --block-size 128 --kv-blocks 3584 -o default.txt`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			env, err := configfiles.ReadEnv()
			if err != nil {
				return err
			}
			if strategy != "" {
				if origin.Engine != gaudi.Name && origin.Engine != builtin.Name {
					return fmt.Errorf("--strategy is for %s and %s only", gaudi.Name, builtin.Name)
				}
				env.Defaults.Strategy = bucketing.Strategy(strategy)
			}
			rules, err := known.NewRules(origin.Engine, origin.Limits, env.Defaults)
			if err != nil {
				return err
			}
			log := newLogger(cmd)
			for _, line := range env.Ignored(nil) {
				log.Warn().Msg(line)
			}
			origin.Limits = rules.Limits()
			return writeBuckets(cmd, output, configfiles.File{Origin: origin, Buckets: rules.Default()})
		},
	}
	cmd.Flags().StringVar(&strategy, "strategy", "", "exp, lin or pad (default: VLLM_BUCKETING_STRATEGY, or exp)")
	cmd.Flags().StringVarP(&output, "output", "o", "", "bucket `FILE` to write: .yaml, .csv or .txt")
	addOriginFlags(cmd, &origin)
	addJSONFlag(cmd)
	cobra.CheckErr(errors.Join(cmd.MarkFlagRequired("engine"), cmd.MarkFlagRequired("output")))
	return cmd
}
