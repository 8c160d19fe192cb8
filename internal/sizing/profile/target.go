package profile

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/url"
	"path/filepath"
	"slices"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
)

// Options say what to measure.
type Options struct {
	// Server is the server to measure from outside. Without a URL, a built-in backend is measured.
	Server loadgen.Config
	// Decoder describes that backend. Of a server, it gives only the Model and the Limits.
	Decoder decoder.Options
	// BucketPath names a file whose buckets are measured in place of a grid over the limits.
	BucketPath string
	Env        configfiles.Env
	Rounds     Rounds
}

// Target is something that is open to be measured, and the shapes to measure on it.
type Target struct {
	Meter  Meter
	Shapes bucketing.Set

	limits bucketing.Limits
	group  fit.Group
	close  func() error
}

// Open loads the backend, or connects to the server. The caller closes the target.
func Open(ctx context.Context, options Options) (*Target, error) {
	if options.Rounds.Measured < 1 {
		return nil, errors.New("--rounds must be 1 or more")
	}
	var file configfiles.File
	var err error
	if options.BucketPath != "" {
		file, err = configfiles.ReadFile(options.BucketPath)
		if err != nil {
			return nil, err
		}
	}

	var target *Target
	if options.Server.URL == "" {
		target, err = openBackend(options)
	} else {
		target, err = openServer(ctx, options, file.Limits)
	}
	if err != nil || options.BucketPath == "" {
		return target, err
	}
	target.Shapes, err = options.Env.Buckets(file, target.limits)
	if err != nil {
		return nil, errors.Join(err, target.Close())
	}
	return target, nil
}

// Sweep completes a sweep with the target's shapes, and its names where the sweep has none.
func (t *Target) Sweep(sweep Sweep) Sweep {
	sweep.Group.Model = cmp.Or(sweep.Group.Model, t.group.Model)
	sweep.Group.Device = cmp.Or(sweep.Group.Device, t.group.Device)
	sweep.BlockSize = t.limits.BlockSize
	sweep.Shapes = t.Shapes
	return sweep
}

// Close frees the backend, or the connections to the server.
func (t *Target) Close() error { return t.close() }

func openBackend(options Options) (*Target, error) {
	// The limits are those that serve would run under, with the same flags and bucket file.
	env := options.Env
	env.BucketPath = options.BucketPath
	env.Calibrate = false
	env.RecordPath = ""
	env.AutoDir = ""
	unstarted, err := server.New(server.Config{Env: env, Decoder: options.Decoder, Log: zerolog.Nop()})
	if err != nil {
		return nil, err
	}
	limits := unstarted.Rules().Limits()

	model := options.Decoder
	model.Limits = limits
	model.Plugin = cmp.Or(model.Plugin, env.PJRTPlugin)
	backend, err := decoder.Open(model)
	if err != nil {
		return nil, err
	}
	fill := func(shape bucketing.Shape) decoder.Batch { return decoder.Fill(shape, limits) }
	return &Target{
		Meter:  backendMeter(backend, fill, options.Rounds),
		Shapes: grid(limits),
		limits: limits,
		group:  fit.Group{Model: filepath.Base(cmp.Or(model.Model, known.Builtin)), Device: backend.Info().Name},
		close:  backend.Close,
	}, nil
}

// assumedServerLimits stand in for what is not known of a server. They keep a sweep short.
var assumedServerLimits = bucketing.Limits{
	MaxNumSeqs:          32,
	MaxNumBatchedTokens: 2048,
	MaxModelLen:         4096,
	BlockSize:           128,
	KVBlocks:            3584,
}

func openServer(ctx context.Context, options Options, fileLimits bucketing.Limits) (*Target, error) {
	limits := options.Decoder.Limits.Or(fileLimits).Or(assumedServerLimits)
	if err := limits.Validate(); err != nil {
		return nil, err
	}
	config := options.Server
	config.Model = options.Decoder.Model
	config.Seed = rand.Uint64() // so that no prompt of an earlier sweep comes again, from the server's cache
	client, err := loadgen.Connect(ctx, config)
	if err != nil {
		return nil, err
	}
	if client.MaxModelLen > 0 {
		limits.MaxModelLen = min(limits.MaxModelLen, client.MaxModelLen)
	}
	address, _ := url.Parse(config.URL) // Connect has parsed it
	return &Target{
		Meter:  serverMeter(client.Run, limits, options.Rounds),
		Shapes: slices.DeleteFunc(grid(limits), needsInsideControl),
		limits: limits,
		group:  fit.Group{Model: client.Model, Device: address.Host},
		close: func() error {
			client.Close()
			return nil
		},
	}, nil
}
