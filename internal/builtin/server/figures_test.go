package server

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// BenchmarkReadyEarly measures on xla how soon four starts are ready: the default set and a plan, each
// at cover and at all. The plan's early start serves Azure's conversation trace until the rest is warm,
// and its latency is set beside that of the same requests on the warm default set.
//
// It replays in real time, so it needs an idle machine. With -v, each start is logged as it goes.
func BenchmarkReadyEarly(b *testing.B) {
	plugin := os.Getenv("BUCKETWARM_PJRT_PLUGIN")
	if plugin == "" {
		b.Skip("needs the path of a PJRT plugin in BUCKETWARM_PJRT_PLUGIN")
	}
	requests := must(workload.New(workload.Spec{
		Trace:       sharedtest.Path(b, "traces", "azure", "AzureLLMInferenceTrace_conv.csv"),
		Requests:    400,
		MaxModelLen: builtin.DefaultLimits().MaxModelLen,
	}).Load())

	for b.Loop() {
		defaultEarly := startOnXLA(b, plugin, warmup.ReadyAtCover)
		defaultEarly.stop(b)

		defaultWhole := startOnXLA(b, plugin, warmup.ReadyAtAll)
		whenWarm := defaultWhole.replay(b, requests, func() bool { return true })
		planned := "VLLM_HPU_BUCKET_CFG=" + defaultWhole.savePlan(b)
		defaultWhole.stop(b)

		planWhole := startOnXLA(b, plugin, warmup.ReadyAtAll, planned)
		planWhole.stop(b)

		planEarly := startOnXLA(b, plugin, warmup.ReadyAtCover, planned)
		whilePlanWarms := planEarly.replayUntilWarm(b, requests)
		planEarly.stop(b)

		defaultWhole.report(b, "default-all", defaultWhole)
		planWhole.report(b, "plan-all", defaultWhole)
		planEarly.report(b, "plan-cover", defaultWhole)
		b.ReportMetric(defaultEarly.ready.Seconds(), "default-cover:ready-s")
		reportLatency(b, "plan-cover", whilePlanWarms, whenWarm)
	}
}

// timedStart is a server, with the time from its creation until it took requests.
type timedStart struct {
	*running
	ready time.Duration
	atEnd warmup.Status
}

func startOnXLA(b *testing.B, plugin string, readyAt warmup.ReadyAt, environ ...string) *timedStart {
	config := configFor(environ...)
	config.Decoder = decoder.Options{Device: "xla", Plugin: plugin}
	config.MaxQueue = DefaultMaxQueue
	config.ReadyAt = readyAt

	began := time.Now()
	r := launch(b, must(New(config)))
	failed := make(chan error, 1)
	go func() { failed <- r.wait() }()
	select {
	case <-r.Warm():
	case err := <-failed:
		b.Fatal(err)
	}
	ready := time.Since(began)
	b.Logf("%d buckets, ready at %s after %v", len(r.Status().Buckets), readyAt, ready)
	return &timedStart{running: r, ready: ready}
}

func (s *timedStart) stop(b *testing.B) {
	s.atEnd = s.runtime.Load().Status()
	s.shutdown()
	if err := s.wait(); err != nil {
		b.Fatal(err)
	}
}

func (s *timedStart) replayUntilWarm(b *testing.B, requests []workload.Request) []results.Record {
	return s.replay(b, requests, func() bool { return s.runtime.Load().Status().Warming })
}

// replay sends each request at its arrival time for as long as goOn holds, and waits for every answer.
func (s *timedStart) replay(b *testing.B, requests []workload.Request, goOn func() bool) []results.Record {
	records := make([]results.Record, len(requests))
	began := time.Now()
	sent := 0
	var clients sync.WaitGroup
	for i, request := range requests {
		due := began.Add(request.Arrival)
		time.Sleep(time.Until(due))
		if !goOn() {
			break
		}
		sent++
		clients.Go(func() {
			body := fmt.Sprintf(`{"prompt": %q, "max_tokens": %d, "temperature": 0, "stream": true}`,
				strings.Repeat("a", request.Input), request.Output)
			response := s.open(body) //nolint:bodyclose // readReply closes it
			records[i] = results.Record{OutputTokens: request.Output, TTFT: time.Since(due)}
			if got := readReply(response); !got.is(http.StatusOK, "[DONE]") {
				b.Errorf("request %d failed with status %d", i, got.status)
			}
			records[i].Latency = time.Since(due)
		})
	}
	clients.Wait()
	return records[:sent]
}

// savePlan plans from the traffic and times so far, and returns the path of the bucket file.
func (s *timedStart) savePlan(b *testing.B) string {
	recording, _ := s.Recording()
	criteria := bucketing.Criteria{Cost: costfit.FromTimes(recording.Times, s.Rules().Limits().BlockSize)}
	planned := must(plan.Plan(s.Rules(), recording.Usage, plan.Options{Criteria: criteria}))
	file := configfiles.File{Origin: recording.Origin, Buckets: planned.Buckets, Planned: true, Criteria: criteria}
	path := filepath.Join(b.TempDir(), "plan.yaml")
	if err := configfiles.WriteFile(path, file); err != nil {
		b.Fatal(err)
	}
	return path
}

func (s *timedStart) report(b *testing.B, name string, baseline *timedStart) {
	b.ReportMetric(s.ready.Seconds(), name+":ready-s")
	b.ReportMetric(baseline.ready.Seconds()/s.ready.Seconds(), name+":times-sooner")
	b.ReportMetric(s.atEnd.WarmupSeconds, name+":warm-s")
	b.ReportMetric(float64(s.atEnd.Graphs), name+":graphs")
	b.ReportMetric(float64(s.atEnd.RuntimeCompiles), name+":misses")
}

// reportLatency reports the requests of an early start, and the same ones on the warm default set.
func reportLatency(b *testing.B, name string, early, whenWarm []results.Record) {
	b.ReportMetric(float64(len(early)), name+":requests")
	for label, records := range map[string][]results.Record{name: early, name + "-baseline": whenWarm[:len(early)]} {
		summary := results.Summarize(records)
		b.ReportMetric(summary.TTFT.Mean, label+":mean-ttft-ms")
		b.ReportMetric(summary.E2EL.Mean, label+":mean-latency-ms")
		b.ReportMetric(summary.E2EL.Percentiles[99], label+":p99-latency-ms")
	}
}
