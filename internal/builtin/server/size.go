package server

import (
	"fmt"
	"path/filepath"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
)

// maxKVBlocks is the largest cache that [bucketing.Limits] allows.
const maxKVBlocks = bucketing.MaxBlocks / 3

// size is how large the engine is.
type size struct {
	model  decoder.Description
	limits bucketing.Limits
	// graphBytes is what a memory limit leaves for graphs, or 0 without one.
	graphBytes int64
}

// chooseSize takes each limit from the options, then the bucket file to load, then the defaults. The
// length is at most the model's own, and a memory limit gives the KV blocks.
func chooseSize(env configfiles.Env, options decoder.Options) (size, error) {
	limits := options.Limits.Or(fileLimits(env)).Or(builtin.DefaultLimits())
	if err := limits.Validate(); err != nil {
		return size{}, err
	}
	model, err := decoder.Describe(options.Model, limits)
	if err != nil {
		return size{}, err
	}
	if model.MaxPositions > 0 && model.MaxPositions < limits.MaxModelLen {
		if options.Limits.MaxModelLen > 0 {
			return size{}, fmt.Errorf("max_model_len %d exceeds the %d positions of %s",
				limits.MaxModelLen, model.MaxPositions, options.Model)
		}
		options.Limits.MaxModelLen = model.MaxPositions
		return chooseSize(env, options) // the model's memory depends on the length
	}

	s := size{model: model, limits: limits}
	if options.MemoryLimit == 0 {
		return s, nil
	}
	return s.within(options, env.GraphReservedMem)
}

// within divides what the weights and a step leave of the memory limit between the KV cache and the
// graphs. The graphs get graphShare of the limit, unless the options fix the KV blocks.
func (s size) within(options decoder.Options, graphShare float64) (size, error) {
	spareBytes := options.MemoryLimit - s.model.WeightBytes - s.model.WorkingBytes
	if options.Limits.KVBlocks == 0 {
		reservedBytes := int64(graphShare * float64(options.MemoryLimit))
		s.limits.KVBlocks = int(min((spareBytes-reservedBytes)/s.model.BlockBytes, maxKVBlocks))
	}
	s.graphBytes = spareBytes - int64(s.limits.KVBlocks)*s.model.BlockBytes
	if s.limits.KVBlocks < 2 || s.graphBytes < 0 {
		return size{}, fmt.Errorf("%w: of %d bytes, the weights take %d and a step of %d sequences %d, "+
			"which leaves no room for the KV cache at %d a block; raise the memory limit",
			device.ErrOutOfMemory, options.MemoryLimit, s.model.WeightBytes, s.limits.MaxNumSeqs,
			s.model.WorkingBytes, s.model.BlockBytes)
	}
	s.graphBytes = max(1, s.graphBytes) // a budget of zero would mean no bound
	return s, nil
}

// fileLimits are those of the file to load, less the modes of other engines. The runtime reports a
// file that cannot be read.
func fileLimits(env configfiles.Env) bucketing.Limits {
	if env.Calibrate || env.BucketPath == "" {
		return bucketing.Limits{}
	}
	file, err := configfiles.ReadFile(env.BucketPath)
	if err != nil {
		return bucketing.Limits{}
	}
	if file.Engine == "" || file.Engine == builtin.Name {
		return file.Limits
	}
	return bucketing.Limits{
		MaxNumSeqs:          file.Limits.MaxNumSeqs,
		MaxNumBatchedTokens: file.Limits.MaxNumBatchedTokens,
		MaxModelLen:         file.Limits.MaxModelLen,
		BlockSize:           file.Limits.BlockSize,
		KVBlocks:            file.Limits.KVBlocks,
		MaxPrefillBatch:     file.Limits.MaxPrefillBatch,
	}
}

// modelName is the last element of a model's folder, which stays the same wherever that is mounted.
func modelName(dir string) string {
	if dir == "" {
		return builtin.Name
	}
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	return filepath.Base(dir)
}
