package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/warmup"
)

func newServeCommand() *cobra.Command {
	config := server.Config{Ranks: 1, MaxQueue: server.DefaultMaxQueue, DrainTimeout: server.DefaultDrainTimeout}
	host, port := "127.0.0.1", 8000
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve OpenAI's completions API on the built-in engine",
		Long: `Serve OpenAI's completions API on the built-in engine, with /livez, /readyz, /metrics and /usage.

VLLM_HPU_BUCKET_CFG names the bucket file to warm. With VLLM_HPU_CALIBRATE_BUCKETS=true, the
buckets that the traffic uses are saved there instead. SIGTERM or Ctrl-C drains and saves.`,
		Example: `  VLLM_HPU_CALIBRATE_BUCKETS=true VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm serve
  VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm serve --strict --device xla --pjrt-plugin ./plugin.so
  curl http://127.0.0.1:8000/v1/completions -d '{"prompt": "Hello", "max_tokens": 8}'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			ctx, stop := untilSignal(cmd.Context())
			defer stop()
			if config.Env, err = configfiles.ReadEnv(); err != nil {
				return err
			}
			config.Log, config.OnProgress = newLogger(cmd), warmupBar(cmd)
			s, err := server.New(config)
			if err != nil {
				return err
			}
			listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
			if err != nil {
				return fmt.Errorf("%w; choose another --host or --port", err)
			}
			return s.Serve(ctx, listener)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&host, "host", host, "`ADDRESS` to listen on; there is no authentication")
	flags.Var((*count)(&port), "port", "port to listen on; 0 takes a free one, and logs it")
	flags.Var((*count)(&config.Ranks), "ranks", "copies of the model that warm and run in step")
	flags.Var((*count)(&config.MaxQueue), "max-queue", "sequences that may wait; more get a 429")
	flags.Var((*seconds)(&config.DrainTimeout), "drain-timeout", "how long requests in flight get to finish at shutdown")
	flags.BoolVar(&config.Strict, "strict", false, "exit 2 sooner than fall back to the default buckets")
	addDecoderFlags(cmd, &config.Decoder)
	return cmd
}

// addDecoderFlags binds the flags that choose the built-in engine's device, model and limits.
func addDecoderFlags(cmd *cobra.Command, options *decoder.Options) {
	flags, devices := cmd.Flags(), decoder.Devices()
	flags.StringVar(&options.Device, "device", devices[0], "the built-in engine's backend: "+strings.Join(devices, " or "))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("device", cobra.FixedCompletions(devices, cobra.ShellCompDirectiveNoFileComp)))
	flags.StringVar(&options.Plugin, "pjrt-plugin", "", "`PATH` of the PJRT plugin for xla (default: $BUCKETWARM_PJRT_PLUGIN)")
	flags.StringVar(&options.Model, "model", "", "Hugging Face `FOLDER` of a Llama model (default: a tiny one with seeded weights)")
	flags.Var((*byteSize)(&options.MemoryLimit), "memory-limit", "memory for weights, steps, graphs and the KV cache, as in 256MiB; it sets --kv-blocks")
	addLimitFlags(cmd, &options.Limits)
	if visible, ok := os.LookupEnv("CUDA_VISIBLE_DEVICES"); ok {
		options.VisibleGPUs = &visible
	}
}

// untilSignal returns a context that ends at the first SIGINT or SIGTERM. A second one kills.
func untilSignal(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// warmupBar draws the progress of a warmup on a terminal. Elsewhere it is nil, for log lines.
func warmupBar(cmd *cobra.Command) func(warmup.Progress) {
	if !isTerminal(cmd.ErrOrStderr()) {
		return nil
	}
	bar := progress.New(cmd.ErrOrStderr(), "warmup")
	return func(p warmup.Progress) {
		note := p.Bucket.String()
		if p.FreeBytes > 0 {
			note += ", " + humanize.IBytes(uint64(p.FreeBytes)) + " free"
		}
		bar.Update(p.Done, p.Total, note)
	}
}

// byteSize is a flag for an amount of memory.
type byteSize int64

func (b *byteSize) String() string { return strconv.FormatInt(int64(*b), 10) }
func (*byteSize) Type() string     { return "SIZE" }

func (b *byteSize) Set(text string) error {
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 || strings.Contains(text, ",") { // 1,5GB would be read as 15GB
		return errors.New("want bytes, or a size like 512MiB or 1.5GB")
	}
	*b = byteSize(n)
	return nil
}
