package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/guard"
	"github.com/bucketwarm/bucketwarm/internal/report"
)

type reportOptions struct {
	settings          review.Settings
	usagePath, output string
	force             bool
}

type reportResult struct {
	File string `json:"file"`
}

func newReportCommand() *cobra.Command {
	var o reportOptions
	cmd := &cobra.Command{
		Use:   "report FILE... [-o report.html]",
		Short: "Draw bucket files and benchmark runs as one offline HTML page",
		Long: `Write one HTML file that needs no network.

Give one bucket file, calibrated or planned, or two to compare; and one or two results (.json) that
bench, simulate or vllm bench serve saved. The traffic is --usage, or else the table beside the last
bucket file that has one. A bucket file is judged as check judges it.`,
		Example: `  bucketwarm report buckets.yaml
  bucketwarm report old.yaml new.yaml --usage traffic.usage.csv -o change.html
  bucketwarm report default.json planned.json`,
		Args: cobra.RangeArgs(1, 4),
		RunE: o.run,
	}
	cmd.Flags().StringVarP(&o.output, "output", "o", "report.html", "`FILE` to write, or - for standard output")
	cmd.Flags().StringVar(&o.usagePath, "usage", "", "usage `FILE` with the traffic to draw")
	addSlowdownFlag(cmd, &o.settings.Criteria)
	addSettingsFlags(cmd, &o.settings)
	addForceFlag(cmd, &o.force)
	addJSONFlag(cmd)
	return cmd
}

func (o *reportOptions) run(cmd *cobra.Command, paths []string) error {
	var filePaths, runPaths []string
	for _, path := range paths {
		if isResultsName(path) {
			runPaths = append(runPaths, path)
		} else {
			filePaths = append(filePaths, path)
		}
	}
	o.usagePath = cmp.Or(o.usagePath, review.UsageBeside(filePaths...))
	for _, input := range append(paths, o.usagePath, o.settings.CostPath) {
		if input != "" && atomicfile.SamePath(input, o.output) {
			return fmt.Errorf("the report would replace its input %s: give -o another name", o.output)
		}
	}

	runs, err := report.ReadRuns(runPaths)
	if err != nil {
		return err
	}
	subjects, err := o.open(cmd, filePaths)
	if err != nil {
		return err
	}
	var sets []report.Set
	for _, subject := range subjects {
		sets = append(sets, report.Set{Name: report.ShortName(subject.FilePath, filePaths), Subject: subject})
	}

	write := func(w io.Writer) error { return report.Write(w, sets, runs) }
	if o.output == "-" {
		return write(cmd.OutOrStdout())
	}
	if err := guard.Page.Write(cmd.Context(), o.output, o.force, write); err != nil {
		return err
	}
	return printResult(cmd, reportResult{File: o.output}, func(w io.Writer) { fmt.Fprintln(w, "wrote", o.output) })
}

func isResultsName(path string) bool {
	extension := filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz"))
	return extension == ".json" || extension == ".jsonl"
}

func (o *reportOptions) open(cmd *cobra.Command, paths []string) ([]review.Subject, error) {
	switch len(paths) {
	case 0:
		return nil, nil
	case 1:
		subject, err := openSubject(cmd, o.settings, paths[0], o.usagePath)
		return []review.Subject{subject}, err
	case 2:
		pair, err := review.ReadPair(paths[0], paths[1], o.usagePath)
		if err != nil {
			return nil, err
		}
		return resolvePair(cmd, o.settings, pair)
	}
	return nil, errors.New("a report takes at most two bucket files; give usage with --usage")
}
