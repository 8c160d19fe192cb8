package main

import "github.com/spf13/cobra"

// addForceFlag binds --force, which every command that writes a file passes to its guard.
func addForceFlag(cmd *cobra.Command, force *bool) {
	cmd.Flags().BoolVar(force, "force", false,
		"replace the output even if it holds a recording, was written by a person or is of another kind")
}
