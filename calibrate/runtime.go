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
// the shapes and their times. It is safe for concurrent use.
type Runtime[In, Out any] struct {
	config Config
	choice Choice
	cache  *warmup.Cache[In, Out]
	saver  *Saver
}

// Start is [New] and then [Runtime.Warm].
func Start[In, Out any](
	ctx context.Context, config Config, ranks ...device.Backend[In, Out],
) (*Runtime[In, Out], error) {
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
	// The runtime is the engine, so what it would warm by itself is not an estimate.
	config.Reported.OwnList = config.Rules.Default()
	config.Reported.Device = ranks[0].Info().Name

	file, err := config.Load()
	if err != nil {
		return nil, err
	}
	choice, err := config.Choose(file)
	if err != nil {
		return nil, err
	}
	saver, err := NewSaver(config.Env, config.origin(), config.Log)
	if err != nil {
		return nil, err
	}
	saver.WatchHistory(config.Auto)

	// The cache calls the saver itself, so that Close cannot come between a step and its count.
	cache := warmup.New(config.Rules, choice.Buckets, config.Log, ranks...)
	cache.OnStep = saver.Record
	cache.OnTimed = saver.AddStep
	cache.OnWarm = saver.AddWarmup

	r := &Runtime[In, Out]{config: config, choice: choice, cache: cache, saver: saver}
	if err := saver.Use(config.Rules, choice.Buckets); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// Warm warms the buckets, unless the environment says to skip that, and makes the runtime ready.
// Its passes are not traffic, but the time and memory of each graph are recorded.
func (r *Runtime[In, Out]) Warm(ctx context.Context) error {
	options := warmup.Options{
		Skip:       r.config.Env.SkipWarmup,
		Budget:     r.config.Budget,
		OnProgress: r.config.OnProgress,
		ReadyAt:    r.config.ReadyAt,
		Strict:     r.config.Strict,
		Expected:   r.choice.Expected,
		Cost:       r.choice.Cost,
	}
	if err := r.cache.Warm(ctx, options); err != nil {
		return err
	}
	return r.saver.Use(r.config.Rules, r.cache.Status().Buckets)
}

// Run runs one forward pass as [warmup.Cache.Run] does. If it succeeds, its unpadded shape and its
// time are recorded. If a graph returns before the device has finished, use [Runtime.BeginStep].
func (r *Runtime[In, Out]) Run(ctx context.Context, shape bucketing.Shape, in In) (Out, error) {
	return r.cache.Run(ctx, shape, in)
}

// BeginStep starts the clock of one whole engine step. Run each of its passes through the result, and
// end it once their results have been read from the device. The step's time is then shared among them.
func (r *Runtime[In, Out]) BeginStep() *warmup.Step[In, Out] { return r.cache.BeginStep() }

// Choice is the buckets that the runtime set out to warm.
func (r *Runtime[In, Out]) Choice() Choice { return r.choice }

// Status tells whether the runtime is ready, and what it has compiled.
func (r *Runtime[In, Out]) Status() warmup.Status { return r.cache.Status() }

// RestartGain is [Saver.RestartGain].
func (r *Runtime[In, Out]) RestartGain() *float64 { return r.saver.RestartGain() }

// Recording returns this run's traffic and times so far, and whether they are being saved.
func (r *Runtime[In, Out]) Recording() (recording configfiles.Recording, saved bool) {
	return r.saver.Recording()
}

// Close waits for the passes that are running, frees the graphs and saves what was recorded.
func (r *Runtime[In, Out]) Close() error { return errors.Join(r.cache.Close(), r.saver.Close()) }
