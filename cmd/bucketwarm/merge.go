package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

type mergeResult struct {
	File   string `json:"file"`
	Inputs int    `json:"inputs"`
	Runs   int    `json:"runs"`
	Steps  int64  `json:"steps"`
	Shapes int    `json:"shapes"`
	// Repeated are the inputs that were left out because the others hold all their steps.
	Repeated []string `json:"repeated"`
}

func newMergeCommand() *cobra.Command {
	var output configfiles.Output
	var client http.Client
	cmd := &cobra.Command{
		Use:   "merge INPUT... -o FILE",
		Short: "Add up the usage of replicas, or unite bucket files",
		Long: `Add up usage tables and /usage URLs, with their times, or unite bucket files of any format.

Inputs made for different engines, models or limits are refused; kv_blocks may differ. A run that is
in several inputs counts once, at its latest. FILE may be one of the inputs, even while engines
record to it.`,
		Example: `  bucketwarm merge replica-*.usage.csv -o all.usage.csv
  bucketwarm merge http://replica-0:9090/usage http://replica-1:9090/usage -o all.usage.csv
  bucketwarm merge day.yaml night.yaml -o both.yaml`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, sources []string) error {
			kind, err := configfiles.CommonKind(sources)
			if err != nil {
				return err
			}
			if kind == configfiles.UsageKind {
				return mergeUsage(cmd, sources, output, &client)
			}
			union, err := output.UniteFiles(cmd.Context(), sources)
			if err != nil {
				return err
			}
			return printWritten(cmd, output.Path, union)
		},
	}
	cmd.Flags().StringVarP(&output.Path, "output", "o", "", "`FILE` to write; - prints usage without its origin")
	cmd.Flags().DurationVar(&client.Timeout, "timeout", 30*time.Second, "how long to wait for each URL")
	cobra.CheckErr(cmd.MarkFlagRequired("output"))
	addForceFlag(cmd, &output.Force)
	addJSONFlag(cmd)
	return cmd
}

func mergeUsage(cmd *cobra.Command, sources []string, output configfiles.Output, client *http.Client) error {
	if output.Path == "" {
		return errors.New("--output is empty: name a file, or - for standard output")
	}
	if output.Path == "-" {
		output.Path = ""
	}
	sum, repeated, err := output.MergeUsage(cmd.Context(), client, sources)
	if err != nil {
		return err
	}
	warnOfEach(cmd, sum.Warnings)
	if output.Path == "" {
		return sum.WriteTable(cmd.OutOrStdout())
	}
	result := mergeResult{
		File:     output.Path,
		Inputs:   len(sources),
		Runs:     len(sum.Runs),
		Steps:    sum.Usage.Steps(),
		Shapes:   len(sum.Usage),
		Repeated: append([]string{}, repeated...),
	}
	return printResult(cmd, result, func(w io.Writer) {
		for _, name := range repeated {
			fmt.Fprintf(w, "left out %s: the other inputs hold all its steps\n", name)
		}
		fmt.Fprintf(w, "wrote %s: %d steps in %d shapes\n", result.File, result.Steps, result.Shapes)
	})
}
