package enginelog

import (
	"bytes"
	"compress/gzip"
	"maps"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func TestImportReadsARotatedLog(t *testing.T) {
	const line = "INFO Engine 000: Iteration(1): 0 context requests, 0 context tokens, 3 generation requests, 3 generation tokens, iteration elapsed time: 7.00 ms\n"
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if _, err := w.Write([]byte(line)); err != nil || w.Close() != nil {
		t.Fatal("cannot pack the log")
	}
	plain, err := Import("vllm", bucketing.Limits{}, 0, Input{"0.log", strings.NewReader(line)})
	if err != nil {
		t.Fatal(err)
	}
	got, err := Import("vllm", bucketing.Limits{}, 0, Input{"0.log.gz", bytes.NewReader(packed.Bytes())})
	if err != nil || got.Usage.Steps() != 1 || !maps.Equal(got.Usage, plain.Usage) || !maps.Equal(got.Runs, plain.Runs) {
		t.Errorf("got %v in runs %v, %v; want %v in runs %v", got.Usage, got.Runs, err, plain.Usage, plain.Runs)
	}
	if _, err := Import("vllm", bucketing.Limits{}, 0, Input{"cut.log.gz", bytes.NewReader(packed.Bytes()[:packed.Len()/2])}); err == nil {
		t.Error("half of a packed log was accepted")
	}
}
