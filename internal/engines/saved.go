package engines

import (
	"io"
	"time"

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
	// BlockSize is the engine's block size where the files show none.
	BlockSize int
	// TimesAdvice says how to get times into the files, if they have none by default.
	TimesAdvice string
}

// Channel is one way in which saved files show steps.
type Channel struct {
	Name string
	// Caveat says what its steps lack, if anything.
	Caveat string
}

// ProfileReader reads the profiler files of one import, one after another. limits are those that
// are known so far.
type ProfileReader func(file io.Reader, limits bucketing.Limits, timed StepTimer) (Profile, error)

// StepTimer is told how long some passes took together, and the bucket of each. It must not keep the
// slice.
type StepTimer func(buckets []bucketing.Shape, took time.Duration)

// Profile is what one profiler file holds.
type Profile struct {
	Limits bucketing.Limits
	Usage  bucketing.Usage
	// Repeat means that an earlier file has the same steps, as the ranks of one group do.
	Repeat bool
}
