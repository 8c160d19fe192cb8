package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// fitted is one cost model, and where it went.
type fitted struct {
	Name string `json:"name"`
	Path string `json:"path,omitzero"`
	fit.Result
}

type fitOptions struct {
	filter  fit.Group
	formula string
	output  string
	force   bool
}

func newFitCommand() *cobra.Command {
	var options fitOptions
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
		RunE: options.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&options.output, "output", "o", "",
		"write the cost `FILE`; a folder, as in costs/, gets one for each group")
	flags.StringVar(&options.formula, "formula", "hinges", "`NAME` of the formula for step time: hinges or distserve")
	flags.StringVar(&options.filter.Model, "model", "", "fit only the model of this `NAME`")
	flags.StringVar(&options.filter.Device, "device", "", "fit only the device of this `NAME`")
	flags.Var((*count)(&options.filter.TensorParallel), "tp", "fit only this tensor-parallel degree")
	addForceFlag(cmd, &options.force)
	addJSONFlag(cmd)
	return cmd
}

func (o *fitOptions) run(cmd *cobra.Command, inputs []string) error {
	fitter, err := fit.ParseFitter(o.formula)
	if err != nil {
		return err
	}
	results, err := fit.Files(inputs, o.filter, fitter)
	if err != nil {
		return err
	}
	paths := make([]string, len(results))
	if o.output != "" {
		paths, err = fit.Save(cmd.Context(), o.output, results, o.force)
		if err != nil {
			return err
		}
	}
	models := make([]fitted, len(results))
	for i, result := range results {
		models[i] = fitted{Name: result.Model.Name, Path: paths[i], Result: result}
	}
	return printResult(cmd, map[string][]fitted{"models": models}, func(w io.Writer) { describeFits(w, models) })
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
