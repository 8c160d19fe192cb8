package simulate

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// TestFiguresDefaultPadding gives the table in docs/workloads.md.
func TestFiguresDefaultPadding(t *testing.T) {
	for _, w := range []struct {
		name                 string
		seqs, tokens, length int
		reference            float64
		want                 string
	}{
		{"azure-conv", 256, 8192, 16384, 15.89, "169 graphs, 15.89%"},
		{"azure-code", 128, 2048, 8192, 10.27, "130 graphs, 10.27%"},
		{"sharegpt", 128, 2048, 8192, 11.10, "130 graphs, 11.10%"},
		{"mooncake-conversation", 64, 8192, 131072, 17.89, "245 graphs, 17.82%"},
	} {
		trace := sharedtest.Path(t, "workloads", w.name, "second-half.requests.csv")
		limits := bucketing.Limits{MaxNumSeqs: w.seqs, MaxNumBatchedTokens: w.tokens, MaxModelLen: w.length}
		stats := must(Replay(workload.Spec{Trace: trace}, Config{Rules: rulesOf("vllm-gaudi", limits)})).Run.Simulation
		got := fmt.Sprintf("%d graphs, %.2f%%", stats.Graphs, stats.PaddingPct)
		t.Logf("%s: %s padding (reference %.2f%%), %d preemptions", w.name, got, w.reference, stats.Preemptions)
		if got != w.want || math.Abs(stats.PaddingPct-w.reference) > 1 {
			t.Errorf("%s: got %s, want %s", w.name, got, w.want)
		}
	}
}

// repeatedAzure writes the Azure conversation trace, which lies within two hours of one day, at
// intervals of two hours.
func repeatedAzure(b *testing.B, times int) string {
	trace := must(os.ReadFile(sharedtest.Path(b, "traces", "azure", "AzureLLMInferenceTrace_conv.csv")))
	header, rows, _ := bytes.Cut(trace, []byte("\n"))
	text := slices.Clone(header)
	for i := range times {
		moved := bytes.ReplaceAll(rows, []byte("-16 18:"), fmt.Appendf(nil, "-17 %02d:", 2*i))
		moved = bytes.ReplaceAll(moved, []byte("-16 19:"), fmt.Appendf(nil, "-17 %02d:", 2*i+1))
		text = append(text, '\n')
		text = append(text, moved...)
	}
	path := filepath.Join(b.TempDir(), "trace.csv")
	return must(path, os.WriteFile(path, text, 0o600))
}

// BenchmarkSimulate includes reading the trace. Its live-MB is the heap at the last request.
func BenchmarkSimulate(b *testing.B) {
	for _, times := range []int{1, 10} {
		b.Run(fmt.Sprintf("azure-conv/%dx", times), func(b *testing.B) {
			benchmark(b, workload.Spec{Trace: repeatedAzure(b, times)}, bucketing.Limits{})
		})
	}
	b.Run("mooncake/prefix-caching", func(b *testing.B) {
		spec := workload.Spec{Trace: sharedtest.Path(b, "traces", "mooncake", "conversation_trace.jsonl"), Speed: 0.125}
		benchmark(b, spec, bucketing.Limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 8192, MaxModelLen: 131072})
	})
}

func benchmark(b *testing.B, spec workload.Spec, limits bucketing.Limits) {
	config := Config{Rules: rulesOf("vllm-gaudi", limits), PrefixCaching: true}
	requests := workload.New(spec)
	var result Result
	for b.Loop() {
		result = must(Run(requests.All(), config))
		must(0, requests.Err())
	}
	total := result.Summary.Completed + result.Summary.Failed
	b.ReportMetric(float64(total*b.N)/b.Elapsed().Seconds(), "requests/s")

	var memory runtime.MemStats
	must(Run(func(yield func(workload.Request) bool) {
		for r := range requests.All() {
			yield(r)
			if r.ID == total-1 {
				runtime.GC()
				runtime.ReadMemStats(&memory)
			}
		}
	}, config))
	b.ReportMetric(float64(memory.HeapAlloc)/1e6, "live-MB")
}
