package server

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

func (s *Server) routes() http.Handler {
	mux := admin.Routes(s,
		gauge("sequences", "Sequences that are running or waiting.", func() int { return s.loop.Load().Sequences }),
		gauge("running_sequences", "Sequences that hold KV blocks.", func() int { return s.loop.Load().Running }),
		gauge("free_kv_blocks", "KV blocks that no sequence holds.", func() int { return s.loop.Load().FreeBlocks }),
	)
	mux.Handle("GET /health", admin.Readiness(s))
	mux.HandleFunc("GET /v1/models", s.listModels)
	mux.HandleFunc("POST /v1/completions", s.complete)
	return mux
}

func gauge(name, help string, value func() int) prometheus.Collector {
	options := prometheus.GaugeOpts{Namespace: admin.Namespace, Name: name, Help: help}
	return prometheus.NewGaugeFunc(options, func() float64 { return float64(value()) })
}

// modelList is the answer to GET /v1/models.
type modelList struct {
	Object string      `json:"object"`
	Data   []modelCard `json:"data"`
}

type modelCard struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	OwnedBy string `json:"owned_by"`
	// MaxModelLen is the longest request that is served. A small KV cache makes it less than the limit.
	MaxModelLen int `json:"max_model_len"`
}

func (s *Server) listModels(w http.ResponseWriter, _ *http.Request) {
	card := modelCard{
		ID:          s.runtimeConfig.Model,
		Object:      "model",
		OwnedBy:     "bucketwarm",
		MaxModelLen: scheduler.Longest(s.Rules().Limits()),
	}
	writeJSON(w, http.StatusOK, modelList{Object: "list", Data: []modelCard{card}})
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
	cache := r.Status()
	choice := r.Choice()
	return admin.Status{
		Rules:         s.Rules(),
		Buckets:       cache.Buckets,
		FromFile:      choice.FromFile,
		Criteria:      choice.Criteria,
		Cost:          choice.Cost,
		Expected:      choice.Expected,
		RestartGain:   r.RestartGain(),
		Warmed:        cache.Done,
		ToWarm:        cache.Total,
		ReadySeconds:  cache.ReadySeconds,
		WarmupSeconds: cache.WarmupSeconds,
		Graphs:        cache.Graphs,
		GraphBytes:    cache.GraphBytes,
		Misses:        cache.RuntimeCompiles,
	}
}

// Recording implements [admin.Source].
func (s *Server) Recording() (configfiles.Recording, bool) {
	r := s.runtime.Load()
	if r == nil {
		return configfiles.Recording{}, false
	}
	return r.Recording()
}
