// Package gaudi describes vllm-gaudi, the plugin that runs vLLM on Intel Gaudi.
//
// A running engine is asked through a probe, which reports its limits, own list and steps, and
// installs the buckets that bucketwarm chooses. Its log and its profiler's files are read for import.
package gaudi

import (
	"cmp"
	"fmt"
	"io/fs"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	rules "github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllmserve"
)

// usualBlockSize is the block size of all but hybrid models.
const usualBlockSize = 128

// Definition is vllm-gaudi.
var Definition = engines.Definition{
	Name:          rules.Name,
	NewRules:      engines.Rules(rules.New),
	CountsBlocks:  true,
	FileExtension: ".txt",
	HandOver:      handOver,
	Starts:        vllmserve.Starts,
	Hardware:      engines.Hardware{Name: "Gaudi", Present: devicePresent, Tool: "hl-smi"},
	Read:          read,
	LogFormat:     logFormat,
	LimitFlags: map[string]string{
		"kv_blocks":          "--num-gpu-blocks-override",
		"max_prefill_batch":  "VLLM_PROMPT_BS_BUCKET_MAX",
		"speculative_tokens": "--speculative-config",
		"max_capture_size":   "--max-cudagraph-capture-size",
		"size_multiple":      "the same model",
	},
	CacheEnv:     cacheEnv,
	CacheKey:     cacheKey,
	FixedKVCache: true,
	Saved: &engines.SavedFiles{
		Advice: "start the engine with VLLM_PROFILER_ENABLED=true and give its server_events_*.json files, " +
			"or with VLLM_DEBUG=fwd and give its log",
		Steps: engines.Channel{
			Name: "fwd lines",
			Caveat: "[fwd] lines have padded shapes, so a plan can drop buckets but not tighten them: " +
				"profiler files have the real shapes",
		},
		Misses: engines.Channel{
			Name: "not-warmed lines",
			Caveat: `"was not warmed-up" lines have padded shapes, only those that were cold, and no counts: ` +
				"each is taken as one step",
		},
		NewProfileReader: newProfileReader,
		BlockSize:        usualBlockSize,
		TimesAdvice: "start vllm-gaudi with VLLM_DEVELOPER_MODE=1, " +
			"and save its log with kubectl logs --timestamps or docker logs --timestamps",
	},
}

// noSlicing turns sliced attention off. That leaves out the mask beyond the padding that the engine's
// own list gives, and another list can pad further.
const noSlicing = "VLLM_HPU_FSDPA_SLICE_ENABLED=false"

func handOver(path string) []string {
	return []string{"VLLM_BUCKETING_FROM_FILE=" + path, noSlicing}
}

func devicePresent(root fs.FS) bool { return len(deviceModels(root)) > 0 }

type deployment struct{ settings engines.Settings }

var spellings = vllmserve.Spellings()

func read(cmd cmdline.Command) (engines.Deployment, error) {
	flags, settings, err := vllmserve.Read(cmd, spellings)
	if err != nil {
		return nil, err
	}
	settings.Limits.ContiguousPA = configfiles.IsOn(cmd.Getenv("VLLM_CONTIGUOUS_PA"))
	if batch := cmdline.ParseNumber(cmd.Getenv("VLLM_PROMPT_BS_BUCKET_MAX")); batch > 1 {
		settings.Limits.MaxPrefillBatch = batch
	}
	bucketed := cmd.Getenv("VLLM_ENABLE_BUCKETING")
	switch {
	case flags.Has("--enforce-eager"):
		settings.Unmodelled = errEager
	case bucketed != "" && !configfiles.IsOn(bucketed):
		settings.Unmodelled = unmodelled("VLLM_ENABLE_BUCKETING=false")
	case configfiles.IsOn(cmd.Getenv("VLLM_MERGED_PREFILL")):
		settings.Unmodelled = unmodelled("VLLM_MERGED_PREFILL")
	case configfiles.IsOn(cmd.Getenv("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")):
		settings.Unmodelled = unmodelled("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")
	}
	return deployment{settings}, nil
}

var errEager = engines.Unsupported("with --enforce-eager, vllm-gaudi warms nothing")

func unmodelled(mode string) error {
	return engines.Unsupported(fmt.Sprintf("with %s, vllm-gaudi pads steps in a way that is not modelled", mode))
}

func (d deployment) Settings() engines.Settings { return d.settings }

// Expect serves to judge a file with no engine at hand. A start asks the engine instead. The file's
// modes stand, since a script can set them where the command does not show it.
func (d deployment) Expect(file bucketing.Limits) bucketing.Limits {
	serveDefaults := bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048, BlockSize: usualBlockSize}
	return d.settings.Limits.Or(file).Or(serveDefaults)
}

func (deployment) SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command {
	return cmd.WithFlag(spellings, "--max-num-seqs", strconv.Itoa(maxNumSeqs)).WithEnv("VLLM_SKIP_WARMUP=true")
}

func (d deployment) KVCache(facts enginelog.Facts) engines.KVCache {
	logged, given := facts.Limits, d.settings.Limits
	return engines.KVCache{
		Blocks:     logged.KVBlocks,
		BlockSize:  cmp.Or(logged.BlockSize, given.BlockSize, usualBlockSize),
		StepTokens: cmp.Or(given.MaxNumBatchedTokens, logged.MaxNumBatchedTokens),
	}
}
