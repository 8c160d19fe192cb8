package review_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape

	limits = bucketing.Limits{
		MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 1024, BlockSize: 128, KVBlocks: 64, MaxPrefillBatch: 1,
	}
	origin  = configfiles.Origin{Engine: gaudi.Name, Limits: limits}
	usage   = bucketing.Usage{prefill(1, 100, 0): 300, prefill(1, 400, 2): 20, decode(3, 9): 5000, decode(7, 30): 900}
	buckets = bucketing.NewSet(prefill(1, 512, 0), prefill(1, 512, 7), decode(8, 64))
)

func resolve(
	t *testing.T, settings review.Settings, file configfiles.File, recording configfiles.Recording,
) review.Subject {
	t.Helper()
	subject, err := settings.Resolve(review.Inputs{File: file, Recording: recording})
	if err != nil {
		t.Fatal(err)
	}
	return subject
}

func flatCost(name string) *bucketing.CostModel {
	fixed := []bucketing.Term{{Feature: bucketing.Fixed, Rate: 1}}
	return &bucketing.CostModel{Name: name, Step: bucketing.Formula{Prefill: fixed, Decode: fixed}}
}

// timed is a recording in which every bucket of the default set has step times and a warmup.
func timed(t *testing.T) configfiles.Recording {
	times := bucketing.Times{}
	rules := resolve(t, review.Settings{Origin: origin}, configfiles.File{}, configfiles.Recording{}).Rules
	for _, bucket := range rules.Default() {
		timing := bucketing.Timing{Steps: bucketing.Histogram{}, WarmupSeconds: 2}
		for range 100 {
			timing.Steps.Observe(float64(1 + bucket.Size() + bucket.Blocks))
		}
		times[bucket] = timing
	}
	return configfiles.Recording{Origin: origin, Usage: usage, Times: times}
}

func TestLimitsComeFromFlagsThenCommandThenFileThenUsage(t *testing.T) {
	settings := review.Settings{
		Origin:  configfiles.Origin{Limits: bucketing.Limits{MaxNumSeqs: 1}},
		Command: strings.Fields("vllm serve m --max-num-seqs 2 --max-model-len 2000"),
	}
	file := configfiles.File{Origin: configfiles.Origin{
		Engine: vllm.Name,
		Limits: bucketing.Limits{MaxNumSeqs: 3, MaxModelLen: 3000, MaxNumBatchedTokens: 300},
	}}
	recording := configfiles.Recording{Origin: configfiles.Origin{
		Limits: bucketing.Limits{MaxNumSeqs: 4, MaxModelLen: 4000, MaxNumBatchedTokens: 400, KVBlocks: 40},
	}}
	subject := resolve(t, settings, file, recording)
	got := subject.Rules.Limits()
	if got.MaxNumSeqs != 1 || got.MaxModelLen != 2000 || got.MaxNumBatchedTokens != 300 || got.KVBlocks != 40 {
		t.Errorf("the limits are %+v", got)
	}
	if len(subject.Warnings) != 1 || !strings.Contains(subject.Warnings[0], "max_num_seqs 3") {
		t.Errorf("the file and the usage disagree, and the warnings are %q", subject.Warnings)
	}
}

func TestAFileThatStatesItsLimitsHasOnlyItsOwnModes(t *testing.T) {
	contiguous := origin
	contiguous.Limits.ContiguousPA = true
	subject := resolve(t, review.Settings{}, configfiles.File{Origin: origin}, configfiles.Recording{Origin: contiguous})
	if subject.Rules.Limits().ContiguousPA {
		t.Error("the file took contiguous attention from its usage")
	}
}

func TestLimitsAreAssumedOnlyWithoutAFile(t *testing.T) {
	for name, inputs := range map[string]review.Inputs{
		"usage":   {Recording: configfiles.Recording{Usage: usage}},
		"buckets": {File: configfiles.File{Buckets: buckets}},
	} {
		_, err := review.Settings{}.Resolve(inputs)
		if _, asked := errors.AsType[*bucketing.MissingLimitsError](err); !asked {
			t.Errorf("%s with no origin: %v", name, err)
		}
	}
	withDefaults := review.Settings{Origin: configfiles.Origin{Engine: "builtin"}}
	_, err := withDefaults.Resolve(review.Inputs{Recording: configfiles.Recording{Usage: usage}})
	if _, asked := errors.AsType[*bucketing.MissingLimitsError](err); !asked {
		t.Errorf("usage with no origin, on an engine that has default limits: %v", err)
	}
	subject := resolve(t, review.Settings{}, configfiles.File{}, configfiles.Recording{})
	if subject.Rules.Engine() != "builtin" || len(subject.Notes) != 2 {
		t.Errorf("with no file the engine is %s, and the notes are %q", subject.Rules.Engine(), subject.Notes)
	}
}

func TestAReportedListCountsOnlyUnderItsOwnSettings(t *testing.T) {
	reported := origin
	reported.EngineVersion = "0.24.1"
	reported.OwnList = buckets
	unreleased := reported
	unreleased.EngineVersion = "9.9"
	released := origin
	released.EngineVersion = gaudi.Main
	otherCache := configfiles.Origin{Limits: bucketing.Limits{KVBlocks: 65}}
	otherMode := configfiles.Origin{Limits: bucketing.Limits{ContiguousPA: true}}
	otherVersion := configfiles.Origin{EngineVersion: "0.21"}

	for name, c := range map[string]struct {
		flags, file, usage configfiles.Origin
		wantEstimate       string
	}{
		"in the file":                  {file: reported},
		"in the usage":                 {file: origin, usage: reported},
		"in the usage of an old file":  {file: released, usage: reported},
		"with the same flags":          {flags: origin, file: reported},
		"with another cache":           {flags: otherCache, file: reported, wantEstimate: "0.24"},
		"with another mode":            {flags: otherMode, file: reported, wantEstimate: "0.24"},
		"with another version":         {flags: otherVersion, file: reported, wantEstimate: "0.21"},
		"of an unknown version":        {file: unreleased},
		"of one, with another cache":   {flags: otherCache, file: unreleased, wantEstimate: "0.26"},
		"in usage under other limits":  {file: otherCache.Or(origin), usage: reported, wantEstimate: "0.24"},
		"never, in a file of a branch": {file: released, wantEstimate: gaudi.Main},
	} {
		file := configfiles.File{Origin: c.file, Buckets: buckets}
		subject := resolve(t, review.Settings{Origin: c.flags}, file, configfiles.Recording{Origin: c.usage})
		verdict := subject.Assess()
		isReported := c.wantEstimate == ""
		if verdict.Estimate != c.wantEstimate || slices.Equal(subject.Rules.Default(), buckets) != isReported {
			t.Errorf("%s: %d buckets, estimated for %q", name, len(subject.Rules.Default()), verdict.Estimate)
		}
		saysEstimate := strings.Contains(strings.Join(verdict.Grounds(), " "), "an estimate for vllm-gaudi "+c.wantEstimate)
		if saysEstimate == isReported || (subject.Origin.OwnList != nil) != isReported {
			t.Errorf("%s: the grounds are %q, and the origin is %+v", name, verdict.Grounds(), subject.Origin)
		}
	}
}

func TestCostComesFromSettingsThenFileThenTimes(t *testing.T) {
	describe := func(cost *bucketing.CostModel) string {
		switch {
		case len(cost.Measured) > 0:
			return "times"
		case cost.Assumed:
			return "unmeasured"
		}
		return strings.Fields(cost.Name)[0]
	}
	own := bucketing.Criteria{Cost: flatCost("own")}
	unmeasured := bucketing.Criteria{Cost: bucketing.UnmeasuredCost(128)}
	otherBlocks := timed(t)
	otherBlocks.Limits.BlockSize = 16
	firstPlan := configfiles.File{Planned: true, Criteria: unmeasured}
	untimed := configfiles.Recording{Origin: origin, Usage: usage}
	for name, c := range map[string]struct {
		given             *bucketing.CostModel
		file              configfiles.File
		recording         configfiles.Recording
		judging, planning string
	}{
		"given":                   {flatCost("given"), configfiles.File{Criteria: own}, timed(t), "given", "given"},
		"a plan":                  {nil, configfiles.File{Planned: true, Criteria: own}, untimed, "own", "own"},
		"a plan with times":       {nil, configfiles.File{Planned: true, Criteria: own}, timed(t), "own", "times"},
		"a first plan with times": {nil, firstPlan, timed(t), "unmeasured", "times"},
		"a released plan":         {nil, configfiles.File{Planned: true}, untimed, "reference", "unmeasured"},
		"a released calibration":  {nil, configfiles.File{ForSafety: buckets}, untimed, "reference", "unmeasured"},
		"a calibration":           {nil, configfiles.File{Criteria: unmeasured}, timed(t), "unmeasured", "times"},
		"written by hand, timed":  {nil, configfiles.File{}, timed(t), "times", "times"},
		"times on other blocks":   {nil, configfiles.File{Origin: origin}, otherBlocks, "unmeasured", "unmeasured"},
		"written by hand":         {nil, configfiles.File{}, untimed, "unmeasured", "unmeasured"},
	} {
		c.file.Buckets = buckets
		subject := resolve(t, review.Settings{Criteria: bucketing.Criteria{Cost: c.given}}, c.file, c.recording)
		judging, planning := describe(subject.Criteria.Cost), describe(subject.PlanCriteria.Cost)
		if judging != c.judging || planning != c.planning {
			t.Errorf("%s: judged by %s and planned by %s, want %s and %s", name, judging, planning, c.judging, c.planning)
		}
		wantRemeasured := c.planning == "times" && c.judging != "times"
		if remeasured := subject.Assess().Remeasured; (remeasured != nil) != wantRemeasured {
			t.Errorf("%s: by the recorded times, %+v", name, remeasured)
		}
	}
}

func TestTimesRecordedSinceGiveTheFiguresButNotTheVerdict(t *testing.T) {
	untimed := configfiles.Recording{Origin: origin, Usage: usage}
	first, err := resolve(t, review.Settings{}, configfiles.File{}, untimed).Plan(plan.Options{})
	if err != nil {
		t.Fatal(err)
	}
	later := resolve(t, review.Settings{}, first.Subject.File, timed(t)).Assess()
	if !later.Safe || later.WorstSlowdown != first.Verdict.WorstSlowdown || later.CostBasis != review.MeasuredSince {
		t.Errorf("with times, the verdict is %+v", later)
	}
	if later.PaddingPct == first.Verdict.PaddingPct || later.PaddingPct != later.Remeasured.PaddingPct {
		t.Errorf("padding was %v%%, is %v%%, and by the times %+v",
			first.Verdict.PaddingPct, later.PaddingPct, later.Remeasured)
	}
}

func TestAPlanIsMadeByRecordedTimesWithNoSetting(t *testing.T) {
	planned, err := resolve(t, review.Settings{}, configfiles.File{}, timed(t)).Plan(plan.Options{MaxWarmup: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	verdict := planned.Verdict
	inBudget := float64(verdict.Graphs) < verdict.WarmupSeconds && verdict.WarmupSeconds <= 60
	if verdict.CostBasis != review.Measured || !inBudget {
		t.Errorf("%d graphs of 2 s take %v s, by a cost that is %s", verdict.Graphs, verdict.WarmupSeconds, verdict.CostBasis)
	}

	// Saved and read again beside the same times, it has nothing new to learn from them.
	path := filepath.Join(t.TempDir(), "plan.yaml")
	if err := planned.Write(t.Context(), configfiles.Output{Path: path}); err != nil {
		t.Fatal(err)
	}
	inputs, err := review.Read(path, "")
	if err != nil {
		t.Fatal(err)
	}
	if again := resolve(t, review.Settings{}, inputs.File, timed(t)).Assess(); !again.Safe || again.Remeasured != nil {
		t.Errorf("read again, it fails by %q, and by the recorded times is %+v", again.Failures, again.Remeasured)
	}
}

func TestAPlanAloneGetsTheVerdictThatItWasMadeWith(t *testing.T) {
	dir := t.TempDir()
	recordings := []configfiles.Recording{{Origin: origin, Usage: usage}, timed(t)}
	seeded.Check(t, func(r *rapid.T) {
		strategy := rapid.SampledFrom([]string{"", "lin"}).Draw(r, "strategy")
		env, err := configfiles.ParseEnv([]string{"VLLM_BUCKETING_STRATEGY=" + strategy})
		if err != nil {
			r.Fatal(err)
		}
		settings := review.Settings{
			Env: env,
			Origin: configfiles.Origin{
				EngineVersion: rapid.SampledFrom([]string{"", "0.19", gaudi.Main}).Draw(r, "version"),
				Limits: bucketing.Limits{
					MaxNumSeqs: 4, MaxNumBatchedTokens: 256, MaxModelLen: 512, KVBlocks: rapid.IntRange(10, 20).Draw(r, "cache"),
				},
			},
			Criteria: bucketing.Criteria{
				Cost:        rapid.SampledFrom([]*bucketing.CostModel{nil, flatCost("flat")}).Draw(r, "cost"),
				MaxSlowdown: rapid.SampledFrom([]float64{0, 1.2, 4}).Draw(r, "bound"),
			},
		}
		recording := rapid.SampledFrom(recordings).Draw(r, "recording")
		planned, err := resolve(t, settings, configfiles.File{}, recording).Plan(plan.Options{})
		if err != nil {
			r.Fatal(err)
		}
		path := filepath.Join(dir, rapid.SampledFrom([]string{"p.yaml", "p.csv", "p.txt"}).Draw(r, "name"))
		if err := planned.Write(t.Context(), configfiles.Output{Path: path}); err != nil {
			r.Fatal(err)
		}
		alone, err := review.Settings{}.Open(path, "")
		if err != nil {
			r.Fatal(err)
		}
		got, want := alone.Assess(), planned.Verdict
		if !got.Safe || got.WorstSlowdown != want.WorstSlowdown || got.MaxSlowdown != want.MaxSlowdown ||
			got.Default.Graphs != want.Default.Graphs || got.CostBasis != want.CostBasis {
			r.Fatalf("made with %+v, and judged alone as %+v", want, got)
		}
	})
}

func TestAPlanDoesNotReplaceAPersonsFile(t *testing.T) {
	const text = "# mine\nbuckets: {decode: [[8, 64]]}\n"
	output := configfiles.Output{Path: filepath.Join(t.TempDir(), "mine.yaml")}
	if err := os.WriteFile(output.Path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	planned, err := resolve(t, review.Settings{}, configfiles.File{}, timed(t)).Plan(plan.Options{})
	if err != nil {
		t.Fatal(err)
	}
	err = planned.Write(t.Context(), output)
	if now, _ := os.ReadFile(output.Path); !errors.Is(err, configfiles.ErrRefused) || string(now) != text {
		t.Errorf("the error is %v, and the file has %q", err, now)
	}
	output.Force = true
	if err := planned.Write(t.Context(), output); err != nil {
		t.Error(err)
	}
}

func TestUsageOfAnotherKindOfEngineIsNotJudgedOn(t *testing.T) {
	recording := configfiles.Recording{Usage: bucketing.Usage{decode(3, 0): 9}}
	recording.Engine = vllm.Name
	subject := resolve(t, review.Settings{}, configfiles.File{Origin: origin, Buckets: buckets}, recording)
	verdict := subject.Assess()
	_, thresholdErr := verdict.Missed(review.Thresholds{MaxPaddingPct: new(50.0)})
	_, planErr := subject.Plan(plan.Options{})
	if verdict.HasTraffic() || verdict.LatencyPct != nil || thresholdErr == nil || planErr == nil {
		t.Errorf("it was judged on %d steps; the threshold gives %v, and the plan %v", verdict.Steps, thresholdErr, planErr)
	}
}

func TestOnlyTimesThatContradictAPlanOutdateIt(t *testing.T) {
	planned, err := resolve(t, review.Settings{}, configfiles.File{}, timed(t)).Plan(plan.Options{})
	if err != nil {
		t.Fatal(err)
	}
	// The next run is on a slower host, and times fewer buckets. Its large decodes take longer still.
	for slowdown, wantNew := range map[float64]bool{1.1: false, 3: true} {
		next := timed(t)
		next.Times = bucketing.Times{}
		for _, bucket := range planned.Buckets {
			millis := 2 * float64(1+bucket.Size()+bucket.Blocks)
			if bucket.Phase == bucketing.Decode && bucket.Batch == limits.MaxNumSeqs {
				millis *= slowdown
			}
			timing := bucketing.Timing{Steps: bucketing.Histogram{}}
			for range 10 {
				timing.Steps.Observe(millis)
			}
			next.Times[bucket] = timing
		}
		verdict := resolve(t, review.Settings{}, planned.Subject.File, next).Assess()
		if !verdict.Safe || (verdict.Remeasured != nil) != wantNew {
			t.Errorf("slower by %v: safe is %t, and by the recorded times %+v", slowdown, verdict.Safe, verdict.Remeasured)
		}
	}
}
