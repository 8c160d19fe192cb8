package place

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// opt sizes a model of the OPT family.
func opt(t testing.TB, layers, heads, hidden int) Model {
	return must[Model](t)(parseModel(fmt.Appendf(nil, `{"model_type": "opt", "num_hidden_layers": %d, "num_attention_heads": %d, "hidden_size": %d,
		"ffn_dim": %d, "vocab_size": 50272, "max_position_embeddings": 2048}`, layers, heads, hidden, 4*hidden)))
}

func must[T any](t testing.TB) func(T, error) T {
	return func(value T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

var a100s = Cluster{Nodes: 1, DevicesPerNode: 4, DeviceBytes: 80 << 30, Utilization: 0.95, ReservedBytes: 0.01 * (80 << 30), LinkRate: 300e9, NetworkRate: 25e9 / 8}

// distServeSetting is OPT-13B as DistServe's authors ran it, under "vllm" or "distserve": their
// coefficients, the limits of their launch script and the host time that their simulator adds.
func distServeSetting(t testing.TB, engine string) Problem {
	p := Problem{
		Model: opt(t, 40, 40, 5120), Cluster: a100s, MaxPipeline: 8,
		Engine: vllm.Name, Policy: scheduler.PrefillFirst, onePass: true,
		Limits: bucketing.Limits{MaxNumSeqs: 1024, MaxNumBatchedTokens: map[string]int{"vllm": 16384, "distserve": 8192}[engine], MaxModelLen: 2048, BlockSize: 16},
		SLO:    results.SLO{TTFT: 200 * time.Millisecond, TPOT: 100 * time.Millisecond}, AttainmentPct: 90,
	}
	path := sharedtest.Path(t, "latency", "distserve", "profiler-a100-80g."+engine+".json")
	p.Costs = must[map[int]*bucketing.CostModel](t)(ReadCosts([]string{path}, fit.Group{Model: "facebook/opt-13b"}, 16))
	return p
}

func eachRow(t testing.TB, path string, columns []string, visit func(*table.Reader)) {
	rows := must[*table.Reader](t)(table.Open(path, table.Options{Headers: []table.Header{{Required: columns}}}))
	for rows.Next() {
		visit(rows)
	}
	if err, closing := rows.Err(), rows.Close(); err != nil || closing != nil {
		t.Fatal(err, closing)
	}
}

func readRun(t testing.TB, name string) (requests []workload.Request, measured []results.Record) {
	columns := []string{"arrived_at", "num_prefill_tokens", "num_decode_tokens", "ttft_ms", "tpot_ms"}
	eachRow(t, sharedtest.Path(t, "latency", "runs", name+".csv"), columns, func(row *table.Reader) {
		request := workload.Request{ID: len(requests), Arrival: duration(1000 * row.Float(0)), Input: row.Int(1), Output: row.Int(2)}
		requests = append(requests, request)
		measured = append(measured, results.Record{
			TTFT: duration(row.Float(3)), Latency: duration(row.Float(3) + row.Float(4)*float64(request.Output-1)), OutputTokens: request.Output,
		})
	})
	return requests, measured
}

var (
	oneDevice = Placement{false, Parallel{1, 1}, Parallel{1, 1}}
	twoAndOne = Placement{true, Parallel{2, 1}, Parallel{1, 1}}
)

// vLLMCacheTokens is the cache that their vLLM really had. It sizes its cache from a profiling run,
// and the result is not published. This is the most tokens, in whole blocks, that were resident at
// once in vllm-350-3.5, another overloaded run of the same series that is not among the six.
const vLLMCacheTokens = 55_936

// TestFiguresRecordedRuns prints the table of docs/sizing.md. Nothing is fitted to the six runs.
func TestFiguresRecordedRuns(t *testing.T) {
	for _, knownCache := range []bool{false, true} {
		var meanError, overloadRatio float64
		for _, name := range []string{"vllm-100-1", "vllm-200-2", "vllm-300-3", "vllm-400-4", "distserve-c21d11-300-3", "distserve-c21d11-900-9"} {
			engine, _, _ := strings.Cut(name, "-")
			p := distServeSetting(t, engine)
			p.AttainmentPct = 50 // for medians
			if knownCache && engine == "vllm" {
				p.Cluster.ReservedBytes += float64(p.Cluster.kvTokens(p.Model, oneDevice.Prefill)-vLLMCacheTokens) * p.Model.KVBytesPerToken
			}
			requests, records := readRun(t, name)
			r := replay{Problem: &p, placement: map[string]Placement{"vllm": oneDevice, "distserve": twoAndOne}[engine], requests: requests}
			if err := r.run(); err != nil {
				t.Fatal(err)
			}
			measured, simulated := p.judge(records, 0), p.judge(r.records, 0)
			t.Logf("%-22s attainment %.1f / %.1f%%, median TTFT %.0f / %.0f ms, median TPOT %.0f / %.0f ms (measured / simulated)", name,
				measured.AttainmentPct, simulated.AttainmentPct, measured.TTFTMillis, simulated.TTFTMillis, measured.TPOTMillis, simulated.TPOTMillis)
			meanError += math.Abs(measured.AttainmentPct-simulated.AttainmentPct) / 6
			if name == "vllm-400-4" {
				overloadRatio = measured.TTFTMillis / simulated.TTFTMillis
			}
		}
		t.Logf("vLLM's real cache size given: %v; mean error in attainment %.1f points; median TTFT in overload %.1f times too low", knownCache, meanError, overloadRatio)
		if meanError > 3.8 || overloadRatio > 17 {
			t.Error("want no worse than simdistserve's 3.8 points and 17 times")
		}
		if knownCache && (overloadRatio < 0.5 || overloadRatio > 2) {
			t.Error("want the median TTFT within a factor of 2")
		}
	}
}

// distServeSearch is their search for one node: Poisson arrivals from seed 0, and each target at its
// 90th percentile. They use 300 requests.
func distServeSearch(t testing.TB, requests int, seed uint64) Problem {
	p := distServeSetting(t, "distserve")
	spec := workload.Spec{Trace: sharedtest.Path(t, "latency", "runs", "distserve-c21d11-900-9.csv"), Requests: requests, Rate: 1, Seed: seed}
	p.Requests = must[[]workload.Request](t)(workload.New(spec).Load())
	p.Exact, p.Separately, p.Keep = true, true, func(p Placement) bool { return p.Apart }
	return p
}

func TestFiguresNineCandidates(t *testing.T) {
	result := must[Result](t)(Search(t.Context(), distServeSearch(t, 300, 0)))
	for _, r := range result.Ranked {
		t.Logf("%v: %.2f requests/s a device", r.Placement, r.Goodput)
	}
	for _, prefill := range []Parallel{{1, 1}, {1, 2}, {2, 1}} {
		for _, decode := range []Parallel{{1, 1}, {1, 2}, {2, 1}} {
			want := Placement{true, prefill, decode}
			i := slices.IndexFunc(result.Ranked, func(r Ranked) bool { return r.Placement == want })
			if i < 0 || len(result.Ranked) != 9 {
				t.Fatalf("want nine candidates, with %v", want)
			}
			if got := result.Ranked[i].Goodput; want == twoAndOne && math.Abs(got-1.56) > 0.25 {
				t.Errorf("%v: got %.2f, want DistServe's 1.56 within 0.25", want, got)
			}
		}
	}
	var bySeed []float64
	for seed := range uint64(12) {
		p := distServeSearch(t, 300, seed)
		bySeed = append(bySeed, must[Trial](t)(p.goodput(twoAndOne)).Rate/3)
	}
	t.Logf("%v from 12 seeds: %.2f to %.2f", twoAndOne, slices.Min(bySeed), slices.Max(bySeed))
	long := distServeSearch(t, 9000, 0)
	steady := must[Trial](t)(long.goodput(twoAndOne)).Rate / 3
	if t.Logf("%v on 9,000 requests: %.2f", twoAndOne, steady); math.Abs(steady-1.56) > 0.25 {
		t.Error("want DistServe's 1.56 within 0.25")
	}
}

// TestFiguresCacheSizes compares with the sizes that DistServe works out.
func TestFiguresCacheSizes(t *testing.T) {
	models := map[string]Model{"facebook/opt-13b": opt(t, 40, 40, 5120), "facebook/opt-66b": opt(t, 64, 72, 9216), "facebook/opt-175b": opt(t, 96, 96, 12288)}
	var errorsPct []float64
	var worstPct float64
	path := sharedtest.Path(t, "latency", "distserve", "max_num_tokens.csv")
	eachRow(t, path, []string{"model", "tp", "pp", "max_num_tokens"}, func(row *table.Reader) {
		model, parallel, want := models[row.Text(0)], Parallel{row.Int(1), row.Int(2)}, row.Float(3)
		excess := math.Abs(float64(a100s.kvTokens(model, parallel)) - want)
		errorsPct, worstPct = append(errorsPct, 100*excess/want), max(worstPct, 100*excess*model.kvShare(parallel)/a100s.DeviceBytes)
	})
	slices.Sort(errorsPct)
	t.Logf("%d placements: median difference %.1f%% of the cache, largest %.1f%% of a device's memory", len(errorsPct), errorsPct[len(errorsPct)/2], worstPct)
	if worstPct > 5 {
		t.Error("want at most 5% of a device's memory")
	}
}

// BenchmarkSearch is the whole search over DistServe's nine candidates, on 300 and 3,000 requests.
func BenchmarkSearch(b *testing.B) {
	for _, scale := range []int{1, 10} {
		p := distServeSearch(b, 300*scale, 0)
		b.Run(fmt.Sprintf("%dx", scale), func(b *testing.B) {
			for b.Loop() {
				must[Result](b)(Search(b.Context(), p))
			}
		})
	}
}

// BenchmarkSearchCluster places Llama 2 70B on 32 H100s with the command's defaults: 73 candidates.
func BenchmarkSearchCluster(b *testing.B) {
	path := sharedtest.Path(b, "latency", "splitwise", "perf_model.csv")
	p := Problem{
		Model:   Model{Layers: 80, Heads: 64, KVHeads: 8, WeightBytes: 138e9, KVBytesPerToken: 320 << 10},
		Cluster: Cluster{Nodes: 4, DevicesPerNode: 8, DeviceBytes: 80 << 30, Utilization: 0.9, ReservedBytes: 2 << 30, LinkRate: 300e9, NetworkRate: 12.5e9},
		Costs:   must[map[int]*bucketing.CostModel](b)(ReadCosts([]string{path}, fit.Group{Model: "llama2-70b", Device: "h100-80gb"}, 16)),
		Engine:  vllm.Name, MaxPipeline: 4, PrefixCaching: true,
		SLO: results.SLO{TTFT: time.Second, TPOT: 60 * time.Millisecond}, AttainmentPct: 90,
		Requests: must[[]workload.Request](b)(workload.New(workload.Spec{Requests: 2000, MaxModelLen: 4096}).Load()),
	}
	p.Limits = p.DefaultLimits()
	for b.Loop() {
		must[Result](b)(Search(b.Context(), p))
	}
}
