package main

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

func TestMergeURLs(t *testing.T) {
	shape := bucketing.DecodeShape(2, 8)
	replica := func(run string, steps int64) string {
		origin := configfiles.Origin{Engine: "vllm", Model: "modèle"}
		recording := configfiles.NewRecording(origin, run, bucketing.Usage{shape: steps})
		recording.Times = bucketing.Times{shape: {Steps: bucketing.Histogram{1: steps}}}
		routes := http.NewServeMux()
		routes.Handle("/usage", recording)
		routes.HandleFunc("/released", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(configfiles.OriginHeader, recording.Header())
			if err := recording.WriteTable(w); err != nil {
				t.Error(err)
			}
		})
		routes.HandleFunc("/torn", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "1000")
			if err := recording.WriteTable(w); err != nil {
				t.Error(err)
			}
		})
		server := httptest.NewServer(routes)
		t.Cleanup(server.Close)
		return server.URL
	}
	a, b := replica("a", 5), replica("b", 7)
	merge := func(path string, sources ...string) (int, string) {
		var output bytes.Buffer
		code := execute(t.Context(), append([]string{"merge", "-o", path}, sources...), &output, &output)
		return code, output.String()
	}

	path := filepath.Join(t.TempDir(), "all.usage.csv")
	if code, output := merge(path, a+"/usage", b+"/released", a); code != 0 {
		t.Fatal(output)
	}
	sum, err := configfiles.ReadUsage(path)
	if err != nil || sum.Usage[shape] != 12 || sum.Model != "modèle" || len(sum.Runs) != 2 {
		t.Errorf("merged %+v, %v; want 12 steps of 2 runs", sum, err)
	}
	if timed := sum.Times[shape].Steps[1]; timed != 5 {
		t.Errorf("%d steps have times; want the 5 of the replica that sends them", timed)
	}

	for source, want := range map[string]string{
		strings.Replace(b, "//", "//user:secret@", 1) + "/nope": "404 Not Found",
		b + "/torn": "unexpected EOF",
	} {
		path := filepath.Join(t.TempDir(), "none.usage.csv")
		code, output := merge(path, a, source)
		_, err := os.Stat(path)
		if code != 2 || err == nil || !strings.Contains(output, want) || strings.Contains(output, "secret") {
			t.Errorf("merging %s: exit %d, %q; want no file, no password and %q", source, code, output, want)
		}
	}
}
