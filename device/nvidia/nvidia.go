// Package nvidia lists NVIDIA GPUs and reads their memory through NVML, which it loads at run time.
// That needs cgo and Linux; in other builds every call returns [ErrUnavailable].
package nvidia

import (
	"errors"

	"github.com/bucketwarm/bucketwarm/device"
)

// ErrUnavailable is wrapped by the error of a machine with no driver, or a build with no NVML.
var ErrUnavailable = errors.New("NVML is not available")

// GPU is one physical GPU.
type GPU struct {
	// Index is NVML's, as nvidia-smi shows it.
	Index int    `json:"index"`
	Name  string `json:"name"`
	UUID  string `json:"uuid"`
	// Memory is zero for a GPU that shares the host's memory or is split up by MIG.
	device.Memory
}

// List returns every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says.
func List() ([]GPU, error) { return list(load()) }

// Memory returns the memory of the GPU or MIG instance that CUDA calls device 0. visible is the
// value of CUDA_VISIBLE_DEVICES, or nil if that is not set.
func Memory(visible *string) (device.Memory, error) { return memory(load(), visible) }
