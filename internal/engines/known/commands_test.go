package known

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// command splits "NAME=VALUE... program arguments..." at spaces.
func command(line string) cmdline.Command {
	words := strings.Fields(line)
	split := slices.IndexFunc(words, func(word string) bool { return !strings.Contains(word, "=") })
	return cmdline.Command{Env: words[:split], Args: words[split:]}
}

func lineOf(c cmdline.Command) string { return strings.Join(slices.Concat(c.Env, c.Args), " ") }

// inFolder moves to a folder with config files, and Python installations that cannot be run.
func inFolder(t *testing.T) {
	t.Chdir(t.TempDir())
	for path, text := range map[string]string{
		"limits.yaml": "model: m\nmax_num_seqs: 8\nmax-model-len: 4096\ndisable-log-stats: false\nspeculative-config: {num_speculative_tokens: 2}\n",
		"graphs.yaml": "max-cudagraph-capture-size: 64\ncompilation_config: {cudagraph_capture_sizes: [64], mode: 3}\n",
		"quiet.yaml":  "disable_log_stats: true\n",
		"broken.yaml": "secret-token\n",

		"old/lib/python3.12/site-packages/vllm-0.10.2.dist-info/METADATA":             "",
		"old/lib/python3.12/site-packages/vllm_gaudi-0.10.1.dist-info/METADATA":       "",
		"old/lib/python3.12/site-packages/sglang/srt/server_args.py":                  `"--cuda-graph-bs"`,
		"mid/lib/python3.12/site-packages/sglang/srt/server_args.py":                  `"--cuda-graph-bs" "--piecewise-cuda-graph-tokens"`,
		"new/lib/python3.12/site-packages/sglang/srt/server_args.py":                  `cuda_graph_bs_decode: list`,
		"new/lib/python3.12/site-packages/vllm-0.0.0+g017e9f4448.dist-info/METADATA":  "",
		"new/lib/python3.12/site-packages/vllm_gaudi-0.19.1.post1.dist-info/METADATA": "",
	} {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
}

func inspect(t *testing.T, name, line string) opened {
	t.Helper()
	cmd := command(line)
	engine, deployment, err := Open(name, cmd)
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	byFlags, _ := deployment.(engines.ByFlags)
	return opened{engine, deployment, byFlags, cmd}
}

type opened struct {
	engines.Definition
	engines.Deployment
	engines.ByFlags
	Command cmdline.Command
}

// expect compares a command with want, or if want starts with "!", an error with the rest.
func expect(t *testing.T, given string, got cmdline.Command, err error, want string) {
	t.Helper()
	if reason, fails := strings.CutPrefix(want, "!"); fails && (err == nil || !strings.Contains(err.Error(), reason)) || !fails && lineOf(got) != want {
		t.Errorf("%s\n got %s (%v)\nwant %s", given, lineOf(got), err, want)
	}
}

func TestDetect(t *testing.T) {
	habana := &fstest.MapFile{Data: []byte("0x1da3\n")}
	const vendor, nvidia = "sys/class/accel/accel0/device/vendor", "dev/nvidiactl"
	for _, c := range []struct {
		args []string
		root fstest.MapFS
		want string
	}{
		{[]string{"/opt/bin/vllm", "serve"}, fstest.MapFS{vendor: habana}, "vllm-gaudi"},
		{[]string{"python3", "-m", "vllm.entrypoints.openai.api_server"}, fstest.MapFS{nvidia: {}, vendor: {Data: []byte("0x8086")}}, "vllm"},
		{[]string{"bash", "-lc", "exec vllm serve m"}, fstest.MapFS{nvidia: {}}, "vllm"},
		{[]string{"python3", "-m", "sglang.launch_server", "--model", "/models/vllm"}, nil, "sglang"},
		{[]string{"vllm", "serve"}, fstest.MapFS{nvidia: {}, vendor: habana}, ""},
		{[]string{"env", "HF_HOME=/data/sglang", "./vllm", "serve", "m"}, fstest.MapFS{nvidia: {}}, "vllm"},
		{[]string{"conda", "run", "-n", "vllm", "python", "-m", "sglang.launch_server"}, nil, "sglang"},
		{[]string{"./start.sh", "/models/sglang"}, nil, ""},
		{[]string{"nice", "/bin/bucketwarm", "serve"}, nil, "builtin"},
		{[]string{"vllm", "serve"}, nil, ""},
		{[]string{"./start.sh"}, fstest.MapFS{nvidia: {}}, ""},
	} {
		if got, err := detect(cmdline.Command{Args: c.args}, "", c.root); got.Name != c.want || got.Name == "" && !strings.Contains(err.Error(), "--engine") {
			t.Errorf("%v: got %q, %v; want %q", c.args, got.Name, err, c.want)
		}
	}
}

func TestInspect(t *testing.T) {
	inFolder(t)
	type limits = bucketing.Limits
	for _, c := range []struct {
		engine, line, url string
		want              limits
	}{
		{"vllm-gaudi", "VLLM_CONTIGUOUS_PA=True VLLM_PROMPT_BS_BUCKET_MAX=4 vllm serve m --max_num_seqs=16 --max-model-len 32K --max-num-batched 2.5k --num-gpu-blocks-override 900",
			"http://127.0.0.1:8000", limits{MaxNumSeqs: 16, MaxModelLen: 32768, MaxNumBatchedTokens: 2500, KVBlocks: 900, ContiguousPA: true, MaxPrefillBatch: 4}},
		{"vllm", "vllm serve --max-num-seqs 1 --max-num-seqs 4 --config limits.yaml --host :: --port 1234",
			"http://[::1]:1234", limits{MaxNumSeqs: 4, MaxModelLen: 4096, SpeculativeTokens: 2}},
		{"vllm", "vllm serve m --max-model-len -1 -tp 4 -cc.pass_config.enable_sp=true -cc.max_cudagraph_capture_size 96 --uds /s",
			"", limits{SizeMultiple: 4, MaxCaptureSize: 96}},
		{"sglang", "python -m sglang.launch_server --model m --tp 8 --dp 2 --enable-dp-attention --max-running-requests 64 --chunked-prefill-size 8192 --cuda-graph-max-bs 32 --host 0.0.0.0",
			"http://127.0.0.1:30000", limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 4096, SizeMultiple: 4, MaxCaptureSize: 32}},
	} {
		if e := inspect(t, c.engine, c.line).Settings(); e.Limits != c.want || e.URL != c.url || e.Model != "m" {
			t.Errorf("%s: got %+v, %q, %q", c.line, e.Limits, e.URL, e.Model)
		}
	}
	if e := inspect(t, "vllm", "vllm serve s3://me:secret@models/m?signature=secret").Settings(); e.Model != "s3://models/m" {
		t.Errorf("got %s", e.Model)
	}
	if _, _, err := Open("vllm", command("vllm serve --config broken.yaml")); err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

func TestLimitsComeFromTheCommandThenTheFile(t *testing.T) {
	got := inspect(t, "vllm-gaudi", "vllm serve m --max-num-seqs 1").Expect(bucketing.Limits{MaxNumSeqs: 2, MaxModelLen: 2})
	if want := (bucketing.Limits{MaxNumSeqs: 1, MaxModelLen: 2, MaxNumBatchedTokens: 2048, BlockSize: 128}); got != want {
		t.Errorf("got %+v", got)
	}
}

func TestSizing(t *testing.T) {
	for _, c := range []struct {
		engine, given, want, log string
		blocks                   int
	}{
		{"vllm-gaudi", "vllm serve m --max_num_seqs=1", "VLLM_SKIP_WARMUP=true vllm serve m --max-num-seqs 7", "Usable num_blocks: 3184, actual", 3184},
		{"vllm", "vllm serve m", "vllm serve m --max-num-seqs 7", "GPU KV cache size: 1,600 tokens", 100},
		{"sglang", "sglang serve --page-size 64", "sglang serve --page-size 64 --max-running-requests 7", "KV Cache is allocated. #tokens: 640, K size: 1 GB", 10},
	} {
		e := inspect(t, c.engine, c.given)
		expect(t, c.given, e.SizingCommand(e.Command, 7), nil, c.want)
		log := e.NewLog(enginelog.Options{})
		log.Line([]byte(c.log))
		if blocks := e.KVCache(log.Facts()).Blocks; blocks != c.blocks {
			t.Errorf("%s: got %d blocks, want %d", c.log, blocks, c.blocks)
		}
	}
}
