package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// writtenBuckets is the result of a command that only writes a bucket file.
type writtenBuckets struct {
	File    string `json:"file"`
	Graphs  int    `json:"graphs"`
	Prefill int    `json:"prefill"`
	Decode  int    `json:"decode"`
}

func newConvertCommand() *cobra.Command {
	var flags configfiles.Origin
	cmd := &cobra.Command{
		Use:   "convert IN OUT",
		Short: "Write a bucket file in another format",
		Long: `Write a bucket file in the format that the extension of OUT names: .yaml, .yml, .csv or .txt.

What CSV and text have no place for, such as the limits, goes in OUT.origin, so nothing is lost.
--engine and the limits are recorded in OUT, and bound the buckets of a file that has only ranges.`,
		Example: `  bucketwarm convert buckets.yaml buckets.txt   # for VLLM_BUCKETING_FROM_FILE`,
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			file, err := configfiles.ReadFile(args[0])
			if err != nil {
				return err
			}
			file.Origin = flags.Or(file.Origin)
			if file.Buckets, err = (configfiles.Env{}).Buckets(file, file.Limits); err != nil {
				return err
			}
			return writeBuckets(cmd, args[1], file)
		},
	}
	addOriginFlags(cmd, &flags)
	addJSONFlag(cmd)
	return cmd
}

func writeBuckets(cmd *cobra.Command, path string, file configfiles.File) error {
	if err := configfiles.WriteFile(path, file); err != nil {
		return err
	}
	set := file.Buckets
	result := writtenBuckets{path, len(set), len(set.Phase(bucketing.Prefill)), len(set.Phase(bucketing.Decode))}
	return printResult(cmd, result, func(w io.Writer) {
		fmt.Fprintf(w, "wrote %s: %d buckets (%d prefill, %d decode)\n", path, result.Graphs, result.Prefill, result.Decode)
	})
}
