package auto

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
)

// chat is a few hundred short prompts, decoded in small batches.
func chat() bucketing.Usage {
	usage := bucketing.Usage{}
	for i := range 300 {
		usage[prefill(1, 50+i, 0)]++
		usage[decode(1+i%4, (1+i%4)*(2+i%3))] += 20
	}
	return usage
}

func (d deployment) start(options plan.Options) Decision {
	d.t.Helper()
	decision := d.Decide(d.t.Context(), d.rules, options)
	if !decision.OwnList {
		assessment := bucketing.Assess(d.rules, decision.File.Buckets, d.usage(), decision.Criteria)
		if !assessment.Safe {
			d.t.Fatalf("%s: %v", decision.Summary(), assessment.Failures)
		}
	}
	return decision
}

func TestTooLittleHistoryKeepsTheOwnList(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.record(0, 1, bucketing.Usage{prefill(1, 100, 0): 3, decode(1, 1): 20}, nil)
	if decision := d.start(plan.Options{}); !decision.OwnList || !strings.Contains(decision.Summary(), "3 of the 50") {
		t.Errorf("got %s", decision.Summary())
	}
}

func TestABudgetTrimsEvenTheFirstStart(t *testing.T) {
	for name, test := range map[string]struct {
		options plan.Options
		says    string
	}{
		"graphs":         {plan.Options{MaxGraphs: 40}, "within the budget"},
		"too few graphs": {plan.Options{MaxGraphs: 2}, "over the budget"},
		"warmup":         {plan.Options{MaxWarmup: time.Minute}, "nothing has been measured"},
		"memory":         {plan.Options{MaxMemoryBytes: 1 << 30}, "nothing has been measured"},
	} {
		d := deploy(t, t.TempDir(), limits)
		decision := d.start(test.options)
		if decision.OwnList || len(decision.File.Buckets) > 40 || !strings.Contains(decision.Summary(), test.says) {
			t.Errorf("%s: %s", name, decision.Summary())
		}
	}
}

func TestAPlanIsSavedAsAnOrdinaryFileAndThenKept(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.record(0, 1, chat(), nil)
	first := d.start(plan.Options{})
	subject, err := review.Settings{}.Open(first.FilePath, "")
	check(t, err)
	if verdict := subject.Assess(); !verdict.Safe || !verdict.HasTraffic() || 2*verdict.Graphs > verdict.Default.Graphs {
		t.Errorf("the saved plan has %d graphs, %d steps and the failures %v",
			verdict.Graphs, verdict.Steps, verdict.Failures)
	}

	d.record(1, 2, chat(), nil)
	second := d.start(plan.Options{})
	if second.FilePath != first.FilePath || !slices.Equal(second.File.Buckets, first.File.Buckets) {
		t.Errorf("the second start %s, in %s", second.Summary(), second.FilePath)
	}

	d.record(2, 3, bucketing.Usage{decode(16, 500): 1}, nil)
	third := d.start(plan.Options{})
	if plans := d.plans.list(); len(plans) != 2 || plans[0].path != third.FilePath {
		t.Errorf("after a step that had no bucket, the plans are %v", plans)
	}
}

func TestDamagedFilesAreLeftOut(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.record(0, 1, chat(), nil)
	first := d.start(plan.Options{})
	check(t, os.WriteFile(first.FilePath, []byte("buckets: [\x00"), 0o666))
	check(t, os.WriteFile(d.record(1, 2, chat(), nil), []byte("phase,batch\ndec"), 0o666))
	if second := d.start(plan.Options{}); second.OwnList || !slices.Equal(second.File.Buckets, first.File.Buckets) {
		t.Errorf("got %s", second.Summary())
	}
}

func TestAPlanThatCannotBeSavedIsStillUsed(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.record(0, 1, chat(), nil)
	check(t, os.WriteFile(filepath.Join(d.Folder(), "plans"), nil, 0o666)) // permissions would not stop root
	if decision := d.start(plan.Options{}); decision.OwnList || decision.FilePath != "" {
		t.Errorf("got %s, in %q", decision.Summary(), decision.FilePath)
	}
}

func TestTheGainOfARestartIsKnownOnlyFromMeasuredTimes(t *testing.T) {
	d := deploy(t, t.TempDir(), limits)
	d.record(0, 1, chat(), nil)
	onlyTheLargest := bucketing.NewSet(prefill(1, 1024, 0), prefill(1, 1024, 32), decode(16, 300))
	if _, known := d.RestartGain(d.rules, onlyTheLargest, plan.Options{}); known {
		t.Error("the gain is known without any times")
	}

	times := bucketing.Times{}
	for _, bucket := range d.rules.Default() {
		times.Add(timed(bucket, bucketing.ReferenceCost(128).StepMillis(bucket), 50))
	}
	d.record(1, 2, chat(), times)
	if gain, known := d.RestartGain(d.rules, onlyTheLargest, plan.Options{}); !known || gain < 0.15 {
		t.Errorf("against the largest buckets, got a gain of %g, known %v", gain, known)
	}
	planned := d.start(plan.Options{}).File.Buckets
	if gain, known := d.RestartGain(d.rules, planned, plan.Options{}); !known || gain > 1e-9 {
		t.Errorf("against the plan itself, got a gain of %g, known %v", gain, known)
	}
}

// BenchmarkDecide times a start on a history of 6 tables and of 60, each with 15,000 shapes.
func BenchmarkDecide(b *testing.B) {
	for _, tables := range []int{6, 60} {
		d := deploy(b, b.TempDir(), productionLimits)
		rng := rand.New(rand.NewPCG(1, 1))
		for range tables {
			usage := bucketing.Usage{}
			for len(usage) < 15_000 {
				batch := 1 + rng.IntN(48)
				usage[decode(batch, batch*(4+rng.IntN(12))+rng.IntN(batch))] += 10
				usage[prefill(1, 1+rng.IntN(2048), rng.IntN(4))]++
			}
			d.record(0, 1, usage, nil)
		}
		b.Run(fmt.Sprint(tables, "-tables"), func(b *testing.B) {
			for b.Loop() {
				d.Decide(b.Context(), d.rules, plan.Options{})
			}
		})
	}
}
