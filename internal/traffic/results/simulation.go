package results

// Simulation is what only a simulated run can tell: what its scheduler, KV cache and graphs did.
type Simulation struct {
	Steps       int `json:"steps"` // of the scheduler; each has one or more forward passes
	PeakRunning int `json:"peak_running"`
	PeakWaiting int `json:"peak_waiting"`
	Preemptions int `json:"preemptions"`
	// BusyPct is the share of the time up to the last token in which a step was running.
	BusyPct float64 `json:"busy_pct"`

	PeakKVPct    float64 `json:"peak_kv_cache_pct"`
	MeanKVPct    float64 `json:"mean_kv_cache_pct"` // over the busy time
	CachedTokens int     `json:"prefix_cached_tokens"`

	Graphs int `json:"graphs"` // warm at the start
	// PaddingPct is the time of the passes over the time of their unpadded shapes, less one.
	PaddingPct float64 `json:"padding_pct"`
	// Misses are the passes that had no bucket.
	Misses          int     `json:"steps_without_bucket"`
	RuntimeCompiles int     `json:"runtime_compiles"`
	StallSeconds    float64 `json:"compile_stall_seconds"`
}
