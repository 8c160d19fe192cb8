package adapter

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	sglangrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	vllmrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
)

// Detect tells the engine from its command and, for vLLM, from the devices present. The likely
// engine, if there is one, is taken unless the command is another's. Where the engine is ambiguous,
// the error asks for --engine.
func Detect(cmd Command, likely string) (string, error) { return detect(cmd, likely, os.DirFS("/")) }

func detect(cmd Command, likely string, root fs.FS) (string, error) {
	likelyVLLM := likely == gaudi.Name || likely == vllmrules.Name
	words := cmd.Args
	if line, ok := cmd.shellLine(); ok {
		words = line
	}
	for _, word := range words {
		// A program such as /usr/bin/vllm, or a module such as sglang.launch_server.
		switch name, _, _ := strings.Cut(filepath.Base(word), "."); name {
		case "sglang":
			return sglangrules.Name, nil
		case "vllm":
			if likelyVLLM {
				return likely, nil
			}
			return detectDevice(cmd, root)
		}
	}
	if likelyVLLM || likely == sglangrules.Name {
		return likely, nil
	}
	return "", errors.New("cannot tell the engine from its command: name it with --engine vllm-gaudi, vllm or sglang")
}

func detectDevice(cmd Command, root fs.FS) (string, error) {
	hasGaudi, hasCUDA := gaudiPresent(root), exists(root, "dev/nvidiactl")
	if !hasGaudi && !hasCUDA { // as on WSL, or where /sys is hidden
		hasGaudi, hasCUDA = lookPath(cmd, "hl-smi") != "", lookPath(cmd, "nvidia-smi") != ""
	}
	switch {
	case hasGaudi && !hasCUDA:
		return gaudi.Name, nil
	case hasCUDA && !hasGaudi:
		return vllmrules.Name, nil
	case hasGaudi:
		return "", errors.New("this machine has both Gaudi and NVIDIA devices: choose with --engine vllm-gaudi or --engine vllm")
	}
	return "", errors.New("this machine shows no Gaudi or NVIDIA device: choose with --engine vllm-gaudi or --engine vllm")
}

func exists(root fs.FS, path string) bool {
	_, err := fs.Stat(root, path)
	return err == nil
}

// gaudiPresent looks for Habana's PCI vendor id, since other accelerators are in the same class.
func gaudiPresent(root fs.FS) bool {
	vendors, _ := fs.Glob(root, "sys/class/accel/accel*/device/vendor") // the pattern is valid
	return slices.ContainsFunc(vendors, func(path string) bool {
		id, err := fs.ReadFile(root, path)
		return err == nil && strings.TrimSpace(string(id)) == "0x1da3"
	})
}
