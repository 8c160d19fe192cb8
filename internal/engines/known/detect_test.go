package known

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// command splits a line at spaces. Its variables stay in front of the program, as env takes them.
func command(line string) cmdline.Command { return cmdline.Command{Args: strings.Fields(line)} }

func open(t *testing.T, name, line string) (engines.Definition, engines.Deployment) {
	t.Helper()
	engine, deployment, err := Open(name, command(line))
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	return engine, deployment
}

func TestDetect(t *testing.T) {
	const vendor, control = "sys/class/accel/accel0/device/vendor", "dev/nvidiactl"
	habana := &fstest.MapFile{Data: []byte("0x1da3\n")}
	gaudi := fstest.MapFS{vendor: habana}
	nvidia := fstest.MapFS{control: {}, vendor: {Data: []byte("0x8086")}}
	for _, c := range []struct {
		cmd  cmdline.Command
		root fstest.MapFS
		want string
	}{
		{command("/opt/bin/vllm serve"), gaudi, "vllm-gaudi"},
		{command("python3 -m vllm.entrypoints.openai.api_server"), nvidia, "vllm"},
		{cmdline.Command{Args: []string{"bash", "-lc", "exec vllm serve m"}}, nvidia, "vllm"},
		{command("nice /bin/bucketwarm serve"), nil, "builtin"},

		// A path or a value is not the program.
		{command("python3 -m sglang.launch_server --model /models/vllm"), nil, "sglang"},
		{command("env HF_HOME=/data/sglang ./vllm serve m"), nvidia, "vllm"},
		{command("conda run -n vllm python -m sglang.launch_server"), nil, "sglang"},
		{command("./start.sh /models/sglang"), nil, ""},

		{command("vllm serve"), fstest.MapFS{control: {}, vendor: habana}, ""},
		{command("vllm serve"), nil, ""},
		{command("./start.sh"), nvidia, ""},
	} {
		got, err := detect(c.cmd, "", c.root)
		if got.Name != c.want || got.Name == "" && !strings.Contains(err.Error(), "--engine") {
			t.Errorf("%v: got %q, %v; want %q", c.cmd.Args, got.Name, err, c.want)
		}
	}
}

func TestSettings(t *testing.T) {
	t.Chdir(t.TempDir())
	const config = "model: m\nmax_num_seqs: 8\nmax-model-len: 4096\nspeculative-config: {num_speculative_tokens: 2}\n"
	if err := os.WriteFile("limits.yaml", []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		engine, line, url string
		want              bucketing.Limits
	}{
		{
			"vllm-gaudi",
			"env VLLM_CONTIGUOUS_PA=True VLLM_PROMPT_BS_BUCKET_MAX=4 vllm serve m --max_num_seqs=16 " +
				"--max-model-len 32K --max-num-batched 2.5k --num-gpu-blocks-override 900 --spec-tokens 3",
			"http://127.0.0.1:8000",
			bucketing.Limits{
				MaxNumSeqs: 16, MaxModelLen: 32768, MaxNumBatchedTokens: 2500, KVBlocks: 900,
				ContiguousPA: true, MaxPrefillBatch: 4, SpeculativeTokens: 3,
			},
		},
		{
			"vllm",
			"vllm serve --max-num-seqs 1 --max-num-seqs 4 --config limits.yaml --host :: --port 1234",
			"http://[::1]:1234",
			bucketing.Limits{MaxNumSeqs: 4, MaxModelLen: 4096, SpeculativeTokens: 2},
		},
		{
			"vllm",
			"vllm serve m --max-model-len -1 -tp 4 -cc.pass_config.enable_sp=true " +
				"-cc.max_cudagraph_capture_size 96 --uds /s",
			"",
			bucketing.Limits{SizeMultiple: 4, MaxCaptureSize: 96},
		},
		{
			"sglang",
			"python -m sglang.launch_server --model m --tp 8 --dp 2 --enable-dp-attention " +
				"--max-running-requests 64 --chunked-prefill-size 8192 --cuda-graph-max-bs 32 --host 0.0.0.0",
			"http://127.0.0.1:30000",
			bucketing.Limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 4096, SizeMultiple: 4, MaxCaptureSize: 32},
		},
	} {
		_, deployment := open(t, c.engine, c.line)
		if got := deployment.Settings(); got.Limits != c.want || got.URL != c.url || got.Model != "m" {
			t.Errorf("%s: got %+v", c.line, got)
		}
	}
}

func TestSecretsStayInTheCommand(t *testing.T) {
	_, deployment := open(t, "vllm", "vllm serve s3://me:secret@models/m?signature=secret")
	if model := deployment.Settings().Model; model != "s3://models/m" {
		t.Errorf("got %s", model)
	}
	t.Chdir(t.TempDir())
	if err := os.WriteFile("broken.yaml", []byte("secret-token\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	_, _, err := Open("vllm", command("vllm serve --config broken.yaml"))
	if err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

func TestExpect(t *testing.T) {
	file := configfiles.Origin{Engine: "vllm-gaudi", Limits: bucketing.Limits{MaxNumSeqs: 2, MaxModelLen: 2}}
	want := bucketing.Limits{MaxNumSeqs: 1, MaxModelLen: 2, MaxNumBatchedTokens: 2048, BlockSize: 128}
	got, err := Expect("", command("vllm serve m --max-num-seqs 1"), file)
	if err != nil || got.Engine != file.Engine || got.Limits != want {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, line := range []string{"vllm serve m --enforce-eager", "env VLLM_MERGED_PREFILL=yes vllm serve m"} {
		if _, err := Expect("", command(line), file); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("%s: got %v", line, err)
		}
	}
}

func TestSizing(t *testing.T) {
	for _, c := range []struct {
		engine, given, want, log string
		blocks                   int
	}{
		{
			"vllm-gaudi", "vllm serve m --max_num_seqs=1", "VLLM_SKIP_WARMUP=true vllm serve m --max-num-seqs 7",
			"Usable num_blocks: 3184, actual", 3184,
		},
		{"vllm", "vllm serve m", "vllm serve m --max-num-seqs 7", "GPU KV cache size: 1,600 tokens", 100},
		{
			"sglang", "sglang serve --page-size 64", "sglang serve --page-size 64 --max-running-requests 7",
			"KV Cache is allocated. #tokens: 640, K size: 1 GB", 10,
		},
	} {
		engine, deployment := open(t, c.engine, c.given)
		cmd := deployment.SizingCommand(command(c.given), 7)
		if got := strings.Join(slices.Concat(cmd.Env, cmd.Args), " "); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
		log := engine.NewLog(enginelog.Options{})
		log.Line([]byte(c.log))
		if blocks := deployment.KVCache(log.Facts()).Blocks; blocks != c.blocks {
			t.Errorf("%s: got %d blocks, want %d", c.log, blocks, c.blocks)
		}
	}
}
