package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// resultOptions are the flags that say how bench and simulate sum up a run and where they save it.
type resultOptions struct {
	collector results.Collector
	output    results.Output // has no path if the run is not to be saved
	label     string
	save      bool
	dir       string
}

func (o *resultOptions) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var((*sloFlag)(&o.collector.SLO), "goodput",
		"bounds of a good request in milliseconds, as in ttft:500,tpot:50,e2el:9000")
	flags.Float64SliceVar(&o.collector.Percentiles, "metric-percentiles", nil, "`PERCENTILES` to report (default 90,99)")
	flags.StringVar(&o.label, "label", "", "`NAME` of the run in its results")
	flags.StringVar(&o.output.Path, "result-filename", "", "save the summary and a record of each request to `FILE`")
	flags.StringVar(&o.dir, "result-dir", "", "`FOLDER` of that file")
	flags.BoolVar(&o.save, "save-result", false, "save them, by default under a name with the date")
	flags.BoolVar(&o.save, "save-detailed", false, "the same as --save-result")
	flags.BoolVar(&o.output.Append, "append-result", false, "save them after the runs that the file has")
	addForceFlag(cmd, &o.output.Force)
	addJSONFlag(cmd)
}

// prepare works out the path, and finds now what would otherwise lose the results of a long run.
func (o *resultOptions) prepare(cmd *cobra.Command) error {
	for _, percent := range o.collector.Percentiles {
		inRange := percent >= 0 && percent <= 100 // NaN is not
		if !inRange {
			return fmt.Errorf("--metric-percentiles %v: want 0 to 100", percent)
		}
	}
	if o.output.Path == "" && (o.save || o.output.Append || o.dir != "") {
		o.output.Path = cmd.Name() + "-" + time.Now().Format(results.DateLayout) + ".json"
	}
	if o.output.Path == "" {
		return nil
	}
	if !filepath.IsAbs(o.output.Path) {
		o.output.Path = filepath.Join(o.dir, o.output.Path)
	}
	if err := checkOutput(cmd, o.output.Path); err != nil {
		return err
	}
	return o.output.Check()
}

// finish saves run with its records, and prints it without them, even if it could not be saved.
func (o *resultOptions) finish(cmd *cobra.Command, run results.Run) error {
	run.Label = o.label
	var saveErr error
	if o.output.Path != "" {
		// An interrupted run is saved too.
		saveErr = o.output.Write(context.WithoutCancel(cmd.Context()), run)
		if saveErr == nil {
			log := newLogger(cmd)
			log.Info().Str("path", o.output.Path).Msg("Saved the results")
		}
	}
	run.Records = nil
	return errors.Join(saveErr, printResult(cmd, run, func(w io.Writer) { describeRun(w, run) }))
}

func describeRun(w io.Writer, run results.Run) {
	if run.Simulation != nil {
		fmt.Fprintf(w, "Simulated with the cost model: %s\n\n", run.Cost)
	}
	fmt.Fprintf(w, "Requests\t%d completed, %d failed, in %.1f s\n", run.Completed, run.Failed, run.DurationSeconds)
	for _, cause := range run.Causes() {
		fmt.Fprintf(w, "\t%d: %s\n", cause.Requests, cause.Text)
	}
	if skipped := run.Skipped; skipped.Failed+skipped.TooLong > 0 {
		fmt.Fprintf(w, "Left out\t%d that failed in the trace, %d too long\n", skipped.Failed, skipped.TooLong)
	}
	fmt.Fprintf(w, "Tokens\t%d in, %d out\n", run.InputTokens, run.OutputTokens)
	fmt.Fprintf(w, "Throughput\t%.2f requests/s, %.1f output tokens/s, %.1f tokens/s in all\n",
		run.RequestThroughput, run.OutputThroughput, run.TokenThroughput)
	if run.RequestGoodput != nil {
		goodRequests := *run.RequestGoodput * run.DurationSeconds
		fmt.Fprintf(w, "Goodput\t%.2f requests/s (%.1f%% of the requests)\n",
			*run.RequestGoodput, 100*goodRequests/float64(max(1, run.Requests)))
	}
	if run.Client != nil {
		fmt.Fprintf(w, "Load\tup to %d requests in flight; sends %.2f ms late at p99\n",
			run.Client.PeakInFlight, run.Client.P99LateMillis)
	}
	if run.Simulation != nil {
		describeSimulation(w, *run.Simulation)
	}
	if run.Completed > 0 {
		describeLatencies(w, run.Summary)
	}
}

func describeSimulation(w io.Writer, s results.Simulation) {
	fmt.Fprintf(w, "Scheduler\t%d steps, busy %.1f%%, up to %d running and %d waiting, %d preemptions\n",
		s.Steps, s.BusyPct, s.PeakRunning, s.PeakWaiting, s.Preemptions)
	fmt.Fprintf(w, "KV cache\t%.1f%% used on average, %.1f%% at most; %d prompt tokens were cached\n",
		s.MeanKVPct, s.PeakKVPct, s.CachedTokens)
	fmt.Fprintf(w, "Buckets\t%d graphs, %.2f%% padding, %d steps without a bucket\n", s.Graphs, s.PaddingPct, s.Misses)
	fmt.Fprintf(w, "Compiles\t%d while serving, which stalled it for %.1f s\n", s.RuntimeCompiles, s.StallSeconds)
}

// describeLatencies writes a row for each metric, with dashes for one that nothing timed.
func describeLatencies(w io.Writer, summary results.Summary) {
	fmt.Fprint(w, "\nMilliseconds")
	for name := range summary.TTFT.All() {
		fmt.Fprintf(w, "\t%9s", name)
	}
	for _, metric := range summary.Metrics() {
		fmt.Fprint(w, "\n", metric.Label)
		for _, millis := range metric.All() {
			if metric.Known() {
				fmt.Fprintf(w, "\t%9.2f", millis)
			} else {
				fmt.Fprintf(w, "\t%9s", "-")
			}
		}
	}
	fmt.Fprintln(w)
}
