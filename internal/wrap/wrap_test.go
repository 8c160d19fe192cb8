package wrap

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/testkit/standin"
)

// The whole of run is tested through the command. These tests are of its use within a process.
func TestMain(m *testing.M) {
	if os.Getenv("STANDIN") != "" {
		standin.Main()
	}
	goleak.VerifyTestMain(m)
}

// healthy returns a server that answers at once, and its port.
func healthy() (*httptest.Server, string) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	return server, server.URL[strings.LastIndex(server.URL, ":")+1:]
}

func unusedPort() string {
	server, port := healthy()
	server.Close()
	return port
}

func start(t *testing.T, env configfiles.Env, port string, variables ...string) *Run {
	t.Helper()
	run, err := Start(t.Context(), Options{Engine: "vllm", Env: env, Command: cmdline.Command{
		Args: []string{os.Args[0], "serve", "tiny", "--max-num-seqs", "7", "--port", port}, Env: variables,
	}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = run.Close() })
	return run
}

func TestCalibrateAndThenLoad(t *testing.T) {
	path, port := filepath.Join(t.TempDir(), "b.yaml"), unusedPort()
	for _, calibrate := range []bool{true, false} {
		env := configfiles.Env{Calibrate: calibrate, BucketPath: path}
		run := start(t, env, port, "STANDIN=vllm", "STANDIN_STEPS=20", "STANDIN_THEN=serve")
		if err := errors.Join(run.WaitReady(t.Context()), run.Ready(), run.Close()); err != nil {
			t.Fatal(err)
		}
		file, err := configfiles.ReadFile(path)
		status := run.Status()
		holdsFile := status.FromFile && status.Graphs == len(file.Buckets) && status.Mismatches == 0
		if err != nil || status.FromFile == calibrate || !calibrate && !holdsFile {
			t.Errorf("got %+v for %v, %v", status, file.Buckets, err)
		}
	}
}

func TestWaitReadyShowsTheLastWordsOfAnEngineThatFails(t *testing.T) {
	err := start(t, configfiles.Env{}, unusedPort(), "STANDIN=broken").WaitReady(t.Context())
	if text := fmt.Sprint(err); !strings.Contains(text, "exit code 2") || !strings.Contains(text, "names no engine") {
		t.Errorf("got %v", err)
	}
}

func TestAnotherServerOnThePortIsNotTakenForTheEngine(t *testing.T) {
	other, port := healthy()
	defer other.Close()
	run := start(t, configfiles.Env{}, port, "STANDIN=vllm", "STANDIN_THEN=stall")
	err := run.WaitReady(t.Context())
	if err == nil || !strings.Contains(err.Error(), "another server") || run.Ready() == nil {
		t.Errorf("got %v and %v", err, run.Ready())
	}
}
