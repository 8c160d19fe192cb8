package guard

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
)

const (
	page         = "<!doctype html>\n<title>a · bucketwarm</title>\n<p>safe</p>\n"
	measured     = `{"backend":"openai","num_prompts":3,"skipped":{}}` + "\n"
	simulated    = `{"backend":"simulated","num_prompts":3,"skipped":{}}` + "\n"
	measurements = "phase,batch_size,query_len,blocks,block_size,step_ms,compile_seconds\n"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writes(text string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	}
}

func textOf(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func TestAKindReplacesOnlyItsOwn(t *testing.T) {
	for name, c := range map[string]struct {
		kind    Kind
		old     string
		allowed bool
	}{
		"an empty file":                {Page, "", true},
		"a page without a trailer":     {Page, page, true},
		"results by a page":            {Page, measured, false},
		"another site's page":          {Page, "<!doctype html>\n<title>mine</title>", false},
		"measured by measured":         {MeasuredResults, measured, true},
		"simulated by measured":        {MeasuredResults, simulated, true},
		"simulated by simulated":       {SimulatedResults, simulated, true},
		"measured by simulated":        {SimulatedResults, measured, false},
		"another benchmark's results":  {MeasuredResults, `{"backend":"vllm","num_prompts":3}`, false},
		"results that were collected":  {MeasuredResults, measured + measured, false},
		"results that were indented":   {MeasuredResults, strings.Replace(measured, "{", "{\n", 1), false},
		"a page by results":            {MeasuredResults, page, false},
		"measurements by measurements": {Measurements, measurements, true},
		"usage by measurements":        {Measurements, "phase,batch_size,query_len,blocks,count\n", false},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "output")
			must(t, os.WriteFile(path, []byte(c.old), 0o600))
			for _, err := range []error{c.kind.Check(path, false), c.kind.Write(t.Context(), path, false, writes("new"))} {
				if c.allowed && err != nil || !c.allowed && !errors.Is(err, ErrRefused) {
					t.Fatalf("got %v", err)
				}
			}
			if kept := textOf(t, path) == c.old; kept == c.allowed {
				t.Errorf("the file holds %q", textOf(t, path))
			}
			must(t, c.kind.Write(t.Context(), path, true, writes("forced")))
			if !strings.HasPrefix(textOf(t, path), "forced") {
				t.Errorf("after force the file holds %q", textOf(t, path))
			}
		})
	}
}

func TestAnEditedPageStays(t *testing.T) {
	path := filepath.Join(t.TempDir(), "report.html")
	must(t, Page.Write(t.Context(), path, false, writes(page)))
	must(t, Page.Check(path, false))
	must(t, os.WriteFile(path, []byte(strings.Replace(textOf(t, path), "safe", "safe enough", 1)), 0o600))
	if err := Page.Check(path, false); !errors.Is(err, ErrRefused) {
		t.Errorf("got %v", err)
	}
}

func TestWritersThatAddTakeTurns(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "table.csv")
	must(t, Measurements.Write(t.Context(), path, false, writes(measurements)))
	addRow := func(w io.Writer) error {
		old, err := os.ReadFile(path)
		return errors.Join(err, writes(string(old)+"row\n")(w))
	}
	var group errgroup.Group
	for range 20 {
		group.Go(func() error { return Measurements.Write(t.Context(), path, false, addRow) })
	}
	must(t, group.Wait())
	if rows := strings.Count(textOf(t, path), "row\n"); rows != 20 {
		t.Errorf("%d of 20 rows are there", rows)
	}
}
