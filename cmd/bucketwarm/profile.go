package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/sizing/profile"
)

type profileOptions struct {
	profile.Options
	sweep profile.Sweep
}

// profileResult is what profile prints.
type profileResult struct {
	Path  string    `json:"path"`
	Group fit.Group `json:"group"`
	profile.Summary
}

func newProfileCommand() *cobra.Command {
	var o profileOptions
	o.Rounds = profile.Rounds{Warmup: 2, Measured: 5}
	cmd := &cobra.Command{
		Use:   "profile [--device NAME | --url URL] -o FILE",
		Short: "Measure step time, compile time and graph memory over a sweep of shapes",
		Long: `Measure a sweep of shapes into a table for fit: step time, compile time and graph memory on a
built-in backend, or with --url the step times of an idle OpenAI-compatible server. A key is taken
from OPENAI_API_KEY. The table is saved after each shape, and the same command resumes it.`,
		Example: `  bucketwarm profile --device xla --pjrt-plugin ./plugin.so -o steps.csv
  bucketwarm profile --url http://127.0.0.1:8000 --hardware h100 --max-num-seqs 64 -o steps.csv`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.sweep.Path, "output", "o", "", "CSV `FILE` to add the measurements to")
	flags.StringVar(&o.BucketPath, "buckets", "", "measure the buckets in `FILE` (default: a grid over the limits)")
	flags.Var((*count)(&o.Rounds.Warmup), "warmup-rounds", "runs of each shape that are not counted")
	flags.Var((*count)(&o.Rounds.Measured), "rounds", "runs of each shape to take the median of, at least")
	flags.StringVar(&o.Server.URL, "url", "", "`URL` of a server to measure from outside")
	flags.BoolVar(&o.Server.Text, "text-prompts", false, "send text to a server that takes no token ids")
	flags.StringVar(&o.sweep.Group.Device, "hardware", "",
		"`NAME` of the device in the table (default: the backend, or the server's address)")
	flags.Var((*count)(&o.sweep.Group.TensorParallel), "tensor-parallel", "the server's degree, for the table")
	addDecoderFlags(cmd, &o.Decoder)
	flags.Lookup("model").Usage += "; with --url, the name of a served model"
	addForceFlag(cmd, &o.sweep.Force)
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.MarkFlagRequired("output"))
	for _, local := range []string{"device", "pjrt-plugin", "memory-limit"} {
		cmd.MarkFlagsMutuallyExclusive("url", local)
	}
	return cmd
}

func (o *profileOptions) run(cmd *cobra.Command) (err error) {
	// An unset variable in --url "$URL" must not measure this machine under the server's name.
	if cmd.Flags().Changed("url") && o.Server.URL == "" {
		return errors.New("--url is empty")
	}
	if err := checkOutput(cmd, o.sweep.Path); err != nil {
		return err
	}
	if err := o.sweep.Check(); err != nil {
		return err
	}
	o.Server.APIKey = os.Getenv("OPENAI_API_KEY")
	o.Env, err = configfiles.ReadEnv()
	if err != nil {
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	target, err := profile.Open(ctx, o.Options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, target.Close()) }()

	sweep := target.Sweep(o.sweep)
	sweep.OnShape = profileProgress(cmd, len(sweep.Shapes))
	summary, err := sweep.Run(ctx, target.Meter)
	if err != nil {
		return err
	}
	return printResult(cmd, profileResult{Path: sweep.Path, Group: sweep.Group, Summary: summary}, func(w io.Writer) {
		fmt.Fprintf(w, "%v: %d shapes measured, %d already in %s, %d out of memory, %d skipped\n",
			sweep.Group, summary.Measured, summary.Resumed, sweep.Path, summary.OutOfMemory, summary.Skipped)
	})
}

// profileProgress draws a bar on a terminal, and logs each shape elsewhere.
func profileProgress(cmd *cobra.Command, total int) func(int, fit.Measurement, error) {
	log := newLogger(cmd)
	var bar *progress.Bar
	if isTerminal(cmd.ErrOrStderr()) {
		bar = progress.New(cmd.ErrOrStderr(), "profile")
	}
	return func(done int, m fit.Measurement, unmeasured error) {
		if unmeasured != nil {
			bar.Clear()
			log.Warn().Msgf("[%d/%d] %v: %v", done, total, m.Shape, unmeasured)
		} else if bar == nil {
			log.Info().Msgf("[%d/%d] %v: %.3f ms a step", done, total, m.Shape, m.StepMillis)
		}
		bar.Update(done, total, m.Shape.String())
	}
}
