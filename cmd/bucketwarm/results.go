package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// resultOptions are how bench and simulate sum up a run and where they save it.
type resultOptions struct {
	collector results.Collector
	label     string
	save      bool
	dir, path string
}

func (o *resultOptions) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var((*sloFlag)(&o.collector.SLO), "goodput", "bounds of a good request in milliseconds, as in ttft:500,tpot:50,e2el:9000")
	flags.Float64SliceVar(&o.collector.Percentiles, "metric-percentiles", nil, "`PERCENTILES` to report (default 90,99)")
	flags.StringVar(&o.label, "label", "", "`NAME` of the run in its results")
	flags.StringVar(&o.path, "result-filename", "", "save the summary and a record of each request to `FILE`, as JSON")
	flags.StringVar(&o.dir, "result-dir", "", "`FOLDER` of that file")
	flags.BoolVar(&o.save, "save-result", false, "save them, by default under a name with the date")
	flags.BoolVar(&o.save, "save-detailed", false, "the same as --save-result")
	addJSONFlag(cmd)
}

// prepare settles the path, and finds now what would otherwise lose the results of a long run.
func (o *resultOptions) prepare(cmd *cobra.Command) error {
	for _, p := range o.collector.Percentiles {
		if !(p >= 0 && p <= 100) {
			return fmt.Errorf("--metric-percentiles %v: want 0 to 100", p)
		}
	}
	if o.path == "" && (o.save || o.dir != "") {
		o.path = cmd.Name() + "-" + time.Now().Format(dateLayout) + ".json"
	}
	if o.path == "" {
		return nil
	}
	if !filepath.IsAbs(o.path) {
		o.path = filepath.Join(o.dir, o.path)
	}
	return checkOutput(cmd, o.path)
}

// checkOutput refuses a path that cannot be written, or that is one of the command's inputs.
func checkOutput(cmd *cobra.Command, path string) error {
	if path == "-" {
		return fmt.Errorf("%s prints its result on standard output: name a file in place of -", cmd.Name())
	}
	for _, name := range []string{"trace", "buckets", "cost"} {
		value, _ := cmd.Flags().GetString(name)
		if sameFile(value, path) {
			return fmt.Errorf("%s is the input of --%s: write to another file", path, name)
		}
	}
	return atomicfile.CheckWritable(path)
}

// dateLayout is that of vLLM's results.
const dateLayout = "20060102-150405"

// finish prints run without its records, and saves it with them.
func (o *resultOptions) finish(cmd *cobra.Command, run results.Run) error {
	run.Label = o.label
	var err error
	if o.path != "" {
		if err = results.WriteFile(o.path, run); err == nil {
			log := newLogger(cmd)
			log.Info().Str("path", o.path).Msg("Saved the results")
		}
	}
	run.Records = nil
	return errors.Join(err, printResult(cmd, run, func(w io.Writer) { describeRun(w, run) }))
}

func describeRun(w io.Writer, run results.Run) {
	if run.Engine != nil {
		fmt.Fprintf(w, "Simulated with the cost model: %s\n\n", run.Cost)
	}
	fmt.Fprintf(w, "Requests\t%d completed, %d failed, in %.1f s\n", run.Completed, run.Failed, run.DurationSeconds)
	for _, cause := range slices.SortedFunc(maps.Keys(run.Failures), func(a, b string) int { return cmp.Or(run.Failures[b]-run.Failures[a], cmp.Compare(a, b)) }) {
		fmt.Fprintf(w, "\t%d: %s\n", run.Failures[cause], cause)
	}
	if s := run.Skipped; s.Failed+s.TooLong > 0 {
		fmt.Fprintf(w, "Left out\t%d that failed in the trace, %d too long\n", s.Failed, s.TooLong)
	}
	fmt.Fprintf(w, "Tokens\t%d in, %d out\n", run.InputTokens, run.OutputTokens)
	fmt.Fprintf(w, "Throughput\t%.2f requests/s, %.1f output tokens/s, %.1f tokens/s in all\n", run.RequestThroughput, run.OutputThroughput, run.TokenThroughput)
	if good := run.RequestGoodput; good != nil {
		fmt.Fprintf(w, "Goodput\t%.2f requests/s (%.1f%% of the requests)\n", *good, 100**good*run.DurationSeconds/float64(max(1, run.Requests)))
	}
	if c := run.Client; c != nil {
		fmt.Fprintf(w, "Load\tup to %d requests in flight; sends %.2f ms late at p99\n", c.PeakInFlight, c.P99LateMillis)
	}
	if e := run.Engine; e != nil {
		fmt.Fprintf(w, "Scheduler\t%d steps, busy %.1f%%, up to %d running and %d waiting, %d preemptions\n", e.Steps, e.BusyPct, e.PeakRunning, e.PeakWaiting, e.Preemptions)
		fmt.Fprintf(w, "KV cache\t%.1f%% used on average, %.1f%% at most; %d prompt tokens were cached\n", e.MeanKVPct, e.PeakKVPct, e.CachedTokens)
		fmt.Fprintf(w, "Buckets\t%d graphs, %.2f%% padding, %d steps without a bucket\n", e.Graphs, e.PaddingPct, e.Misses)
		fmt.Fprintf(w, "Compiles\t%d while serving, which stalled it for %.1f s\n", e.RuntimeCompiles, e.StallSeconds)
	}
	if run.Completed == 0 {
		return
	}
	fmt.Fprint(w, "\nMilliseconds")
	for name := range run.TTFT.All() {
		fmt.Fprintf(w, "\t%9s", name)
	}
	for _, metric := range run.Metrics() {
		fmt.Fprint(w, "\n", metric.Label)
		for _, millis := range metric.All() {
			fmt.Fprintf(w, "\t%9.2f", millis)
		}
	}
	fmt.Fprintln(w)
}

// sloFlag adds bounds like ttft:500 to an SLO.
type sloFlag results.SLO

func (*sloFlag) String() string { return "" }
func (*sloFlag) Type() string   { return "BOUNDS" }

func (s *sloFlag) Set(text string) error {
	bounds := map[string]*time.Duration{"ttft": &s.TTFT, "tpot": &s.TPOT, "e2el": &s.E2EL}
	for pair := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		name, value, _ := strings.Cut(strings.ToLower(pair), ":")
		millis, err := table.ParseFloat(value)
		if bounds[name] == nil || err != nil || millis < 1e-3 || millis > 1e12 {
			return errors.New("want ttft, tpot or e2el, a colon, and milliseconds above 0")
		}
		*bounds[name] = time.Duration(millis * float64(time.Millisecond))
	}
	return nil
}
