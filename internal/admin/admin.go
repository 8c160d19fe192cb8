// Package admin serves the routes that an orchestrator and a monitor use: /livez, /readyz, /metrics
// and /usage. They are the same for the built-in engine and for a wrapped one.
package admin

import (
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Source is the engine that the routes describe. Its methods are called from any goroutine, and
// must not wait for a warmup or a step.
type Source interface {
	// Ready returns nil if the engine is warm and not draining, and otherwise the reason.
	Ready() error
	Status() Status
	// Recording returns the traffic so far, and whether /usage may give it out.
	Recording() (configfiles.Recording, bool)
}

// Routes returns a mux with the four routes, to which the caller may add its own. /metrics includes
// those of extra.
func Routes(source Source, extra ...prometheus.Collector) *http.ServeMux {
	registry := prometheus.NewRegistry()
	registry.MustRegister(extra...)
	registry.MustRegister(collector{source})

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.Handle("GET /readyz", Readiness(source))
	mux.HandleFunc("GET /usage", func(w http.ResponseWriter, _ *http.Request) {
		recording, ok := source.Recording()
		if !ok {
			http.Error(w, "nothing is being recorded: set BUCKETWARM_RECORD or VLLM_HPU_CALIBRATE_BUCKETS", http.StatusNotFound)
			return
		}
		w.Header().Set("Content-Type", "text/csv")
		w.Header().Set(configfiles.OriginHeader, recording.Header())
		_ = recording.WriteTable(w) // the client has left
	})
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
