// Package standin is a program for tests that takes the flags and variables of vllm-gaudi, vLLM or
// SGLang, and logs as they do. It runs no model.
//
// Its own settings are variables:
//
//	STANDIN          vllm-gaudi, vllm or sglang; vllm-old and sglang-old lack the newer flags
//	STANDIN_LOG      a real log to replay in place of its own lines
//	STANDIN_STEPS    made-up steps to run once it is ready; STANDIN_RATE is how many a second
//	STANDIN_BLOCKS   how many block counts those steps go through
//	STANDIN_THEN     what follows: exit (the default), crash, serve, deaf (serve and ignore SIGTERM),
//	                 or stall (never finish warmup)
//
// With --port it answers /health, and /v1/completions with a step for each token. The stand-in for
// vllm-gaudi is gaudi.py, which replays no log and has more variables.
package standin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// An engine logs its start, and returns how it logs a step.
type engine func() (step func(bucketing.Shape))

// Main runs the stand-in, and exits.
func Main() {
	if os.Getenv("STANDIN") == "vllm-gaudi" {
		becomeGaudi()
	}
	then := cmp.Or(os.Getenv("STANDIN_THEN"), "exit")
	if then == "deaf" {
		signal.Ignore(syscall.SIGTERM)
	}
	name, _, _ := strings.Cut(os.Getenv("STANDIN"), "-old")
	start := map[string]engine{"vllm": vllm, "sglang": sglang, "sglang-jax": sglangJAX}[name]
	if start == nil {
		fail("STANDIN names no engine")
	}
	step, blockCounts := start(), number(os.Getenv("STANDIN_BLOCKS"), 40)
	for i := range number(os.Getenv("STANDIN_STEPS"), 0) {
		pace(i)
		if i%10 == 0 {
			step(bucketing.PrefillShape(1, 100+i%700, 0))
		} else {
			step(bucketing.DecodeShape(1+i%7+i%blockCounts/64, 8+i%blockCounts))
		}
	}
	switch then {
	case "crash":
		must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	case "serve", "deaf":
		if port := flag("--port", ""); port != "" {
			must(http.ListenAndServe("127.0.0.1:"+port, routes(step)))
		}
		time.Sleep(time.Hour)
	}
	os.Exit(0)
}

var began = sync.OnceValue(time.Now)

// pace waits for the time of step i.
func pace(i int) {
	if rate := number(os.Getenv("STANDIN_RATE"), 0); rate > 0 {
		time.Sleep(time.Until(began().Add(time.Duration(i) * time.Second / time.Duration(rate))))
	}
}

func routes(step func(bucketing.Shape)) http.Handler {
	var running sync.Mutex
	mux := http.NewServeMux()
	mux.HandleFunc("/health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("/v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"data":[{"id":"tiny"}]}`)
	})
	mux.HandleFunc("/v1/completions", func(w http.ResponseWriter, r *http.Request) {
		var request struct {
			Prompt    json.RawMessage
			MaxTokens int `json:"max_tokens"`
		}
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		running.Lock()
		defer running.Unlock()
		w.Header().Set("Content-Type", "text/event-stream")
		tokens := 1 + len(strings.FieldsFunc(string(request.Prompt), func(r rune) bool { return r == ',' || r == ' ' }))
		step(bucketing.PrefillShape(1, min(tokens, 512), 0))
		for i := range request.MaxTokens {
			if i > 0 {
				step(bucketing.DecodeShape(1, bucketing.CeilDiv(tokens+i, 128)))
			}
			fmt.Fprint(w, "data: {\"choices\":[{\"text\":\"x\"}]}\n\n")
		}
		fmt.Fprint(w, "data: {\"choices\":[{\"finish_reason\":\"length\"}]}\n\ndata: [DONE]\n\n")
	})
	return mux
}

func stallIfAsked() {
	if os.Getenv("STANDIN_THEN") == "stall" {
		fmt.Println("stalled")
		time.Sleep(time.Hour)
	}
}

// replay writes the log that it was given, without the lines that hold any of left, and reports
// whether there was one.
func replay(out *os.File, left ...string) bool {
	if os.Getenv("STANDIN_LOG") == "" {
		return false
	}
	for line := range strings.Lines(read(os.Getenv("STANDIN_LOG"))) {
		if !slices.ContainsFunc(left, func(part string) bool { return strings.Contains(line, part) }) {
			fmt.Fprint(out, line)
		}
	}
	return true
}

// values are those of the last use of a flag.
func values(name string) []string {
	for i, arg := range slices.Backward(os.Args) {
		if arg == name {
			rest := os.Args[i+1:]
			if end := slices.IndexFunc(rest, func(arg string) bool { return strings.HasPrefix(arg, "-") }); end >= 0 {
				return rest[:end]
			}
			return rest
		}
	}
	return nil
}

func flag(name, otherwise string) string { return append(slices.Clone(values(name)), otherwise)[0] }

func has(name string) bool { return slices.Contains(os.Args, name) }

// refuse exits as argparse does if any of the flags is given.
func refuse(names ...string) {
	if i := slices.IndexFunc(names, has); i >= 0 {
		fail("error: unrecognized arguments: " + names[i])
	}
}

func isOld() bool { return strings.HasSuffix(os.Getenv("STANDIN"), "-old") }

func number(text string, otherwise int) int {
	if n, err := strconv.Atoi(text); err == nil {
		return n
	}
	return otherwise
}

func read(path string) string {
	text, err := os.ReadFile(path)
	must(err)
	return string(text)
}

func must(err error) {
	if err != nil {
		fail(err.Error())
	}
}

func fail(message string) {
	fmt.Fprintln(os.Stderr, "standin:", message)
	os.Exit(2)
}
