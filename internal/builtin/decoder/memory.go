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
	prefill, decode := bucketing.PrefillShape(1, limits.MaxNumBatchedTokens, 0), bucketing.DecodeShape(limits.MaxNumSeqs, 0)
	return Description{
		Vocab: m.Vocab, EOS: m.EOS, MaxPositions: m.MaxPositions,
		WeightBytes:  m.WeightBytes(limits.MaxModelLen),
		BlockBytes:   m.BlockBytes(limits.BlockSize),
		WorkingBytes: m.ActivationBytes(prefill) + m.ActivationBytes(decode),
	}
}

// capacity is the most bytes to allocate. A GPU refuses what does not fit, but a host kills the
// process, so there the refusal has to be ours.
func capacity(limit int64, onHost bool) int64 {
	limit = cmp.Or(limit, math.MaxInt64)
	if proc, err := procfs.NewDefaultFS(); err == nil && onHost {
		if host, err := proc.Meminfo(); err == nil && host.MemAvailableBytes != nil {
			return min(limit, int64(*host.MemAvailableBytes))
		}
	}
	return limit
}

// spareBytes is what the weights and the cache leave of capacity.
func spareBytes(d Description, kvBlocks int, capacity int64) (int64, error) {
	if left := capacity - d.WeightBytes; left/d.BlockBytes >= int64(kvBlocks) {
		return left - int64(kvBlocks)*d.BlockBytes, nil
	}
	return 0, fmt.Errorf("%w: %s of weights and %d KV blocks of %s exceed the %s available; use fewer KV blocks or a smaller model",
		device.ErrOutOfMemory, mebibytes(d.WeightBytes), kvBlocks, mebibytes(d.BlockBytes), mebibytes(capacity))
}

func (b *Backend) fits(bucket bucketing.Shape, bytes int64) error {
	if bytes > b.spare {
		return fmt.Errorf("%w: %v needs %s, and the weights and the KV cache leave %s", device.ErrOutOfMemory, bucket, mebibytes(bytes), mebibytes(b.spare))
	}
	return nil
}

func mebibytes(bytes int64) string { return fmt.Sprintf("%.2f MiB", float64(bytes)/(1<<20)) }
