package simulate

import (
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// noToken is the time of the first token of a job that has none yet.
const noToken time.Duration = -1

// job is a request on its way through an instance.
type job struct {
	workload.Request
	prefilled  bool // by another instance
	firstToken time.Duration
	unfinished int      // sequences
	hashes     []uint64 // of the prompt's full blocks, if any of them may be shared
}

// hashBlocks names each full block of the prompt by the runs of the trace's prefix that reach into
// it. A block that reaches past the prefix is the request's own, so its name includes the request.
func (j *job) hashBlocks(blockSize int) {
	var hash uint64
	runs := 0
	for end := blockSize; end <= j.Input; end += blockSize {
		for runs < len(j.Prefix) && runs*j.PrefixTokens < end {
			hash = scheduler.ChainHash(hash, j.Prefix[runs])
			runs++
		}
		var owner uint64
		if end > runs*j.PrefixTokens {
			owner = ^uint64(j.ID) // never 0, which stands for a shared block
		}
		hash = scheduler.ChainHash(hash, owner)
		j.hashes = append(j.hashes, hash)
	}
}

// slot is one sequence of a job. Its ID is its index in the instance's slots.
type slot struct {
	scheduler.Sequence
	job *job
}

// freeList keeps values for reuse, so that a long replay does not allocate for each request.
type freeList[T any] []*T

// get returns a value as it was put back, or else a new one.
func (f *freeList[T]) get() (value *T, isNew bool) {
	last := len(*f) - 1
	if last < 0 {
		return new(T), true
	}
	value = (*f)[last]
	*f = (*f)[:last]
	return value, false
}

func (f *freeList[T]) put(value *T) { *f = append(*f, value) }
