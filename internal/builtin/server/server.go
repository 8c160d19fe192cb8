// Package server is the built-in engine as a process: it loads the model, warms the buckets, serves
// OpenAI's completions and the admin routes, and drains.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/engine"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// The defaults of a [Config].
const (
	DefaultMaxQueue = 4096
	// DefaultDrainTimeout leaves time to save within the 30 s that Kubernetes gives a pod.
	DefaultDrainTimeout = 20 * time.Second
)

// Backend compiles the decoder's graphs.
type Backend = device.Backend[decoder.Batch, decoder.Logits]

type runtime = calibrate.Runtime[decoder.Batch, decoder.Logits]

// Config describes a [Server].
type Config struct {
	Env configfiles.Env
	// Decoder's limits may be partly zero. Its MemoryLimit, if set, gives the KV blocks.
	Decoder decoder.Options
	// Ranks is the number of copies of the model that run every step. Zero means one.
	Ranks int
	// MaxQueue is how many sequences may wait.
	MaxQueue int
	// DrainTimeout is how long the requests in flight get to finish.
	DrainTimeout time.Duration
	Strict       bool

	Log        zerolog.Logger
	OnProgress func(warmup.Progress)
	// Observe, if set, wraps the backend of the first rank.
	Observe func(Backend) Backend
}

// Server serves once.
type Server struct {
	config        Config
	runtimeConfig calibrate.Config
	engine        *engine.Engine
	runtime       atomic.Pointer[runtime] // nil while the model loads
	warm          chan struct{}

	mu       sync.Mutex
	refusal  error // why no request is taken now
	requests sync.WaitGroup
}

// New settles the limits. It does not load the model yet.
func New(config Config) (*Server, error) {
	config.Decoder.Plugin = cmp.Or(config.Decoder.Plugin, config.Env.PJRTPlugin)
	size, err := settle(config.Env, config.Decoder)
	if err != nil {
		return nil, err
	}
	config.Decoder.Limits = size.limits
	s := &Server{config: config, warm: make(chan struct{}), refusal: errWarming}
	if s.runtimeConfig, err = calibrate.NewConfig(config.Env, size.limits); err != nil {
		return nil, err
	}
	r := &s.runtimeConfig
	r.Model, r.Strict, r.Log, r.OnProgress = modelName(config.Decoder.Model), config.Strict, config.Log, config.OnProgress
	r.Budget.Bytes = size.graphBytes
	if s.engine, err = engine.New(engine.Config{Rules: r.Rules, Model: size.model, MaxQueue: config.MaxQueue}); err != nil {
		return nil, err
	}
	return s, nil
}

// Rules are those of the limits in force.
func (s *Server) Rules() bucketing.Rules { return s.runtimeConfig.Rules }

// Warm is closed when the server starts to take requests.
func (s *Server) Warm() <-chan struct{} { return s.warm }

// Serve answers on listener at once, and takes requests when it is warm. When ctx ends it drains,
// saves what it recorded and closes listener; that is no error.
func (s *Server) Serve(ctx context.Context, listener net.Listener) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	web := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	served := make(chan error, 1)
	go func() {
		served <- web.Serve(listener)
		stop()
	}()
	s.config.Log.Info().Str("url", "http://"+listener.Addr().String()).Msg("listening")

	err = s.run(ctx)

	// The last answers get a moment to leave. A client that has stopped reading is then cut off.
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	if web.Shutdown(leaving) != nil {
		err = errors.Join(err, web.Close())
	}
	if failure := <-served; !errors.Is(failure, http.ErrServerClosed) {
		err = errors.Join(err, fmt.Errorf("serve on %s: %w", listener.Addr(), failure))
	}
	return err
}

func (s *Server) run(ctx context.Context) (err error) {
	var ranks []Backend
	for rank := range max(1, s.config.Ranks) {
		backend, failure := decoder.Open(s.config.Decoder)
		if failure != nil {
			return fmt.Errorf("load the model on rank %d: %w", rank, failure)
		}
		defer func() { err = errors.Join(err, backend.Close()) }()
		ranks = append(ranks, backend)
	}
	limits := s.Rules().Limits()
	s.config.Log.Info().Str("model", s.runtimeConfig.Model).Str("device", ranks[0].Info().Name).Int("max_num_seqs", limits.MaxNumSeqs).
		Int("kv_blocks", limits.KVBlocks).Int("block_size", limits.BlockSize).Msg("allocated the KV cache")
	if s.config.Observe != nil {
		ranks[0] = s.config.Observe(ranks[0])
	}

	r, err := calibrate.New(s.runtimeConfig, ranks...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	s.runtime.Store(r)
	if err := r.Warm(ctx); err != nil {
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return nil
		}
		return err
	}

	stepping, stopStepping := context.WithCancel(context.WithoutCancel(ctx))
	var loop sync.WaitGroup
	loop.Go(func() { s.engine.Run(stepping, r) })
	defer loop.Wait()
	defer stopStepping()

	s.refuse(nil)
	close(s.warm)
	s.config.Log.Info().Msg("ready")
	<-ctx.Done()
	s.drain()
	return nil
}

func (s *Server) drain() {
	s.refuse(engine.ErrStopped)
	s.config.Log.Info().Int("sequences", s.engine.Load().Sequences).Msg("draining")
	drained := make(chan struct{})
	go func() {
		s.requests.Wait()
		close(drained)
	}()
	select {
	case <-drained:
	case <-time.After(s.config.DrainTimeout):
		if left := s.engine.Load().Sequences; left > 0 {
			s.config.Log.Warn().Int("sequences", left).Msgf("ending the requests that outlasted the drain timeout of %v", s.config.DrainTimeout)
		}
	}
}

func (s *Server) refuse(reason error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusal = reason
}

// enter counts a request in s.requests, unless none is taken now.
func (s *Server) enter() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refusal == nil {
		s.requests.Add(1)
	}
	return s.refusal
}
