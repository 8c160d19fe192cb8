// Package calibrate records the shapes that a server runs and the time that they take, saves the
// buckets for them, and warms only those at the next start.
//
// A [Runtime] does all of that around any backend: [FromEnv] gives its [Config], [Start] warms it,
// and [Runtime.Run] runs each forward pass.
//
// Its parts also serve an engine that keeps its own graphs. [Config.Load] and [Config.Choose] give
// the buckets to warm, and a [Saver] writes down the steps and their times.
package calibrate

import (
	"cmp"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// Config says what to warm and what to record. With only Rules set, it warms the engine's own list
// and saves nothing.
type Config struct {
	// Env names the files to load and to record to.
	Env configfiles.Env
	// Rules have the engine's true limits and its own list.
	Rules bucketing.Rules
	// Model is saved with the traffic, so that two models never share a file. It may be empty.
	Model string
	// Reported has what else the engine has told of itself: its version, its device and its own list.
	// A [Runtime] fills it in.
	Reported configfiles.Origin
	// Auto has the preference and the budgets that plans under BUCKETWARM_AUTO are made by.
	Auto plan.Options
	// Strict makes it an error to fall back to the engine's own list, or to start on a set in which
	// some shape is known to have no warm bucket.
	Strict bool
	// Log is silent if it is the zero Logger.
	Log zerolog.Logger

	// The rest are a [Runtime]'s [warmup.Options].
	Budget     warmup.Budget
	ReadyAt    warmup.ReadyAt
	OnProgress func(warmup.Progress)
}

// FromEnv is [NewConfig] for the environment of this process.
func FromEnv(limits bucketing.Limits) (Config, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return Config{}, err
	}
	return NewConfig(env, limits)
}

// NewConfig returns the built-in rules for limits, with the own list and the memory budget that env
// selects. Limits that are zero take the built-in defaults.
//
// An Env that was read from the environment always names a prompt strategy. One that names none was
// filled in by hand, so a share of zero in it means the default.
func NewConfig(env configfiles.Env, limits bucketing.Limits) (Config, error) {
	rules, err := known.NewRules(known.Builtin, limits, env.Defaults)
	if err != nil {
		return Config{}, err
	}
	if env.GraphPromptStrategy == "" {
		defaults, err := configfiles.ParseEnv(nil)
		if err != nil {
			return Config{}, err
		}
		env.GraphReservedMem = cmp.Or(env.GraphReservedMem, defaults.GraphReservedMem)
		env.GraphPromptRatio = cmp.Or(env.GraphPromptRatio, defaults.GraphPromptRatio)
	}
	budget := warmup.Budget{
		ReservedMem:    &env.GraphReservedMem,
		PromptRatio:    &env.GraphPromptRatio,
		PromptStrategy: env.GraphPromptStrategy,
		DecodeStrategy: env.GraphDecodeStrategy,
	}
	return Config{Env: env, Rules: rules, Budget: budget}, nil
}

// origin describes the engine that c configures.
func (c Config) origin() configfiles.Origin {
	origin := c.Reported
	origin.Engine = c.Rules.Engine()
	origin.Model = cmp.Or(c.Model, origin.Model)
	origin.Limits = c.Rules.Limits()
	return origin
}
