package admin

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Status is what /metrics reports. What an engine does not tell stays zero.
type Status struct {
	// Rules and Buckets are those in force. Rules is nil while they are unknown.
	Rules   bucketing.Rules
	Buckets bucketing.Set
	// FromFile is false if the engine runs on its default buckets.
	FromFile bool
	// PlannedPaddingPct is the padding of the usage that Buckets were chosen for, if that is known.
	PlannedPaddingPct *float64

	// Warmed of ToWarm buckets are done.
	Warmed, ToWarm int
	WarmupSeconds  float64
	Graphs         int
	GraphBytes     int64
	// Misses is the number of graphs that were compiled while a request waited.
	Misses int
	// Mismatches is the number of ways in which the engine's buckets or limits are not the file's.
	Mismatches int
}

type collector struct{ Source }

// Describe names nothing, since which metrics there are depends on what is known at each scrape.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	emit := func(kind prometheus.ValueType) func(name, help string, value float64) {
		return func(name, help string, value float64) {
			metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("bucketwarm_"+name, help, nil, nil), kind, value)
		}
	}
	gauge, counter := emit(prometheus.GaugeValue), emit(prometheus.CounterValue)
	s := c.Status()
	gauge("ready", "1 if the engine is warm and not draining.", oneIf(c.Ready() == nil))
	gauge("bucket_file_in_force", "1 if the buckets come from a file, 0 if they are the engine's defaults.", oneIf(s.FromFile))
	gauge("warmup_buckets", "Buckets to warm.", float64(s.ToWarm))
	gauge("warmup_buckets_done", "Buckets that warmup is done with.", float64(s.Warmed))
	gauge("warmup_duration_seconds", "Time that warmup took.", s.WarmupSeconds)
	gauge("graphs", "Graphs that the engine holds.", float64(s.Graphs))
	gauge("graph_memory_bytes", "Device memory that the graphs keep on each rank.", float64(s.GraphBytes))
	gauge("mismatches", "Differences between the bucket file and what the engine reports.", float64(s.Mismatches))
	counter("misses_total", "Graphs compiled while a request waited.", float64(s.Misses))
	if s.PlannedPaddingPct != nil {
		gauge("planned_padding_ratio", "Padding of the usage that the buckets were chosen for.", *s.PlannedPaddingPct/100)
	}
	if s.Rules == nil {
		return
	}

	recording, _ := c.Recording()
	cost := bucketing.ReferenceCost(s.Rules.Limits().BlockSize)
	var unpadded float64
	for _, shape := range recording.Usage.Shapes() { // in order, so that rounding never lowers a counter
		unpadded += float64(recording.Usage[shape]) * cost.StepMillis(shape) / 1000
	}
	inForce := bucketing.Evaluate(s.Rules, cost, s.Buckets, recording.Usage)
	onDefaults := bucketing.Evaluate(s.Rules, cost, s.Rules.Default(), recording.Usage)
	counter("steps_total", "Forward passes.", float64(inForce.Steps))
	counter("steps_without_bucket_total", "Forward passes that fitted no bucket in force.", float64(inForce.Misses))
	gauge("padding_ratio", "Padded over unpadded step time since the start, less one, by the reference cost.", inForce.PaddingPct/100)
	counter("unpadded_step_seconds_total", "Time of the steps without padding, by the reference cost.", unpadded)
	counter("padded_step_seconds_total", "Time of the steps in their buckets, by the reference cost.", unpadded*(1+inForce.PaddingPct/100))
	counter("default_step_seconds_total", "Time of the same steps in the default buckets, by the reference cost.", unpadded*(1+onDefaults.PaddingPct/100))
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
