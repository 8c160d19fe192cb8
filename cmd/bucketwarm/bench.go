package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/internal/traffic/bench"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// The flags of `vllm bench serve` that are accepted and have no effect. We need no tokenizer, always
// report every metric, and choose the sampling ourselves.
var (
	ignoredBenchValues = []string{
		"tokenizer", "tokenizer-mode", "percentile-metrics", "metadata", "request-id-prefix",
		"temperature", "top-p", "top-k", "min-p",
	}
	ignoredBenchSwitches = []string{"trust-remote-code", "skip-tokenizer-init", "disable-tqdm"}
)

type benchOptions struct {
	bench.Options
	pasted    bench.Pasted
	results   resultOptions
	ignoreEOS bool
}

func newBenchCommand() *cobra.Command {
	var o benchOptions
	o.Client.Timeout = loadgen.DefaultTimeout
	cmd := &cobra.Command{
		Use:   "bench --url URL [--trace FILE]",
		Short: "Send a workload to an OpenAI-compatible server, and measure its latency",
		Long: `Send a workload to an OpenAI-compatible server. Sends follow the clock, and latency counts from the
time that a request was due, so a stall cannot hide. Ctrl-C keeps the results so far. A key is taken
from OPENAI_API_KEY. The exit status is 1 if any request failed or the run was interrupted.

A vllm bench serve command runs with bucketwarm in place of vllm, and keeps its own defaults.`,
		Example: `  bucketwarm bench --url http://127.0.0.1:8000 --trace trace.csv --speed 2 --result-filename run.json
  bucketwarm bench --url http://127.0.0.1:8000 --backend openai-chat --concurrency 32 --duration 5m
  bucketwarm bench serve --port 8000 --dataset-name random --num-prompts 200 --max-concurrency 16`,
		Args: o.parseWords,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Client.URL, "url", "", "`URL` of the server; also --base-url")
	flags.StringVar(&o.Client.Model, "model", "", "`NAME` of the model (default: the first that the server lists)")
	flags.StringVar(&o.Backend, "backend", loadgen.CompletionsBackend,
		"`NAME` of the API: openai (completions) or openai-chat")
	flags.BoolVar(&o.Client.Text, "text-prompts", false, "send text to a server that takes no token ids")
	flags.BoolVar(&o.ignoreEOS, "ignore-eos", true, "ask for exactly the traced output length, and fail a shorter reply")
	flags.Var((*count)(&o.Warmups), "num-warmups", "requests to send first, which are not counted")
	flags.Var((*seconds)(&o.Client.Timeout), "timeout", "fail a request that takes longer")
	flags.Var((*seconds)(&o.Patience), "ready-check-timeout-sec", "wait this long for the server to complete a request")
	flags.Var((*count)(&o.Workload.MaxModelLen), "max-model-len",
		"leave out longer requests (default: the server's, if it lists one)")
	o.addPastedFlags(cmd)
	addWorkloadFlags(cmd, &o.Workload)
	o.results.addFlags(cmd)
	return cmd
}

// addPastedFlags adds the flags that only a pasted `vllm bench serve` command needs.
func (o *benchOptions) addPastedFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&o.pasted.Host, "host", "", "`NAME` of the server, in place of --url (default 127.0.0.1)")
	flags.Var((*count)(&o.pasted.Port), "port", "its port, in place of --url (default 8000)")
	flags.StringVar(&o.pasted.Endpoint, "endpoint", "", "`PATH` of the API: /v1/completions or /v1/chat/completions")
	flags.StringVar(&o.pasted.ServedModel, "served-model-name", "", "`NAME` of the model in requests, if not --model")
	flags.StringVar(&o.pasted.Dataset, "dataset-name", "",
		"`NAME` of a workload with vLLM's defaults: random, sharegpt or burstgpt")
	for _, name := range ignoredBenchValues {
		flags.String(name, "", "")
		flags.Lookup(name).Hidden = true
	}
	for _, name := range ignoredBenchSwitches {
		flags.Bool(name, false, "")
		flags.Lookup(name).Hidden = true
	}
}

// parseWords takes the words of a pasted command that are not flags: serve, and the further values
// of the flags that take several in vLLM. It then completes the options from that command, so that
// a missing address is reported with the usage.
func (o *benchOptions) parseWords(cmd *cobra.Command, words []string) error {
	flags := cmd.Flags()
	for i, word := range words {
		switch {
		case i == 0 && word == "serve":
			o.pasted.Serve = true
		case flags.Changed("metadata") && strings.Contains(word, "="):
		case flags.Changed("goodput") && strings.Contains(word, ":"):
			if err := flags.Set("goodput", word); err != nil {
				return err
			}
		default:
			return fmt.Errorf("unexpected argument %q", word)
		}
	}
	return o.Adopt(o.pasted)
}

func (o *benchOptions) run(cmd *cobra.Command) error {
	if err := o.results.prepare(cmd); err != nil {
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	log := newLogger(cmd)
	warnOfIgnoredFlags(cmd)

	display := newBenchProgress(cmd, o.Workload.Duration)
	o.OnStart = display.start
	o.Client.OnRecord = display.add
	o.Client.StopAtEOS = !o.ignoreEOS
	o.Client.APIKey = os.Getenv("OPENAI_API_KEY")
	o.RepeatPrompts = cmd.Flags().Changed("seed")
	o.Collector = &o.results.collector
	test, err := bench.Prepare(ctx, o.Options)
	if err != nil {
		return err
	}
	defer test.Close()

	run, err := test.Run(ctx)
	display.bar.Clear()
	for _, caveat := range run.Caveats() {
		log.Warn().Msg("The run " + caveat)
	}
	if err := errors.Join(err, o.results.finish(cmd, run)); err != nil {
		return err
	}
	if run.Failed > 0 || run.Client.Interrupted {
		return exitNegative
	}
	return nil
}

func warnOfIgnoredFlags(cmd *cobra.Command) {
	var given []string
	for _, names := range [][]string{ignoredBenchValues, ignoredBenchSwitches} {
		for _, name := range names {
			if cmd.Flags().Changed(name) {
				given = append(given, "--"+name)
			}
		}
	}
	if len(given) > 0 {
		log := newLogger(cmd)
		log.Warn().Msg("These flags have no effect here: " + strings.Join(given, ", "))
	}
}

// benchLogInterval is how often progress is logged where no bar can be drawn.
const benchLogInterval = 10 * time.Second

// benchProgress draws a bar on a terminal, and logs a line now and then elsewhere.
type benchProgress struct {
	log                 zerolog.Logger
	bar                 *progress.Bar
	total, done, failed int
	duration            time.Duration // the measure of a run that has no total
	started             time.Time
	logged              time.Duration // since the start
}

func newBenchProgress(cmd *cobra.Command, duration time.Duration) *benchProgress {
	p := &benchProgress{log: newLogger(cmd), duration: duration}
	if isTerminal(cmd.ErrOrStderr()) {
		p.bar = progress.New(cmd.ErrOrStderr(), "bench")
	}
	return p
}

func (p *benchProgress) start(requests []workload.Request) {
	p.started = time.Now()
	p.total = len(requests)
	if p.total > 0 {
		lastArrival := requests[p.total-1].Arrival.Round(time.Second)
		p.log.Info().Int("requests", p.total).Stringer("last_arrival", lastArrival).Msg("Sending")
	}
}

func (p *benchProgress) add(record results.Record) {
	p.done++
	if record.Error != "" {
		p.failed++
		if p.failed == 1 {
			p.log.Warn().Int("request", record.ID).Msgf("A request failed: %s", record.Error)
		}
	}
	elapsed := time.Since(p.started)
	switch {
	case p.bar != nil && p.total > 0:
		p.bar.Update(p.done, p.total, fmt.Sprintf("requests, %d failed", p.failed))
	case p.bar != nil:
		label := fmt.Sprintf("s, %d requests, %d failed", p.done, p.failed)
		p.bar.Update(int(elapsed.Seconds()), int(p.duration.Seconds()), label)
	case elapsed-p.logged >= benchLogInterval:
		p.logged = elapsed
		p.log.Info().Int("done", p.done).Int("failed", p.failed).Msg("Sending")
	}
}
