package tune

import (
	"context"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

// The default time for a probe. The first may have to download a model. Each later one gets a
// multiple of the slowest start so far, but not less than minTimeout.
const (
	firstTimeout    = 30 * time.Minute
	minTimeout      = time.Minute
	timeoutMultiple = 5
)

// Options steer [Run].
type Options struct {
	Goal
	// EngineName says which engine the command starts. It may be empty if the command shows that.
	EngineName string
	// Timeout is the time for each probe. Zero means the default.
	Timeout time.Duration
	// CacheDir keeps the probes, so that the same command resumes.
	CacheDir string
	// Fresh forgets earlier probes.
	Fresh bool
	Log   zerolog.Logger
}

// Run finds the best max_num_seqs for the engine that command starts.
func Run(ctx context.Context, command cmdline.Command, options Options) (Result, error) {
	engine, err := newTarget(options.EngineName, command)
	if err != nil {
		return Result{}, err
	}
	cache, err := openCache(options.CacheDir, engine.cacheKey(), options.Fresh)
	if err != nil {
		return Result{}, err
	}
	t := tuner{Options: options, target: engine, cache: cache}
	s := search{goal: options.Goal, fixedCache: engine.definition.FixedKVCache}
	return s.run(ctx, t.probe)
}

// tuner answers the search, from the cache where it can.
type tuner struct {
	Options
	target  *target
	cache   *probeCache
	slowest time.Duration // of the starts that succeeded
}

func (t *tuner) timeout() time.Duration {
	switch {
	case t.Timeout > 0:
		return t.Timeout
	case t.slowest == 0:
		return firstTimeout
	}
	return max(minTimeout, timeoutMultiple*t.slowest).Round(time.Second)
}

func (t *tuner) probe(ctx context.Context, maxNumSeqs int) (Probe, error) {
	p, cached := t.cache.take(maxNumSeqs, t.timeout())
	if !cached {
		t.Log.Info().Int("max_num_seqs", maxNumSeqs).Msg("starting the engine")
		var err error
		p, err = t.target.probe(ctx, maxNumSeqs, t.timeout())
		if err != nil {
			return Probe{}, err
		}
		if maxNumSeqs == 1 && p.Outcome != Started {
			return p, nil // it is not kept, since the user will mend something and try again
		}
		if err := t.cache.add(p); err != nil {
			return Probe{}, err
		}
	}
	if p.Outcome == Started {
		t.slowest = max(t.slowest, time.Duration(p.Seconds*float64(time.Second)))
	}
	t.logProbe(p)
	return p, nil
}

func (t *tuner) logProbe(p Probe) {
	happened := string(p.Outcome)
	if p.Outcome == OutOfMemory {
		happened = "ran out of memory"
	}
	t.Log.Info().Int("max_num_seqs", p.MaxNumSeqs).Int("kv_blocks", p.KVBlocks).Bool("cached", p.Cached).
		Msg("the engine " + happened)
	if p.Detail != "" {
		t.Log.Debug().Msg(p.Detail)
	}
}
