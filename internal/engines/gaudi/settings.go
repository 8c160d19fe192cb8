package gaudi

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// settings are what the probe has read from a running engine, under the engine's own names.
type settings struct {
	Version  string `json:"version"`
	Model    string `json:"model_config.model"`
	Hardware string `json:"hw"`

	MaxNumSeqs          int `json:"max_num_seqs"`
	MaxNumBatchedTokens int `json:"max_num_batched_tokens"`
	MaxModelLen         int `json:"max_model_len"`
	MaxPrefillBatch     int `json:"max_prefill_batch_size"`
	MaxCaptureSize      int `json:"max_cudagraph_capture_size"`
	MambaChunk          int `json:"mamba_chunk_size"`
	SpeculativeTokens   int `json:"num_speculative_tokens"`
	// A prompt's context is counted in blocks of BlockSize, and a decode's in those of
	// AttentionBlockSize. The cache has CacheBlocks of CacheBlockSize.
	BlockSize          int `json:"block_size"`
	AttentionBlockSize int `json:"attn_block_size"`
	CacheBlockSize     int `json:"cache_config.block_size"`
	CacheBlocks        int `json:"num_hpu_blocks"`

	DataParallel     int `json:"parallel_config.data_parallel_size"`
	PipelineParallel int `json:"parallel_config.pipeline_parallel_size"`
	TensorParallel   int `json:"parallel_config.tensor_parallel_size"`

	BridgeMode       string `json:"bridge_mode"`
	Strategy         string `json:"bucketing_strategy"`
	Bucketing        truth  `json:"enable_bucketing"`
	SkipWarmup       truth  `json:"skip_warmup"`
	Eager            truth  `json:"model_config.enforce_eager"`
	Pooling          truth  `json:"is_pooling_model"`
	Contiguous       truth  `json:"use_contiguous_pa"`
	MergedPrefill    truth  `json:"use_merged_prefill"`
	UnifiedAttention truth  `json:"unified_attn"`
	SlicedAttention  truth  `json:"enable_fsdpa_slicing"`
	SlicedWindow     truth  `json:"use_sliding_window"`
	SlidingWindow    truth  `json:"interleaved_sliding_window"`
	ChunkedAttention truth  `json:"model_has_chunked_attention"`
}

// truth is a Python value that is used as a condition.
type truth bool

func (t *truth) UnmarshalJSON(text []byte) error {
	*t = truth(!slices.Contains([]string{"null", "false", "0"}, string(text)))
	return nil
}

// report says what the settings mean for an engine with the given own list.
func (s settings) report(own bucketing.Set) engines.Report {
	report := engines.Report{
		Model:       enginelog.ModelName(s.Model),
		Version:     s.Version,
		Device:      s.Hardware,
		Limits:      s.limits(),
		OwnList:     own,
		SkipsWarmup: bool(s.SkipWarmup || s.Eager || s.Pooling),
		Fixed:       s.fixedPhases(),
		Unmodelled:  s.unmodelled(),
	}
	if devices := s.TensorParallel * s.PipelineParallel; devices > 1 {
		report.Device = fmt.Sprintf("%s x%d", s.Hardware, devices)
	}
	for _, bucket := range own {
		if err := bucket.Validate(); err != nil && report.Unmodelled == nil {
			report.Unmodelled = engines.Unsupported(fmt.Sprintf("a bucket of the engine's own list is too large: %v", err))
		}
	}
	return report
}

func (s settings) limits() bucketing.Limits {
	limits := bucketing.Limits{
		MaxNumSeqs:          s.MaxNumSeqs,
		MaxNumBatchedTokens: s.MaxNumBatchedTokens,
		MaxModelLen:         s.MaxModelLen,
		BlockSize:           s.BlockSize,
		KVBlocks:            s.CacheBlocks * max(1, s.CacheBlockSize/max(1, s.BlockSize)),
		MaxPrefillBatch:     s.MaxPrefillBatch,
		ContiguousPA:        bool(s.Contiguous),
		SpeculativeTokens:   s.SpeculativeTokens,
		SizeMultiple:        s.MambaChunk,
	}
	if s.MambaChunk > 0 { // a hybrid model runs each prompt alone
		limits.MaxPrefillBatch = 1
	}
	if s.BridgeMode == "lazy" {
		limits.MaxCaptureSize = cmp.Or(s.MaxCaptureSize, s.MaxNumBatchedTokens)
	}
	return limits
}

// oldestModelled is the first release that pads and warms as the rules say.
var oldestModelled = cmdline.Version{0, 19, 0}

// unmodelled names a mode whose steps are not looked up as the rules say, so that they can be neither
// recorded nor planned for.
func (s settings) unmodelled() error {
	if release, ok := cmdline.ParseRelease(s.Version); ok && release.Before(oldestModelled) {
		return engines.Unsupported(fmt.Sprintf("vllm-gaudi %v is too old: it takes %v or later", release, oldestModelled))
	}
	switch {
	case bool(s.Pooling):
		return engines.Unsupported("vllm-gaudi warms no buckets for a pooling model")
	case !bool(s.Bucketing):
		return unmodelled("VLLM_ENABLE_BUCKETING=false")
	case bool(s.MergedPrefill):
		return unmodelled("VLLM_MERGED_PREFILL")
	case bool(s.UnifiedAttention):
		return unmodelled("VLLM_UNIFIED_ATTN")
	case bool(s.SlicedWindow):
		return unmodelled("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")
	case s.AttentionBlockSize != s.BlockSize:
		return unmodelled("one block size for prompts and another for decodes")
	case bool(s.Contiguous) && s.CacheBlockSize != s.BlockSize:
		return unmodelled("contiguous attention on a cache whose blocks are split")
	}
	return nil
}

// fixedPhases gives the reason for each phase in which the engine must keep its own buckets.
func (s settings) fixedPhases() map[bucketing.Phase]string {
	fixed := map[bucketing.Phase]string{}
	if s.SlicedAttention && s.Strategy == string(bucketing.PaddingAware) {
		fixed[bucketing.Prefill] = "sliced attention is on, and could give wrong output under other padding"
	}
	if s.SlidingWindow || s.ChunkedAttention {
		fixed[bucketing.Decode] = "the model looks up a second count of blocks, for its attention window"
	}
	whole := ""
	switch {
	case bool(s.Eager):
		whole = errEager.Error()
	case s.DataParallel > 1: // the ranks of a dense model are independent, and each says 1
		whole = "data-parallel ranks of a mixture of experts pad to each other's shapes"
	default:
		return fixed
	}
	return map[bucketing.Phase]string{bucketing.Prefill: whole, bucketing.Decode: whole}
}
