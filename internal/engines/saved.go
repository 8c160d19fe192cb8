package engines

import (
	"io"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// SavedFiles says where an engine's saved logs and profiler files show its steps.
type SavedFiles struct {
	// Advice says how to start the engine so that they do.
	Advice string
	// Steps is the channel of the log's lines for each step.
	Steps Channel
	// Misses, if it has a name, is that of the lines for steps without a graph. It stands in for a
	// log that has no others.
	Misses Channel
	// NewProfileReader is set if the engine writes profiler files, which are better than any log.
	NewProfileReader func() ProfileReader
	// BlockSize is the engine's usual block size, and Device its kind of device, for a cost that is
	// fitted to the warmup in a log.
	BlockSize int
	Device    string
}

// Channel is one way in which saved files show steps.
type Channel struct {
	Name string
	// Caveat says what its steps lack, if anything.
	Caveat string
}

// ProfileReader reads the profiler files of one import, one after another. limits are those that
// are known so far.
type ProfileReader func(file io.Reader, limits bucketing.Limits) (Profile, error)

// Profile is what one profiler file holds.
type Profile struct {
	Limits bucketing.Limits
	Usage  bucketing.Usage
	Times  bucketing.Times
	// Repeat means that an earlier file has the same steps, as the ranks of one group do.
	Repeat bool
}
