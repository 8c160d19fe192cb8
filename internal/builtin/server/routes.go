package server

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
)

func (s *Server) routes() http.Handler {
	gauge := func(name, help string, value func() int) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Namespace: "bucketwarm", Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	mux := admin.Routes(s,
		gauge("sequences", "Sequences that are running or waiting.", func() int { return s.engine.Load().Sequences }),
		gauge("running_sequences", "Sequences that hold KV blocks.", func() int { return s.engine.Load().Running }),
		gauge("free_kv_blocks", "KV blocks that no sequence holds.", func() int { return s.engine.Load().FreeBlocks }),
	)
	mux.Handle("GET /health", admin.Readiness(s))
	mux.HandleFunc("GET /v1/models", s.listModels)
	mux.HandleFunc("POST /v1/completions", s.complete)
	return mux
}

func (s *Server) listModels(w http.ResponseWriter, _ *http.Request) {
	type model struct {
		ID          string `json:"id"`
		Object      string `json:"object"`
		Created     int64  `json:"created"`
		OwnedBy     string `json:"owned_by"`
		MaxModelLen int    `json:"max_model_len"`
	}
	writeJSON(w, http.StatusOK, struct {
		Object string  `json:"object"`
		Data   []model `json:"data"`
	}{"list", []model{{ID: s.runtimeConfig.Model, Object: "model", OwnedBy: "bucketwarm", MaxModelLen: s.Rules().Limits().MaxModelLen}}})
}

// Ready implements [admin.Source].
func (s *Server) Ready() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refusal
}

// Status implements [admin.Source].
func (s *Server) Status() admin.Status {
	r := s.runtime.Load()
	if r == nil {
		return admin.Status{}
	}
	status, choice := r.Status(), r.Choice()
	return admin.Status{
		Rules: s.Rules(), Buckets: status.Buckets, FromFile: choice.FromFile, PlannedPaddingPct: choice.PlannedPaddingPct,
		Warmed: status.Done, ToWarm: status.Total, WarmupSeconds: status.WarmupSeconds,
		Graphs: status.Graphs, GraphBytes: status.GraphBytes, Misses: status.RuntimeCompiles,
	}
}

// Recording implements [admin.Source].
func (s *Server) Recording() (configfiles.Recording, bool) {
	if r := s.runtime.Load(); r != nil {
		return r.Recording()
	}
	return configfiles.Recording{}, false
}
