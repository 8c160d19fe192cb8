package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/report"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

type reportResult struct {
	File string `json:"file"`
}

func newReportCommand() *cobra.Command {
	var flags review.Settings
	var usagePath, output string
	cmd := &cobra.Command{
		Use:   "report FILE... [-o report.html]",
		Short: "Draw bucket files and benchmark runs as one offline HTML page",
		Long: `Write one HTML file that needs no network.

Give one bucket file, calibrated or planned, or two to compare; and one or two results (.json) that
bench, simulate or vllm bench serve saved. The traffic is --usage, or else the table beside the last
bucket file that has one.`,
		Example: `  bucketwarm report buckets.yaml
  bucketwarm report old.yaml new.yaml --usage traffic.usage.csv -o change.html
  bucketwarm report default.json planned.json`,
		Args: cobra.RangeArgs(1, 4),
		RunE: func(cmd *cobra.Command, paths []string) error {
			if slices.ContainsFunc(reportSources(cmd, paths, usagePath), func(path string) bool { return sameFile(path, output) }) {
				return fmt.Errorf("the report would replace its input %s: give -o another name", output)
			}
			var bucketPaths []string
			var runs []report.Run
			for _, path := range paths {
				if !strings.EqualFold(filepath.Ext(strings.TrimSuffix(path, ".gz")), ".json") {
					bucketPaths = append(bucketPaths, path)
					continue
				}
				run, err := results.ReadFile(path)
				if err != nil {
					return err
				}
				runs = append(runs, report.Run{Name: shortName(path, paths), Results: run})
			}
			sets, err := reportSets(cmd, flags, bucketPaths, usagePath)
			if err != nil {
				return err
			}
			if output == "-" {
				return report.Write(cmd.OutOrStdout(), sets, runs)
			}
			if err := atomicfile.WriteFunc(output, func(w io.Writer) error { return report.Write(w, sets, runs) }); err != nil {
				return err
			}
			return printResult(cmd, reportResult{output}, func(w io.Writer) { fmt.Fprintln(w, "wrote", output) })
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "report.html", "`FILE` to write, or - for standard output")
	cmd.Flags().StringVar(&usagePath, "usage", "", "usage `FILE` with the traffic to draw")
	addSettingsFlags(cmd, &flags)
	addJSONFlag(cmd)
	return cmd
}

// reportSources lists every file that a report may read.
func reportSources(cmd *cobra.Command, paths []string, usagePath string) []string {
	sources := []string{usagePath, cmd.Flag("cost").Value.String()}
	for _, path := range paths {
		sources = append(sources, path, configfiles.UsagePath(path), costPath(path))
	}
	return sources
}

func reportSets(cmd *cobra.Command, settings review.Settings, paths []string, usagePath string) ([]report.Set, error) {
	subjects, err := reportSubjects(cmd, settings, paths, usagePath)
	if err != nil {
		return nil, err
	}
	var sets []report.Set
	for i, s := range subjects {
		sets = append(sets, report.Set{Name: shortName(paths[i], paths), File: s.File, Rules: s.Rules, Cost: s.Criteria.Cost, Usage: s.Usage()})
	}
	return sets, nil
}

func reportSubjects(cmd *cobra.Command, settings review.Settings, paths []string, usagePath string) ([]review.Subject, error) {
	switch len(paths) {
	case 0:
		return nil, nil
	case 1:
		subject, err := openSubject(cmd, settings, paths[0], usagePath)
		return []review.Subject{subject}, err
	case 2:
		pair, err := review.ReadPair(paths[0], paths[1], cmp.Or(usagePath, review.UsageBeside(paths...)))
		if err != nil {
			return nil, err
		}
		return resolvePair(cmd, settings, pair)
	}
	return nil, errors.New("a report takes at most two bucket files; give usage with --usage")
}

// shortName leaves out the folders of path, which a shared report need not show, unless they are
// what tells it from another of paths.
func shortName(path string, paths []string) string {
	if slices.ContainsFunc(paths, func(other string) bool { return other != path && filepath.Base(other) == filepath.Base(path) }) {
		return path
	}
	return filepath.Base(path)
}
