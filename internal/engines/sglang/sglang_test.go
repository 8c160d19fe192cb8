package sglang_test

import (
	"maps"
	"slices"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglang"
	"github.com/bucketwarm/bucketwarm/internal/testkit/enginetest"
)

type limits = bucketing.Limits

func TestSettings(t *testing.T) {
	for flags, want := range map[string]limits{
		"--tp 8":                                    {},
		"--tp 8 --moe-a2a-backend none":             {},
		"--tp 8 --ep 8 --moe-a2a-backend deepep":    {SizeMultiple: 8},
		"--tp 8 --moe-dense-tp-size 1":              {SizeMultiple: 8},
		"--tp 8 --attn-cp-size 8":                   {SizeMultiple: 8},
		"--tp 8 --dp 8 --enable-dp-attention":       {},
		"--tp 8 --enable-two-batch-overlap":         {SizeMultiple: 2},
		"--cuda-graph-max-bs 9 --cuda-graph-bs 2 4": {MaxCaptureSize: 4},
		"--piecewise-cuda-graph-max-tokens 512":     {MaxPrefillCaptureSize: 512},
		"--cuda-graph-backend-prefill=disabled":     {GraphMode: bucketing.DecodeGraphs},

		`--cuda-graph-config {"decode":{"max_bs":24},"prefill":{"bs":[8,64]}}`: {
			MaxCaptureSize: 24, MaxPrefillCaptureSize: 64,
		},
		"--tp 8 --moe-dense-tp-size 1 --speculative-algorithm EAGLE --speculative-num-draft-tokens 4": {
			SizeMultiple: 2, SpeculativeTokens: 4,
		},
	} {
		if got := enginetest.Open(t, sglang.Definition, "sglang serve "+flags).Settings().Limits; got != want {
			t.Errorf("%s: got %+v", flags, got)
		}
	}
}

func TestRecord(t *testing.T) {
	enginetest.Records(t, sglang.Definition, "sglang serve --decode-log-interval=10 --tp 2",
		"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=false sglang serve --tp 2 --decode-log-interval 1")
	enginetest.Records(t, sglang.Definition, "sglang serve --log-level warning", "!--log-level")
}

func TestApply(t *testing.T) {
	const arguments = "/lib/python3.12/site-packages/sglang/srt/server_args.py"
	enginetest.InFolder(t, map[string]string{
		"old" + arguments: `"--cuda-graph-bs"`,
		"mid" + arguments: `"--cuda-graph-bs" "--piecewise-cuda-graph-tokens"`,
		"new" + arguments: `cuda_graph_bs_decode: list`,
	})
	const serve = "new/bin/sglang serve"
	for _, test := range []struct{ given, want string }{
		{
			serve + " --cuda-graph-bs 1 8 --cuda-graph-max-bs=8",
			serve + " --cuda-graph-bs-decode 4 --cuda-graph-bs-prefill 32",
		},
		{"mid/bin/sglang serve", "mid/bin/sglang serve --cuda-graph-bs 4 --piecewise-cuda-graph-tokens 32"},
		{"old/bin/python3 -m sglang.launch_server", "old/bin/python3 -m sglang.launch_server --cuda-graph-bs 4"},
		{
			serve + ` --cuda-graph-config {"decode":{"bs":[9]},"prefill":{"backend":"disabled"}}`,
			serve + ` --cuda-graph-config {"decode":{},"prefill":{"backend":"disabled"}} --cuda-graph-bs-decode 4`,
		},
		{serve + " --cuda-graph-max-bs-prefill 16", serve + " --cuda-graph-max-bs-prefill 16 --cuda-graph-bs-decode 4"},
		{serve + " --disable-cuda-graph", "!graphs off"},
		{serve + " --disable-cuda-graph-padding", "!exactly"},
		{serve + " --log-level error", "!hides which sizes"},
		{serve + " --nnodes 2", "!each host"},
	} {
		buckets := bucketing.NewSet(bucketing.DecodeShape(4, 0), bucketing.PrefillShape(1, 32, 0))
		file := limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512}
		enginetest.Applies(t, sglang.Definition, file, buckets, test.given, test.want)
	}
}

func TestTheListsShowWhatNoFlagDoes(t *testing.T) {
	const prefills = "Capture target prefill CUDA graph begin. num_tokens=[4, 8]\n"
	const end = "max_total_num_tokens=6400, chunked_prefill_size=8, max_running_requests=36,\nThe server is fired up"
	decodes := func(sizes string) string { return "Capture target decode CUDA graph begin. bs=[" + sizes + "]\n" }
	for _, test := range []struct {
		log   string
		want  limits
		lists string
		isOwn bool
	}{
		{decodes("1, 2, 4, 8") + prefills, limits{}, "[4 8] [1 2 4 8]", true},
		{decodes("8, 16, 24, 32, 40") + prefills, limits{SizeMultiple: 8}, "[4 8] [8 16 24 32 40]", true},
		{decodes("4, 36") + prefills, limits{}, "[4 8] [4 36]", false},
		{"Capture cuda graph bs [1, 2]\n", limits{GraphMode: bucketing.DecodeGraphs}, "[] [1 2]", true},
	} {
		facts := enginetest.Read(sglang.Definition, enginelog.Options{}, test.log+end).Facts()
		report := enginetest.Open(t, sglang.Definition, "sglang serve").Started(facts, limits{}, false)
		want := test.want.Or(limits{MaxNumSeqs: 36, MaxNumBatchedTokens: 8})
		if report.Limits != want || enginetest.Lists(report.OwnList) != test.lists || facts.ListIsOwn != test.isOwn {
			t.Errorf("%s: got %+v, and ListIsOwn %t", test.log, report, facts.ListIsOwn)
		}
	}

	facts := enginetest.Read(sglang.Definition, enginelog.Options{}, end).Facts()
	if enginetest.Open(t, sglang.Definition, "sglang serve").Started(facts, limits{}, true).Unmodelled == nil {
		t.Error("a start that logged no list is taken to have kept ours")
	}
}

func TestEachListHasItsCaptureTime(t *testing.T) {
	log := enginetest.Read(sglang.Definition, enginelog.Options{}, `
		Capture target decode CUDA graph begin. backend=full, bs=[1, 2], avail mem=73.10 GB
		Capture target decode CUDA graph end. elapsed=2.5 s, mem usage=0.45 GB
		Capture draft decode CUDA graph end. elapsed=60.0 s, mem usage=0.45 GB`)
	if got := log.Warmups(); len(got) != 2 || got[0].Seconds != 1.25 {
		t.Errorf("got %v", got)
	}
}

func TestTheTrialRequestIsLeftOutAndTheUsualLinesAreShown(t *testing.T) {
	const decode = "[2026-08-17 16:52:13 TP0] Decode batch [12], #running-req: 9, #token: 1, cuda graph: False, "
	log := sglang.Definition.NewLog(enginelog.Options{HideSteps: true, ShowDecodeEvery: 3})
	var hidden []bool
	for _, line := range []string{
		"server_args=ServerArgs(model_path='m', decode_log_interval=1, page_size=64)",
		decode,
		"max_total_num_tokens=6400, chunked_prefill_size=-1, max_prefill_tokens=16384, " +
			"max_running_requests=48, context_len=4096",
		"The server is fired up and ready to roll!",
		decode,
		decode,
		"Prefill batch, #new-seq: 2, #new-token: 64, #running-req: 9",
	} {
		hidden = append(hidden, log.Line([]byte(line)))
	}
	if !slices.Equal(hidden, []bool{false, true, false, false, true, false, false}) {
		t.Errorf("hid %v", hidden)
	}
	misses := bucketing.Usage{bucketing.DecodeShape(9, 0): 2}
	if got := log.TakeMisses(); !maps.Equal(got, misses) {
		t.Errorf("missed %v", got)
	}
	usage := bucketing.Usage{bucketing.DecodeShape(9, 0): 2, bucketing.PrefillShape(1, 64, 0): 1}
	if got := log.TakeUsage(); !maps.Equal(got, usage) {
		t.Errorf("recorded %v", got)
	}
	want := limits{MaxNumSeqs: 48, MaxNumBatchedTokens: 16384, MaxModelLen: 4096, BlockSize: 64}
	if got := log.Facts().Limits; got != want {
		t.Errorf("got %+v", got)
	}
}
