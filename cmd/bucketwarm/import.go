package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/wrap/importer"
)

type importOptions struct {
	origin         configfiles.Origin
	output, cost   string
	decodeInterval int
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

Prefixes from kubectl, docker and Ray, colours and progress bars do no harm. The limits that the
files show go with the table, and flags add to them. With --cost, the time and memory of each bucket
in vllm-gaudi's warmup lines become a cost file.`,
		Example: `  kubectl logs llm-0 | bucketwarm import --engine vllm - -o llm.usage.csv
  bucketwarm import --engine vllm-gaudi server.log server_events_*.json -o llm.usage.csv
  bucketwarm import --engine vllm-gaudi server.log --cost gaudi.yaml`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error { return runImport(cmd, options, paths) },
	}
	addOriginFlags(cmd, &options.origin)
	cmd.Flags().StringVarP(&options.output, "output", "o", "", "usage table to write, such as `NAME.usage.csv`; - prints it without its origin")
	cmd.Flags().StringVar(&options.cost, "cost", "", "cost `FILE` to write from vllm-gaudi's warmup lines")
	cmd.Flags().Var((*count)(&options.decodeInterval), "decode-log-interval", "steps that each of SGLang's decode lines stands for (default: as logged, or 40)")
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.MarkFlagRequired("engine"))
	cmd.MarkFlagsOneRequired("output", "cost")
	return cmd
}

func runImport(cmd *cobra.Command, options importOptions, paths []string) error {
	if err := options.origin.Limits.Validate(); err != nil {
		return err
	}
	if options.cost != "" && !fit.IsCostFile(options.cost) {
		return fmt.Errorf("%s: a cost file ends in .yaml", options.cost)
	}
	engine, err := known.Find(options.origin.Engine)
	if err != nil {
		return err
	}
	var inputs []importer.Input
	for _, path := range paths {
		if path == "-" {
			inputs = append(inputs, importer.Input{Name: "standard input", Reader: cmd.InOrStdin()})
			continue
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close() //nolint:errcheck // it is only read
		if isFile(file, options.output) || isFile(file, options.cost) {
			return fmt.Errorf("%s is both read and written: name another output", path)
		}
		inputs = append(inputs, importer.Input{Name: path, Reader: file})
	}
	imported, err := importer.Import(engine, importer.Options{Limits: options.origin.Limits, DecodeLogInterval: options.decodeInterval}, inputs...)
	if err != nil {
		return err
	}
	result := importResult{
		Origin:  configfiles.Origin{Engine: options.origin.Engine, Model: imported.Model, Limits: imported.Limits},
		Channel: imported.Channel, Steps: imported.Usage.Steps(), Shapes: len(imported.Usage), WarmedBuckets: len(imported.Warmups),
		Warnings: append([]string{}, imported.Warnings...),
	}

	if options.output != "" && result.Steps == 0 {
		return importer.NoStepsError(engine)
	}
	var fitted fit.Result
	if options.cost != "" {
		if fitted, err = fitWarmups(imported, engine.Saved); err != nil {
			return err
		}
		result.Warnings = append(result.Warnings, fitted.Warnings...)
		if err := atomicfile.CheckWritable(options.cost); err != nil {
			return err
		}
	}
	// The usage goes first, so that nothing is written if its name is refused.
	recording := configfiles.Recording{Origin: result.Origin, Runs: imported.Runs, Usage: imported.Usage}
	if options.output != "" && options.output != "-" {
		err = configfiles.WriteUsage(options.output, recording)
	}
	if err == nil && options.cost != "" {
		err = configfiles.WriteCost(options.cost, &fitted.Model)
	}
	if err != nil {
		return err
	}
	log := newLogger(cmd)
	for _, warning := range result.Warnings {
		log.Warn().Msg(warning)
	}
	if options.output == "-" {
		return recording.WriteTable(cmd.OutOrStdout())
	}
	return printResult(cmd, result, func(w io.Writer) {
		if options.output != "" {
			fmt.Fprintf(w, "%s: %d steps in %d shapes, from the %s of %s\n", options.output, result.Steps, result.Shapes, result.Channel, result.Engine)
		}
		if options.cost != "" {
			fmt.Fprintf(w, "%s: fitted to the warmup of %d buckets\n", options.cost, result.WarmedBuckets)
		}
	})
}

func isFile(file *os.File, path string) bool {
	a, errA := file.Stat()
	b, errB := os.Stat(path)
	return errA == nil && errB == nil && os.SameFile(a, b)
}

func fitWarmups(imported importer.Imported, saved *engines.SavedFiles) (fit.Result, error) {
	known := func(value float64) float64 {
		if math.IsNaN(value) {
			return 0
		}
		return value
	}
	var measurements []fit.Measurement
	for _, warmup := range imported.Warmups {
		measurements = append(measurements, fit.Measurement{
			Group: fit.Group{Model: imported.Model, Device: saved.Device}, Shape: warmup.Bucket,
			BlockSize:      cmp.Or(imported.Limits.BlockSize, saved.BlockSize),
			CompileSeconds: known(warmup.Seconds), GraphBytes: int64(known(warmup.Bytes)),
		})
	}
	fitted, err := fit.Fit(measurements)
	if len(measurements) == 0 || errors.Is(err, fit.ErrNothingMeasured) {
		err = errors.New("no [Warmup] lines that show time or memory found: start vllm-gaudi with VLLM_DEVELOPER_MODE=1, " +
			"and save its log with kubectl logs --timestamps or docker logs --timestamps")
	}
	return fitted, err
}
