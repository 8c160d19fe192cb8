// Package calibrate records the shapes that a server runs, saves the buckets for them, and warms
// only those at the next start.
//
// A [Runtime] does all of that around any backend. Its parts also serve an engine that keeps its
// own graphs: [Config.Load] and [Config.Choose] give the buckets to warm, and a [Saver] writes down
// the steps.
package calibrate

import (
	"cmp"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/warmup"
)

// Config says what to warm and what to record. With only Rules set, that is their default buckets
// and nothing.
type Config struct {
	Env   configfiles.Env
	Rules bucketing.Rules
	// Model is saved with the traffic, so that two models never share a file. It may be empty.
	Model string
	// Strict turns every fall-back to the default buckets into an error.
	Strict bool
	// Log is silent if it is the zero Logger.
	Log zerolog.Logger

	// Budget and OnProgress are a [Runtime]'s [warmup.Options].
	Budget     warmup.Budget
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

// NewConfig returns the built-in rules for limits, with the default set and the budget that env
// selects. Limits that are zero take the values of [builtin.DefaultLimits]. In an Env that
// names no prompt strategy, such as one written by hand, a share of zero means the default.
func NewConfig(env configfiles.Env, limits bucketing.Limits) (Config, error) {
	rules, err := builtin.New(limits, env.Defaults)
	if err != nil {
		return Config{}, err
	}
	if env.GraphPromptStrategy == "" { // written by hand, so a zero share was left out and not chosen
		defaults, _ := configfiles.ParseEnv(nil) // nothing in it can be wrong
		env.GraphReservedMem = cmp.Or(env.GraphReservedMem, defaults.GraphReservedMem)
		env.GraphPromptRatio = cmp.Or(env.GraphPromptRatio, defaults.GraphPromptRatio)
	}
	return Config{Env: env, Rules: rules, Budget: warmup.Budget{
		ReservedMem:    &env.GraphReservedMem,
		PromptRatio:    &env.GraphPromptRatio,
		PromptStrategy: env.GraphPromptStrategy,
		DecodeStrategy: env.GraphDecodeStrategy,
	}}, nil
}

func (c Config) origin() configfiles.Origin {
	return configfiles.Origin{Engine: c.Rules.Engine(), Model: c.Model, Limits: c.Rules.Limits()}
}
