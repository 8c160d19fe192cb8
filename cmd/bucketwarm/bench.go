package main

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// progressInterval is how often progress is logged where no bar can be drawn.
const progressInterval = 10 * time.Second

// benchGCPercent trades memory for punctual sends: a collection scans the stacks of every open stream.
const benchGCPercent = 800

type benchOptions struct {
	resultOptions
	spec      workload.Spec
	config    loadgen.Config
	backend   string
	ignoreEOS bool
	warmups   int
	readiness time.Duration
}

func newBenchCommand() *cobra.Command {
	o := benchOptions{config: loadgen.Config{Timeout: loadgen.DefaultTimeout}}
	cmd := &cobra.Command{
		Use:   "bench --url URL [--trace FILE]",
		Short: "Send a workload to an OpenAI-compatible server, and measure its latency",
		Long: `Send a workload to an OpenAI-compatible server. Sends follow the clock, and latency counts from the
time that a request was due, so a stall cannot hide. Ctrl-C keeps the results so far. A key is taken
from OPENAI_API_KEY. The exit status is 1 if any request failed or the run was interrupted.`,
		Example: `  bucketwarm bench --url http://127.0.0.1:8000 --trace trace.csv --speed 2 --result-filename run.json
  bucketwarm bench --url http://127.0.0.1:8000 --backend openai-chat --concurrency 32 --duration 5m`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.config.URL, "url", "", "`URL` of the server; also --base-url")
	flags.StringVar(&o.config.Model, "model", "", "`NAME` of the model (default: the first that the server lists)")
	flags.StringVar(&o.backend, "backend", loadgen.CompletionsBackend, "`NAME` of the API: openai (completions) or openai-chat")
	flags.BoolVar(&o.config.Text, "text-prompts", false, "send text to a server that takes no token ids")
	flags.BoolVar(&o.ignoreEOS, "ignore-eos", true, "ask for exactly the traced output length, and fail a shorter reply")
	flags.Var((*count)(&o.warmups), "num-warmups", "requests to send first, which are not counted")
	flags.Var((*seconds)(&o.config.Timeout), "timeout", "fail a request that takes longer")
	flags.Var((*seconds)(&o.readiness), "ready-check-timeout-sec", "wait this long for the server to complete a request")
	flags.Var((*count)(&o.spec.MaxModelLen), "max-model-len", "leave out longer requests (default: the server's, if it lists one)")
	addWorkloadFlags(cmd, &o.spec)
	o.addFlags(cmd)
	cobra.CheckErr(cmd.MarkFlagRequired("url"))
	return cmd
}

func (o *benchOptions) run(cmd *cobra.Command) error {
	if o.backend != loadgen.CompletionsBackend && o.backend != loadgen.ChatBackend && o.backend != "vllm" {
		return fmt.Errorf("unknown --backend %q: want %s or %s", o.backend, loadgen.CompletionsBackend, loadgen.ChatBackend)
	}
	if err := o.prepare(cmd); err != nil {
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()

	o.config.Chat, o.config.StopAtEOS = o.backend == loadgen.ChatBackend, !o.ignoreEOS
	o.config.APIKey, o.config.Pace = os.Getenv("OPENAI_API_KEY"), o.spec.Pace()
	// A server that still had the prompts of the last run in its cache would seem faster than it is.
	if o.config.Seed = o.spec.Seed; !cmd.Flags().Changed("seed") {
		o.config.Seed = rand.Uint64()
	}
	watch := newBenchProgress(cmd, o.spec.Duration)
	o.config.OnRecord = watch.add
	client, err := loadgen.Await(ctx, o.config, o.readiness)
	if err != nil {
		return err
	}
	defer client.Close()

	o.spec.MaxModelLen = cmp.Or(o.spec.MaxModelLen, client.MaxModelLen)
	source := workload.New(o.spec)
	requests, err := o.load(source, watch)
	if err != nil {
		return err
	}
	for first := range requests {
		err = client.Warm(ctx, first, o.warmups)
		break
	}
	if err = errors.Join(err, source.Err()); err != nil {
		return err
	}

	defer debug.SetGCPercent(debug.SetGCPercent(benchGCPercent))
	watch.start = time.Now()
	records, interrupted := client.Run(ctx, requests)
	watch.bar.Clear()
	for _, r := range records {
		o.collector.Add(r)
	}
	run := results.NewRun(client.Backend(), o.spec, source.Skipped, o.collector.Summary())
	run.Date, run.Model, run.Records, run.Client = watch.start.Format(dateLayout), client.Model, records, results.ClientOf(records)
	run.Client.Interrupted = interrupted != nil
	warnOfClient(cmd, run.Client)
	if err := errors.Join(o.finish(cmd, run), source.Err()); err != nil {
		return err
	}
	if run.Failed > 0 || interrupted != nil {
		return exitNegative
	}
	return nil
}

// load reads the whole workload if it has an end, so that a fault in it shows before any is sent.
func (o *benchOptions) load(source *workload.Workload, watch *benchProgress) (iter.Seq[workload.Request], error) {
	if o.spec.Endless() {
		return source.All(), nil
	}
	requests, err := source.Load()
	if watch.total = len(requests); err == nil {
		watch.log.Info().Int("requests", len(requests)).Stringer("last_arrival", requests[len(requests)-1].Arrival.Round(time.Second)).Msg("Sending")
	}
	return slices.Values(requests), err
}

func warnOfClient(cmd *cobra.Command, c *results.Client) {
	log := newLogger(cmd)
	if c.Bottleneck {
		log.Warn().Msgf("bench itself is a bottleneck: its sends were %.1f ms late at p99, which the latencies include. Give it more CPU or less load", c.P99LateMillis)
	}
	if c.Resized > 0 {
		log.Warn().Msgf("The server counted %d prompts at another length than the trace has; the results have its counts", c.Resized)
	}
	if c.Interrupted {
		log.Warn().Msg("Interrupted: the results lack the requests that were in flight, which tend to be the slow ones")
	}
}

// benchProgress draws a bar on a terminal, and logs a line now and then elsewhere.
type benchProgress struct {
	log                 zerolog.Logger
	bar                 *progress.Bar
	total, done, failed int
	duration            time.Duration // the measure of a run that has no total
	start               time.Time
	logged              time.Duration
}

func newBenchProgress(cmd *cobra.Command, duration time.Duration) *benchProgress {
	p := &benchProgress{log: newLogger(cmd), duration: duration}
	if isTerminal(cmd.ErrOrStderr()) {
		p.bar = progress.New(cmd.ErrOrStderr(), "bench")
	}
	return p
}

func (p *benchProgress) add(r results.Record) {
	if p.done++; r.Error != "" {
		if p.failed++; p.failed == 1 {
			p.log.Warn().Int("request", r.ID).Msgf("A request failed: %s", r.Error)
		}
	}
	switch elapsed := time.Since(p.start); {
	case p.bar != nil && p.total > 0:
		p.bar.Update(p.done, p.total, fmt.Sprintf("requests, %d failed", p.failed))
	case p.bar != nil:
		p.bar.Update(int(elapsed.Seconds()), int(p.duration.Seconds()), fmt.Sprintf("s, %d requests, %d failed", p.done, p.failed))
	case elapsed-p.logged >= progressInterval:
		p.logged = elapsed
		p.log.Info().Int("done", p.done).Int("failed", p.failed).Msg("Sending")
	}
}
