package admin

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Namespace starts the name of every metric.
const Namespace = "bucketwarm"

// collector makes the metrics at each scrape. One that is unknown is left out, and never given as zero.
type collector struct {
	source Source
	drift  drift
}

// Describe names nothing, since which metrics there are depends on what is known at each scrape.
func (*collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements [prometheus.Collector].
func (c *collector) Collect(out chan<- prometheus.Metric) {
	status := c.source.Status()
	m := metrics(out)
	m.gauge("ready", "1 if the engine takes requests.", oneIf(c.source.Ready() == nil))
	m.gauge("bucket_file_in_force", "1 if the buckets come from a file, 0 if they are the engine's own.",
		oneIf(status.FromFile))
	m.gauge("mismatches", "Differences between the bucket file and what the engine reports.", float64(status.Mismatches))
	m.counter("misses_total", "Graphs compiled while a request waited.", float64(status.Misses))
	if status.RestartGain != nil {
		m.gauge("restart_gain_ratio", "Share of mean request latency that a restart would save.", *status.RestartGain)
	}
	collectWarmup(m, status)
	if status.Rules != nil {
		c.collectTraffic(m, status)
	}
}

func collectWarmup(m metrics, status Status) {
	m.gauge("warmup_buckets", "Buckets to warm.", float64(status.ToWarm))
	m.gauge("warmup_buckets_done", "Buckets that warmup is done with.", float64(status.Warmed))
	m.gauge("graphs", "Graphs that the engine holds.", float64(status.Graphs))
	if status.ReadySeconds > 0 {
		m.gauge("warmup_ready_seconds", "Time that warmup took until the engine was ready.", status.ReadySeconds)
	}
	if status.WarmupSeconds > 0 {
		m.gauge("warmup_duration_seconds", "Time that warmup took.", status.WarmupSeconds)
	}
	if status.GraphBytes > 0 {
		m.gauge("graph_memory_bytes", "Device memory that the graphs keep on each rank.", float64(status.GraphBytes))
	}
}

func (c *collector) collectTraffic(m metrics, status Status) {
	recording, _ := c.source.Recording()
	cost, known := costOf(status, recording.Times)

	live := bucketing.Evaluate(status.Rules, cost, status.Buckets, recording.Usage)
	m.counter("steps_total", "Forward passes.", float64(live.Steps))
	m.counter("steps_without_bucket_total", "Forward passes that fitted no bucket in force.", float64(live.Misses))
	if live.Steps > 0 {
		m.gauge("padding_ratio", "Padded over unpadded step time since the start, less one.", live.PaddingPct/100)
	}
	if len(status.Expected) > 0 {
		planned := bucketing.Evaluate(status.Rules, cost, status.Buckets, status.Expected)
		m.gauge("planned_padding_ratio", "Padding of the usage that the buckets were chosen for.", planned.PaddingPct/100)
	}
	if !known {
		return
	}

	seconds := c.drift.advance(status, cost, recording.Usage)
	m.counter("unpadded_step_seconds_total", "Time of the steps without padding.", seconds.unpadded)
	m.counter("padded_step_seconds_total", "Time of the steps in their buckets.", seconds.padded)
	m.counter("default_step_seconds_total", "Time of the same steps on the engine's own list.", seconds.onOwnList)
}

// metrics takes the metrics of one scrape.
type metrics chan<- prometheus.Metric

func (m metrics) gauge(name, help string, value float64) {
	m.send(prometheus.GaugeValue, name, help, value)
}

func (m metrics) counter(name, help string, value float64) {
	m.send(prometheus.CounterValue, name, help, value)
}

func (m metrics) send(kind prometheus.ValueType, name, help string, value float64) {
	description := prometheus.NewDesc(prometheus.BuildFQName(Namespace, "", name), help, nil, nil)
	m <- prometheus.MustNewConstMetric(description, kind, value)
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
