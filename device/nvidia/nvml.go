//go:build cgo && linux

package nvidia

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/bucketwarm/bucketwarm/device"
)

func load() nvml.Interface { return nvml.New() }

// withNVML calls query while NVML is initialised. Any call after a failed Init kills the process.
func withNVML[T any](lib nvml.Interface, query func() (T, error)) (T, error) {
	var none T
	code := lib.Init()
	if code == nvml.ERROR_LIBRARY_NOT_FOUND || code == nvml.ERROR_DRIVER_NOT_LOADED {
		return none, fmt.Errorf("%w: no NVIDIA driver is loaded", ErrUnavailable)
	}
	if code != nvml.SUCCESS {
		return none, fmt.Errorf("start NVML: %w", code)
	}
	defer lib.Shutdown() //nolint:errcheck // the answer is already in hand
	return query()
}

func list(lib nvml.Interface) ([]GPU, error) {
	return withNVML(lib, func() ([]GPU, error) { return describeAll(lib) })
}

func describeAll(lib nvml.Interface) ([]GPU, error) {
	count, code := lib.DeviceGetCount()
	if code != nvml.SUCCESS {
		return nil, fmt.Errorf("count the GPUs: %w", code)
	}
	var gpus []GPU
	for index := range count {
		gpu, code := describe(lib, index)
		if code == nvml.ERROR_NO_PERMISSION {
			continue // it belongs to another container
		}
		if code != nvml.SUCCESS {
			return nil, fmt.Errorf("read GPU %d: %w", index, code)
		}
		gpus = append(gpus, gpu)
	}
	return gpus, nil
}

func describe(lib nvml.Interface, index int) (GPU, nvml.Return) {
	handle, code := lib.DeviceGetHandleByIndex(index)
	if code != nvml.SUCCESS {
		return GPU{}, code
	}
	name, code := handle.GetName()
	if code != nvml.SUCCESS {
		return GPU{}, code
	}
	uuid, code := handle.GetUUID()
	if code != nvml.SUCCESS {
		return GPU{}, code
	}
	memory, code := memoryOf(handle)
	return GPU{Index: index, Name: name, UUID: uuid, Memory: memory}, code
}

// memoryOf returns the zero Memory, which means unknown, for a GPU that has none of its own to report.
func memoryOf(handle nvml.Device) (device.Memory, nvml.Return) {
	info, code := handle.GetMemoryInfo()
	if code == nvml.ERROR_NOT_SUPPORTED || code == nvml.ERROR_NO_PERMISSION {
		return device.Memory{}, nvml.SUCCESS
	}
	return device.Memory{TotalBytes: int64(info.Total), FreeBytes: int64(info.Free)}, code
}

func memory(lib nvml.Interface, visible *string) (device.Memory, error) {
	first := "0"
	if visible != nil {
		first, _, _ = strings.Cut(*visible, ",")
		first = strings.TrimSpace(first)
	}
	return withNVML(lib, func() (device.Memory, error) {
		if strings.HasPrefix(first, "MIG-") {
			return instanceMemory(lib, first)
		}
		gpus, err := describeAll(lib)
		if err != nil {
			return device.Memory{}, err
		}
		gpu, err := choose(gpus, first)
		return gpu.Memory, err
	})
}

// instanceMemory is the memory of a MIG instance.
func instanceMemory(lib nvml.Interface, uuid string) (found device.Memory, err error) {
	handle, code := lib.DeviceGetHandleByUUID(uuid)
	if code == nvml.SUCCESS {
		found, code = memoryOf(handle)
	}
	if code != nvml.SUCCESS {
		return device.Memory{}, fmt.Errorf("read %s: %w", uuid, code)
	}
	return found, nil
}

// choose resolves one entry of CUDA_VISIBLE_DEVICES: an index, or the start of a UUID.
func choose(gpus []GPU, entry string) (GPU, error) {
	index, err := strconv.Atoi(entry)
	if err == nil && index >= 0 && index < len(gpus) {
		// CUDA counts the fastest GPU first and NVML goes by bus, so they agree only among equals.
		if slices.ContainsFunc(gpus, func(gpu GPU) bool { return gpu.Name != gpus[0].Name }) {
			return GPU{}, fmt.Errorf(
				"GPU %d is ambiguous among GPUs of different models; put a UUID in CUDA_VISIBLE_DEVICES", index)
		}
		return gpus[index], nil
	}
	gpus = slices.DeleteFunc(gpus, func(gpu GPU) bool { return !strings.HasPrefix(gpu.UUID, entry) })
	if len(gpus) != 1 || !strings.HasPrefix(entry, "GPU-") {
		return GPU{}, fmt.Errorf("CUDA_VISIBLE_DEVICES starts with %q, which does not name one GPU", entry)
	}
	return gpus[0], nil
}
