package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
)

type diffOptions struct {
	settings  review.Settings
	usagePath string
	markdown  bool
}

type diffResult struct {
	review.Difference
	// The rest is there only with --usage. Cost is that of After.
	Before *review.Verdict `json:"before,omitzero"`
	After  *review.Verdict `json:"after,omitzero"`
	Cost   string          `json:"cost_model,omitzero"`

	beforeName, afterName string
}

func newDiffCommand() *cobra.Command {
	var o diffOptions
	cmd := &cobra.Command{
		Use:   "diff A B",
		Short: "Compare two bucket files of any format",
		Long: `Show the buckets that B adds and removes, and the settings that both files state differently.
Order, duplicates and format make no difference. With --usage, show the effect on that traffic.

Exits 0 if the files are the same, 1 if they differ, and 2 on trouble.`,
		Example: `  bucketwarm diff old.yaml new.txt
  bucketwarm diff old.yaml new.yaml --usage new.usage.csv --markdown   # for a pull request`,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, paths []string) error { return o.run(cmd, paths[0], paths[1]) },
	}
	cmd.Flags().StringVar(&o.usagePath, "usage", "", "usage `FILE` to judge both sets on")
	cmd.Flags().BoolVar(&o.markdown, "markdown", false, "print Markdown")
	addSettingsFlags(cmd, &o.settings)
	addJSONFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("json", "markdown")
	return cmd
}

func (o *diffOptions) run(cmd *cobra.Command, beforePath, afterPath string) error {
	pair, err := review.ReadPair(beforePath, afterPath, o.usagePath)
	if err != nil {
		return err
	}
	result := diffResult{beforeName: beforePath, afterName: afterPath}
	result.Difference, err = o.settings.Diff(pair)
	if err != nil {
		return err
	}
	if o.usagePath != "" {
		subjects, err := resolvePair(cmd, o.settings, pair)
		if err != nil {
			return err
		}
		result.Before = new(subjects[0].AssessAlone())
		result.After = new(subjects[1].AssessAlone())
		result.Cost = result.After.Cost
	}

	write := result.writeText
	if o.markdown {
		write = result.writeMarkdown
	}
	if err := printResult(cmd, result, write); err != nil {
		return err
	}
	if !result.Same {
		return exitNegative
	}
	return nil
}

func (r diffResult) writeText(w io.Writer) {
	if r.Same {
		fmt.Fprintln(w, r.sameLine())
	}
	for _, phase := range r.phases() {
		fmt.Fprintln(w, phase.title)
		for _, line := range phase.lines {
			fmt.Fprintln(w, "  "+line)
		}
	}
	if rows := r.summary(); rows != nil {
		fmt.Fprintf(w, "\n\t%s\t%s\n", oneLine(r.beforeName), oneLine(r.afterName))
		for _, row := range rows {
			fmt.Fprintf(w, "%s\t%s\t%s\n", row.Name, oneLine(row.Before), oneLine(row.After))
		}
	}
	if r.After != nil {
		fmt.Fprintln(w)
	}
	for _, sentence := range r.grounds() {
		fmt.Fprintln(w, oneLine(sentence))
	}
}

func (r diffResult) writeMarkdown(w io.Writer) {
	fmt.Fprintf(w, "### %s → %s\n", markdownText(r.beforeName), markdownText(r.afterName))
	if r.Same {
		fmt.Fprintf(w, "\n%s\n", r.sameLine())
	}
	if rows := r.summary(); rows != nil {
		fmt.Fprint(w, "\n| | before | after |\n|---|---|---|\n")
		for _, row := range rows {
			fmt.Fprintf(w, "| %s | %s | %s |\n", row.Name, markdownText(row.Before), markdownText(row.After))
		}
	}
	if r.After != nil {
		fmt.Fprintf(w, "\n%s\n", markdownText(strings.Join(r.grounds(), " ")))
	}
	for _, phase := range r.phases() {
		fmt.Fprintf(w, "\n**%s**\n", phase.title)
		if phase.lines != nil {
			fmt.Fprintf(w, "\n```diff\n%s\n```\n", strings.Join(phase.lines, "\n"))
		}
	}
}

func (r diffResult) sameLine() string {
	return fmt.Sprintf("The files have the same %d buckets.", r.Prefill.Kept+r.Decode.Kept)
}

// phaseDiff is the difference in one phase: a title that sums it up, and a line for each bucket.
type phaseDiff struct {
	title string
	lines []string
}

func (r diffResult) phases() []phaseDiff {
	if r.Same {
		return nil
	}
	describe := func(phase bucketing.Phase, d bucketing.Difference) phaseDiff {
		return phaseDiff{
			title: fmt.Sprintf("%v: %d removed, %d added, %d kept", phase, len(d.Removed), len(d.Added), d.Kept),
			lines: append(bucketLines("-", d.Removed, r.Before), bucketLines("+", d.Added, r.After)...),
		}
	}
	return []phaseDiff{describe(bucketing.Prefill, r.Prefill), describe(bucketing.Decode, r.Decode)}
}

// bucketLines gives each bucket a sign, and the steps that it draws if verdict, which may be nil,
// knows them.
func bucketLines(sign string, buckets bucketing.Set, verdict *review.Verdict) []string {
	var lines []string
	for _, bucket := range buckets {
		line := sign + " " + bucket.String()
		if verdict != nil && verdict.HasTraffic() {
			line += "\tsteps: " + shareOfSteps(verdict.StepsIn(bucket), verdict)
		}
		lines = append(lines, line)
	}
	return lines
}

func shareOfSteps(steps int64, verdict *review.Verdict) string {
	return fmt.Sprintf("%d (%.1f%%)", steps, 100*float64(steps)/float64(verdict.Steps))
}

// summary lists the settings that changed and, with usage, the figures of both sets.
func (r diffResult) summary() []bucketing.Change {
	rows := append([]bucketing.Change(nil), r.Changes...)
	if r.After == nil {
		return rows
	}
	add := func(name string, value func(*review.Verdict) string) {
		rows = append(rows, bucketing.Change{Name: name, Before: value(r.Before), After: value(r.After)})
	}
	add("graphs", func(v *review.Verdict) string { return strconv.Itoa(v.Graphs) })
	if r.Before.HasTraffic() && r.After.HasTraffic() {
		add("padding", func(v *review.Verdict) string { return fmt.Sprintf("%.1f%%", v.PaddingPct) })
		add("steps without a bucket", func(v *review.Verdict) string { return shareOfSteps(v.Misses, v) })
	}
	add("every shape covered", func(v *review.Verdict) string { return yesOrNo(v.Covered) })
	add("worst slowdown", func(v *review.Verdict) string { return fmt.Sprintf("%.2fx", v.WorstSlowdown) })
	add("safe", func(v *review.Verdict) string { return yesOrNo(v.Safe) })
	return rows
}

// grounds says what the figures of the summary rest on.
func (r diffResult) grounds() []string {
	if r.After == nil {
		return nil
	}
	traffic := fmt.Sprintf("On %d steps. Padding is time above the unpadded shapes.", r.After.Steps)
	if !r.Before.HasTraffic() || !r.After.HasTraffic() {
		traffic = "No step of the usage applies to both sets, so their padding is unknown."
	}
	return append([]string{traffic}, r.After.GroundsBeside(*r.Before)...)
}

// markdownText keeps a name from a file from being read as markup.
func markdownText(text string) string {
	var escaped strings.Builder
	for _, r := range oneLine(text) {
		if strings.ContainsRune("\\`*_[]<>|&#~!$@", r) {
			escaped.WriteByte('\\')
		}
		escaped.WriteRune(r)
	}
	return escaped.String()
}
