package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

func newConvertCommand() *cobra.Command {
	var flags configfiles.Origin
	var output configfiles.Output
	cmd := &cobra.Command{
		Use:   "convert IN OUT",
		Short: "Write a bucket file in another format",
		Long: `Write a bucket file in the format that the extension of OUT names: .yaml, .yml, .csv or .txt.

What CSV and text have no place for, such as the limits, goes in OUT.origin, so nothing is lost.
--engine and the limits are recorded in OUT, and bound the buckets of a file that has only ranges.`,
		Example: `  bucketwarm convert buckets.yaml buckets.txt   # for VLLM_BUCKETING_FROM_FILE`,
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			output.Path = args[1]
			file, err := output.Convert(cmd.Context(), args[0], flags)
			if err != nil {
				return err
			}
			return printWritten(cmd, output.Path, file)
		},
	}
	addOriginFlags(cmd, &flags)
	addForceFlag(cmd, &output.Force)
	addJSONFlag(cmd)
	return cmd
}

// writtenBuckets is the result of a command that only writes a bucket file.
type writtenBuckets struct {
	File    string `json:"file"`
	Graphs  int    `json:"graphs"`
	Prefill int    `json:"prefill"`
	Decode  int    `json:"decode"`
}

func printWritten(cmd *cobra.Command, path string, file configfiles.File) error {
	warnOfEach(cmd, file.Warnings)
	result := writtenBuckets{
		File:    path,
		Graphs:  len(file.Buckets),
		Prefill: len(file.Buckets.Phase(bucketing.Prefill)),
		Decode:  len(file.Buckets.Phase(bucketing.Decode)),
	}
	return printResult(cmd, result, func(w io.Writer) {
		fmt.Fprintf(w, "wrote %s: %d buckets (%d prefill, %d decode)\n",
			path, result.Graphs, result.Prefill, result.Decode)
	})
}

func warnOfEach(cmd *cobra.Command, warnings []string) {
	log := newLogger(cmd)
	for _, warning := range warnings {
		log.Warn().Msg(warning)
	}
}
