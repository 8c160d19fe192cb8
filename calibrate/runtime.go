package calibrate

import (
	"context"
	"errors"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// Runtime runs a server's forward passes: it pads each to a bucket, keeps the graphs, and records
// the shapes. It is safe for concurrent use.
type Runtime[In, Out any] struct {
	config Config
	choice Choice
	cache  *warmup.Cache[In, Out]
	saver  *Saver
}

// Start is [New] and then [Runtime.Warm].
func Start[In, Out any](ctx context.Context, config Config, ranks ...device.Backend[In, Out]) (*Runtime[In, Out], error) {
	r, err := New(config, ranks...)
	if err != nil {
		return nil, err
	}
	if err := r.Warm(ctx); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// New chooses the buckets and checks the files that it will write, and compiles nothing yet. It takes
// one backend, or one for each rank of a group. The caller must close the result.
func New[In, Out any](config Config, ranks ...device.Backend[In, Out]) (*Runtime[In, Out], error) {
	if config.Rules == nil || len(ranks) == 0 {
		return nil, errors.New("a runtime needs a backend and Config.Rules; FromEnv gives the built-in rules")
	}
	file, err := config.Load()
	if err != nil {
		return nil, err
	}
	r := &Runtime[In, Out]{config: config}
	if r.choice, err = config.Choose(file); err != nil {
		return nil, err
	}
	if r.saver, err = NewSaver(config.Env, config.origin(), config.Log); err != nil {
		return nil, err
	}
	r.cache = warmup.New(config.Rules, r.choice.Buckets, config.Log, ranks...)
	r.cache.OnStep = r.saver.Record // so that Close cannot come between a step and its count
	if err := r.saver.Use(config.Rules, r.choice.Buckets); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// Warm warms the buckets, unless the environment says to skip that, and makes the runtime ready.
// Its passes are not recorded.
func (r *Runtime[In, Out]) Warm(ctx context.Context) error {
	err := r.cache.Warm(ctx, warmup.Options{Skip: r.config.Env.SkipWarmup, Budget: r.config.Budget, OnProgress: r.config.OnProgress})
	if err != nil {
		return err
	}
	return r.saver.Use(r.config.Rules, r.cache.Status().Buckets)
}

// Run runs one forward pass as [warmup.Cache.Run] does, and records its unpadded shape if it succeeds.
func (r *Runtime[In, Out]) Run(ctx context.Context, shape bucketing.Shape, in In) (Out, error) {
	return r.cache.Run(ctx, shape, in)
}

// Choice is the buckets that the runtime set out to warm.
func (r *Runtime[In, Out]) Choice() Choice { return r.choice }

// Status tells whether the runtime is ready, and what it has compiled.
func (r *Runtime[In, Out]) Status() warmup.Status { return r.cache.Status() }

// Recording returns this run's traffic so far, and whether it is being saved.
func (r *Runtime[In, Out]) Recording() (recording configfiles.Recording, saved bool) {
	return r.saver.Recording()
}

// Close waits for the passes that are running, frees the graphs and saves what was recorded.
func (r *Runtime[In, Out]) Close() error { return errors.Join(r.cache.Close(), r.saver.Close()) }
