package results

import (
	"maps"
	"time"
)

// Summary is the outcome of a run. Only requests that succeeded count towards its tokens, rates
// and latencies.
type Summary struct {
	Totals
	TTFT Stats // time to the first token
	TPOT Stats // of each request, the mean time of the tokens after the first
	ITL  Stats // every gap between tokens
	E2EL Stats // time to the last token
	// PerToken is the time to the last token over the length of the output.
	PerToken Stats
}

// Totals are the counts of a run, and their rates per second.
type Totals struct {
	DurationSeconds float64 `json:"duration"`
	Completed       int     `json:"completed"`
	Failed          int     `json:"failed"`
	// Failures counts the failed requests by cause.
	Failures map[string]int `json:"failures,omitempty"`

	InputTokens       int     `json:"total_input_tokens"`
	OutputTokens      int     `json:"total_output_tokens"`
	RequestThroughput float64 `json:"request_throughput"`
	// RequestGoodput counts the requests that met the SLO, if there is one.
	RequestGoodput   *float64 `json:"request_goodput"`
	OutputThroughput float64  `json:"output_throughput"`
	TokenThroughput  float64  `json:"total_token_throughput"`
}

// Metric is one of the distributions of a [Summary].
type Metric struct {
	Key, Label string
	*Stats
}

// Metrics lists the distributions, for code that treats them all alike.
func (s *Summary) Metrics() []Metric {
	return []Metric{
		{"ttft", "Time to first token", &s.TTFT},
		{"tpot", "Time per output token", &s.TPOT},
		{"itl", "Inter-token latency", &s.ITL},
		{"e2el", "End-to-end latency", &s.E2EL},
		{"e2el_per_token", "Latency per output token", &s.PerToken},
	}
}

// maxCauses bounds Failures, since a server may word each error differently.
const maxCauses = 20

// Collector adds records up to a [Summary], in bounded memory. The zero value is ready to use.
type Collector struct {
	SLO         SLO
	Percentiles []float64 // from 0 to 100; 90 and 99 if there are none

	totals                          Totals
	good                            int
	end                             time.Duration
	ttft, tpot, itl, e2el, perToken histogram
}

// Add counts one request.
func (c *Collector) Add(r Record) {
	c.end = max(c.end, r.Start+r.Latency)
	if r.Error != "" {
		c.fail(r.Error)
		return
	}
	c.totals.Completed++
	c.totals.InputTokens += r.InputTokens
	c.totals.OutputTokens += r.OutputTokens
	if c.SLO.Met(r) {
		c.good++
	}
	c.e2el.add(r.Latency, 1)
	c.perToken.add(time.Duration(float64(r.Latency)/max(1, r.length())), 1)
	if r.TTFT > 0 {
		c.ttft.add(r.TTFT, 1)
	}
	if r.TTFT > 0 && r.length() > 1 {
		c.tpot.add(r.TPOT(), 1)
	}
	for _, gap := range r.ITLs {
		c.itl.add(gap, 1)
	}
}

// AddITL counts gaps between tokens that no record lists.
func (c *Collector) AddITL(gap time.Duration, count int) { c.itl.add(gap, count) }

func (c *Collector) fail(cause string) {
	if c.totals.Failures == nil {
		c.totals.Failures = map[string]int{}
	}
	if c.totals.Failures[cause] == 0 && len(c.totals.Failures) >= maxCauses {
		cause = "other causes"
	}
	c.totals.Failures[cause]++
	c.totals.Failed++
}

// Summary describes the records so far. The run lasts from 0 to the end of the last of them.
func (c *Collector) Summary() Summary {
	percentiles := c.Percentiles
	if len(percentiles) == 0 {
		percentiles = []float64{90, 99}
	}
	s := Summary{
		Totals: c.totals,
		TTFT:   c.ttft.stats(percentiles), TPOT: c.tpot.stats(percentiles), ITL: c.itl.stats(percentiles),
		E2EL: c.e2el.stats(percentiles), PerToken: c.perToken.stats(percentiles),
	}
	s.Failures = maps.Clone(s.Failures)
	s.DurationSeconds = c.end.Seconds()
	rate := func(n int) float64 { return float64(n) / max(c.end, 1).Seconds() }
	s.RequestThroughput, s.OutputThroughput, s.TokenThroughput = rate(s.Completed), rate(s.OutputTokens), rate(s.InputTokens+s.OutputTokens)
	if c.SLO != (SLO{}) {
		s.RequestGoodput = new(rate(c.good))
	}
	return s
}

// Summarize is the summary of records, with no SLO.
func Summarize(records []Record) Summary {
	var c Collector
	for _, r := range records {
		c.Add(r)
	}
	return c.Summary()
}
