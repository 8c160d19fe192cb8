package engines

import (
	"context"
	"errors"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// Deployment is an engine's command line, understood. Most deployments are also a [ByFlags] or a
// [ByProbe]. One that is neither reads bucketwarm's variables itself.
type Deployment interface {
	// Settings are what the command line, its --config file and its environment show.
	Settings() Settings
	// Expect returns the limits that the engine should run under: those of its command line, then
	// those of a bucket file, then its own defaults. Any may stay unknown.
	Expect(file bucketing.Limits) bucketing.Limits

	// SizingCommand changes cmd to log the size of the KV cache for maxNumSeqs as soon as it can.
	SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command
	// KVCache is the cache that the engine has logged. It has 0 blocks until then.
	KVCache(facts enginelog.Facts) KVCache
}

// Settings are what can be told of an engine before it starts. A zero field is unknown.
type Settings struct {
	// Model is the model's name or path, fit to be saved: see [enginelog.ModelName].
	Model string
	// Version is that of the installed engine.
	Version string
	Limits  bucketing.Limits
	// URL is where the server will listen, without a path.
	URL string
	// Unmodelled says why no list can be judged or applied: the engine is in a mode that its rules
	// do not model, or keeps no graphs. It is made by [Unsupported].
	Unmodelled error
}

// KVCache is the size of an engine's KV cache.
type KVCache struct {
	Blocks, BlockSize int
	// StepTokens is the limit on the tokens of a step, if that also bounds a decode's sequences.
	StepTokens int
}

// Report is what an engine that has started says about itself. A zero field is unknown.
type Report struct {
	Model, Version, Device string
	Limits                 bucketing.Limits
	// OwnList is what the engine warms when it is left alone. If it is nil, the rules estimate it.
	OwnList bucketing.Set
	// Fixed has the reason for each phase in which the engine must keep its own buckets. Only a
	// probe reports it.
	Fixed map[bucketing.Phase]string
	// SkipsWarmup means that the engine pads to its list, but compiles each bucket at its first use.
	SkipsWarmup bool
	// Unmodelled is as in [Settings].
	Unmodelled error
}

// ByFlags is a deployment that is given its list before it starts, and whose log tells the rest.
// Each method that takes a command gets the user's, or one that the other method has changed.
type ByFlags interface {
	// Apply returns the command that warms buckets, and the set that the engine should then hold.
	// If the engine cannot take a list, the error is made by [Unsupported].
	Apply(ctx context.Context, cmd cmdline.Command, rules bucketing.Rules, buckets bucketing.Set) (
		cmdline.Command, bucketing.Set, error)
	// Record returns the command that logs each step, and how to read that log. The error says why
	// the engine would stay silent.
	Record(cmd cmdline.Command) (cmdline.Command, enginelog.Options, error)
	// Started says what the log shows of an engine that is ready. expected are the limits that
	// Apply was called under, and applied is false if the engine was left on its own list. What it
	// really holds is taken from [enginelog.Facts.Listed].
	Started(facts enginelog.Facts, expected bucketing.Limits, applied bool) Report
}

// Open reads a command that starts the engine.
func (d Definition) Open(cmd cmdline.Command) (Deployment, error) {
	if len(cmd.Args) == 0 {
		return nil, ErrNoCommand
	}
	if d.Read == nil {
		return nil, fmt.Errorf("%s cannot be run as a process", d.Name)
	}
	deployment, err := d.Read(cmd.Inner())
	if err != nil {
		return nil, err
	}
	if err := deployment.Settings().Limits.Validate(); err != nil {
		return nil, fmt.Errorf("the engine's command line: %w", err)
	}
	return deployment, nil
}

// ErrNoCommand is the error for a command without a program.
var ErrNoCommand = errors.New("no engine command: give it after --")

// ErrSeveralHosts is why an engine that takes its list by flags keeps its own when it spans hosts.
// Ranks with different lists would wait for each other for ever.
var ErrSeveralHosts = Unsupported("each host would choose its list alone, and all must have the same: " +
	"give them all the flags that bucketwarm plan prints")

// Unsupported returns an [errors.ErrUnsupported] that reads as its reason alone.
func Unsupported(reason string) error { return unsupported(reason) }

type unsupported string

func (u unsupported) Error() string      { return string(u) }
func (unsupported) Is(target error) bool { return target == errors.ErrUnsupported }
