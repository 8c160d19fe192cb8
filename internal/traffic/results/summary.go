package results

import (
	"cmp"
	"maps"
	"slices"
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

// Totals are the counts of a run, and their rates per second. In a saved run that has completed
// requests, a count of tokens or a rate that is zero was left out, and is unknown.
type Totals struct {
	DurationSeconds float64 `json:"duration"`
	Completed       int     `json:"completed"`
	Failed          int     `json:"failed"`
	// Failures counts the failed requests by cause, as far as the causes are known.
	Failures map[string]int `json:"failures,omitempty"`

	InputTokens       int     `json:"total_input_tokens"`
	OutputTokens      int     `json:"total_output_tokens"`
	RequestThroughput float64 `json:"request_throughput"`
	// RequestGoodput counts the requests that met the SLO, if there is one.
	RequestGoodput   *float64 `json:"request_goodput"`
	OutputThroughput float64  `json:"output_throughput"`
	TokenThroughput  float64  `json:"total_token_throughput"`
}

// Cause is one reason why requests failed.
type Cause struct {
	Text     string
	Requests int
}

// Causes lists the known causes of failure, the most common first.
func (t Totals) Causes() []Cause {
	var causes []Cause
	for text, requests := range t.Failures {
		causes = append(causes, Cause{text, requests})
	}
	slices.SortFunc(causes, func(a, b Cause) int {
		return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Text, b.Text))
	})
	return causes
}

// maxCauses bounds Failures, since a server may word each error differently.
const maxCauses = 20

func (t *Totals) addFailure(cause string) {
	if t.Failures == nil {
		t.Failures = map[string]int{}
	}
	if t.Failures[cause] == 0 && len(t.Failures) >= maxCauses {
		cause = "other causes"
	}
	t.Failures[cause]++
	t.Failed++
}

// Metric is one of the distributions of a [Summary].
type Metric struct {
	Key   string // as in JSON keys
	Label string // for people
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

// Collector adds records up to a [Summary], in bounded memory. The zero value is ready to use.
type Collector struct {
	SLO         SLO
	Percentiles []float64 // from 0 to 100; 90 and 99 if there are none

	totals                          Totals
	metSLO                          int
	end                             time.Duration
	ttft, tpot, itl, e2el, perToken histogram
}

// Add counts one request.
func (c *Collector) Add(r Record) {
	c.end = max(c.end, r.Start+r.Latency)
	if r.Error != "" {
		c.totals.addFailure(r.Error)
		return
	}
	c.totals.Completed++
	c.totals.InputTokens += r.InputTokens
	c.totals.OutputTokens += r.OutputTokens
	if c.SLO.Met(r) {
		c.metSLO++
	}
	c.e2el.add(r.Latency, 1)
	c.perToken.add(time.Duration(float64(r.Latency)/max(1, r.sampleTokens())), 1)
	if r.TTFT > 0 {
		c.ttft.add(r.TTFT, 1)
	}
	if r.TTFT > 0 && r.sampleTokens() > 1 {
		c.tpot.add(r.TPOT(), 1)
	}
	for _, gap := range r.ITLs {
		c.itl.add(gap, 1)
	}
}

// AddITL counts gaps between tokens that no record lists.
func (c *Collector) AddITL(gap time.Duration, count int) { c.itl.add(gap, count) }

// Summary describes the records so far. The run lasts from 0 to the end of the last of them.
func (c *Collector) Summary() Summary {
	percents := c.Percentiles
	if len(percents) == 0 {
		percents = []float64{90, 99}
	}
	summary := Summary{
		Totals:   c.totals,
		TTFT:     c.ttft.stats(percents),
		TPOT:     c.tpot.stats(percents),
		ITL:      c.itl.stats(percents),
		E2EL:     c.e2el.stats(percents),
		PerToken: c.perToken.stats(percents),
	}
	perSecond := func(count int) float64 { return float64(count) / max(c.end, 1).Seconds() }
	summary.Failures = maps.Clone(c.totals.Failures)
	summary.DurationSeconds = c.end.Seconds()
	summary.RequestThroughput = perSecond(summary.Completed)
	summary.OutputThroughput = perSecond(summary.OutputTokens)
	summary.TokenThroughput = perSecond(summary.InputTokens + summary.OutputTokens)
	if c.SLO != (SLO{}) {
		summary.RequestGoodput = new(perSecond(c.metSLO))
	}
	return summary
}

// Summarize is the summary of records, with no SLO.
func Summarize(records []Record) Summary {
	var c Collector
	for _, r := range records {
		c.Add(r)
	}
	return c.Summary()
}
