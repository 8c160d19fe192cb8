package main

import (
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

type diffResult struct {
	Same    bool                 `json:"same"`
	Changes []bucketing.Change   `json:"changes"`
	Prefill bucketing.Difference `json:"prefill"`
	Decode  bucketing.Difference `json:"decode"`
	// The rest is there only with --usage.
	Before *diffEffect `json:"before,omitzero"`
	After  *diffEffect `json:"after,omitzero"`
	Cost   string      `json:"cost_model,omitzero"`
}

// diffEffect is how one of the files serves the usage.
type diffEffect struct {
	bucketing.Evaluation
	Covered       bool    `json:"covered"`
	WorstSlowdown float64 `json:"worst_slowdown"`
}

func newDiffCommand() *cobra.Command {
	var flags configfiles.Origin
	var usagePath string
	var markdown bool
	cmd := &cobra.Command{
		Use:   "diff A B",
		Short: "Compare two bucket files of any format",
		Long: `Show the buckets that B adds and removes, and the settings that both files state differently.
Order, duplicates and format make no difference. With --usage, show the effect on that traffic.

Exits 0 if the files are the same, 1 if they differ, and 2 on trouble.`,
		Example: `  bucketwarm diff old.yaml new.txt
  bucketwarm diff old.yaml new.yaml --usage new.usage.csv --markdown   # for a pull request`,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, paths []string) error {
			result, err := compareFiles(cmd, flags, [2]string(paths), usagePath)
			if err != nil {
				return err
			}
			write := result.writeText
			if markdown {
				write = result.writeMarkdown
			}
			if err := printResult(cmd, result, func(w io.Writer) { write(w, paths[0], paths[1]) }); err != nil || result.Same {
				return err
			}
			return exitNegative
		},
	}
	cmd.Flags().StringVar(&usagePath, "usage", "", "usage `FILE` to judge both sets on")
	cmd.Flags().BoolVar(&markdown, "markdown", false, "print Markdown")
	addCostFlag(cmd)
	addOriginFlags(cmd, &flags)
	addJSONFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("json", "markdown")
	return cmd
}

func compareFiles(cmd *cobra.Command, flags configfiles.Origin, paths [2]string, usagePath string) (diffResult, error) {
	pair, err := readPair(cmd, flags, paths, usagePath)
	if err != nil {
		return diffResult{}, err
	}
	a, b := pair[0].file, pair[1].file
	result := diffResult{
		Changes: append([]bucketing.Change{}, a.Changes(b)...),
		Prefill: bucketing.Diff(a.Buckets.Phase(bucketing.Prefill), b.Buckets.Phase(bucketing.Prefill)),
		Decode:  bucketing.Diff(a.Buckets.Phase(bucketing.Decode), b.Buckets.Phase(bucketing.Decode)),
	}
	result.Same = len(result.Changes) == 0 && result.Prefill.Empty() && result.Decode.Empty()
	if usagePath == "" {
		return result, nil
	}
	if err := resolvePair(cmd, &pair); err != nil {
		return diffResult{}, err
	}
	for i, effect := range []**diffEffect{&result.Before, &result.After} {
		in := pair[i]
		cost, err := loadCost(cmd, in.rules.Limits())
		if err != nil {
			return diffResult{}, err
		}
		safety := bucketing.Check(in.rules, cost, in.file.Buckets)
		*effect = &diffEffect{bucketing.Evaluate(in.rules, cost, in.file.Buckets, in.recording.Usage), safety.Covered, safety.WorstSlowdown}
		result.Cost = cost.Name
	}
	return result, nil
}

// bucketRows lists each added or removed bucket: a sign, its name and, with usage, its traffic.
func (r diffResult) bucketRows(d bucketing.Difference) (rows [][]string) {
	add := func(sign string, buckets bucketing.Set, effect *diffEffect) {
		steps := map[bucketing.Shape]int64{}
		if effect != nil {
			for _, load := range effect.Buckets {
				steps[load.Bucket] = load.Steps
			}
		}
		for _, bucket := range buckets {
			row := []string{sign + " " + bucket.String()}
			if effect != nil {
				row = append(row, "steps: "+effect.share(steps[bucket]))
			}
			rows = append(rows, row)
		}
	}
	add("-", d.Removed, r.Before)
	add("+", d.Added, r.After)
	return rows
}

func (e *diffEffect) share(steps int64) string {
	return fmt.Sprintf("%d (%.1f%%)", steps, 100*float64(steps)/float64(max(1, e.Steps)))
}

// summaryRows lists what changed as a name, the value before and the value after.
func (r diffResult) summaryRows() (rows [][]string) {
	for _, change := range r.Changes {
		rows = append(rows, []string{change.Name, oneLine(change.Before), oneLine(change.After)})
	}
	if r.Before == nil {
		return rows
	}
	add := func(name string, value func(*diffEffect) string) {
		rows = append(rows, []string{name, value(r.Before), value(r.After)})
	}
	add("graphs", func(e *diffEffect) string { return fmt.Sprint(e.Graphs) })
	add("padding", func(e *diffEffect) string { return fmt.Sprintf("%.1f%%", e.PaddingPct) })
	add("steps without a bucket", func(e *diffEffect) string { return e.share(e.Misses) })
	add("every shape covered", func(e *diffEffect) string { return yesOrNo(e.Covered) })
	add("worst slowdown", func(e *diffEffect) string { return fmt.Sprintf("%.2fx", e.WorstSlowdown) })
	return rows
}

// phases yields each phase's difference with a line that sums it up.
func (r diffResult) phases(yield func(string, bucketing.Difference) bool) {
	for phase, d := range []bucketing.Difference{bucketing.Prefill: r.Prefill, bucketing.Decode: r.Decode} {
		if r.Same || !yield(fmt.Sprintf("%v: %d removed, %d added, %d kept", bucketing.Phase(phase), len(d.Removed), len(d.Added), d.Kept), d) {
			return
		}
	}
}

func (r diffResult) sameLine() string {
	return fmt.Sprintf("The files have the same %d buckets.", r.Prefill.Kept+r.Decode.Kept)
}

func (r diffResult) basisLine() string {
	return fmt.Sprintf("On %d steps. Padding is time above the unpadded shapes, by the cost model: %s.", r.Before.Steps, oneLine(r.Cost))
}

func (r diffResult) writeText(w io.Writer, a, b string) {
	if r.Same {
		fmt.Fprintln(w, r.sameLine())
	}
	for title, d := range r.phases {
		fmt.Fprintln(w, title)
		for _, row := range r.bucketRows(d) {
			fmt.Fprintln(w, "  "+strings.Join(row, "\t"))
		}
	}
	if rows := r.summaryRows(); rows != nil {
		fmt.Fprintf(w, "\n\t%s\t%s\n", oneLine(a), oneLine(b))
		for _, row := range rows {
			fmt.Fprintln(w, strings.Join(row, "\t"))
		}
	}
	if r.Before != nil {
		fmt.Fprintf(w, "\n%s\n", r.basisLine())
	}
}

func (r diffResult) writeMarkdown(w io.Writer, a, b string) {
	fmt.Fprintf(w, "### %s → %s\n", markdownText(a), markdownText(b))
	if r.Same {
		fmt.Fprintf(w, "\n%s\n", r.sameLine())
	}
	if rows := r.summaryRows(); rows != nil {
		fmt.Fprint(w, "\n| | before | after |\n|---|---|---|\n")
		for _, row := range rows {
			fmt.Fprintf(w, "| %s | %s | %s |\n", row[0], markdownText(row[1]), markdownText(row[2]))
		}
	}
	if r.Before != nil {
		fmt.Fprintf(w, "\n%s\n", markdownText(r.basisLine()))
	}
	for title, d := range r.phases {
		if fmt.Fprintf(w, "\n**%s**\n", title); d.Empty() {
			continue
		}
		fmt.Fprint(w, "\n```diff\n")
		for _, row := range r.bucketRows(d) {
			fmt.Fprintln(w, strings.Join(row, "\t"))
		}
		fmt.Fprintln(w, "```")
	}
}

// oneLine keeps a name from a file from breaking a table or driving a terminal.
func oneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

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
