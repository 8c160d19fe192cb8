package standin

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func info(process, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	fmt.Printf("(%s pid=%d) INFO 01-02 15:07:02 [standin.py:1] %s\n", process, os.Getpid(), message)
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
	model := flag("serve", "tiny")
	info("EngineCore", "Initializing a V1 LLM engine (v0.27.0) with config: model='%s', %s", model, config)
}

// sizesOf are the numbers that follow a flag, or own if it is absent.
func sizesOf(name string, own ...int) []int {
	if !has(name) {
		return own
	}
	var sizes []int
	for _, value := range values(name) {
		sizes = append(sizes, number(value, 0))
	}
	return sizes
}

func pythonList(sizes []int) string { return strings.ReplaceAll(fmt.Sprint(sizes), " ", ", ") }

// failAbove exits, as an engine does that runs out of memory, if a size is above STANDIN_FITS.
func failAbove(sizes []int) {
	if len(sizes) > 0 && slices.Max(sizes) > number(os.Getenv("STANDIN_FITS"), math.MaxInt) {
		fail("out of memory")
	}
}

func vllm() func(bucketing.Shape) {
	const stepsFlag, sizesFlag = "--enable-logging-iteration-details", "--cudagraph-capture-sizes"
	if isOld() {
		refuse(stepsFlag, sizesFlag)
	}
	if has(sizesFlag) && strings.Contains(strings.Join(os.Args, " "), "cudagraph_capture_sizes") {
		fail("ValueError: cudagraph_capture_sizes and compilation_config.cudagraph_capture_sizes are mutually exclusive")
	}
	var left []string
	if !has(stepsFlag) {
		left = []string{"Iteration("}
	}
	if !replay(os.Stdout, left...) {
		ceiling := 2 * number(flag("--max-num-seqs", ""), 8)
		own := slices.DeleteFunc([]int{1, 2, 4, 8, 16}, func(size int) bool { return size > ceiling })
		sizes := sizesOf(sizesFlag, own...)
		announce(fmt.Sprintf("compilation_config={'compile_ranges_endpoints': [%s], "+
			"'cudagraph_mode': <CUDAGraphMode.FULL_AND_PIECEWISE: (2, 1)>, 'cudagraph_capture_sizes': %s}",
			flag("--max-num-batched-tokens", "2048"), pythonList(sizes)))
		info("EngineCore", "GPU KV cache size: 132,128 tokens")
		failAbove(sizes)
		stallIfAsked()
		info("APIServer", "Application startup complete.")
	}
	return func(shape bucketing.Shape) {
		if !has(stepsFlag) {
			return
		}
		prompts, promptTokens, decodes := 1, shape.Query, 0
		if shape.Phase == bucketing.Decode {
			prompts, promptTokens, decodes = 0, 0, shape.Batch
		}
		info("APIServer", "Engine 000: Iteration(0): %d context requests, %d context tokens, %d generation requests, "+
			"%d generation tokens, iteration elapsed time: 7.18 ms", prompts, promptTokens, decodes, decodes)
	}
}

func sglangLog(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "[2026-08-17 16:52:13] "+format+"\n", args...)
}

// sglangSteps returns how SGLang's server logs a step, if decodes have a graph up to widest.
func sglangSteps(widest int) func(bucketing.Shape) {
	interval := number(flag("--decode-log-interval", ""), 40)
	decodes := 0
	return func(shape bucketing.Shape) {
		if shape.Phase == bucketing.Prefill {
			sglangLog("Prefill batch, #new-seq: 1, #new-token: %d, #running-req: 3, #queue-req: 0", shape.Query)
			return
		}
		decodes++
		if decodes%interval != 0 {
			return
		}
		hasGraph := "True"
		if shape.Batch > widest {
			hasGraph = "False"
		}
		const stepsPerSecond = 50
		sglangLog("Decode batch, #running-req: %d, #token: 11179, cuda graph: %s, gen throughput (token/s): %d.00, "+
			"#queue-req: 0", shape.Batch, hasGraph, stepsPerSecond*shape.Batch)
	}
}

// sglangArguments logs the first line of SGLang's server.
func sglangArguments(more string) {
	sglangLog("server_args=ServerArgs(model_path='%s', decode_log_interval=%s%s)",
		flag("--model-path", "tiny"), flag("--decode-log-interval", "40"), more)
}

// sglangReady runs the server's own trial request, and says that it is ready.
func sglangReady(step func(bucketing.Shape)) {
	step(bucketing.PrefillShape(1, 6, 0))
	sglangLog("The server is fired up and ready to roll!")
}

// sglang drops the decode sizes that STANDIN_MULTIPLE does not divide, as some parallel layouts do.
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
	multiple := number(os.Getenv("STANDIN_MULTIPLE"), 1)
	requests := slices.DeleteFunc(sizesOf(decodeFlag, 1, 2, 4), func(size int) bool { return size%multiple != 0 })
	step := sglangSteps(slices.Max(append(requests, 0)))
	if replay(os.Stderr) {
		return step
	}
	sglangArguments("")
	sglangLog("Capture target decode CUDA graph begin. backend=full, bs=%s, avail mem=73.10 GB", pythonList(requests))
	failAbove(requests)
	sglangLog("Capture target prefill CUDA graph begin. num_tokens=%s, avail mem=72.65 GB",
		pythonList(sizesOf(prefillFlag, 4, 8, 16)))
	stallIfAsked()
	sglangLog("max_total_num_tokens=132128, chunked_prefill_size=%s, max_running_requests=%s, context_len=8192",
		flag("--chunked-prefill-size", "2048"), flag("--max-running-requests", "64"))
	sglangReady(step)
	return step
}

// sglangJAX has 32 requests and 1024 tokens a step, unless its flags say otherwise.
func sglangJAX() func(bucketing.Shape) {
	const tokensFlag, requestsFlag = "--precompile-token-paddings", "--precompile-bs-paddings"
	mostRequests := number(flag("--max-running-requests", ""), 32)
	mostTokens := number(flag("--chunked-prefill-size", ""), 1024)
	within := func(sizes []int, least, most int) string {
		sizes = slices.DeleteFunc(sizes, func(size int) bool { return size < least || size >= most })
		return pythonList(append(sizes, most))
	}
	given := "None"
	if has(tokensFlag) {
		given = pythonList(sizesOf(tokensFlag))
	}
	sglangArguments(fmt.Sprintf(", chunked_prefill_size=%d, device='cpu', "+
		"precompile_token_paddings=%s, precompile_bs_paddings=None", mostTokens, given))
	sglangLog("XLA persistent compilation cache: dir=%s", os.Getenv("JAX_COMPILATION_CACHE_DIR"))
	sglangLog("  → Final max_running_requests: %d", mostRequests)
	sglangLog("[EXTEND] Begin to precompile bs_paddings=[%d] token_paddings=%s", mostRequests,
		within(sizesOf(tokensFlag, 64, 128, 256, 512, 1024, 2048, 4096, 8192), mostRequests, mostTokens))
	sglangLog("[EXTEND] Precompile finished in 10 secs")
	sglangLog("[DECODE] Begin to precompile bs_paddings=%s",
		within(sizesOf(requestsFlag, 1, 2, 4, 8, 16, 32, 64, 128, 256), 1, mostRequests))
	sglangLog("[DECODE] Precompile finished in 12 secs")
	step := sglangSteps(mostRequests)
	sglangReady(step)
	return step
}
