// Package sharedtest finds the reference data that some tests compare against. It is others'
// data, so it lies in a folder named "shared" beside the checkout and not in it.
package sharedtest

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

// Path returns the path of a file in the shared folder, and skips the test if it is absent.
func Path(t testing.TB, name ...string) string {
	t.Helper()
	_, here, _, _ := runtime.Caller(0)
	path := filepath.Join(filepath.Dir(here), "..", "..", "..", "..", "shared", filepath.Join(name...))
	if _, err := os.Stat(path); err != nil {
		t.Skipf("needs the shared data beside the checkout: %v", err)
	}
	return path
}
