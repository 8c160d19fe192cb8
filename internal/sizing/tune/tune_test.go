package tune

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

// script is an engine that notes each start in a file, runs a body with max_num_seqs in $n, and
// then loads for ever.
type script struct {
	t       *testing.T
	path    string
	command cmdline.Command
	options Options
}

func newScript(t *testing.T, engineName, body string, args ...string) *script {
	t.Helper()
	path := filepath.Join(t.TempDir(), "engine.sh")
	text := "for n; do :; done\necho >> \"$0.starts\"\n" + body + "\nexec sleep 600\n"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return &script{
		t:    t,
		path: path,
		command: cmdline.Command{
			Args: append([]string{"sh", path}, args...),
			Env:  []string{"PATH=" + os.Getenv("PATH"), "HF_TOKEN=hunter2"},
		},
		options: Options{EngineName: engineName, CacheDir: t.TempDir()},
	}
}

func (s *script) tune() (Result, error) { return Run(s.t.Context(), s.command, s.options) }

func (s *script) starts() int {
	noted, _ := os.ReadFile(s.path + ".starts")
	return len(noted)
}

func (s *script) target() *target {
	engine, err := newTarget(s.options.EngineName, s.command)
	if err != nil {
		s.t.Fatal(err)
	}
	return engine
}

// logsBlocks leaves room for 250 sequences, in vLLM's words.
const logsBlocks = `echo "INFO GPU KV cache size: $((16 * (1000 - 3*n))) tokens" >&2`

func TestEveryEngine(t *testing.T) {
	for _, test := range []struct {
		engine, body string
		mostProbes   int
	}{
		{"vllm", logsBlocks, 4},
		{"sglang", `echo "KV Cache is allocated. #tokens: $((1000 - 3*n)), K size: 1 GB"`, 4},
		{"vllm-gaudi", `[ "$VLLM_SKIP_WARMUP" = true ] && echo "Usable num_blocks: 250, actual allocated num_blocks: 1"`, 1},
	} {
		engine := newScript(t, test.engine, test.body)
		result, err := engine.tune()
		if err != nil || result.MaxNumSeqs != 250 || result.Probes > test.mostProbes || engine.starts() != result.Probes {
			t.Errorf("%s: got %+v, %v after %d starts", test.engine, result, err, engine.starts())
		}
	}
}

func TestHowAProbeEnds(t *testing.T) {
	for _, test := range []struct {
		body string
		want Outcome
	}{
		{`echo "torch.OutOfMemoryError: CUDA out of memory"; exit 1`, OutOfMemory},
		{`echo "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size"; exit 1`, OutOfMemory},
		{`echo "ValueError: No available memory for the cache blocks"; exit 1`, OutOfMemory},
		{`kill -KILL $$`, OutOfMemory},
		{`echo "KeyError: 7"; exit 1`, Crashed},
		{`exit 0`, Crashed},
		{logsBlocks + `; kill -SEGV $$`, Started},
		{`echo loading`, Hung},
	} {
		timeout := time.Minute
		if test.want == Hung {
			timeout = 100 * time.Millisecond
		}
		p, err := newScript(t, "vllm", test.body).target().probe(t.Context(), 8, timeout)
		if err != nil || p.Outcome != test.want {
			t.Errorf("%s: got %+v, %v; want %s", test.body, p, err, test.want)
		}
	}
}

func TestAMistypedCommandEndsTheSearch(t *testing.T) {
	for body, want := range map[string]string{
		`echo "vllm: error: unrecognized arguments: --prot"; exit 2`: "does not accept its command line",
		`echo "No such model" >&2; exit 1`:                           "No such model",
		`echo "INFO: Application startup complete."`:                 "without logging its KV size",
	} {
		engine := newScript(t, "vllm", body)
		_, err := engine.tune()
		kept, _ := os.ReadDir(engine.options.CacheDir)
		if err == nil || !strings.Contains(err.Error(), want) || engine.starts() != 1 || len(kept) > 0 {
			t.Errorf("%s: got %v after %d starts, with %v kept", body, err, engine.starts(), kept)
		}
	}
}

func TestARerunResumesAndKeepsNoSecret(t *testing.T) {
	engine := newScript(t, "vllm", `echo "$@ $HF_TOKEN"; [ $n -le 100 ] || exit 1; `+logsBlocks, "--api-key", "hunter2")
	first, err := engine.tune()
	if err != nil || first.MaxNumSeqs != 100 || first.LimitedBy != string(Crashed) {
		t.Fatalf("got %+v, %v", first, err)
	}
	again, err := engine.tune()
	anyFresh := slices.ContainsFunc(again.History, func(p Probe) bool { return !p.Cached })
	if err != nil || again.MaxNumSeqs != 100 || engine.starts() != first.Probes || anyFresh {
		t.Errorf("got %+v, %v after %d starts", again, err, engine.starts())
	}

	paths, _ := filepath.Glob(filepath.Join(engine.options.CacheDir, "*"))
	if len(paths) != 1 {
		t.Fatalf("the cache is %v", paths)
	}
	text, err := os.ReadFile(paths[0])
	if err != nil || strings.Contains(paths[0]+string(text), "hunter2") {
		t.Errorf("the cache holds %s, %v", text, err)
	}

	engine.options.Fresh = true
	_, err = engine.tune()
	if err != nil || engine.starts() != 2*first.Probes {
		t.Errorf("a fresh run: %v after %d starts", err, engine.starts())
	}
}

func TestTheKeyFollowsWhatBearsOnTheEngine(t *testing.T) {
	engine := newScript(t, "vllm", "")
	command := &engine.command
	key := engine.target().cacheKey()
	command.Env = append(command.Env, "SHLVL=3", "SSH_TTY=/dev/pts/4")
	if engine.target().cacheKey() != key {
		t.Error("another shell has another key")
	}
	for what, change := range map[string]func(){
		"environment": func() { command.Env = append(command.Env, "CUDA_VISIBLE_DEVICES=1") },
		"arguments":   func() { command.Args = append(command.Args, "-tp", "2") },
		"script":      func() { _ = os.WriteFile(engine.path, nil, 0o600) },
	} {
		change()
		changed := engine.target().cacheKey()
		if changed == key {
			t.Errorf("the key ignores the %s", what)
		}
		key = changed
	}
}

func TestTheTokensOfAStepBoundTheSearch(t *testing.T) {
	for engine, body := range map[string]string{
		"vllm":       logsBlocks,
		"vllm-gaudi": `echo "Usable num_blocks: 250, actual allocated num_blocks: 1"`,
	} {
		result, err := newScript(t, engine, body, "--max-num-batched-tokens", "128").tune()
		if err != nil || result.MaxNumSeqs != 128 || result.LimitedBy != "max_num_batched_tokens" {
			t.Errorf("%s: got %+v, %v", engine, result, err)
		}
	}
}

func TestAnInterruptIsNoOutcome(t *testing.T) {
	engine := newScript(t, "vllm", "")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := Run(ctx, engine.command, engine.options)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
