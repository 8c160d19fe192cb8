package trial

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// simulateRun makes up the run of 200 requests whose latency is factor times the usual. The whole run
// is off by 3% at random, and there are spells of luck that neighbouring requests share.
func simulateRun(random *rand.Rand, factor float64) sample {
	factor *= math.Exp(0.03 * random.NormFloat64())
	run := sample{times: stepTimes(1, 0)}
	var spell float64
	for i := range 200 {
		spell = 0.8*spell + 0.05*random.NormFloat64()
		usual := time.Duration(1+i*7%10) * time.Second
		latency := time.Duration(float64(usual) * factor * math.Exp(spell))
		run.records = append(run.records, results.Record{ID: i, Latency: latency})
	}
	return run
}

// stepTimes has a hundred steps that take millis, of which some stall for ten times as long.
func stepTimes(millis float64, stalls int) bucketing.Times {
	times := bucketing.Times{}
	for i := range 100 {
		if i < stalls {
			times.Observe(bucketing.DecodeShape(1, 1), 10*millis)
		} else {
			times.Observe(bucketing.DecodeShape(1, 1), millis)
		}
	}
	return times
}

// TestFiguresVerdicts prints the rates that docs/calibrating.md gives.
func TestFiguresVerdicts(t *testing.T) {
	const trials = 1000
	for _, test := range []struct {
		factor  float64
		want    Verdict
		atLeast int
	}{
		{1, WithinNoise, 950},
		{0.7, Faster, 900},
		{1.5, Slower, 900},
	} {
		random := rand.New(rand.NewPCG(1, 2))
		verdicts := map[Verdict]int{}
		for range trials {
			before := simulateRun(random, test.factor)
			ownList := simulateRun(random, 1)
			after := simulateRun(random, test.factor)
			verdicts[compare(before, ownList, after, sample{}).Verdict]++
		}
		t.Logf("at %g times the latency: %v", test.factor, verdicts)
		if verdicts[test.want] < test.atLeast {
			t.Errorf("want %q at least %d times in %d", test.want, test.atLeast, trials)
		}
	}
}

func TestABusyMachineGivesNoVerdict(t *testing.T) {
	quiet := stepTimes(1, 0)
	for name, times := range map[string][3]bucketing.Times{
		"stalls in the runs on the file":   {stepTimes(1, 10), quiet, stepTimes(1, 10)},
		"every step slow on the own list":  {quiet, stepTimes(1.5, 0), quiet},
		"stalls throughout":                {stepTimes(1, 20), stepTimes(1, 20), stepTimes(1, 20)},
		"slower than when it was recorded": {stepTimes(3, 0), stepTimes(3, 0), stepTimes(3, 0)},
	} {
		random := rand.New(rand.NewPCG(1, 2))
		runs := [3]sample{simulateRun(random, 10), simulateRun(random, 1), simulateRun(random, 10)}
		if got := compare(runs[0], runs[1], runs[2], sample{times: quiet}); got.Verdict != Slower || *got.Busy {
			t.Errorf("on a quiet machine: %+v", got)
		}
		for i := range runs {
			runs[i].times = times[i]
		}
		got := compare(runs[0], runs[1], runs[2], sample{times: quiet})
		if got.Verdict != WithinNoise || !*got.Busy || !strings.Contains(got.Reason, "busy") {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

func TestRunsThatDoNotRepeatGiveNoVerdict(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	before, ownList, after := simulateRun(random, 10), simulateRun(random, 1), simulateRun(random, 1)
	before.times = nil
	got := compare(before, ownList, after, sample{})
	if got.Verdict != WithinNoise || got.Busy != nil || !strings.Contains(got.Reason, "too few steps were timed") {
		t.Errorf("got %+v", got)
	}
}

func TestFailedRequestsAreNotFast(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for failures, wantChange := range map[int]bool{100: true, 190: false} {
		file, ownList := simulateRun(random, 1), simulateRun(random, 1)
		for i := range failures {
			file.records[i] = results.Record{ID: i, Error: "refused"}
		}
		got := compare(file, ownList, file, sample{})
		if got.Verdict == Faster || (got.Change != nil) != wantChange {
			t.Errorf("with %d failures: %+v", failures, got)
		}
	}
}
