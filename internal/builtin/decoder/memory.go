package decoder

import (
	"cmp"
	"fmt"
	"math"

	"github.com/prometheus/procfs"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// Description is what a server needs to know of a model before it loads it.
type Description struct {
	Vocab int
	// EOS lists the tokens that end a sequence. The built-in model has none.
	EOS []int32
	// MaxPositions is the longest sequence that the model is made for, or 0 if any will do.
	MaxPositions int

	WeightBytes int64
	// BlockBytes is the size of one block of the KV cache.
	BlockBytes int64
	// WorkingBytes estimates the activations and logits of the largest step.
	WorkingBytes int64
}

// Describe reads only the configuration in a model's folder, which is empty for the built-in
// model. It does not use limits.KVBlocks, so it can help to choose that.
func Describe(dir string, limits bucketing.Limits) (Description, error) {
	m, err := model.New(dir)
	if err != nil {
		return Description{}, err
	}
	return describe(m, limits), nil
}

func describe(m *model.Model, limits bucketing.Limits) Description {
	largestPrefill := bucketing.PrefillShape(1, limits.MaxNumBatchedTokens, 0)
	largestDecode := bucketing.DecodeShape(limits.MaxNumSeqs, 0)
	return Description{
		Vocab:        m.Vocab,
		EOS:          m.EOS,
		MaxPositions: m.MaxPositions,
		WeightBytes:  m.WeightBytes(limits.MaxModelLen),
		BlockBytes:   m.BlockBytes(limits.BlockSize),
		WorkingBytes: m.ActivationBytes(largestPrefill) + m.ActivationBytes(largestDecode),
	}
}

// capacity is the most bytes to allocate. A GPU refuses what does not fit, but a host kills the
// process, so there the refusal has to be ours.
func capacity(limit int64, onHost bool) int64 {
	limit = cmp.Or(limit, math.MaxInt64)
	if onHost {
		return min(limit, hostAvailableBytes())
	}
	return limit
}

// hostAvailableBytes has no bound on a system that does not tell.
func hostAvailableBytes() int64 {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return math.MaxInt64
	}
	host, err := proc.Meminfo()
	if err != nil || host.MemAvailableBytes == nil {
		return math.MaxInt64
	}
	return int64(*host.MemAvailableBytes)
}

// spareBytes is what the weights and the cache leave of capacity.
func spareBytes(d Description, kvBlocks int, capacity int64) (int64, error) {
	left := capacity - d.WeightBytes
	if left/d.BlockBytes < int64(kvBlocks) { // the product could overflow
		return 0, fmt.Errorf(
			"%w: %s of weights and %d KV blocks of %s exceed the %s available; use fewer KV blocks or a smaller model",
			device.ErrOutOfMemory, mebibytes(d.WeightBytes), kvBlocks, mebibytes(d.BlockBytes), mebibytes(capacity))
	}
	return left - int64(kvBlocks)*d.BlockBytes, nil
}

// checkRoom refuses a bucket that needs more bytes than the backend has to spare.
func (b *Backend) checkRoom(bucket bucketing.Shape, bytes int64) error {
	if bytes > b.spareBytes {
		return fmt.Errorf("%w: %v needs %s, and the weights and the KV cache leave %s",
			device.ErrOutOfMemory, bucket, mebibytes(bytes), mebibytes(b.spareBytes))
	}
	return nil
}

func mebibytes(bytes int64) string { return fmt.Sprintf("%.2f MiB", float64(bytes)/(1<<20)) }
