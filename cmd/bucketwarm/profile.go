package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/url"
	"os"
	"path/filepath"
	"slices"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/sizing/profile"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
)

type profileOptions struct {
	sweep   profile.Sweep
	rounds  profile.Rounds
	decoder decoder.Options
	client  loadgen.Config
	buckets string
}

// profileTarget is what a sweep measures. It is open until close is called.
type profileTarget struct {
	probe  profile.Probe
	limits bucketing.Limits
	grid   bucketing.Set
	group  fit.Group
	close  func() error
}

type profileResult struct {
	Path  string    `json:"path"`
	Group fit.Group `json:"group"`
	profile.Summary
}

func newProfileCommand() *cobra.Command {
	o := profileOptions{rounds: profile.Rounds{Warmup: 2, Measured: 5}}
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
	flags.StringVar(&o.buckets, "buckets", "", "measure the buckets in `FILE` (default: a grid over the limits)")
	flags.Var((*count)(&o.rounds.Warmup), "warmup-rounds", "runs of each shape that are not counted")
	flags.Var((*count)(&o.rounds.Measured), "rounds", "runs of each shape to take the median of, at least")
	flags.StringVar(&o.client.URL, "url", "", "`URL` of a server to measure from outside")
	flags.BoolVar(&o.client.Text, "text-prompts", false, "send text to a server that takes no token ids")
	flags.StringVar(&o.sweep.Group.Device, "hardware", "", "`NAME` of the device in the table (default: the backend, or the server's address)")
	flags.Var((*count)(&o.sweep.Group.TensorParallel), "tensor-parallel", "the server's degree, for the table")
	addDecoderFlags(cmd, &o.decoder)
	flags.Lookup("model").Usage += "; with --url, the name of a served model"
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.MarkFlagRequired("output"))
	for _, local := range []string{"device", "pjrt-plugin", "memory-limit"} {
		cmd.MarkFlagsMutuallyExclusive("url", local)
	}
	return cmd
}

func (o *profileOptions) run(cmd *cobra.Command) (err error) {
	if o.rounds.Measured == 0 {
		return errors.New("--rounds must be 1 or more")
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	var file configfiles.File
	if o.buckets != "" {
		if file, err = configfiles.ReadFile(o.buckets); err != nil {
			return err
		}
	}
	open := o.openBackend
	if cmd.Flags().Changed("url") {
		open = o.openServer
	}
	target, err := open(ctx, file.Limits)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, target.close()) }()

	sweep := o.sweep
	sweep.Group.Model, sweep.Group.Device = target.group.Model, cmp.Or(sweep.Group.Device, target.group.Device)
	sweep.BlockSize, sweep.Shapes = target.limits.BlockSize, target.grid
	if o.buckets != "" {
		if sweep.Shapes, err = bucketsUnder(file, target.limits); err != nil {
			return err
		}
	}
	sweep.OnShape = profileProgress(cmd, len(sweep.Shapes))
	summary, err := sweep.Run(ctx, target.probe)
	if err != nil && summary.Measured+summary.Resumed > 0 {
		return fmt.Errorf("%w; %s has the shapes so far, and the same command resumes", err, sweep.Path)
	} else if err != nil {
		return err
	} else if summary.Measured+summary.Resumed == 0 {
		return errors.New("no shape could be measured; the log says why")
	}
	return printResult(cmd, profileResult{sweep.Path, sweep.Group, summary}, func(w io.Writer) {
		fmt.Fprintf(w, "%v: %d shapes measured, %d already in %s, %d out of memory, %d skipped\n",
			sweep.Group, summary.Measured, summary.Resumed, sweep.Path, summary.OutOfMemory, summary.Skipped)
	})
}

func (o *profileOptions) openBackend(_ context.Context, _ bucketing.Limits) (profileTarget, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return profileTarget{}, err
	}
	// The limits are those that serve would settle on, with the same flags and bucket file.
	env.Calibrate, env.RecordPath, env.BucketPath = false, "", o.buckets
	unstarted, err := server.New(server.Config{Env: env, Decoder: o.decoder, Log: zerolog.Nop()})
	if err != nil {
		return profileTarget{}, err
	}
	options, limits := o.decoder, unstarted.Rules().Limits()
	options.Limits, options.Plugin = limits, cmp.Or(options.Plugin, env.PJRTPlugin)
	backend, err := decoder.Open(options)
	if err != nil {
		return profileTarget{}, err
	}
	fill := func(shape bucketing.Shape) decoder.Batch { return decoder.Fill(shape, limits) }
	group := fit.Group{Model: filepath.Base(cmp.Or(options.Model, builtin.Name)), Device: backend.Info().Name}
	return profileTarget{profile.Backend(backend, fill, o.rounds), limits, profile.Grid(limits), group, backend.Close}, nil
}

func (o *profileOptions) openServer(ctx context.Context, fileLimits bucketing.Limits) (profileTarget, error) {
	config := o.client
	// A fresh seed keeps an earlier run's prompts, which the server may have cached, from coming again.
	config.Model, config.APIKey, config.Seed = o.decoder.Model, os.Getenv("OPENAI_API_KEY"), rand.Uint64()
	client, err := loadgen.Connect(ctx, config)
	if err != nil {
		return profileTarget{}, err
	}
	limits := profile.ServerLimits(o.decoder.Limits.Or(fileLimits), client.MaxModelLen)
	address, err := url.Parse(config.URL)
	if err = errors.Join(err, limits.Validate()); err != nil {
		return profileTarget{}, err
	}
	grid := slices.DeleteFunc(profile.Grid(limits), func(shape bucketing.Shape) bool { return !profile.Outside(shape) })
	group := fit.Group{Model: client.Model, Device: address.Host}
	return profileTarget{profile.Server(client.Run, limits, o.rounds), limits, grid, group, func() error { client.Close(); return nil }}, nil
}

// profileProgress draws a bar on a terminal, and logs each shape elsewhere.
func profileProgress(cmd *cobra.Command, total int) func(int, fit.Measurement, error) {
	log := newLogger(cmd)
	var bar *progress.Bar
	if isTerminal(cmd.ErrOrStderr()) {
		bar = progress.New(cmd.ErrOrStderr(), "profile")
	}
	return func(done int, m fit.Measurement, skipped error) {
		if skipped != nil {
			bar.Clear()
			log.Warn().Msgf("[%d/%d] %v: %v", done, total, m.Shape, skipped)
		} else if bar == nil {
			log.Info().Msgf("[%d/%d] %v: %.3f ms a step", done, total, m.Shape, m.StepMillis)
		}
		bar.Update(done, total, m.Shape.String())
	}
}
