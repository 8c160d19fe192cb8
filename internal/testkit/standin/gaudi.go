package standin

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// profile is the profiler's file, which is opened afresh for each batch of events.
var profile struct {
	name    string
	events  []byte
	flushed time.Time
}

func addEvent(format string, args ...any) {
	profile.events = fmt.Appendf(profile.events, format, args...)
	if time.Since(profile.flushed) > time.Second {
		flushProfile()
	}
}

func flushProfile() {
	if profile.name != "" && len(profile.events) > 0 {
		file, err := os.OpenFile(profile.name, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
		must(err)
		_, err = file.Write(profile.events)
		must(errors.Join(err, file.Close()))
	}
	profile.events, profile.flushed = profile.events[:0], time.Now()
}

const spanEvent = `{"pid": 4101, "tid": 3, "ph": "X", "name": "%s", "ts": 1790000000860142.5, "dur": 3787.5, "args": null},`

const counterEvent = `{"pid": 4101, "tid": 1, "ph": "C", "name": "utils", "ts": 1790000000831692.8, "args": {"%[1]s_bucket_batch_size": %[2]d, ` +
	`"%[1]s_batch_size": %[3]d, "%[1]s_bucket_seq_len": %[4]d, "%[1]s_bucket_ctx_blocks": %[5]d, "%[1]s_seq_len": %[6]d, "%[1]s_ctx_len": %[7]d, ` +
	`"%[1]s_bucket_gen_throughput": 66.96465940100111, "%[1]s_real_gen_throughput": 66.96465940100111, "%[1]s_batch_token_utilization": 128.0, ` +
	`"average_real_throughput": 257.2353106821922, "engine_iteration": 52, "cache_num_blocks_used": %[8]d, "cache_num_free_blocks": 399, ` +
	`"cache_computed_utilization": 0.0025, "%[1]s_batch_block_utilization": 1.0}},`

var phaseWords = [...]string{bucketing.Prefill: "prompt", bucketing.Decode: "decode"}

func gaudi() func(bucketing.Shape) {
	announce("")
	if os.Getenv("VLLM_PROFILER_ENABLED") == "true" && os.Getenv("RANK") == "" {
		id := fmt.Sprintf("vllm-instance-%d-%032x", os.Getpid(), os.Getpid())
		info("Worker_TP0", "Profiler enabled for: %s", id)
		profile.name = "server_events_" + id + ".json"
		addEvent("[")
	}
	info("Worker_TP0", "Usable num_blocks: %s, actual allocated num_blocks (max across layers): 401", flag("--num-gpu-blocks-override", "400"))
	buckets := gaudiBuckets()
	for phase, word := range phaseWords {
		var tuples []string
		for _, b := range buckets.Phase(bucketing.Phase(phase)) {
			tuples = append(tuples, fmt.Sprintf("(%d, %d, %d)", b.Batch, b.Query, b.Blocks))
		}
		for _, rank := range ranks {
			info(rank, "Generated %d %s buckets [bs, query, num_blocks]: [%s]", len(tuples), word, strings.Join(tuples, ", "))
		}
	}

	replayed := os.Getenv("STANDIN_PROFILE")
	warm := map[bucketing.Shape]bool{}
	step := func(shape bucketing.Shape) { gaudiStep(shape, buckets, warm) }
	ending := "Skipping warmup..."
	if os.Getenv("VLLM_SKIP_WARMUP") != "true" {
		for _, bucket := range buckets {
			warm[bucket] = true
			step(bucket)
		}
		stallIfAsked()
		if replayed == "" {
			addEvent(spanEvent, "warmup")
		}
		ending = "Warmup finished in 49 secs, allocated 14.19 GiB of device memory"
	}
	if replayed != "" {
		profile.events = append(profile.events, strings.TrimPrefix(read(replayed), "[")...)
		flushProfile()
	}
	for _, rank := range ranks {
		info(rank, "%s", ending)
	}
	replay(os.Stdout)
	info("APIServer", "Application startup complete.")
	return step
}

var ranks = []string{"Worker_TP0", "Worker_TP1"}

// gaudiBuckets reads the plain lines that bucketwarm writes, and fails on any other.
func gaudiBuckets() bucketing.Set {
	path := os.Getenv("VLLM_BUCKETING_FROM_FILE")
	if path == "" {
		return bucketing.NewSet(bucketing.PrefillShape(1, 512, 0), bucketing.PrefillShape(1, 2048, 0), bucketing.DecodeShape(4, 64))
	}
	var buckets []bucketing.Shape
	for line := range strings.Lines(read(path)) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		var b bucketing.Shape
		_, err := fmt.Sscanf(line, "(%d, %d, %d)", &b.Batch, &b.Query, &b.Blocks)
		if must(err); b.Query == 1 {
			b.Phase = bucketing.Decode
		}
		buckets = append(buckets, b)
	}
	return bucketing.NewSet(buckets...)
}

func gaudiStep(shape bucketing.Shape, buckets bucketing.Set, warm map[bucketing.Shape]bool) {
	bucket, word := shape, phaseWords[shape.Phase]
	if i := slices.IndexFunc(buckets, shape.Fits); i >= 0 {
		bucket = buckets[i]
	}
	for _, rank := range ranks {
		tuple := fmt.Sprintf("('%s', %d, %d, %d)", word, bucket.Batch, bucket.Query, bucket.Blocks)
		if strings.Contains(os.Getenv("VLLM_DEBUG"), "fwd") {
			info(rank, "[fwd] %s", tuple)
		}
		if !warm[bucket] {
			info(rank, "Configuration: %s was not warmed-up!", tuple)
		}
	}
	warm[bucket] = true
	if os.Getenv("STANDIN_PROFILE") == "" {
		addEvent(spanEvent, fmt.Sprintf("model_forward_bs%d_seq%d_ctx%d_graphsF", bucket.Batch, bucket.Query, bucket.Blocks))
		addEvent(spanEvent, shape.Phase)
		addEvent(counterEvent, word, bucket.Batch, shape.Batch, bucket.Query, bucket.Blocks, shape.Query, shape.Blocks*128, shape.Blocks)
	}
}
