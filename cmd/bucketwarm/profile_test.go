package main

import (
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/server"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// serveInProcess starts a small built-in server for the length of the test, and returns its URL.
func serveInProcess(t *testing.T) string {
	env, err := configfiles.ParseEnv(nil)
	if err != nil {
		t.Fatal(err)
	}
	limits := bucketing.Limits{MaxNumSeqs: 2, MaxNumBatchedTokens: 256, MaxModelLen: 256, KVBlocks: 16}
	s, err := server.New(server.Config{
		Env:      env,
		Decoder:  decoder.Options{Limits: limits},
		MaxQueue: server.DefaultMaxQueue,
		Log:      zerolog.Nop(),
	})
	if err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error, 1)
	go func() { served <- s.Serve(t.Context(), listener) }()
	select {
	case <-s.Warm():
	case err := <-served:
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
	return fmt.Sprint("http://", listener.Addr())
}

func TestProfileMeasuresAServerFromOutside(t *testing.T) {
	path := filepath.Join(t.TempDir(), "steps.csv")
	var output strings.Builder
	args := []string{"profile", "--url", serveInProcess(t), "--hardware", "here", "--max-num-seqs", "1", "-o", path}
	code := execute(t.Context(), args, &output, &output)
	if code != 0 {
		t.Fatalf("exit code %d: %s", code, &output)
	}
	rows, err := fit.ReadFile(path)
	var shapes bucketing.Set
	for _, m := range rows {
		shapes = append(shapes, m.Shape)
		if m.StepMillis <= 0 || m.CompileSeconds != 0 || m.Group != (fit.Group{Model: "builtin", Device: "here"}) {
			t.Errorf("measured %+v", m)
		}
	}
	// The server lists its length, so the grid stops there.
	const want = "[(prefill, 1, 32) (prefill, 1, 64) (prefill, 1, 128) (prefill, 1, 256) (decode, 1, 1) (decode, 1, 2)]"
	if fmt.Sprint(shapes) != want || err != nil {
		t.Errorf("measured %v, want %s: %v\n%s", shapes, want, err, &output)
	}
}
