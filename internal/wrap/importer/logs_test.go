package importer

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/text/encoding/unicode"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
)

func readFile(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func sample(t testing.TB, name string) string {
	t.Helper()
	return readFile(t, filepath.Join("..", "..", "..", "testdata", "engines", name))
}

func shared(t *testing.T, name string) string {
	t.Helper()
	return readFile(t, sharedtest.Path(t, "engines", name))
}

func definition(name string) engines.Definition {
	engine, _ := known.Find(name)
	return engine
}

func tryImport(engine string, limits bucketing.Limits, texts ...string) (Imported, error) {
	var inputs []Input
	for i, text := range texts {
		inputs = append(inputs, Input{fmt.Sprint("file", i), strings.NewReader(text)})
	}
	return Import(Options{Origin: configfiles.Origin{Engine: engine, Limits: limits}}, inputs...)
}

func mustImport(t testing.TB, engine string, texts ...string) Imported {
	t.Helper()
	imported, err := tryImport(engine, bucketing.Limits{}, texts...)
	if err != nil {
		t.Fatal(err)
	}
	return imported
}

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateNaNs(), cmpopts.EquateApprox(1e-9, 0))
	if diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// scheduled is what vLLM's scheduler really ran while it wrote the sample log.
func scheduled(t *testing.T) bucketing.Usage {
	usage := bucketing.Usage{}
	for line := range strings.Lines(sample(t, "serve-2026-08.steps.jsonl")) {
		var step struct {
			Tokens   int
			Requests [][3]int `json:"q_ctx_prompt"`
		}
		if err := json.Unmarshal([]byte(line), &step); err != nil {
			t.Fatal(err)
		}
		if step.Tokens == len(step.Requests) {
			usage[decode(step.Tokens, 0)]++
		} else {
			usage[prefill(1, step.Tokens, 0)]++
		}
	}
	return usage
}

func TestVLLMLogGivesWhatTheSchedulerRanHoweverItWasSaved(t *testing.T) {
	log := sample(t, "serve-2026-08.log")
	each := func(format string) (text string) {
		for line := range strings.Lines(log) {
			text += fmt.Sprintf(format, strings.TrimSuffix(line, "\n"))
		}
		return text
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(log)
	if err != nil {
		t.Fatal(err)
	}
	colours := strings.NewReplacer(
		"(APIServer", "\x1b[1;36m(APIServer", " INFO ", "\x1b[0;0m \x1b[32mINFO\x1b[0m ", "): ", "): \x1b[1m")
	for name, text := range map[string]string{
		"plain":         log,
		"CRLF":          each("%s\r\n"),
		"PowerShell":    utf16,
		"kubectl":       each("[pod/llm-0/vllm] 2026-08-17T10:00:00.123456789Z %s\n"),
		"compose":       each("vllm-1  | %s\n"),
		"docker's file": each(`{"log":%q,"stream":"stdout"}` + "\n"),
		"colours":       colours.Replace(log),
		"progress bars": each("\rLoading:  50%%|#####     | 1/2 [00:01<00:01]%s\n"),
	} {
		imported := mustImport(t, "vllm", text)
		same(t, name, imported.Usage, scheduled(t))
		same(t, name, imported.Limits,
			bucketing.Limits{MaxNumSeqs: 128, MaxNumBatchedTokens: 2048, MaxModelLen: 8192, BlockSize: 128})
		if f := imported.Facts; imported.Model != "tiny" || f.KVTokens != 524288 || !f.Ready {
			t.Errorf("%s: got %+v", name, f)
		}
	}
}

func iteration(contextRequests, contextTokens, requests, tokens int, end string) string {
	return fmt.Sprintf("INFO Iteration(5): %d context requests, %d context tokens, "+
		"%d generation requests, %d generation tokens, iteration elapsed time: 1.00 ms%s\n",
		contextRequests, contextTokens, requests, tokens, end)
}

func TestPublishedLogs(t *testing.T) {
	for _, c := range []struct {
		engine, file string
		want         bucketing.Usage
	}{
		{"vllm", "vllm/iteration-old.log", bucketing.Usage{decode(20, 0): 3}},
		{"vllm", "vllm/cudagraph-table.log", nil},
		{"sglang", "sglang/steps.log", bucketing.Usage{decode(32, 0): 40, prefill(1, 158, 0): 1, prefill(1, 290, 0): 1}},
		{"sglang", "sglang/prefill-old.log", bucketing.Usage{prefill(1, 1, 0): 1}},
		{"sglang", "sglang/steps-eager.log", bucketing.Usage{
			decode(46, 0): 40, decode(36, 0): 40, decode(28, 0): 40, decode(22, 0): 40,
		}},
		{"vllm-gaudi", "gaudi/log-not-warmed-variants.log", bucketing.Usage{
			prefill(1, 36864, 0): 1, prefill(16, 896, 0): 1, prefill(4, 128, 0): 1, decode(4, 128): 1,
		}},
	} {
		same(t, c.file, mustImport(t, c.engine, shared(t, c.file)).Usage, c.want)
	}
	same(t, "vLLM's start", mustImport(t, "vllm", shared(t, "vllm/startup-tp2.log")).Facts,
		enginelog.Facts{KVTokens: 132128, FullGraphs: 35, Warmed: 86, WarmupSeconds: 10, GraphBytes: 1.22 * (1 << 30)})
	same(t, "vLLM's mode", mustImport(t, "vllm", shared(t, "vllm/mode-downgrade.log")).Facts.Notes,
		[]string{"vLLM lowered cudagraph_mode to PIECEWISE"})
	same(t, "SGLang's start", mustImport(t, "sglang", shared(t, "sglang/capture-new.log")).Facts,
		enginelog.Facts{
			Listed: bucketing.Set{decode(1, 0), decode(2, 0)}, Limits: bucketing.Limits{GraphMode: bucketing.DecodeGraphs},
			Warmed: 2, WarmupSeconds: 2.58, Ready: true,
		})
	listed := mustImport(t, "vllm-gaudi", shared(t, "gaudi/log-plugin-generated-buckets-docs.log")).Facts.Listed
	same(t, "listed", len(listed), 36+42)
	same(t, "eight ranks", mustImport(t, "vllm-gaudi", shared(t, "gaudi/log-fork-405b-tp8-warmup.log")).Warmups,
		[]enginelog.Warmup{{Bucket: decode(96, 896), Seconds: 45}})
}

func TestForwardLinesCountOneRankOfEachGroupAfterItsWarmup(t *testing.T) {
	log := `[pod/a/c] (Worker_DP0_TP0 pid=1) [fwd] ('decode', 2, 1, 2)
[pod/a/c] (Worker_DP0_TP0 pid=1) Generated 1 prompt buckets [bs, query, num_blocks]: [(1, 128, 0)]
[pod/a/c] (Worker_DP0_TP0 pid=1) [fwd] ('prompt', 1, 128, 0)
[pod/b/c] (Worker_DP0_TP0 pid=1) [fwd] ('prompt', 2, 256, 8)
[pod/c/c] (Worker_DP0_TP0 pid=1) [fwd] ('prompt', 1, 999, 0)
[pod/c/c] (Worker_DP0_TP0 pid=1) Warmup finished in 3 secs
[pod/a/c] (Worker_DP0_TP0 pid=1) Warmup finished in 3 secs
[pod/a/c] (Worker_DP0_TP0 pid=1) [fwd] ('decode', 4, 1, 64)
[pod/a/c] (EngineCore pid=9) (Worker_DP0_TP1 pid=2) [fwd] ('decode', 4, 1, 64)
[pod/a/c] (Worker_DP0_PP1_TP0 pid=3) [fwd] ('decode', 4, 1, 64)
[pod/a/c] (Worker_DP1_TP0_EP2 pid=4) [fwd] ('decode', 4, 1, 64)
[pod/a/c] (Worker_DP0_TP0 pid=1) Configuration: ('decode', 4, 1, 64) was not warmed-up!
(RayWorkerWrapper pid=5, ip=10.0.0.1) [fwd] ('decode', 8, 1, 8)
(RayWorkerWrapper pid=6) [fwd] ('decode', 8, 1, 8)
[fwd] ('decode', 8, 1, 1`
	imported := mustImport(t, "vllm-gaudi", log)
	same(t, "usage", imported.Usage,
		bucketing.Usage{decode(2, 2): 1, prefill(2, 256, 4): 1, decode(4, 64): 2, decode(8, 8): 1})
	same(t, "channel", imported.Channel, "fwd lines")
}

func TestMissLines(t *testing.T) {
	for tuple, want := range map[string]bucketing.Usage{
		"('prefix_prefill', 2, 128, 8)":   {prefill(2, 128, 4): 1},
		"(decode, 4, 1, 256)":             {decode(4, 256): 1},
		"rank (0, prompt, 1, 512, 0)":     {prefill(1, 512, 0): 1},
		"(prompt, 512, 8, 16, 4)":         nil,
		"(query, shared_blocks) (1), (2)": nil,
	} {
		same(t, tuple, mustImport(t, "vllm-gaudi", "Configuration: "+tuple+" was not warmed-up!").Usage, want)
	}
}

func TestWarmupLines(t *testing.T) {
	log := `2026-08-17T10:00:00Z [Warmup][Prompt][1/2] batch_size:1 query_len:512 num_blocks:4 free_mem:3 GiB
2026-08-17T10:00:02.5Z [Warmup][Prompt][2/2] batch_size:1 query_len:128 num_blocks:0 free_mem:2.5 GiB
2026-08-17T10:00:03Z [Warmup][Decode][1/4] batch_size:8 query_len:1 num_blocks:64 free_mem:1024 MiB
2026-08-17T10:00:09Z [Warmup][Decode][4/4] batch_size:1 query_len:1 num_blocks:8 free_mem:512 MiB
2026-08-17T10:00:10Z Warmup finished in 10 secs`
	same(t, "stamped", mustImport(t, "vllm-gaudi", log).Warmups,
		[]enginelog.Warmup{
			{Bucket: prefill(1, 128, 0), Seconds: 0.5, Bytes: 1.5 * (1 << 30)},
			{Bucket: prefill(1, 512, 4), Seconds: 2.5, Bytes: 1 << 29},
			{Bucket: decode(1, 8), Seconds: 1, Bytes: math.NaN()},
		})

	fork := mustImport(t, "vllm-gaudi", sample(t, "fork-warmup.log"))
	var seconds float64
	for _, warmup := range fork.Warmups {
		if seconds += warmup.Seconds; warmup.Seconds == 0 {
			t.Errorf("%v took no time", warmup.Bucket)
		}
	}
	same(t, "buckets and seconds", []float64{float64(len(fork.Warmups)), seconds}, []float64{10, 7})
	same(t, "usage", fork.Usage, bucketing.Usage{prefill(1, 1920, 0): 1})
	same(t, "KV blocks", fork.Limits.KVBlocks, 512)
}

func TestImportRefusesToMixAndCountsACopyOnce(t *testing.T) {
	log := sample(t, "serve-2026-08.log")
	same(t, "copy", mustImport(t, "vllm", log, log).Usage, scheduled(t))
	same(t, "another run", mustImport(t, "vllm", log, log+"\n").Usage.Steps(), 2*scheduled(t).Steps())
	for other, want := range map[string]string{
		"with config: model='huge', ":          `file1: its model is "huge", and that of an earlier file is "tiny"`,
		"Using max model len 100":              "file1: its max_model_len is 100, and that of an earlier file is 8192",
		sample(t, "server_events_warmed.json"): "file1: this is a profiler file",
	} {
		if _, err := tryImport("vllm", bucketing.Limits{}, log, other); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func FuzzImport(f *testing.F) {
	f.Add(iteration(1, 5, 2, 2, "") + "with config: model='m', 'cudagraph_capture_sizes': [1, 2]\n" +
		"Capping cudagraph capture sizes from max 2 to 1")
	f.Add(sample(f, "server_events_no_cache_keys.json")[:2500])
	f.Add("\x1b[1m(W_TP0 pid=1) [fwd] ('prompt', 2, 128, 8)\rGenerated 1 decode buckets: [(1, 1, 2)]\n" +
		"Configuration: (decode, 1, 2) was not warmed-up!")
	f.Add("01-02 15:04:57 [Warmup][Decode][1/1] batch_size:1 seq_len:128 free_mem:1 GiB\n" +
		"01-02 15:04:58 Warmup finished in 1")
	f.Add("Decode batch, #running-req: 3, cuda graph: False\nCapture cuda graph bs [1, 2]\n" +
		"max_total_num_tokens=1, context_len=2")
	f.Fuzz(func(t *testing.T, text string) {
		for _, engine := range []string{"vllm-gaudi", "vllm", "sglang"} {
			imported, _ := tryImport(engine, bucketing.Limits{}, text)
			for _, shape := range append(imported.Usage.Shapes(), imported.Facts.Listed...) {
				if err := shape.Validate(); err != nil {
					t.Error(err)
				}
			}
			if err := imported.Limits.Validate(); err != nil {
				t.Error(err)
			}
		}
	})
}

// BenchmarkImport reads about 10 and 100 MB of each format.
func BenchmarkImport(b *testing.B) {
	var forward, batches strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&forward, "(Worker_TP%d pid=51%[1]d) WARNING 06-26 17:18:01 [debug.py:18] [fwd] ('decode', %d, 1, %d)\n",
			i%2, 1+i%64, 128+i)
		fmt.Fprintf(&batches, "[2026-04-05 20:02:51 TP0] Decode batch, #running-req: %d, #token: 11179, "+
			"token usage: 0.08, cuda graph: True, gen throughput (token/s): 1635.11, #queue-req: 0\n", 1+i%200)
	}
	for _, c := range []struct{ name, engine, text string }{
		{"gaudi-profiler", "vllm-gaudi", sample(b, "server_events_no_cache_keys.json")},
		{"gaudi-fwd", "vllm-gaudi", forward.String()},
		{"vllm", "vllm", sample(b, "serve-2026-08.log")},
		{"sglang", "sglang", batches.String()},
	} {
		for _, scale := range []int{1, 10} {
			b.Run(fmt.Sprintf("%s/%dx", c.name, scale), func(b *testing.B) {
				text := strings.Repeat(c.text, scale*10_000_000/len(c.text))
				b.SetBytes(int64(len(text)))
				b.ReportAllocs()
				for b.Loop() {
					mustImport(b, c.engine, text)
				}
			})
		}
	}
}

func TestImportReadsARotatedLog(t *testing.T) {
	const line = "INFO Engine 000: Iteration(1): 0 context requests, 0 context tokens, " +
		"3 generation requests, 3 generation tokens, iteration elapsed time: 7.00 ms\n"
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if _, err := w.Write([]byte(line)); err != nil || w.Close() != nil {
		t.Fatal("cannot pack the log")
	}
	vllm := Options{Origin: configfiles.Origin{Engine: "vllm"}}
	plain, err := Import(vllm, Input{"0.log", strings.NewReader(line)})
	if err != nil {
		t.Fatal(err)
	}
	got, err := Import(vllm, Input{"0.log.gz", bytes.NewReader(packed.Bytes())})
	if err != nil || got.Usage.Steps() != 1 || !maps.Equal(got.Usage, plain.Usage) || !maps.Equal(got.Runs, plain.Runs) {
		t.Errorf("got %v in runs %v, %v; want %v in runs %v", got.Usage, got.Runs, err, plain.Usage, plain.Runs)
	}
	if _, err := Import(vllm, Input{"cut.log.gz", bytes.NewReader(packed.Bytes()[:packed.Len()/2])}); err == nil {
		t.Error("half of a packed log was accepted")
	}
}
