package report

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

func wantNoText(t *testing.T, html string, phrases ...string) {
	t.Helper()
	_, body, _ := strings.Cut(html, "<body>")
	for _, phrase := range phrases {
		if strings.Contains(body, phrase) || strings.Contains(tags.ReplaceAllString(body, " "), phrase) {
			t.Errorf("the page has %q", phrase)
		}
	}
}

func TestStepsWithoutAGraphAreMarkedListedAndCounted(t *testing.T) {
	limits := bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 2048}
	usage := bucketing.Usage{prefill(1, 1500, 0): 700, prefill(1, 2048, 0): 300, decode(8, 0): 9000}
	html := render(t, []Set{newSet(t, vllm.Name, limits, usage)}, nil)
	wantText(t, html,
		"1,000 of 10,000 steps run without a graph",
		"1,000 prefill steps without a bucket",
		"1 1500-2048 1,000",
		// Each pays for one more smallest step, of 8.02 ms, and the decodes fit their bucket exactly.
		"prefill with no bucket 1,000 8.02 s 100.0%",
	)
	wantNoText(t, html, "Nothing: every", `class="tile good"`, `class="answer good"`)
	if !strings.Contains(html, `<path class="heat missed"`) {
		t.Error("the misses are not marked on the map")
	}
}

func TestAPlanIsJudgedByItsOwnCriteria(t *testing.T) {
	flat := []bucketing.Term{{Feature: bucketing.Fixed, Rate: 1}}
	cost := &bucketing.CostModel{Name: "flat", Step: bucketing.Formula{Prefill: flat, Decode: flat}}
	traffic := newSet(t, gaudi.Name, small, bucketing.Usage{decode(3, 7): 10})
	traffic.PlanCriteria.Cost = cost
	planned, err := traffic.Plan(plan.Options{})
	if err != nil {
		t.Fatal(err)
	}
	file := planned.Subject.File
	byFlat := resolve(t, review.Inputs{File: file, FilePath: "b.yaml"})
	file.Criteria = bucketing.Criteria{}
	byReference := resolve(t, review.Inputs{File: file, FilePath: "a.yaml"})

	wantText(t, render(t, []Set{byReference}, nil), "Unsafe", "bucketwarm plan TRAFFIC --engine vllm-gaudi")
	wantText(t, render(t, []Set{byReference, byFlat}, nil),
		fmt.Sprintf("Safe, with %d graphs", len(file.Buckets)), "→ 1.00×", "Cost model: flat",
		"judged by its own cost model")
}

func TestEveryChangedBucketIsListed(t *testing.T) {
	many, _ := bucketing.Product(bucketing.Prefill, []int{1}, bucketing.Range{Min: 4, Step: 4, Max: 484}.Sizes(), []int{0})
	before := newSet(t, gaudi.Name, small, nil, many...)
	after := newSet(t, gaudi.Name, small, nil, decode(8, 32))
	html := render(t, []Set{before, after}, nil)
	wantText(t, html, fmt.Sprint(len(many), " removed"), fmt.Sprint(len(many)-openRows, " more"))
	for _, bucket := range many {
		if !strings.Contains(html, "<td>"+bucket.String()+"</td>") {
			t.Fatalf("%v is not listed", bucket)
		}
	}
}

func TestTrafficThatIsUnknownIsNotZero(t *testing.T) {
	file := configfiles.File{Origin: configfiles.Origin{Engine: gaudi.Name, Limits: small}}
	foreign := configfiles.Recording{Usage: bucketing.Usage{decode(3, 0): 5}}
	foreign.Engine = vllm.Name
	tooLarge := configfiles.Recording{Usage: bucketing.Usage{decode(99, 500): 5}}
	for warning, inputs := range map[string]review.Inputs{
		"put it beside the file as b.usage.csv": {FilePath: "dir/b.yaml"},
		"other.usage.csv was recorded on vllm":  {UsagePath: "dir/other.usage.csv", Recording: foreign},
		"No step of the usage can run":          {UsagePath: "dir/large.usage.csv", Recording: tooLarge},
	} {
		inputs.File = file
		html := render(t, []Set{resolve(t, inputs)}, nil)
		wantText(t, html, warning,
			"Warmup (modelled) unknown", "Latency (modelled) unknown", "Steps without a bucket unknown")
		wantNoText(t, html, `class="tile good"`, "0.0%", ": 0 steps", "dir/")
	}
}

func TestLivePageUsesTheRecordedTimes(t *testing.T) {
	rules := newSet(t, "builtin", small, nil).Rules
	recording := configfiles.Recording{Usage: bucketing.Usage{decode(3, 7): 40}, Times: bucketing.Times{}}
	for _, bucket := range rules.Default() {
		timing := bucketing.Timing{Steps: bucketing.Histogram{}, WarmupSeconds: 2}
		for range 100 {
			timing.Steps.Observe(float64(5 + bucket.Size() + bucket.Blocks))
		}
		recording.Times[bucket] = timing
	}
	var page bytes.Buffer
	if err := WriteLive(&page, rules, rules.Default(), recording, bucketing.Criteria{}); err != nil {
		t.Fatal(err)
	}
	wantText(t, page.String(), "the buckets in force", "of 40 recorded", "Step times were measured",
		fmt.Sprintf("Warmup (modelled) %d s", 2*len(rules.Default())))
}

// savedRuns renders a results file with this content.
func savedRuns(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "run.json")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	runs, err := ReadRuns([]string{path})
	if err != nil {
		t.Fatal(err)
	}
	return render(t, nil, runs)
}

func TestRunsThatWentWrongSaySo(t *testing.T) {
	const rest = `"backend": "vllm", "duration": 10, "completed": 120, "mean_ttft_ms": 50, "median_ttft_ms": 45`
	older := savedRuns(t, `{"num_prompts": 200, `+rest+`}`)
	wantText(t, older, "80 of 200 requests failed", "Failed requests 80 of 200", "Mean time per output token unknown")
	uncounted := savedRuns(t, `{`+rest+`}`)
	wantText(t, uncounted, "Failed requests unknown")

	refused := results.Run{Summary: results.Summarize([]results.Record{{Error: "refused"}, {Error: "refused"}})}
	allFailed := render(t, nil, []Run{{"run.json", refused}})
	wantText(t, allFailed, "No request completed", "requests cause 2 refused", "Mean time to first token unknown")

	cut := newRun(10, 1)
	cut.Results.Client = &results.Client{Interrupted: true}
	interrupted := render(t, nil, []Run{cut})
	wantText(t, interrupted, "Interrupted after 10 requests")

	for _, html := range []string{older, uncounted, allFailed, interrupted} {
		wantNoText(t, html, ` good"`, " 0 ms")
	}
}

func TestRunsOnUnlikeCostsAreNotComparedSilently(t *testing.T) {
	before, after := newRun(5, 1), newRun(5, 1)
	before.Results.Setup = results.Setup{Backend: results.Simulated, Cost: "one"}
	wantText(t, render(t, nil, []Run{before, after}), "One run was simulated and the other measured")
	after.Results.Setup = results.Setup{Backend: results.Simulated, Cost: "another"}
	wantText(t, render(t, nil, []Run{before, after}), "simulated with different cost models")
}

func TestP99IsShownBesideHigherPercentiles(t *testing.T) {
	html := savedRuns(t, `{"backend": "vllm", "num_prompts": 9, "completed": 9, "duration": 1, "mean_ttft_ms": 50,
		"median_ttft_ms": 45, "p90_ttft_ms": 70, "p99_ttft_ms": 90, "p99.9_ttft_ms": 95}`)
	wantText(t, html, "Time to first token, P99 90 ms", "Time to first token, P99.9 95 ms")
}

func TestTimelineStartsWithTheRun(t *testing.T) {
	html := savedRuns(t, `{"backend": "vllm", "num_prompts": 3, "completed": 3, "duration": 11, "mean_ttft_ms": 100,
		"start_times": [864000, 864005, 864010], "ttfts": [0.1, 0.1, 0.1], "itls": [[0.01], [0.01], [0.01]],
		"input_lens": [5, 5, 5], "output_lens": [2, 2, 2], "errors": ["", "", ""]}`)
	_, timeline, _ := strings.Cut(html, "Slowest first token")
	if !regexp.MustCompile(`d="M0 [\d.]+L0 [\d.]+L50 [\d.]+L100 `).MatchString(timeline) {
		t.Error("the three requests are not at the start, the middle and the end")
	}
}

func TestAppendedRunsGiveTheLastTwo(t *testing.T) {
	var content string
	for _, ttft := range []int{10, 20, 30} {
		content += fmt.Sprintf(`{"num_prompts": 1, "completed": 1, "duration": 1, "mean_ttft_ms": %d}`, ttft)
		content += "\n"
	}
	wantText(t, savedRuns(t, content), "run.json (run 2 of 3) → run.json (run 3 of 3)", "20 ms → 30 ms")
}

func TestAPlanThatItsTimesContradictIsNotCalledSafe(t *testing.T) {
	limits := bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 512}
	set := newSet(t, vllm.Name, limits, bucketing.Usage{decode(2, 0): 10},
		prefill(1, 8, 0), prefill(1, 16, 0), decode(8, 0))
	set.Criteria.MaxSlowdown = 1000
	perToken := []bucketing.Term{{Feature: bucketing.Tokens, Rate: 1}}
	set.PlanCriteria.Cost = &bucketing.CostModel{
		Step:     bucketing.Formula{Prefill: perToken, Decode: perToken},
		Measured: []bucketing.Measurement{{Bucket: decode(1, 0), Millis: 1}, {Bucket: decode(8, 0), Millis: 8}},
	}
	html := render(t, []Set{set}, nil)
	wantText(t, html, "Outdated by the recorded times", "by the recorded times it is 8.00×", "Plan again")
	wantNoText(t, html, "Safe, with")
}
