package server

import (
	"cmp"
	"fmt"
	"path/filepath"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
)

// size is how large an engine is.
type size struct {
	model  decoder.Description
	limits bucketing.Limits
	// graphBytes is what a memory limit leaves for graphs, or 0 without one.
	graphBytes int64
}

// settle takes each limit from the options, then the bucket file to load, then the defaults.
func settle(env configfiles.Env, options decoder.Options) (s size, err error) {
	given := options.Limits.Or(fileLimits(env))
	s.limits = given.Or(builtin.DefaultLimits())
	if err := s.limits.Validate(); err != nil {
		return s, err
	}
	if s.model, err = decoder.Describe(options.Model, s.limits); err != nil {
		return s, err
	}
	if longest := s.model.MaxPositions; longest > 0 && longest < s.limits.MaxModelLen {
		if options.Limits.MaxModelLen > 0 {
			return s, fmt.Errorf("max_model_len %d exceeds the %d positions of %s", given.MaxModelLen, longest, options.Model)
		}
		options.Limits.MaxModelLen = longest
		return settle(env, options)
	}
	if options.MemoryLimit == 0 {
		return s, nil
	}

	spare := options.MemoryLimit - s.model.WeightBytes - s.model.WorkingBytes
	if options.Limits.KVBlocks == 0 {
		reserved := int64(env.GraphReservedMem * float64(options.MemoryLimit))
		s.limits.KVBlocks = int(min((spare-reserved)/s.model.BlockBytes, bucketing.MaxBlocks/3))
	}
	s.graphBytes = spare - int64(s.limits.KVBlocks)*s.model.BlockBytes
	if s.limits.KVBlocks < 2 || s.graphBytes < 0 {
		return s, fmt.Errorf("%w: of %d bytes, the weights take %d and a step of %d sequences %d, which leaves no room for the KV cache at %d a block; raise the memory limit",
			device.ErrOutOfMemory, options.MemoryLimit, s.model.WeightBytes, s.limits.MaxNumSeqs, s.model.WorkingBytes, s.model.BlockBytes)
	}
	s.graphBytes = max(1, s.graphBytes)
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
	if cmp.Or(file.Engine, builtin.Name) != builtin.Name {
		file.Limits.ContiguousPA, file.Limits.SpeculativeTokens = false, 0
	}
	return file.Limits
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
