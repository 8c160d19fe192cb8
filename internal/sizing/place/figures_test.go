package place

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// opt sizes a model of the OPT family.
func opt(layers, heads, hidden int) Model {
	const config = `{"model_type": "opt", "num_hidden_layers": %d, "num_attention_heads": %d, "hidden_size": %d,
		"ffn_dim": %d, "vocab_size": 50272, "max_position_embeddings": 2048}`
	return must(parseModel(fmt.Appendf(nil, config, layers, heads, hidden, 4*hidden)))
}

// a100s is a node as DistServe describes it.
var a100s = Cluster{
	Nodes:          1,
	DevicesPerNode: 4,
	DeviceBytes:    80 << 30,
	Utilization:    0.95,
	ReservedBytes:  0.01 * (80 << 30),
	LinkRate:       300e9,
	NetworkRate:    25e9 / 8,
}

// distServeSetting is OPT-13B as DistServe's authors ran it, under the system "vllm" or "distserve":
// their coefficients, the limits of their launch script and the host time that their simulator adds.
func distServeSetting(t testing.TB, system string) Problem {
	tokens := map[string]int{"vllm": 16384, "distserve": 8192}[system]
	path := sharedtest.Path(t, "latency", "distserve", "profiler-a100-80g."+system+".json")
	return Problem{
		Model:         opt(40, 40, 5120),
		Cluster:       a100s,
		Costs:         must(readCosts([]string{path}, fit.Group{Model: "facebook/opt-13b"}, 16)),
		MaxPipeline:   8,
		Policy:        scheduler.PrefillFirst,
		Limits:        bucketing.Limits{MaxNumSeqs: 1024, MaxNumBatchedTokens: tokens, MaxModelLen: 2048, BlockSize: 16},
		SLO:           results.SLO{TTFT: 200 * time.Millisecond, TPOT: 100 * time.Millisecond},
		AttainmentPct: 90,
		onePass:       true,
	}
}

func eachRow(t testing.TB, path string, columns []string, visit func(*table.Reader)) {
	rows := must(table.Open(path, table.Options{Headers: []table.Header{{Required: columns}}}))
	for rows.Next() {
		visit(rows)
	}
	if err := errors.Join(rows.Err(), rows.Close()); err != nil {
		t.Fatal(err)
	}
}

// compareRun replays a recorded run. The latencies of both trials are medians.
func compareRun(t *testing.T, p Problem, placement Placement, name string) (measured, simulated Trial) {
	var requests []workload.Request
	var records []results.Record
	columns := []string{"arrived_at", "num_prefill_tokens", "num_decode_tokens", "ttft_ms", "tpot_ms"}
	eachRow(t, sharedtest.Path(t, "latency", "runs", name+".csv"), columns, func(row *table.Reader) {
		output := row.Int(2)
		requests = append(requests, workload.Request{
			ID:      len(requests),
			Arrival: fromMillis(1000 * row.Float(0)),
			Input:   row.Int(1),
			Output:  output,
		})
		records = append(records, results.Record{
			TTFT:         fromMillis(row.Float(3)),
			Latency:      fromMillis(row.Float(3) + row.Float(4)*float64(output-1)),
			OutputTokens: output,
		})
	})

	p.AttainmentPct = 50
	measured = p.judge(records, 0)
	simulated = p.judge(must(p.replay(placement, requests)), 0)
	t.Logf("%-24s attainment %.1f / %.1f%%, median TTFT %.0f / %.0f ms, TPOT %.0f / %.0f ms (measured / simulated)",
		name, measured.AttainmentPct, simulated.AttainmentPct,
		measured.TTFTMillis, simulated.TTFTMillis, measured.TPOTMillis, simulated.TPOTMillis)
	return measured, simulated
}

// residentTokens is the cache that their vLLM really had. It sizes its cache from a profiling run,
// and the result is not published. This is the most tokens, in whole blocks, that were resident at
// once in vllm-350-3.5, another overloaded run of the same series that is not among the six.
const residentTokens = 55_936

// TestFiguresRecordedRuns prints a table of docs/sizing.md. Nothing is fitted to the six runs.
func TestFiguresRecordedRuns(t *testing.T) {
	names := []string{
		"vllm-100-1", "vllm-200-2", "vllm-300-3", "vllm-400-4", "distserve-c21d11-300-3", "distserve-c21d11-900-9",
	}
	placements := map[string]Placement{"vllm": together(oneDevice), "distserve": apart(twoRanks, oneDevice)}
	for _, knownCache := range []bool{false, true} {
		var meanError, overloadRatio float64
		for _, name := range names {
			system, _, _ := strings.Cut(name, "-")
			p := distServeSetting(t, system)
			if knownCache && system == "vllm" {
				excess := p.Cluster.kvTokens(p.Model, oneDevice) - residentTokens
				p.Cluster.ReservedBytes += float64(excess) * p.Model.KVBytesPerToken
			}
			measured, simulated := compareRun(t, p, placements[system], name)
			meanError += math.Abs(measured.AttainmentPct-simulated.AttainmentPct) / float64(len(names))
			if name == "vllm-400-4" {
				overloadRatio = measured.TTFTMillis / simulated.TTFTMillis
			}
		}
		t.Logf("real cache size given: %v; mean error in attainment %.1f points; TTFT in overload %.1f times too low",
			knownCache, meanError, overloadRatio)
		if meanError > 3.8 || overloadRatio > 17 {
			t.Error("want no worse than simdistserve's 3.8 points and 17 times")
		}
		if knownCache && (overloadRatio < 0.5 || overloadRatio > 2) {
			t.Error("want the median TTFT within a factor of 2")
		}
	}
}

func TestFiguresDecodePipeline(t *testing.T) {
	for _, name := range []string{"distserve-c21d12-400-4", "distserve-c21d12-800-8", "distserve-c21d12-1200-12"} {
		measured, simulated := compareRun(t, distServeSetting(t, "distserve"), apart(twoRanks, twoStages), name)
		if math.Abs(simulated.TPOTMillis/measured.TPOTMillis-1) > 0.2 {
			t.Errorf("%s: want the median TPOT within 20%%", name)
		}
	}
}

// distServeSearch is their search for one node: Poisson arrivals, and each target at its 90th
// percentile. They use 300 requests and the seed 0.
func distServeSearch(t testing.TB, requests int, seed uint64) Problem {
	lengths := sharedtest.Path(t, "latency", "runs", "distserve-c21d11-900-9.csv")
	p := distServeSetting(t, "distserve")
	p.Requests = must(workload.New(workload.Spec{Trace: lengths, Requests: requests, Rate: 1, Seed: seed}).Load())
	p.Exact = true
	p.Separately = true
	p.Phases = Apart
	return p
}

func TestFiguresNineCandidates(t *testing.T) {
	goodputs := map[Placement]float64{}
	for _, ranked := range must(Search(t.Context(), distServeSearch(t, 300, 0))).Ranked {
		t.Logf("%v: %.2f requests/s a device", ranked.Placement, ranked.Goodput)
		goodputs[ranked.Placement] = ranked.Goodput
	}
	instances := []Parallel{oneDevice, twoStages, twoRanks}
	for _, prefill := range instances {
		for _, decode := range instances {
			if _, ok := goodputs[apart(prefill, decode)]; !ok || len(goodputs) != 9 {
				t.Fatalf("want nine candidates, with %v", apart(prefill, decode))
			}
		}
	}

	theirBest := apart(twoRanks, oneDevice)
	var bySeed []float64
	for seed := range uint64(12) {
		bySeed = append(bySeed, goodputOf(t, distServeSearch(t, 300, seed), theirBest).Rate/3)
	}
	steady := goodputOf(t, distServeSearch(t, 9000, 0), theirBest).Rate / 3
	t.Logf("%v from 12 seeds: %.2f to %.2f", theirBest, slices.Min(bySeed), slices.Max(bySeed))
	t.Logf("%v on 9,000 requests: %.2f", theirBest, steady)
	if math.Abs(goodputs[theirBest]-1.56) > 0.25 || math.Abs(steady-1.56) > 0.25 {
		t.Error("want DistServe's 1.56 within 0.25")
	}
}

// TestFiguresCacheSizes compares with the sizes that DistServe works out.
func TestFiguresCacheSizes(t *testing.T) {
	models := map[string]Model{
		"facebook/opt-13b":  opt(40, 40, 5120),
		"facebook/opt-66b":  opt(64, 72, 9216),
		"facebook/opt-175b": opt(96, 96, 12288),
	}
	var ofCachePct []float64
	var worstOfDevicePct float64
	path := sharedtest.Path(t, "latency", "distserve", "max_num_tokens.csv")
	eachRow(t, path, []string{"model", "tp", "pp", "max_num_tokens"}, func(row *table.Reader) {
		model := models[row.Text(0)]
		parallel := Parallel{Tensor: row.Int(1), Pipeline: row.Int(2)}
		want := row.Float(3)
		difference := math.Abs(float64(a100s.kvTokens(model, parallel)) - want)
		ofCachePct = append(ofCachePct, 100*difference/want)
		worstOfDevicePct = max(worstOfDevicePct, 100*difference*model.kvShare(parallel)/a100s.DeviceBytes)
	})
	slices.Sort(ofCachePct)
	t.Logf("%d placements: median difference %.1f%% of the cache, largest %.1f%% of a device's memory",
		len(ofCachePct), ofCachePct[len(ofCachePct)/2], worstOfDevicePct)
	if worstOfDevicePct > 5 {
		t.Error("want at most 5% of a device's memory")
	}
}

// BenchmarkSearch is the whole search over DistServe's nine candidates, on 300 and 3,000 requests.
func BenchmarkSearch(b *testing.B) {
	for _, scale := range []int{1, 10} {
		p := distServeSearch(b, 300*scale, 0)
		b.Run(fmt.Sprintf("%dx", scale), func(b *testing.B) {
			for b.Loop() {
				must(Search(b.Context(), p))
			}
		})
	}
}

// BenchmarkSearchCluster places Llama 2 70B on 32 H100s with the command's defaults: 73 candidates.
func BenchmarkSearchCluster(b *testing.B) {
	searchCluster(b, results.SLO{TTFT: time.Second, TPOT: 60 * time.Millisecond})
}

// BenchmarkSearchLooseTargets is the same search for targets that only an overload can miss.
func BenchmarkSearchLooseTargets(b *testing.B) {
	searchCluster(b, results.SLO{TTFT: time.Minute, TPOT: time.Second})
}

func searchCluster(b *testing.B, targets results.SLO) {
	llama70B := Model{Layers: 80, Heads: 64, KVHeads: 8, WeightBytes: 138e9, KVBytesPerToken: 320 << 10, MaxLen: 4096}
	p := Problem{
		Model:         llama70B,
		Cluster:       UsualCluster(),
		MaxPipeline:   4,
		PrefixCaching: true,
		SLO:           targets,
		AttainmentPct: 90,
	}
	p.Cluster.Nodes = 4
	must(p.Load(Inputs{
		Costs:      []string{sharedtest.Path(b, "latency", "splitwise", "perf_model.csv")},
		CostFilter: fit.Group{Model: "llama2-70b", Device: "h100-80gb"},
	}))
	for b.Loop() {
		must(Search(b.Context(), p))
	}
}
