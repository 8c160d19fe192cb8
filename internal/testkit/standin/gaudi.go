package standin

import (
	_ "embed"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
)

//go:embed gaudi.py
var gaudiSource string

// GaudiArgs start the stand-in for vllm-gaudi, which is in Python so that it can load the probe. It
// skips the test if that cannot run here.
func GaudiArgs(t testing.TB) []string {
	t.Helper()
	if !CanRunGaudi() {
		t.Skip("the probe needs Linux and python3")
	}
	return []string{"python3", "-c", gaudiSource}
}

// CanRunGaudi reports whether the stand-in for vllm-gaudi can run here.
func CanRunGaudi() bool {
	_, err := exec.LookPath("python3")
	return err == nil && runtime.GOOS == "linux"
}

// becomeGaudi replaces this process with the stand-in for vllm-gaudi.
func becomeGaudi() {
	python, err := exec.LookPath("python3")
	must(err)
	must(syscall.Exec(python, append([]string{"python3", "-c", gaudiSource}, os.Args[1:]...), os.Environ()))
}
