package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// fitted is one cost model, and where it went.
type fitted struct {
	Name string `json:"name"`
	Path string `json:"path,omitzero"`
	fit.Result
}

func newFitCommand() *cobra.Command {
	var (
		filter          fit.Group
		formula, output string
	)
	cmd := &cobra.Command{
		Use:   "fit MEASUREMENTS... [-o FILE]",
		Short: "Fit a cost file to measured step times, compile times and memory",
		Long: `Fit a cost model for each model, device and parallel degree, name the outliers, and report the error
on shapes that were left out. MEASUREMENTS are tables from profile, Splitwise's perf_model.csv,
or DistServe's coefficients in a .json file. Without -o, nothing is written.`,
		Example: `  bucketwarm fit measurements.csv -o cost.yaml
  bucketwarm fit perf_model.csv --model llama2-70b --device h100-80gb --tp 4 -o cost.yaml
  bucketwarm fit perf_model.csv -o costs/`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error {
			fitter, ok := map[string]fit.Fitter{"hinges": fit.Fit, "distserve": fit.DistServe}[formula]
			if !ok {
				return fmt.Errorf("unknown formula %q: want hinges or distserve", formula)
			}
			results, err := fit.Files(paths, filter, fitter)
			if err != nil {
				return err
			}
			models := make([]fitted, len(results))
			for i, result := range results {
				models[i] = fitted{Name: result.Model.Name, Result: result}
			}
			if output != "" {
				if err := writeCosts(output, models); err != nil {
					return err
				}
			}
			return printResult(cmd, map[string][]fitted{"models": models}, func(w io.Writer) { describeFits(w, models) })
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&output, "output", "o", "", "write the cost `FILE`; a folder, as in costs/, gets one for each group")
	flags.StringVar(&formula, "formula", "hinges", "`NAME` of the formula for step time: hinges or distserve")
	flags.StringVar(&filter.Model, "model", "", "fit only the model of this `NAME`")
	flags.StringVar(&filter.Device, "device", "", "fit only the device of this `NAME`")
	flags.Var((*count)(&filter.TensorParallel), "tp", "fit only this tensor-parallel degree")
	addJSONFlag(cmd)
	return cmd
}

var notInFileName = regexp.MustCompile(`[^\pL\pN_.]+`)

// writeCosts writes the one model to the file output, or each to a file in the folder output.
func writeCosts(output string, models []fitted) error {
	switch info, err := os.Stat(output); {
	case strings.HasSuffix(output, "/") || err == nil && info.IsDir():
		for i, m := range models {
			name := strings.Trim(notInFileName.ReplaceAllString(strings.ToLower(m.Group.String()), "-"), "-.")
			if models[i].Path = filepath.Join(output, name+".yaml"); slices.ContainsFunc(models[:i], func(other fitted) bool { return other.Path == models[i].Path }) {
				return fmt.Errorf("two groups would share %s: write them one at a time, with --model and --device", models[i].Path)
			}
		}
		if err := os.MkdirAll(output, 0o777); err != nil {
			return err
		}
	case !fit.IsCostFile(output): // which also keeps it from replacing the measurements
		return fmt.Errorf("%s: a cost file ends in .yaml, and a folder in /", output)
	case len(models) > 1:
		return fmt.Errorf("a cost file holds one group: choose with --model, --device and --tp, or write to a folder, as in -o costs/; the groups are: %s", listGroups(models))
	default:
		models[0].Path = output
	}
	for _, m := range models {
		if err := configfiles.WriteCost(m.Path, &m.Model); err != nil {
			return err
		}
	}
	return nil
}

func listGroups(models []fitted) string {
	names := make([]string, len(models))
	for i, m := range models {
		names[i] = m.Group.String()
	}
	return strings.Join(names, "; ")
}

func describeFits(w io.Writer, models []fitted) {
	for i, m := range models {
		if i > 0 {
			fmt.Fprintln(w)
		}
		fmt.Fprintln(w, m.Name)
		for _, a := range m.Accuracy {
			fmt.Fprintf(w, "  %v %s\tshapes: %d", a.Phase, a.Quantity, a.Shapes)
			if a.HeldOut > 0 {
				fmt.Fprintf(w, "\theld-out error %.1f%% on average, %.1f%% at most", a.MeanErrorPct, a.MaxErrorPct)
			}
			fmt.Fprintln(w)
		}
		for _, outlier := range m.Outliers {
			fmt.Fprintln(w, "  Outlier, left out:", outlier)
		}
		for _, warning := range m.Warnings {
			fmt.Fprintln(w, "  Warning:", warning)
		}
		if m.Path != "" {
			fmt.Fprintln(w, "  Wrote", m.Path)
		}
	}
}
