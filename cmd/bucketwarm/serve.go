package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// serveOptions are the flags of serve.
type serveOptions struct {
	config server.Config
	host   string
	port   int
}

func newServeCommand() *cobra.Command {
	o := serveOptions{
		config: server.Config{
			Ranks:        1,
			MaxQueue:     server.DefaultMaxQueue,
			DrainTimeout: server.DefaultDrainTimeout,
			ReadyAt:      warmup.ReadyAtAll,
		},
		host: "127.0.0.1",
		port: 8000,
	}
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve OpenAI's completions API on the built-in engine",
		Long: `Serve OpenAI's completions API on the built-in engine, with /livez, /readyz, /metrics, /usage
and /report. SIGTERM or Ctrl-C drains and saves.

With --auto, it records its traffic and plans each start from that. Otherwise VLLM_HPU_BUCKET_CFG
names the bucket file to warm or, with VLLM_HPU_CALIBRATE_BUCKETS=true, to save.`,
		Example: `  bucketwarm serve --auto buckets --ready-at cover --device xla --pjrt-plugin ./plugin.so
  VLLM_HPU_CALIBRATE_BUCKETS=true VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm serve
  VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm serve --strict
  curl http://127.0.0.1:8000/v1/completions -d '{"prompt": "Hello", "max_tokens": 8}'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.serve(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.host, "host", o.host, "`ADDRESS` to listen on; there is no authentication")
	flags.Var((*count)(&o.port), "port", "port to listen on; 0 takes a free one, and logs it")
	flags.Var((*count)(&o.config.Ranks), "ranks", "copies of the model that warm and run in step")
	flags.Var((*count)(&o.config.MaxQueue), "max-queue", "sequences that may wait; more get a 429")
	flags.Var((*seconds)(&o.config.DrainTimeout), "drain-timeout", "how long requests in flight get to finish at shutdown")
	flags.BoolVar(&o.config.Strict, "strict", false,
		"exit 2 sooner than fall back to the default buckets, or leave a shape without one")
	flags.Var((*readyAt)(&o.config.ReadyAt), "ready-at",
		"take requests when all buckets are warm, or at cover: once every shape has one, with the rest to follow")
	offerChoices(cmd, "ready-at", string(warmup.ReadyAtCover), string(warmup.ReadyAtAll))
	addAutoFlags(cmd, &o.config.Auto)
	addDecoderFlags(cmd, &o.config.Decoder)
	return cmd
}

func (o serveOptions) serve(cmd *cobra.Command) error {
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	env, err := readEnvWithAuto(cmd)
	if err != nil {
		return err
	}
	o.config.Env = env
	o.config.Log = newLogger(cmd)
	o.config.OnProgress = warmupBar(cmd)
	s, err := server.New(o.config)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(o.host, strconv.Itoa(o.port)))
	if err != nil {
		return fmt.Errorf("%w; choose another --host or --port", err)
	}
	return s.Serve(ctx, listener)
}

// addDecoderFlags binds the flags that choose the built-in engine's device, model and limits.
func addDecoderFlags(cmd *cobra.Command, options *decoder.Options) {
	flags := cmd.Flags()
	devices := decoder.Devices()
	flags.StringVar(&options.Device, "device", devices[0], "the built-in engine's backend: "+strings.Join(devices, " or "))
	offerChoices(cmd, "device", devices...)
	flags.StringVar(&options.Plugin, "pjrt-plugin", "",
		"`PATH` of the PJRT plugin for xla (default: $BUCKETWARM_PJRT_PLUGIN)")
	flags.StringVar(&options.Model, "model", "",
		"Hugging Face `FOLDER` of a Llama model (default: a tiny one with seeded weights)")
	flags.Var((*byteSize)(&options.MemoryLimit), "memory-limit",
		"memory for weights, steps, graphs and the KV cache, as in 256MiB; it sets --kv-blocks")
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

// readyAt is a flag for a [warmup.ReadyAt].
type readyAt warmup.ReadyAt

func (r *readyAt) String() string { return string(*r) }
func (*readyAt) Type() string     { return "WHEN" }

func (r *readyAt) Set(text string) error {
	*r = readyAt(text)
	return warmup.ReadyAt(text).Validate()
}
