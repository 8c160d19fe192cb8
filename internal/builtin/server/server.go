// Package server is the built-in engine as a process. A [Server] listens at once, loads the model and
// warms its buckets. It then answers OpenAI's completions API from the step loop, beside the admin
// routes, until it is told to drain.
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
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/steploop"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// The usual values of a [Config]'s fields.
const (
	DefaultMaxQueue = 4096
	// DefaultDrainTimeout leaves time to save within the 30 s that Kubernetes gives a pod.
	DefaultDrainTimeout = 20 * time.Second
)

const (
	idleTimeout = 2 * time.Minute
	// lastWritesTimeout is how long the last answers get to leave after a drain.
	lastWritesTimeout = time.Second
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

	// Auto, Strict, ReadyAt, Log and OnProgress are those of [calibrate.Config].
	Auto       plan.Options
	Strict     bool
	ReadyAt    warmup.ReadyAt
	Log        zerolog.Logger
	OnProgress func(warmup.Progress)

	// Observe, if set, wraps the backend of the first rank.
	Observe func(Backend) Backend
}

// Server is the built-in engine. It serves once.
type Server struct {
	config        Config
	runtimeConfig calibrate.Config
	loop          *steploop.Loop
	uploads       *uploads
	runtime       atomic.Pointer[runtime] // nil while the model loads
	ready         chan struct{}

	mu       sync.Mutex
	refusal  error // why no request is taken now, or nil
	requests sync.WaitGroup
}

// New works out the limits. It does not load the model yet.
func New(config Config) (*Server, error) {
	config.Decoder.Plugin = cmp.Or(config.Decoder.Plugin, config.Env.PJRTPlugin)
	size, err := chooseSize(config.Env, config.Decoder)
	if err != nil {
		return nil, err
	}
	config.Decoder.Limits = size.limits

	runtimeConfig, err := calibrate.NewConfig(config.Env, size.limits)
	if err != nil {
		return nil, err
	}
	runtimeConfig.Model = modelName(config.Decoder.Model)
	runtimeConfig.Auto = config.Auto
	runtimeConfig.Strict = config.Strict
	runtimeConfig.ReadyAt = config.ReadyAt
	runtimeConfig.Log = config.Log
	runtimeConfig.OnProgress = config.OnProgress
	runtimeConfig.Budget.Bytes = size.graphBytes

	loop, err := steploop.New(steploop.Config{Rules: runtimeConfig.Rules, Model: size.model, MaxQueue: config.MaxQueue})
	if err != nil {
		return nil, err
	}
	return &Server{
		config:        config,
		runtimeConfig: runtimeConfig,
		loop:          loop,
		uploads:       newUploads(defaultPatience),
		ready:         make(chan struct{}),
		refusal:       errWarming,
	}, nil
}

// Rules are those of the limits in force.
func (s *Server) Rules() bucketing.Rules { return s.runtimeConfig.Rules }

// Warm is closed when the server starts to take requests.
func (s *Server) Warm() <-chan struct{} { return s.ready }

// Serve answers on listener at once, and takes requests when it is ready. When ctx ends it drains,
// saves what it recorded and closes listener; that is no error.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	web := &http.Server{
		Handler:           s.routes(),
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: s.uploads.patience.stall,
		ReadTimeout:       s.uploads.patience.transfer,
		WriteTimeout:      s.uploads.patience.transfer,
		IdleTimeout:       idleTimeout,
	}
	served := make(chan error, 1)
	go func() {
		served <- web.Serve(listener)
		stop()
	}()
	s.config.Log.Info().Str("url", "http://"+listener.Addr().String()).Msg("listening")

	err := s.run(ctx)

	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastWritesTimeout)
	defer cancel()
	if web.Shutdown(leaving) != nil { // some client has stopped reading
		err = errors.Join(err, web.Close())
	}
	failure := <-served
	if !errors.Is(failure, http.ErrServerClosed) {
		err = errors.Join(err, fmt.Errorf("serve on %s: %w", listener.Addr(), failure))
	}
	return err
}

// run loads the model, warms it, and serves until ctx ends.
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
	s.config.Log.Info().
		Str("model", s.runtimeConfig.Model).
		Str("device", ranks[0].Info().Name).
		Int("max_num_seqs", limits.MaxNumSeqs).
		Int("kv_blocks", limits.KVBlocks).
		Int("block_size", limits.BlockSize).
		Msg("allocated the KV cache")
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
			return nil // it was told to stop
		}
		return err
	}
	s.takeRequests(ctx, r)
	return nil
}

// takeRequests runs the step loop until ctx has ended and the server has drained.
func (s *Server) takeRequests(ctx context.Context, r *runtime) {
	stepping, stopStepping := context.WithCancel(context.WithoutCancel(ctx))
	var loop sync.WaitGroup
	loop.Go(func() { s.loop.Run(stepping, r) })

	s.setRefusal(nil)
	close(s.ready)
	s.config.Log.Info().Msg("ready")
	<-ctx.Done()

	s.drain()
	stopStepping()
	loop.Wait()
}

// drain refuses new requests, and waits for those in flight or for the drain timeout.
func (s *Server) drain() {
	s.setRefusal(steploop.ErrStopped)
	s.config.Log.Info().Int("sequences", s.loop.Load().Sequences).Msg("draining")
	drained := make(chan struct{})
	go func() {
		s.requests.Wait()
		close(drained)
	}()
	select {
	case <-drained:
	case <-time.After(s.config.DrainTimeout):
		if left := s.loop.Load().Sequences; left > 0 {
			s.config.Log.Warn().Int("sequences", left).
				Msgf("ending the requests that outlasted the drain timeout of %v", s.config.DrainTimeout)
		}
	}
}

func (s *Server) setRefusal(reason error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusal = reason
}

// admit counts a request in s.requests, unless none is taken now.
func (s *Server) admit() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refusal == nil {
		s.requests.Add(1)
	}
	return s.refusal
}
