package vllm_test

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllm"
	"github.com/bucketwarm/bucketwarm/internal/testkit/enginetest"
)

type limits = bucketing.Limits

// files are config files, and Python installations that cannot be run.
var files = map[string]string{
	"loud.yaml":   "model: m\ndisable-log-stats: false\n",
	"quiet.yaml":  "disable_log_stats: true\n",
	"graphs.yaml": "max-cudagraph-capture-size: 64\ncompilation_config: {cudagraph_capture_sizes: [64], mode: 3}\n",

	"old/lib/python3.12/site-packages/vllm-0.10.2.dist-info/METADATA":            "",
	"dev/lib/python3.12/site-packages/vllm-0.0.0+g017e9f4448.dist-info/METADATA": "",
	"new/lib/python3.12/site-packages/vllm-0.35.0.dist-info/METADATA":            "",
}

func TestSettings(t *testing.T) {
	enginetest.InFolder(t, files)
	for flags, want := range map[string]limits{
		"--spec-method mtp --spec-tokens 3":                 {SpeculativeTokens: 3},
		"--cudagraph-capture-sizes 1 48 2":                  {MaxCaptureSize: 48},
		`-cc {"cudagraph_capture_sizes":[1,24]}`:            {MaxCaptureSize: 24},
		"-cc.cudagraph_mode=piecewise":                      {GraphMode: bucketing.MixedGraphs},
		"-cc.cudagraph_mode=FULL":                           {GraphMode: bucketing.MixedGraphs},
		"-O1":                                               {GraphMode: bucketing.MixedGraphs},
		"-O0 -cc.cudagraph_mode=FULL_DECODE_ONLY":           {GraphMode: bucketing.DecodeGraphs},
		"-cc.prefill_cudagraph_capture_token_sizes=[8,256]": {MaxPrefillCaptureSize: 256},

		"--spec-tokens 1 -cc.max_decode_cudagraph_capture_requests=8": {SpeculativeTokens: 1, MaxCaptureSize: 16},
	} {
		got := enginetest.Open(t, vllm.Definition, "vllm serve m "+flags).Settings()
		if got.Limits != want || got.Unmodelled != nil {
			t.Errorf("%s: got %+v", flags, got)
		}
	}
}

func TestRecord(t *testing.T) {
	enginetest.InFolder(t, files)
	const steps = " --enable-logging-iteration-details"
	for given, want := range map[string]string{
		"dev/bin/vllm serve m --config loud.yaml": "dev/bin/vllm serve m --config loud.yaml" + steps,
		"vllm serve m -dp 2 -asc 1" + steps:       "vllm serve m -dp 2 -asc 1" + steps,
		"vllm serve m -dp 2":                      "!--api-server-count 1",
		"vllm serve m --disable_log_stats":        "!--disable-log-stats",
		"vllm serve m --config quiet.yaml":        "!--disable-log-stats",
		"VLLM_LOGGING_LEVEL=warning vllm serve m": "!VLLM_LOGGING_LEVEL",
		"old/bin/vllm serve m":                    "!vLLM 0.10.2",
	} {
		enginetest.Records(t, vllm.Definition, given, want)
	}
}

func TestApply(t *testing.T) {
	enginetest.InFolder(t, files)
	const sizes = " --cudagraph-capture-sizes 4 32"
	const twoLists = `"decode_cudagraph_capture_request_sizes":[4],"mode":3,"prefill_cudagraph_capture_token_sizes":[32]`
	for _, test := range []struct{ given, want string }{
		{"vllm serve --cudagraph_capture_sizes 1 32 m --max-cudagraph-capture-size=32", "vllm serve m" + sizes},
		{"vllm serve m --cuda-graph-sizes 99 --max-cudagraph 99 -cc.mode=3", "vllm serve m -cc.mode=3" + sizes},
		{"vllm serve m --max-cudagraph-capture-size 31", "vllm serve m --cudagraph-capture-sizes 4"},
		{
			`vllm serve m -O 3 -cc {"cudagraph_capture_sizes":[64],"x":{"y":1e3}}`,
			`vllm serve m -O 3 --compilation-config {"x":{"y":1e3}}` + sizes,
		},
		{
			`vllm serve m -cc.cudagraph_capture_sizes=[64] -cc.pass_config.a true ` +
				`--compilation_config={"lost":1} -cc.custom_ops+ a,b`,
			`vllm serve m --compilation-config {"custom_ops":["a","b"],"pass_config":{"a":true}}` + sizes,
		},
		{
			"vllm serve m --config graphs.yaml",
			`vllm serve m --config graphs.yaml --compilation-config {"mode":3} --max-cudagraph-capture-size 32` + sizes,
		},
		{"vllm serve m -cc.compile_sizes=[6,99]", "vllm serve m -cc.compile_sizes=[6,99] --cudagraph-capture-sizes 4 6 32"},
		{"vllm serve m --enforce-eager --no-enforce-eager", "vllm serve m --enforce-eager --no-enforce-eager" + sizes},
		{
			"vllm serve m -cc.cudagraph_mode=FULL_DECODE_ONLY",
			"vllm serve m -cc.cudagraph_mode=FULL_DECODE_ONLY --cudagraph-capture-sizes 4",
		},
		{
			"new/bin/vllm serve m -cc.mode=3 -cc.max_decode_cudagraph_capture_requests=8 --max-cudagraph-capture-size 64",
			"new/bin/vllm serve m --compilation-config {" + twoLists + "}",
		},
		{"new/bin/vllm serve m --config graphs.yaml", "!--config"},
		{"vllm serve m -cc.max_decode_cudagraph_capture_requests=8", "!record again"},
		{"vllm serve m --enforce-eager", "!graphs off"},
		{"vllm serve m -cc.cudagraph_mode=none", "!graphs off"},
		{"vllm serve m -cc.cudagraph_mode=LAZY", "!LAZY is not modelled"},
		{"vllm serve m -cc.draft_cudagraph_capture_sizes=[1]", "!draft_cudagraph_capture_sizes"},
		{"vllm serve m --spec-method mtp", "!--spec-tokens"},
		{"vllm serve m --nnodes 2", "!each host"},
		{"VLLM_LOGGING_LEVEL=ERROR vllm serve m", "!hides which sizes"},
		{"old/bin/vllm serve m", "!vLLM 0.10.2"},
	} {
		buckets := bucketing.NewSet(bucketing.DecodeShape(4, 0), bucketing.PrefillShape(1, 32, 0))
		file := limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512}
		enginetest.Applies(t, vllm.Definition, file, buckets, test.given, test.want)
	}
}

// config is the line in which vLLM gives its settings.
func config(version, mode, lists string) string {
	return fmt.Sprintf("Initializing a V1 LLM engine (v%s) with config: model='m', compilation_config="+
		"{'compile_ranges_endpoints': [2048], 'cudagraph_mode': <CUDAGraphMode.%s: 1>, %s}\n", version, mode, lists)
}

func TestWhatAStartShows(t *testing.T) {
	const oneList = "'cudagraph_capture_sizes': [1, 2, 4, 8]"
	const twoLists = oneList + ", 'prefill_cudagraph_capture_token_sizes': [8], " +
		"'decode_cudagraph_capture_request_sizes': [1, 2, 4]"
	usual := config("0.27.0", "FULL_AND_PIECEWISE", oneList)
	for _, test := range []struct {
		name, log string
		mode      bucketing.GraphMode
		want      string
	}{
		{"the usual mode", usual, "", "[1 2 4 8] [1 2 4]"},
		{"decodes only", config("0.27.0", "FULL_DECODE_ONLY", oneList), bucketing.DecodeGraphs, "[] [1 2 4]"},
		{"a lowered mode", usual + "; setting cudagraph_mode=PIECEWISE", bucketing.MixedGraphs, "[1 2 4 8] [1 2 4 8]"},
		{"a cap", usual + "Capping cudagraph capture sizes from max 8 to 2 to fit", "", "[1 2] [1 2]"},
		{"two lists", config("0.35.0", "FULL_AND_PIECEWISE", twoLists), "", "[8] [1 2 4]"},
		{"no graphs", usual + "; setting cudagraph_mode=NONE", "", "graphs off"},
		{"no list", "Application startup complete.", bucketing.DecodeGraphs, "has not logged its capture sizes"},
		{"another form", config("0.35.0", "FULL_AND_PIECEWISE", oneList), "", "the lists that its version should have"},
		{"lost graphs", usual + "Capturing CUDA graphs (FULL): 100%|##| 2/2 [00:01", "", "captured 2 full graphs"},
	} {
		facts := enginetest.Read(vllm.Definition, enginelog.Options{}, test.log).Facts()
		stale := limits{MaxNumBatchedTokens: 2048, GraphMode: bucketing.DecodeGraphs}
		opened := enginetest.Open(t, vllm.Definition, "vllm serve m --max-num-seqs 4")
		report := opened.Started(facts, stale, false)
		got := enginetest.Lists(report.OwnList)
		if report.Unmodelled != nil {
			got = report.Unmodelled.Error()
		}
		if !strings.Contains(got, test.want) || report.Limits.GraphMode != test.mode {
			t.Errorf("%s: got %s in mode %q", test.name, got, report.Limits.GraphMode)
		}
		if opened.Started(facts, stale, true).OwnList != nil {
			t.Errorf("%s: a list that was applied is reported as vLLM's own", test.name)
		}
	}
}

func TestTheTimeOfACaptureIsSharedAmongItsGraphs(t *testing.T) {
	log := "non-default args: {'max_num_seqs': 2}\n" +
		config("0.27.0", "FULL_AND_PIECEWISE", "'cudagraph_capture_sizes': [1, 2, 4]") +
		"Graph capturing finished in 10 secs, took 1.22 GiB"
	reader := enginetest.Read(vllm.Definition, enginelog.Options{}, log)
	if got := reader.Warmups(); len(got) != 5 || got[0].Seconds != 2 || !reader.Facts().ListIsOwn {
		t.Errorf("got %v and %+v", got, reader.Facts())
	}
}

func TestSteps(t *testing.T) {
	step := func(prompts, promptTokens, requests, tokens int, end string) string {
		return fmt.Sprintf("Iteration(5): %d context requests, %d context tokens, %d generation requests, "+
			"%d generation tokens, iteration elapsed time: 1.00 ms%s\n", prompts, promptTokens, requests, tokens, end)
	}
	log := step(0, 0, 0, 0, "") + step(0, 0, 1, 1, " (dummy)") + step(0, 0, 3, 12, "") + step(0, 0, 3, 7, "") +
		step(1, 1, 2, 2, "") + "Iteration(9): 0 context requests, 0 context tokens, 2"
	const speculative = "with config: model='m', speculative_config=SpeculativeConfig(num_spec_tokens=3), \n"
	mixed := func(tokens int) bucketing.Shape { return bucketing.PrefillShape(1, tokens, 0) }
	for text, want := range map[string]bucketing.Usage{
		log:               {mixed(12): 1, mixed(7): 1, bucketing.DecodeShape(3, 0): 1},
		speculative + log: {bucketing.DecodeShape(3, 0): 1, mixed(7): 1, mixed(3): 1},
	} {
		if got := enginetest.Read(vllm.Definition, enginelog.Options{}, text).TakeUsage(); !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

// FuzzCommandLine checks that no command line gives limits out of range or a panic.
func FuzzCommandLine(f *testing.F) {
	f.Add(`serve m --max-num-seqs=1k -cc.a.b+ x,y -cc {"compile_sizes":[2]} --cuda-graph-sizes 1 2`)
	f.Fuzz(func(t *testing.T, line string) {
		if strings.Contains(strings.ReplaceAll(line, "_", "-"), "--con") {
			t.Skip("would read a file")
		}
		given := cmdline.Command{Args: append([]string{"vllm"}, strings.Fields(line)...)}
		deployment, err := vllm.Definition.Open(given)
		if err != nil {
			return
		}
		rules, err := vllm.Definition.NewRules(limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 64}, bucketing.Defaults{})
		if err := errors.Join(err, deployment.Settings().Limits.Validate()); err != nil {
			t.Fatal(err)
		}
		cmd, _, err := deployment.(engines.ByFlags).Apply(t.Context(), given, rules, rules.Default())
		if err == nil && cmd.Args[len(cmd.Args)-1] != "16" {
			t.Errorf("the list is not last in %q", cmd.Args)
		}
	})
}
