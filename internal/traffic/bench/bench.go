// Package bench runs one load test from start to end: it waits for the server, warms it, sends a
// workload with package loadgen, and sums up the replies as a run of package results.
//
// [Options.Adopt] lets a command line that was written for `vllm bench serve` mean the same here.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// GCPercent is the garbage collector's setting during a test. It trades memory for punctual sends,
// since a collection scans the stack of every open stream.
const GCPercent = 800

// Options describe a load test.
type Options struct {
	Workload workload.Spec
	// Client says where and how to send. Its Pace and Seed follow from the other options.
	Client loadgen.Config
	// Backend is [loadgen.CompletionsBackend] or [loadgen.ChatBackend]. As in other benchmarks, the
	// name of an engine means completions too.
	Backend string
	// RepeatPrompts draws the prompts from the workload's seed. Otherwise each run has new ones,
	// since a server that had the last run's in its cache would seem faster than it is.
	RepeatPrompts bool

	// Patience is how long to wait for the server to complete a request. Zero means not to ask.
	Patience time.Duration
	// Warmups is the number of requests to send first, which are not counted.
	Warmups int

	// Collector sums up the records, with its SLO and percentiles.
	Collector *results.Collector
	// OnStart, if set, is given the requests just before the first is sent. They are nil if only
	// a duration ends the test.
	OnStart func(requests []workload.Request)
}

// Test is a load test that has its server and its workload, and is ready to run.
type Test struct {
	options  Options
	client   *loadgen.Client
	workload *workload.Workload
	loaded   []workload.Request // nil if the workload is endless
}

// Prepare connects to the server, reads the workload and sends the warmups. A fault in the
// workload shows now, before any of it is sent. The caller closes the test.
func Prepare(ctx context.Context, options Options) (*Test, error) {
	config, err := options.clientConfig()
	if err != nil {
		return nil, err
	}
	if err := options.Workload.Validate(); err != nil {
		return nil, err
	}
	client, err := loadgen.Await(ctx, config, options.Patience)
	if err != nil {
		return nil, err
	}
	options.Workload.MaxModelLen = cmp.Or(options.Workload.MaxModelLen, client.MaxModelLen)
	test := &Test{options: options, client: client}
	if err := test.loadAndWarm(ctx); err != nil {
		test.Close()
		return nil, err
	}
	return test, nil
}

func (o Options) clientConfig() (loadgen.Config, error) {
	isAPI := o.Backend == loadgen.CompletionsBackend || o.Backend == loadgen.ChatBackend
	if !isAPI && !slices.Contains(known.Names(), o.Backend) {
		return loadgen.Config{}, fmt.Errorf("unknown --backend %q: want %s or %s",
			o.Backend, loadgen.CompletionsBackend, loadgen.ChatBackend)
	}
	config := o.Client
	config.Chat = o.Backend == loadgen.ChatBackend
	config.Pace = o.Workload.Pace()
	config.Seed = rand.Uint64()
	if o.RepeatPrompts {
		config.Seed = o.Workload.Seed
	}
	return config, nil
}

func (t *Test) loadAndWarm(ctx context.Context) error {
	spec := t.options.Workload
	var err error
	if spec.Endless() {
		// Such a workload is read once for the warmups and again for the run.
		spec, err = spec.Hold()
		t.workload = workload.New(spec)
	} else {
		t.workload = workload.New(spec)
		t.loaded, err = t.workload.Load()
	}
	if err != nil {
		return err
	}
	for first := range t.requests() {
		err = t.client.Warm(ctx, first, t.options.Warmups)
		break
	}
	return errors.Join(err, t.workload.Err())
}

func (t *Test) requests() iter.Seq[workload.Request] {
	if t.loaded == nil {
		return t.workload.All()
	}
	return slices.Values(t.loaded)
}

// Run sends the workload. If ctx ends first, the run has the requests that had ended and says that
// it was interrupted. The run is worth keeping even if there is an error.
func (t *Test) Run(ctx context.Context) (results.Run, error) {
	previous := debug.SetGCPercent(GCPercent)
	defer debug.SetGCPercent(previous)
	if t.options.OnStart != nil {
		t.options.OnStart(t.loaded)
	}
	start := time.Now()
	records, interruption := t.client.Run(ctx, t.requests())

	collector := cmp.Or(t.options.Collector, new(results.Collector))
	for _, record := range records {
		collector.Add(record)
	}
	run := results.NewRun(t.client.Backend(), t.options.Workload, t.workload.Skipped, collector.Summary())
	run.Date = start.Format(results.DateLayout)
	run.Model = t.client.Model
	run.Records = records
	run.Client = results.ClientOf(records)
	run.Client.Interrupted = interruption != nil
	return run, t.workload.Err()
}

// Close closes the connections to the server.
func (t *Test) Close() { t.client.Close() }
