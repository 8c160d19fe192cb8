//go:build cgo && linux

package nvidia

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxh100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"

	"github.com/bucketwarm/bucketwarm/device"
)

// machine has eight like GPUs. GPU i has the UUID GPU-i00 and 100+i bytes free.
func machine() (*server.Server, []*server.Device) {
	lib := dgxh100.New()
	var gpus []*server.Device
	for i, handle := range lib.Devices {
		gpu := handle.(*server.Device)
		gpu.UUID = fmt.Sprintf("GPU-%d00", i)
		gpu.MemoryInfo = nvml.Memory{Total: 1000, Free: uint64(100 + i)}
		gpus = append(gpus, gpu)
	}
	return lib, gpus
}

func TestList(t *testing.T) {
	lib, gpus := machine()
	gpus[2].GetMemoryInfoFunc = func() (nvml.Memory, nvml.Return) { return nvml.Memory{}, nvml.ERROR_NOT_SUPPORTED }
	got, err := list(lib)
	if err != nil || len(got) != 8 || len(lib.ShutdownCalls()) != 1 {
		t.Fatalf("got %+v, %v", got, err)
	}
	want := GPU{Index: 1, Name: got[1].Name, UUID: "GPU-100", Memory: device.Memory{TotalBytes: 1000, FreeBytes: 101}}
	if !strings.Contains(got[1].Name, "H100") || got[1] != want || got[2].TotalBytes != 0 {
		t.Errorf("got %+v", got)
	}

	gpus[3].GetNameFunc = func() (string, nvml.Return) { return "", nvml.ERROR_GPU_IS_LOST }
	if _, err := list(lib); !errors.Is(err, nvml.ERROR_GPU_IS_LOST) || !strings.Contains(err.Error(), "GPU 3") {
		t.Errorf("a lost GPU gave %v", err)
	}
}

// The mock panics on any call but Init, as the real library would kill the process.
func TestNothingFollowsAFailedInit(t *testing.T) {
	for code, unavailable := range map[nvml.Return]bool{
		nvml.ERROR_LIBRARY_NOT_FOUND:       true,
		nvml.ERROR_DRIVER_NOT_LOADED:       true,
		nvml.ERROR_LIB_RM_VERSION_MISMATCH: false,
	} {
		_, err := list(&mock.Interface{InitFunc: func() nvml.Return { return code }})
		if err == nil || errors.Is(err, ErrUnavailable) != unavailable {
			t.Errorf("%v gave %v", code, err)
		}
	}
}

func TestMemoryFollowsVisibleDevices(t *testing.T) {
	lib, gpus := machine()
	gpus[7].UUID = "MIG-700"
	if got, err := memory(lib, nil); err != nil || got.FreeBytes != 100 {
		t.Errorf("unset: %+v, %v", got, err)
	}
	for visible, want := range map[string]int64{
		"3": 103, "5,0": 105, "GPU-400": 104, "GPU-6,GPU-1": 106, "MIG-700": 107,
		"": 0, "-1": 0, "8": 0, "GPU-": 0, "GPU-9": 0, "MIG-9": 0,
	} {
		if got, err := memory(lib, &visible); got.FreeBytes != want || (err != nil) != (want == 0) {
			t.Errorf("%q: %+v, %v", visible, got, err)
		}
	}

	gpus[1].GetNameFunc = func() (string, nvml.Return) { return "a faster model", nvml.SUCCESS }
	if _, err := memory(lib, new("0")); err == nil {
		t.Error("an index was trusted among different models")
	}
	if got, err := memory(lib, new("GPU-1")); err != nil || got.FreeBytes != 101 {
		t.Errorf("a UUID among different models: %+v, %v", got, err)
	}
}
