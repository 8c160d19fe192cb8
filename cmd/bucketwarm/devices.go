package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/device/hlsmi"
	"github.com/bucketwarm/bucketwarm/device/nvidia"
)

// hlsmiTimeout ends an hl-smi that hangs on a faulty card.
const hlsmiTimeout = 20 * time.Second

type devicesResult struct {
	NVIDIA vendorResult[nvidia.GPU] `json:"nvidia"`
	Gaudi  vendorResult[hlsmi.Card] `json:"gaudi"`
}

type vendorResult[T any] struct {
	Devices []T `json:"devices"`
	// Reason says why there are none.
	Reason string `json:"reason,omitzero"`
}

func newVendorResult[T any](devices []T, err error) vendorResult[T] {
	switch {
	case err != nil:
		return vendorResult[T]{Devices: []T{}, Reason: err.Error()}
	case len(devices) == 0:
		return vendorResult[T]{Devices: []T{}, Reason: "the driver lists none"}
	}
	return vendorResult[T]{Devices: devices}
}

func newDevicesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the NVIDIA GPUs and Gaudi cards of this machine, with their memory",
		Long: `List the NVIDIA GPUs and Gaudi cards of this machine, with their memory.

A missing driver is no error. The exit code is 2 if a driver is there and fails.`,
		Example: "  bucketwarm devices --json",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return listDevices(cmd) },
	}
	addJSONFlag(cmd)
	return cmd
}

func listDevices(cmd *cobra.Command) error {
	ctx, cancel := context.WithTimeout(cmd.Context(), hlsmiTimeout)
	defer cancel()
	cards, gaudiErr := hlsmi.List(ctx)
	gpus, nvidiaErr := nvidia.List()
	result := devicesResult{NVIDIA: newVendorResult(gpus, nvidiaErr), Gaudi: newVendorResult(cards, gaudiErr)}

	// The result says that a driver is missing, which is no failure.
	if errors.Is(nvidiaErr, nvidia.ErrUnavailable) {
		nvidiaErr = nil
	}
	if errors.Is(gaudiErr, hlsmi.ErrUnavailable) {
		gaudiErr = nil
	}
	return errors.Join(printResult(cmd, result, result.print), nvidiaErr, gaudiErr)
}

func (r devicesResult) print(w io.Writer) {
	if len(r.NVIDIA.Devices)+len(r.Gaudi.Devices) > 0 {
		fmt.Fprintln(w, "DEVICE\tNAME\tFREE MEMORY\tUUID")
	}
	row := func(label, name, uuid string, memory device.Memory) {
		free := "unknown"
		if memory.TotalBytes > 0 {
			free = fmt.Sprintf("%d of %d MiB", memory.FreeBytes>>20, memory.TotalBytes>>20)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", label, name, free, uuid)
	}
	for _, gpu := range r.NVIDIA.Devices {
		row(fmt.Sprint("nvidia ", gpu.Index), gpu.Name, gpu.UUID, gpu.Memory)
	}
	for _, card := range r.Gaudi.Devices {
		label := fmt.Sprint("gaudi ", card.Index)
		if card.Module >= 0 {
			label += fmt.Sprintf(" (module %d)", card.Module)
		}
		row(label, card.Name, card.UUID, card.Memory)
	}
	if r.NVIDIA.Reason != "" {
		fmt.Fprintf(w, "No NVIDIA GPU (%s)\n", r.NVIDIA.Reason)
	}
	if r.Gaudi.Reason != "" {
		fmt.Fprintf(w, "No Gaudi card (%s)\n", r.Gaudi.Reason)
	}
}
