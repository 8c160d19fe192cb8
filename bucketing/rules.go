package bucketing

import "fmt"

// Rules are one engine's treatment of buckets under fixed limits. Planning, checking, simulating
// and serving all ask the same Rules, so they cannot disagree about where a step runs.
//
// These methods are all that an engine needs. One with special modes adds the optional methods that
// [TraitsOf], [Graphs], [HasGraph], [Runnable] and [SizeList] describe.
//
// Rules are safe for concurrent use, and callers do not change what they return.
type Rules interface {
	// Engine is the engine's name, as in bucket files.
	Engine() string
	// Limits are the settings that the rules hold under.
	Limits() Limits
	// Default is the engine's own list: the set that it warms when it is given none.
	Default() Set
	// Admissible lists, without overlap, the shapes that every set must have a bucket for. They
	// include each shape that the engine can run and that its own list holds.
	Admissible() []Region
	// Load returns the set that the engine holds when it is given buckets, and what is wrong
	// with them.
	Load(buckets Set) (Set, []Problem)
	// Lookup returns the engine's choice among the buckets of a loaded set.
	Lookup(loaded Set) Lookup
	// Fallback says what runs a shape that has no bucket. If compiles is true, that is a bucket
	// which is compiled while the request waits. Otherwise the step runs without a graph, and
	// bucket is the shape itself, less the dimensions that the engine does not bucket.
	Fallback(shape Shape) (bucket Shape, compiles bool)
}

// Lookup gives the index of the bucket that runs a valid shape, or -1 if there is none.
// It does not allocate.
type Lookup func(Shape) int

// Fate is what an engine does with a bucket that is not right.
type Fate string

// The fates of a bucket.
const (
	Dropped     Fate = "dropped"      // left out of the loaded set
	Altered     Fate = "altered"      // loaded with other dimensions
	NeverWarmed Fate = "never warmed" // loaded, but compiled only when a request hits it
	Misused     Fate = "misused"      // loaded, but draws steps that it runs badly
	Missing     Fate = "missing"      // one of [Traits.Pinned], and not in the set
)

// Problem is a bucket that makes a set unsafe.
type Problem struct {
	Bucket Shape  `json:"bucket"`
	Fate   Fate   `json:"fate"`
	Reason string `json:"reason"`
}

func (p Problem) String() string { return fmt.Sprintf("%v is %s: %s", p.Bucket, p.Fate, p.Reason) }
