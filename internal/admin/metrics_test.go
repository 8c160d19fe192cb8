package admin

import (
	"fmt"
	"math"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
)

// By the reference cost, a pass of smallPass takes 8.0284 ms, as does its default bucket. In
// largeBucket it takes 18.4 ms.
var (
	smallPass   = bucketing.DecodeShape(1, 1)
	largeBucket = bucketing.DecodeShape(100, 1000)
)

var driftCounters = []string{"unpadded_step_seconds_total", "padded_step_seconds_total", "default_step_seconds_total"}

// servingSource is an engine that has run a thousand small passes in a large bucket.
func servingSource(t testing.TB) *fakeSource {
	rules, err := builtin.New(bucketing.Limits{}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	source := &fakeSource{status: Status{Rules: rules, Buckets: bucketing.Set{largeBucket}}}
	source.recording.Usage = bucketing.Usage{smallPass: 1000}
	return source
}

// scrape returns the metrics by their names, without the namespace.
func scrape(t *testing.T, routes http.Handler) map[string]float64 {
	t.Helper()
	body := get(routes, "/metrics").Body.String()
	problems, err := promlint.New(strings.NewReader(body)).Lint()
	if err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
	values := map[string]float64{}
	for line := range strings.Lines(body) {
		sample, isSample := strings.CutPrefix(strings.TrimSpace(line), Namespace+"_")
		if !isSample {
			continue
		}
		name, text, _ := strings.Cut(sample, " ")
		values[name], err = strconv.ParseFloat(text, 64)
		if err != nil {
			t.Fatal(err)
		}
	}
	return values
}

func wantMetrics(t *testing.T, got, want map[string]float64) {
	t.Helper()
	for name, value := range want {
		actual, present := got[name]
		if !present || math.Abs(actual-value) > 1e-3*value {
			t.Errorf("%s is %v (present: %t), want %v", name, actual, present, value)
		}
	}
}

func wantAbsent(t *testing.T, got map[string]float64, names ...string) {
	t.Helper()
	for _, name := range names {
		if value, present := got[name]; present {
			t.Errorf("%s is unknown, and yet given as %v", name, value)
		}
	}
}

func TestMetricsByTheCostOfTheFile(t *testing.T) {
	source := servingSource(t)
	source.status.Cost = bucketing.ReferenceCost(16) // it is set to the engine's block size
	source.status.Expected = bucketing.Usage{bucketing.DecodeShape(50, 1000): 1}
	source.status.Warmed = 3
	source.status.ToWarm = 4
	source.status.Misses = 2
	source.status.ReadySeconds = 1.5
	source.status.RestartGain = new(0.25)
	wantMetrics(t, scrape(t, Routes(source)), map[string]float64{
		"ready":                       1,
		"warmup_buckets":              4,
		"warmup_buckets_done":         3,
		"warmup_ready_seconds":        1.5,
		"misses_total":                2,
		"restart_gain_ratio":          0.25,
		"steps_total":                 1000,
		"unpadded_step_seconds_total": 8.0284,
		"default_step_seconds_total":  8.0284,
		"padded_step_seconds_total":   18.4,
		"padding_ratio":               18.4/8.0284 - 1,
		"planned_padding_ratio":       18.4/17.4 - 1,
	})
}

func TestWhatIsUnknownIsAbsent(t *testing.T) {
	source := servingSource(t)
	for _, guess := range []*bucketing.CostModel{nil, bucketing.UnmeasuredCost(128)} {
		source.status.Cost = guess
		got := scrape(t, Routes(source))
		wantAbsent(t, got, driftCounters...)
		wantAbsent(t, got, "restart_gain_ratio", "planned_padding_ratio", "graph_memory_bytes")
		wantAbsent(t, got, "warmup_ready_seconds", "warmup_duration_seconds")
	}

	source.recording.Usage = nil
	wantAbsent(t, scrape(t, Routes(source)), "padding_ratio")
	wantAbsent(t, scrape(t, Routes(&fakeSource{})), "steps_total")
}

func TestTheAlertsAskForMetricsThatExist(t *testing.T) {
	rules, err := os.ReadFile("../../docs/kubernetes/alerts.rules.yml")
	if err != nil {
		t.Fatal(err)
	}
	source := servingSource(t)
	source.recording.Times = measuredTimes()
	source.status.RestartGain = new(0.0)
	served := scrape(t, Routes(source))
	served["eager_steps_total"] = 0 // a wrapped engine adds it

	for _, match := range regexp.MustCompile(Namespace+`_(\w+)`).FindAllStringSubmatch(string(rules), -1) {
		if _, present := served[match[1]]; !present {
			t.Errorf("there is no metric %s", match[0])
		}
	}
}

// measuredTimes are those of a device on which largeBucket takes about a millisecond.
func measuredTimes() bucketing.Times {
	times := bucketing.Times{}
	for bucket, millis := range map[bucketing.Shape]float64{
		smallPass:                      0.25,
		bucketing.DecodeShape(50, 500): 0.6,
		largeBucket:                    1,
	} {
		for range 10 {
			times.Observe(bucket, millis)
		}
	}
	return times
}

func TestMeasuredTimesPriceNewStepsAndLowerNoCounter(t *testing.T) {
	source := servingSource(t)
	source.status.Cost = bucketing.ReferenceCost(128)
	routes := Routes(source)
	before := scrape(t, routes)

	source.recording.Times = measuredTimes()
	source.recording.Usage = bucketing.Usage{smallPass: 3000}
	after := scrape(t, routes)
	for name, want := range map[string]float64{"padded_step_seconds_total": 2, "default_step_seconds_total": 0.5} {
		if got := after[name] - before[name]; math.Abs(got-want) > 0.05*want {
			t.Errorf("2,000 more steps added %v to %s, want %v", got, name, want)
		}
	}
}

// BenchmarkRoutes times each admin route on a recording of the usual size, and of ten times that.
func BenchmarkRoutes(b *testing.B) {
	for _, shapes := range []int{10_000, 100_000} {
		source := servingSource(b)
		source.saved = true
		source.status.Buckets = source.status.Rules.Default()
		source.recording.Times = bucketing.Times{}
		for _, bucket := range source.status.Buckets {
			for range 10 {
				source.recording.Times.Observe(bucket, bucketing.ReferenceCost(128).StepMillis(bucket))
			}
		}
		for i := range shapes {
			batch := 1 + i%128
			source.recording.Usage[bucketing.DecodeShape(batch, batch+i/128)] = 10
		}
		routes := Routes(source)
		for _, route := range []string{"metrics", "usage", "report"} {
			b.Run(fmt.Sprintf("%s/shapes=%d", route, shapes), func(b *testing.B) {
				for b.Loop() {
					if reply := get(routes, "/"+route); reply.Code != http.StatusOK {
						b.Fatal(reply.Body)
					}
				}
			})
		}
	}
}
