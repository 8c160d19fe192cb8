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

// script is an engine that notes each start in a file, runs body with max_num_seqs in $n, and
// then loads for ever.
func script(t *testing.T, name, body string, args ...string) (engine *Engine, starts func() int) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "engine.sh")
	text := "for n; do :; done\necho >> \"$0.starts\"\n" + body + "\nexec sleep 600\n"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	engine, err := NewEngine(name, cmdline.Command{Args: append([]string{"sh", path}, args...), Env: []string{"PATH=" + os.Getenv("PATH"), "HF_TOKEN=hunter2"}})
	if err != nil {
		t.Fatal(err)
	}
	return engine, func() int {
		noted, _ := os.ReadFile(path + ".starts")
		return len(noted)
	}
}

const logsBlocks = `echo "INFO Usable num_blocks: $((1000 - 3*n)), actual allocated num_blocks: 1"`

func TestEveryEngine(t *testing.T) {
	for name, body := range map[string]string{
		"vllm-gaudi": `[ "$VLLM_SKIP_WARMUP" = true ] && ` + logsBlocks,
		"vllm":       `echo "INFO GPU KV cache size: $((16 * (1000 - 3*n))) tokens" >&2`,
		"sglang":     `echo "KV Cache is allocated. #tokens: $((1000 - 3*n)), K size: 1 GB"`,
	} {
		engine, starts := script(t, name, body)
		result, err := Run(t.Context(), engine, Options{CacheDir: t.TempDir()})
		if err != nil || result.MaxNumSeqs != 250 || result.Probes > 4 || starts() != result.Probes {
			t.Errorf("%s: got %+v, %v after %d starts", name, result, err, starts())
		}
	}
}

func TestHowAProbeEnds(t *testing.T) {
	for body, want := range map[string]Outcome{
		`echo "torch.OutOfMemoryError: CUDA out of memory"; exit 1`:                 OutOfMemory,
		`echo "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size"; exit 1`: OutOfMemory,
		`echo "ValueError: No available memory for the cache blocks"; exit 1`:       OutOfMemory,
		`kill -KILL $$`:                OutOfMemory,
		`echo "KeyError: 7"; exit 1`:   Crashed,
		`exit 0`:                       Crashed,
		logsBlocks + `; kill -SEGV $$`: Started,
		`echo loading`:                 Hung,
	} {
		engine, _ := script(t, "vllm-gaudi", body)
		timeout := time.Minute
		if want == Hung {
			timeout = 100 * time.Millisecond
		}
		if p, err := engine.probe(t.Context(), 8, timeout); err != nil || p.Outcome != want {
			t.Errorf("%s: got %+v, %v; want %s", body, p, err, want)
		}
	}
}

func TestAMistypedCommandEndsTheSearch(t *testing.T) {
	for body, want := range map[string]string{
		`echo "vllm: error: unrecognized arguments: --prot"; exit 2`: "does not accept its command line",
		`echo "No such model" >&2; exit 1`:                           "No such model",
		`echo "INFO: Application startup complete."`:                 "without logging its KV size",
	} {
		engine, starts := script(t, "vllm", body)
		dir := t.TempDir()
		_, err := Run(t.Context(), engine, Options{CacheDir: dir})
		if kept, _ := os.ReadDir(dir); err == nil || !strings.Contains(err.Error(), want) || starts() != 1 || len(kept) > 0 {
			t.Errorf("%s: got %v after %d starts, with %v kept", body, err, starts(), kept)
		}
	}
}

func TestARerunResumesAndKeepsNoSecret(t *testing.T) {
	engine, starts := script(t, "vllm-gaudi", `echo "$@ $HF_TOKEN"; [ $n -le 100 ] || exit 1; `+logsBlocks, "--api-key", "hunter2")
	options := Options{CacheDir: t.TempDir()}
	first, err := Run(t.Context(), engine, options)
	if err != nil || first.MaxNumSeqs != 100 || first.LimitedBy != string(Crashed) {
		t.Fatalf("got %+v, %v", first, err)
	}
	again, err := Run(t.Context(), engine, options)
	if err != nil || again.MaxNumSeqs != 100 || starts() != first.Probes || slices.ContainsFunc(again.History, func(p Probe) bool { return !p.Cached }) {
		t.Errorf("got %+v, %v after %d starts", again, err, starts())
	}
	paths, _ := filepath.Glob(filepath.Join(options.CacheDir, "*"))
	if len(paths) != 1 {
		t.Fatalf("the cache is %v", paths)
	}
	if text, err := os.ReadFile(paths[0]); err != nil || strings.Contains(paths[0]+string(text), "hunter2") {
		t.Errorf("the cache holds %s, %v", text, err)
	}
	options.Fresh = true
	if _, err := Run(t.Context(), engine, options); err != nil || starts() != 2*first.Probes {
		t.Errorf("a fresh run: %v after %d starts", err, starts())
	}
}

func TestTheKeyFollowsWhatBearsOnTheEngine(t *testing.T) {
	engine, _ := script(t, "vllm", "")
	key := engine.key()
	if engine.command.Env = append(engine.command.Env, "SHLVL=3", "SSH_TTY=/dev/pts/4"); engine.key() != key {
		t.Error("another shell has another key")
	}
	for what, change := range map[string]func(){
		"environment": func() { engine.command.Env = append(engine.command.Env, "CUDA_VISIBLE_DEVICES=1") },
		"arguments":   func() { engine.command.Args = append(engine.command.Args, "-tp", "2") },
		"script":      func() { _ = os.WriteFile(engine.command.Args[1], nil, 0o600) },
	} {
		if change(); engine.key() == key {
			t.Errorf("the key ignores the %s", what)
		}
		key = engine.key()
	}
}

func TestTheTokensOfAStepBoundTheSearch(t *testing.T) {
	engine, _ := script(t, "vllm-gaudi", logsBlocks, "--max-num-batched-tokens", "128")
	result, err := Run(t.Context(), engine, Options{CacheDir: t.TempDir()})
	if err != nil || result.MaxNumSeqs != 128 || result.LimitedBy != "max_num_batched_tokens" {
		t.Errorf("got %+v, %v", result, err)
	}
}

func TestAnInterruptIsNoOutcome(t *testing.T) {
	engine, _ := script(t, "vllm", "")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := Run(ctx, engine, Options{CacheDir: t.TempDir()}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
