// Package admin serves the routes that an orchestrator, a monitor and an operator use: /livez,
// /readyz, /metrics, /usage and /report. They are the same for the built-in engine and for a wrapped
// one, either of which is a [Source].
package admin

import (
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Source is the engine that the routes describe. Its methods are called from any goroutine, and
// must not wait for a warmup or a step.
type Source interface {
	// Ready returns nil if the engine takes requests, and otherwise the reason.
	Ready() error
	Status() Status
	// Recording returns the traffic so far, and whether /usage may give it out.
	Recording() (configfiles.Recording, bool)
}

// Status is the state of an engine at one moment. What the engine does not tell stays zero.
type Status struct {
	// Rules and Buckets are those in force. Rules is nil while they are unknown.
	Rules   bucketing.Rules
	Buckets bucketing.Set

	// FromFile, Criteria, Cost and Expected are those of the calibrate.Choice that gave Buckets.
	FromFile bool
	Criteria bucketing.Criteria
	Cost     *bucketing.CostModel
	Expected bucketing.Usage
	// RestartGain is the share of mean request latency that a restart on a new plan would save, from
	// 0 to 1. It is nil while that is unknown.
	RestartGain *float64

	// Warmed of ToWarm buckets are done.
	Warmed, ToWarm int
	// ReadySeconds is the part of the warmup that came before the engine was ready, where it can be
	// ready early. WarmupSeconds is all of it.
	ReadySeconds, WarmupSeconds float64
	Graphs                      int
	GraphBytes                  int64
	// Misses is the number of graphs that were compiled while a request waited.
	Misses int
	// Mismatches is the number of ways in which the engine's buckets or limits are not the file's.
	Mismatches int
}

// Routes returns a mux with the admin routes, to which the caller may add its own. /metrics includes
// those of extra.
func Routes(source Source, extra ...prometheus.Collector) *http.ServeMux {
	registry := prometheus.NewRegistry()
	registry.MustRegister(extra...)
	registry.MustRegister(&collector{source: source})

	mux := http.NewServeMux()
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.Handle("GET /readyz", Readiness(source))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /usage", usage(source))
	mux.Handle("GET /report", liveReport(source))
	return mux
}

// Readiness is the handler of /readyz.
func Readiness(source Source) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := source.Ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

func usage(source Source) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		recording, saved := source.Recording()
		if !saved {
			const advice = "nothing is being recorded: give --auto, or set BUCKETWARM_RECORD or VLLM_HPU_CALIBRATE_BUCKETS"
			http.Error(w, advice, http.StatusNotFound)
			return
		}
		recording.ServeHTTP(w, r)
	}
}
