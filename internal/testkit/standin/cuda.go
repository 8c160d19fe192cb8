package standin

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func info(process, format string, args ...any) {
	fmt.Printf("(%s pid=%d) INFO 01-02 15:07:02 [standin.py:1] %s\n", process, os.Getpid(), fmt.Sprintf(format, args...))
}

// announce logs the lines that vLLM starts with on any device.
func announce(config string) {
	var given []string
	for _, name := range []string{"max-num-seqs", "max-num-batched-tokens", "max-model-len"} {
		if value := flag("--"+name, ""); value != "" {
			given = append(given, fmt.Sprintf("'%s': %s", strings.ReplaceAll(name, "-", "_"), value))
		}
	}
	info("APIServer", "non-default args: {%s}", strings.Join(given, ", "))
	info("APIServer", "Using max model len %s", flag("--max-model-len", "2048"))
	info("EngineCore", "Initializing a V1 LLM engine (v0.27.0) with config: model='%s', %s", flag("serve", "tiny"), config)
}

func vllm() func(bucketing.Shape) {
	const stepsFlag = "--enable-logging-iteration-details"
	if isOld() {
		refuse(stepsFlag, "--cudagraph-capture-sizes")
	}
	if has("--cudagraph-capture-sizes") && strings.Contains(strings.Join(os.Args, " "), "cudagraph_capture_sizes") {
		fail("ValueError: cudagraph_capture_sizes and compilation_config.cudagraph_capture_sizes are mutually exclusive")
	}
	var left []string
	if !has(stepsFlag) {
		left = []string{"Iteration("}
	}
	if !replay(os.Stdout, left...) {
		sizes := cmp.Or(strings.Join(values("--cudagraph-capture-sizes"), ", "), "1, 2, 4, 8, 16")
		announce(fmt.Sprintf("compilation_config={'compile_ranges_endpoints': [%s], 'cudagraph_capture_sizes': [%s]}",
			flag("--max-num-batched-tokens", "2048"), sizes))
		info("EngineCore", "GPU KV cache size: 132,128 tokens")
		stallIfAsked()
		info("APIServer", "Application startup complete.")
	}
	return func(shape bucketing.Shape) {
		counts := []any{1, shape.Query, 0, 0}
		if shape.Phase == bucketing.Decode {
			counts = []any{0, 0, shape.Batch, shape.Batch}
		}
		if has(stepsFlag) {
			info("APIServer", "Engine 000: Iteration(0): %d context requests, %d context tokens, %d generation requests, %d generation tokens, "+
				"iteration elapsed time: 7.18 ms, GPU KV cache usage: 0.4%%", counts...)
		}
	}
}

func sglang() func(bucketing.Shape) {
	decodeFlag, prefillFlag := "--cuda-graph-bs-decode", "--cuda-graph-bs-prefill"
	if isOld() {
		refuse(decodeFlag, prefillFlag)
		decodeFlag, prefillFlag = "--cuda-graph-bs", "--piecewise-cuda-graph-tokens"
	}
	if has("--help") {
		fmt.Printf("options:\n  %s N [N ...]\n  %s N [N ...]\n", decodeFlag, prefillFlag)
		os.Exit(0)
	}
	log := func(format string, args ...any) {
		fmt.Fprintf(os.Stderr, "[2026-08-17 16:52:13] "+format+"\n", args...)
	}
	interval, decodes := number(flag("--decode-log-interval", ""), 40), 0
	sizes := values(decodeFlag)
	if sizes == nil {
		sizes = []string{"1", "2", "4"}
	}
	step := func(shape bucketing.Shape) {
		if shape.Phase == bucketing.Prefill {
			log("Prefill batch, #new-seq: 1, #new-token: %d, #cached-token: 0, token usage: 0.08, #running-req: 3, #queue-req: 0", shape.Query)
		} else if decodes++; decodes%interval == 0 {
			graph := map[bool]string{true: "True", false: "False"}[shape.Batch <= number(sizes[len(sizes)-1], 0)]
			log("Decode batch, #running-req: %d, #token: 11179, token usage: 0.08, cuda graph: %s, gen throughput (token/s): 1635.11, #queue-req: 0", shape.Batch, graph)
		}
	}
	if !replay(os.Stderr) {
		log("server_args=ServerArgs(model_path='%s', decode_log_interval=%d)", flag("--model-path", "tiny"), interval)
		log("Capture target decode CUDA graph begin. backend=full, num_tokens_per_req=1, bs=[%s], avail mem=73.10 GB", strings.Join(sizes, ", "))
		log("Capture target prefill CUDA graph begin. num_tokens=[%s], avail mem=72.65 GB", strings.Join(values(prefillFlag), ", "))
		stallIfAsked()
		log("max_total_num_tokens=132128, chunked_prefill_size=%s, max_prefill_tokens=16384, max_running_requests=%s, context_len=8192",
			flag("--chunked-prefill-size", "2048"), flag("--max-running-requests", "64"))
		step(bucketing.PrefillShape(1, 6, 0)) // its own trial request
		log("The server is fired up and ready to roll!")
	}
	return step
}
