// Package engines says what bucketwarm needs to know about an engine. A folder below it describes
// each engine with a [Definition], and package known lists them. The other folders hold what several
// engines share: cmdline, logtext, enginelog and vllmserve.
//
// A definition reads a command line into a [Deployment], which takes a list of buckets in one of two
// ways: [ByFlags] before it starts, or [ByProbe] once it has made its own list.
package engines

import (
	"cmp"
	"io/fs"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// Definition is one engine.
type Definition struct {
	// Name is the engine's name in files and flags.
	Name string
	// NewRules returns its rules. If it needs more limits, the error is a
	// [*bucketing.MissingLimitsError]. For a mode that is not modelled it wraps [errors.ErrUnsupported].
	NewRules func(bucketing.Limits, bucketing.Defaults) (bucketing.Rules, error)
	// CountsBlocks is [bucketing.CountsBlocks] for callers that have no limits to make rules from.
	// Usage that was recorded on an engine that counts blocks means nothing to one that does not.
	CountsBlocks bool
	// FileExtension, such as ".txt", marks the bucket file format that is this engine's own.
	FileExtension string
	// HandOver, if set, lists the variables that make the engine itself warm a file in that format.
	HandOver func(path string) []string

	// The rest describes the engine as a process. An engine without Read can be planned for, but
	// not run.

	// Starts reports whether a command, as [cmdline.Command.Inner] gives it, starts the engine.
	Starts func(cmdline.Command) bool
	// Hardware tells the engine from others that the same command starts.
	Hardware Hardware
	// Read understands a command that starts the engine. Callers use [Definition.Open].
	Read func(cmdline.Command) (Deployment, error)
	// LogFormat returns a fresh format for the engine's output. Callers use [Definition.NewLog].
	LogFormat func() enginelog.Format
	// LimitFlags has the engine's flag for each limit whose name, with dashes, is not that flag.
	LimitFlags map[string]string
	// CacheEnv, if set, lists the variables that keep the engine's compile cache in dir, as
	// NAME=VALUE. The engine should keep that cache within maxBytes, if it can be told to. If the
	// user has set the first of them, none is added.
	CacheEnv func(dir string, maxBytes int64) []string
	// CacheKey, if set, lists what else a compiled graph depends on, besides the model and the
	// installed packages, that the engine would not notice a change of.
	CacheKey func(cmdline.Command) []string
	// FixedKVCache means that the size of the KV cache does not depend on max_num_seqs.
	FixedKVCache bool
	// Saved says how to import the engine's saved files. It is nil if they cannot be imported.
	Saved *SavedFiles
}

// Hardware is how a kind of device shows on a machine.
type Hardware struct {
	// Name is the kind, such as "NVIDIA".
	Name string
	// Present looks for a device under the root of the file system.
	Present func(root fs.FS) bool
	// Tool is a program that comes with the driver. It counts where no device shows.
	Tool string
}

// NewLog returns a reader for the engine's output.
func (d Definition) NewLog(options enginelog.Options) *enginelog.Log {
	if d.LogFormat == nil {
		return enginelog.New(enginelog.Format{}, options)
	}
	return enginelog.New(d.LogFormat(), options)
}

// FlagFor returns the engine's own flag for a limit, which is named as in files.
func (d Definition) FlagFor(limit string) string {
	return cmp.Or(d.LimitFlags[limit], "--"+strings.ReplaceAll(limit, "_", "-"))
}

// Rules adapts the constructor of some rules to [Definition.NewRules].
func Rules[R bucketing.Rules](
	construct func(bucketing.Limits, bucketing.Defaults) (R, error),
) func(bucketing.Limits, bucketing.Defaults) (bucketing.Rules, error) {
	return func(limits bucketing.Limits, defaults bucketing.Defaults) (bucketing.Rules, error) {
		rules, err := construct(limits, defaults)
		if err != nil {
			return nil, err
		}
		return rules, nil
	}
}
