package calibrate

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// withHoles has two buckets past the limits, and none for a prompt of over 128 tokens.
const withHoles = "buckets:\n  prefill: [[1, 128], [1, 4096]]\n  decode: [[8, 64], [16, 64], [2, 4]]\n"

func choose(t *testing.T, config Config) Choice {
	t.Helper()
	choice, err := config.Choose(must(config.Load()))
	if err != nil || !choice.FromFile {
		t.Fatalf("chose %+v: %v", choice, err)
	}
	return choice
}

// saveFile writes a bucket file and, if it has any steps, a recording beside it.
func saveFile(t *testing.T, file configfiles.File, recording configfiles.Recording) string {
	t.Helper()
	path := tempPath(t, "b.yaml")
	must(0, configfiles.WriteFile(path, file))
	if len(recording.Usage) > 0 {
		must(0, configfiles.WriteUsage(configfiles.UsagePath(path), recording))
	}
	return path
}

func TestAMissingFileStartsOnTheDefaults(t *testing.T) {
	config, log := logged(loading(t, tempPath(t, "absent.yaml"), "VLLM_DECODE_BS_BUCKET_MAX=4"))
	if r := start(t, config); !slices.Equal(r.Status().Buckets, config.Rules.Default()) || r.Choice().FromFile {
		t.Errorf("chose %+v", r.Choice())
	}
	wantText(t, log.String(), `"level":"error"`, "absent.yaml", "VLLM_DECODE_BS_BUCKET_MAX has no effect")
}

func TestAFileWithoutHolesIsWarmedExactly(t *testing.T) {
	path := write(t, "b.yaml", "buckets:\n  prefill: [[1, 512], [1, 512, 8]]\n  decode: [[8, 64]]\n")
	config, log := logged(loading(t, path))
	if got := start(t, config).Status().Buckets; len(got) != 3 {
		t.Errorf("warmed %v", got)
	}
	wantText(t, log.String(), "times slower")
}

func TestWithoutCoverLoadingOnlySkips(t *testing.T) {
	config, log := logged(loading(t, write(t, "b.yaml", withHoles), "BUCKETWARM_COVER=false"))
	r := start(t, config)
	want := bucketing.Set{prefill(1, 128, 0), decode(2, 4), decode(8, 64)}
	if got := r.Status().Buckets; !slices.Equal(got, want) {
		t.Errorf("warmed %v, want %v", got, want)
	}
	run(t, r, prefill(1, 200, 0))
	wantText(t, log.String(), "skipped 2", "leaves shapes without a bucket", "(prefill, 1, 256) was not warmed-up!")

	config.Strict = true
	if _, err := New(config, echo); err == nil || !strings.Contains(err.Error(), "unset BUCKETWARM_COVER") {
		t.Errorf("a strict start gave %v", err)
	}
}

func TestOneLineSumsUpTheCompletion(t *testing.T) {
	path := write(t, "b.yaml", withHoles)
	config, log := logged(loading(t, path))
	choice := choose(t, config)
	if got := bucketing.Assess(config.Rules, choice.Buckets, nil, choice.Criteria); !got.Safe {
		t.Errorf("%v: %v", choice.Buckets, got.Failures)
	}
	wantText(t, log.String(), "skipped 2", "to make the set safe", "raises graph memory")
	if lines := strings.Count(log.String(), "\n"); lines != 1 || strings.Contains(log.String(), "loaded") {
		t.Errorf("want one line, which does not say that the file is in force:\n%s", log)
	}

	config.Log = config.Log.Level(zerolog.DebugLevel)
	choose(t, config)
	wantText(t, log.String(), "(prefill, 1, 4096) is dropped", "(decode, 16, 64) is dropped")
	for _, added := range choice.Buckets.Without(must(configfiles.ReadFile(path)).Buckets) {
		wantText(t, log.String(), "added "+added.String())
	}
}

func TestDescribeGrowth(t *testing.T) {
	perSequence := []bucketing.Term{{Feature: bucketing.Sequences, Rate: 1 << 20}}
	measured := &bucketing.CostModel{Memory: bucketing.Formula{Prefill: perSequence, Decode: perSequence}}
	unknown := bucketing.UnmeasuredCost(128)
	small, large := bucketing.Set{decode(2, 8)}, bucketing.Set{decode(8, 8)}

	wantText(t, describeGrowth(measured, small, small.Union(large)), "from 2.0 to 10.0 MiB")
	wantText(t, describeGrowth(unknown, small, large), "not measured")
	if got := describeGrowth(measured, large, small) + describeGrowth(unknown, large, small); got != "" {
		t.Errorf("a smaller graph%s", got)
	}
}

func TestAFileIsJudgedByItsOwnCriteria(t *testing.T) {
	rules := configFor(t).Rules
	coarse := bucketing.Set{prefill(1, 512, 0), prefill(1, 512, 8), decode(8, 64)}
	fixed := []bucketing.Term{{Rate: 1}}
	flat := &bucketing.CostModel{Name: "flat", Step: bucketing.Formula{Prefill: fixed, Decode: fixed}}

	for name, test := range map[string]struct {
		criteria bucketing.Criteria
		grows    bool
	}{
		"a loose bound":     {bucketing.Criteria{MaxSlowdown: 10}, false},
		"a cost of its own": {bucketing.Criteria{Cost: flat, MaxSlowdown: 1.1}, false},
		"no bound":          {bucketing.Criteria{}, false},
		"a tight bound":     {bucketing.Criteria{MaxSlowdown: 1.5}, true},
	} {
		// The cache has grown by a block since the plan was made, which leaves a hole to close.
		file := configfiles.File{Buckets: coarse, Planned: true, Criteria: test.criteria}
		env := envOf(t, "VLLM_HPU_BUCKET_CFG="+saveFile(t, file, configfiles.Recording{}))
		config := must(NewConfig(env, bucketing.Limits{KVBlocks: rules.Limits().KVBlocks + 1}.Or(limits)))
		added := choose(t, config).Buckets.Without(coarse).Phase(bucketing.Prefill)
		if (len(added) > 0) != test.grows {
			t.Errorf("%s: added %v", name, added)
		}
	}
}

func gaudiConfig(t *testing.T, path string, limits bucketing.Limits) Config {
	rules := must(gaudi.New(limits, bucketing.Defaults{Version: gaudi.Main}))
	return Config{Env: envOf(t, "VLLM_HPU_BUCKET_CFG="+path), Rules: rules}
}

func TestStepsPastTheOwnListKeepTheirBucket(t *testing.T) {
	// Sequences that share a prefix name more blocks than the cache has.
	roomyLimits := bucketing.Limits{MaxModelLen: 8192}.Or(limits)
	ownList := gaudiConfig(t, "", roomyLimits).Rules.Default()
	shared := decode(8, 400)

	listed := saveFile(t, configfiles.File{Buckets: ownList.Union(bucketing.Set{shared})}, configfiles.Recording{})
	recorded := saveFile(t, configfiles.File{Buckets: ownList}, configfiles.Recording{Usage: bucketing.Usage{shared: 9}})
	if slices.ContainsFunc(ownList, shared.Fits) {
		t.Fatalf("the own list holds %v, so this tests nothing", shared)
	}
	for _, path := range []string{listed, recorded} {
		if buckets := choose(t, gaudiConfig(t, path, roomyLimits)).Buckets; !slices.ContainsFunc(buckets, shared.Fits) {
			t.Errorf("%v is left cold by %v", shared, buckets)
		}
	}
}

func TestContiguousBucketsFollowTheCache(t *testing.T) {
	contiguous := bucketing.Limits{MaxNumSeqs: 32, MaxModelLen: 8192, KVBlocks: 1500, ContiguousPA: true}.Or(limits)
	before := gaudiConfig(t, "", contiguous)
	usage := bucketing.Usage{decode(4, 40): 100, decode(30, 1400): 100, prefill(1, 200, 0): 10}
	planned := must(plan.Plan(before.Rules, usage, plan.Options{})).Buckets
	file := configfiles.File{Origin: before.origin(), Buckets: planned, Planned: true}
	path := saveFile(t, file, configfiles.Recording{})

	for _, kvBlocks := range []int{1547, 1490} {
		contiguous.KVBlocks = kvBlocks
		buckets := choose(t, gaudiConfig(t, path, contiguous)).Buckets
		stale := slices.ContainsFunc(buckets, func(bucket bucketing.Shape) bool { return bucket.Blocks == 1500 })
		if stale || len(buckets) > len(planned) {
			t.Errorf("at %d blocks, %v became %v", kvBlocks, planned, buckets)
		}
	}
}

func TestThePlannedPaddingIsByTheBestCost(t *testing.T) {
	rules := configFor(t).Rules
	recording := configfiles.Recording{Usage: bucketing.Usage{decode(3, 3): 1}, Times: bucketing.Times{}}
	for _, bucket := range slices.Repeat(rules.Default(), 3) {
		recording.Times.Observe(bucket, float64(bucket.Size()))
	}
	fixed := []bucketing.Term{{Rate: 1}}
	flat := &bucketing.CostModel{Name: "flat", Step: bucketing.Formula{Prefill: fixed, Decode: fixed}}

	// By the recorded times, a batch of 3 that runs as one of 4 is padded by a third.
	for cost, want := range map[*bucketing.CostModel]float64{nil: 33, bucketing.UnmeasuredCost(128): 33, flat: 0} {
		file := configfiles.File{Buckets: rules.Default(), Criteria: bucketing.Criteria{Cost: cost}}
		choice := choose(t, loading(t, saveFile(t, file, recording)))
		if math.Abs(*choice.PlannedPaddingPct-want) > 5 {
			t.Errorf("by %s, the padding is %g%%, want %g%%", choice.Cost.Name, *choice.PlannedPaddingPct, want)
		}
	}
}

func TestAnotherEnginesUsageIsIgnored(t *testing.T) {
	recording := configfiles.NewRecording(configfiles.Origin{Engine: "other"}, "run", bucketing.Usage{decode(1, 1): 1})
	path := saveFile(t, configfiles.File{Buckets: configFor(t).Rules.Default()}, recording)
	config, log := logged(loading(t, path))
	if choice := choose(t, config); choice.PlannedPaddingPct != nil || choice.Expected != nil {
		t.Errorf("chose %+v", choice)
	}
	wantText(t, log.String(), "is for engine other")
}
