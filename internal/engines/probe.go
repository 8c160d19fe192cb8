package engines

import (
	"io"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

// ByProbe is a deployment that loads a probe: a small module that reports the engine's limits and
// own list once the model is loaded, installs the answer, and then reports each step.
type ByProbe interface {
	// Attach returns the command that loads the probe, and starts to listen for it. The probe's
	// files go in a new folder under dir. The caller closes the listener once the engine has ended,
	// and host is not called after that.
	Attach(cmd cmdline.Command, dir string, host Host) (cmdline.Command, io.Closer, error)
	// ExpectList turns off in cmd whatever is right only on the engine's own list, unless the user
	// has asked for it.
	ExpectList(cmd cmdline.Command) cmdline.Command
	// SkipWarmup changes cmd to warm nothing, unless the user has said either way.
	SkipWarmup(cmd cmdline.Command) cmdline.Command
}

// Host is bucketwarm's side of a probe. A command may start several replicas of the engine, each a
// group of ranks. The host hears from one rank of each, and its methods may be called concurrently.
type Host interface {
	// Choose returns the buckets that a replica should warm, or nil if it should keep its own list,
	// and where to report the rest.
	Choose(report Report) (bucketing.Set, Replica)
	// Failed says why the probe cannot work in this engine, which keeps its own list.
	Failed(cause error)
}

// Replica takes the reports of one replica, one call at a time.
type Replica interface {
	// Installed says what the replica holds once its ranks have agreed. If that is not what was
	// chosen for it, cause may say why.
	Installed(held bucketing.Set, cause error)
	// Warmed says what it took to warm one bucket. bytes is 0 if that is not known.
	Warmed(bucket bucketing.Shape, took time.Duration, bytes int64)
	// Ran counts one forward pass of traffic, by the shape that the engine looked up.
	Ran(shape bucketing.Shape)
	// Timed says how long one whole step took, whose passes ran in buckets.
	Timed(buckets []bucketing.Shape, took time.Duration)
	// Lost says why some steps were not reported. The engine serves on.
	Lost(cause error)
}
