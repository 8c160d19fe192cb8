package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// addAutoFlags adds --auto, which [readEnvWithAuto] reads, and binds the budget flags to options.
func addAutoFlags(cmd *cobra.Command, options *plan.Options) {
	cmd.Flags().String("auto", "",
		"record to `DIR`, and plan each start from what it holds (default: $BUCKETWARM_AUTO)")
	cobra.CheckErr(cmd.MarkFlagDirname("auto"))
	addBudgetFlags(cmd, options)
}

// readEnvWithAuto reads the environment, with --auto in place of BUCKETWARM_AUTO. It refuses a budget
// that nothing would be planned for.
func readEnvWithAuto(cmd *cobra.Command) (configfiles.Env, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return env, err
	}
	if auto := cmd.Flag("auto"); auto.Changed {
		env.AutoDir = auto.Value.String()
		if env.AutoDir == "" {
			return env, errors.New("--auto is empty: give a folder, or leave the flag out")
		}
	}
	for _, name := range []string{"prefer", "max-graphs", "max-warmup", "max-memory"} {
		if env.AutoDir == "" && cmd.Flag(name).Changed {
			return env, fmt.Errorf("--%s is for the plans of --auto: add --auto DIR, or give it to bucketwarm plan", name)
		}
	}
	return env, nil
}
