package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/wrap/importer"
)

type importOptions struct {
	importer.Options
	output, cost string
	force        bool
}

type importResult struct {
	configfiles.Origin
	Channel       string   `json:"channel,omitzero"`
	Steps         int64    `json:"steps"`
	Shapes        int      `json:"shapes"`
	WarmedBuckets int      `json:"warmed_buckets"`
	Warnings      []string `json:"warnings"`
}

func newImportCommand() *cobra.Command {
	var options importOptions
	cmd := &cobra.Command{
		Use:   "import --engine NAME FILE... -o USAGE",
		Short: "Make a usage table from an engine's saved logs or profiler files",
		Long: `Make a usage table from an engine's saved logs or profiler files. A FILE of - is standard input.

Prefixes from kubectl, docker and Ray, colours and progress bars do no harm. The limits and times
that the files show go with the table, and flags add to them. With --cost, the times become a cost
file too.`,
		Example: `  kubectl logs llm-0 | bucketwarm import --engine vllm - -o llm.usage.csv
  bucketwarm import --engine vllm-gaudi server.log server_events_*.json -o llm.usage.csv
  bucketwarm import --engine vllm-gaudi server.log --cost gaudi.yaml`,
		Args: cobra.MinimumNArgs(1),
		RunE: options.run,
	}
	flags := cmd.Flags()
	addOriginFlags(cmd, &options.Origin)
	flags.StringVarP(&options.output, "output", "o", "",
		"usage table to write, such as `NAME.usage.csv`; - prints it without its origin")
	flags.StringVar(&options.cost, "cost", "", "cost `FILE` to write from the times in the files")
	flags.Var((*count)(&options.DecodeLogInterval), "decode-log-interval",
		"steps that each of SGLang's decode lines stands for (default: as logged, or 40)")
	addForceFlag(cmd, &options.force)
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.MarkFlagRequired("engine"))
	cmd.MarkFlagsOneRequired("output", "cost")
	return cmd
}

func (o *importOptions) run(cmd *cobra.Command, paths []string) error {
	var inputs []importer.Input
	for _, path := range paths {
		if path == "-" {
			inputs = append(inputs, importer.Input{Name: "standard input", Reader: cmd.InOrStdin()})
			continue
		}
		if atomicfile.SamePath(path, o.output) || atomicfile.SamePath(path, o.cost) {
			return fmt.Errorf("%s is both read and written: name another output", path)
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close() //nolint:errcheck // it is only read
		inputs = append(inputs, importer.Input{Name: path, Reader: file})
	}
	imported, err := importer.Import(o.Options, inputs...)
	if err != nil {
		return err
	}
	if err := o.write(cmd, imported); err != nil {
		return err
	}
	log := newLogger(cmd)
	for _, warning := range imported.Warnings {
		log.Warn().Msg(warning)
	}
	if o.output == "-" {
		return imported.WriteTable(cmd.OutOrStdout())
	}
	result := importResult{
		Origin:        imported.Origin,
		Channel:       imported.Channel,
		Steps:         imported.Usage.Steps(),
		Shapes:        len(imported.Usage),
		WarmedBuckets: len(imported.Warmups),
		Warnings:      append([]string{}, imported.Warnings...),
	}
	return printResult(cmd, result, func(w io.Writer) {
		if o.output != "" {
			fmt.Fprintf(w, "%s: %d steps in %d shapes, from the %s of %s\n",
				o.output, result.Steps, result.Shapes, result.Channel, result.Engine)
		}
		if o.cost != "" {
			fmt.Fprintf(w, "%s: fitted to the warmup of %d buckets, and to any step times\n",
				o.cost, result.WarmedBuckets)
		}
	})
}

// write writes neither file unless both can be written.
func (o *importOptions) write(cmd *cobra.Command, imported importer.Imported) error {
	if o.output != "" {
		if err := imported.RequireSteps(); err != nil {
			return err
		}
	}
	costFile := configfiles.Output{Path: o.cost, Force: o.force}
	var cost *bucketing.CostModel
	if o.cost != "" {
		if !fit.IsCostFile(o.cost) {
			return fmt.Errorf("%s: a cost file ends in .yaml", o.cost)
		}
		var err error
		cost, err = imported.Cost()
		if err := errors.Join(costFile.CheckCost(), err); err != nil {
			return err
		}
	}
	if o.output != "" && o.output != "-" {
		table := configfiles.Output{Path: o.output, Force: o.force}
		if err := table.WriteUsage(cmd.Context(), imported.Recording); err != nil {
			return err
		}
	}
	if cost == nil {
		return nil
	}
	return costFile.WriteCost(cmd.Context(), cost)
}
