package configfiles

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kelseyhightower/envconfig"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func parsed(t *testing.T, variables string) Env {
	t.Helper()
	env, err := ParseEnv(strings.Fields(variables))
	must(t, err)
	return env
}

func TestModes(t *testing.T) {
	type mode struct {
		Calibrate, SkipWarmup bool
		Path                  string
	}
	for variables, want := range map[string]mode{
		"": {},
		"VLLM_HPU_CALIBRATE_BUCKETS=True VLLM_INSTANCE_ID=1": {true, true, "hpu-buckets-1.yaml"},

		"VLLM_HPU_CALIBRATE_BUCKETS=off VLLM_SKIP_WARMUP=yes":                             {false, true, ""},
		"VLLM_HPU_CALIBRATE_BUCKETS=1 VLLM_HPU_BUCKET_CFG=a=b.csv VLLM_SKIP_WARMUP=false": {true, false, "a=b.csv"},
		"VLLM_HPU_CALIBRATE_BUCKETS= VLLM_HPU_BUCKET_CFG=b.yaml":                          {false, false, "b.yaml"},
		"VLLM_HPU_CALIBRATE_BUCKETS=1 VLLM_HPU_CALIBRATE_BUCKETS=0 VLLM_SKIP_WARMUP=TRUE": {false, true, ""},
	} {
		env := parsed(t, variables)
		equal(t, mode{env.Calibrate, env.SkipWarmup, env.BucketPath}, want)
	}
	a, b := parsed(t, "VLLM_HPU_CALIBRATE_BUCKETS=1"), parsed(t, "VLLM_HPU_CALIBRATE_BUCKETS=1")
	if a.BucketPath == b.BucketPath {
		t.Errorf("two instances without an id both save to %s", a.BucketPath)
	}
	equal(t, parsed(t, ""), Env{
		StateDir: os.TempDir(), GraphReservedMem: 0.1, GraphPromptRatio: 0.3,
		GraphPromptStrategy: bucketing.FewestTokens, GraphDecodeStrategy: bucketing.WidestBatch,
	})
}

func TestProcessAndListAgree(t *testing.T) {
	variables := `VLLM_HPU_CALIBRATE_BUCKETS=0 VLLM_HPU_BUCKET_CFG=b.yaml VLLM_SKIP_WARMUP=1
		VLLM_BUCKETING_STRATEGY=lin
		VLLM_GRAPH_RESERVED_MEM=0.4 VLLM_GRAPH_PROMPT_RATIO=0
		VLLM_GRAPH_PROMPT_STRATEGY=max_bs VLLM_GRAPH_DECODE_STRATEGY=min_tokens
		VLLM_PROMPT_SEQ_BUCKET_MIN=1 VLLM_PROMPT_SEQ_BUCKET_MAX=2 VLLM_PROMPT_QUERY_BUCKET_MAX=3
		VLLM_PROMPT_CTX_BUCKET_MIN=0
		VLLM_PROMPT_BS_BUCKET_STEP=4 VLLM_DECODE_BS_BUCKET_MAX=5 VLLM_DECODE_BLOCK_BUCKET_STEP=6
		BUCKETWARM_RECORD=u.csv BUCKETWARM_STATE_DIR=/state BUCKETWARM_PJRT_PLUGIN=p.so
		BUCKETWARM_COVER=false BUCKETWARM_AUTO=dir MIN=x BUCKET_MAX=x`
	for entry := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	env, err := ReadEnv()
	must(t, err)
	equal(t, env, parsed(t, variables))
	env.overrides = nil
	equal(t, env, Env{
		BucketPath: "b.yaml", RecordPath: "u.csv", StateDir: "/state", PJRTPlugin: "p.so",
		AutoDir: "dir", NoCover: true, SkipWarmup: true,
		GraphReservedMem: 0.4, GraphPromptStrategy: bucketing.WidestBatch, GraphDecodeStrategy: bucketing.FewestTokens,
		Defaults: bucketing.Defaults{
			Strategy: bucketing.Linear, PromptBatch: bucketing.Override{Step: new(4)},
			PromptQuery:   bucketing.Override{Min: new(1), Max: new(3)},
			PromptContext: bucketing.Override{Min: new(0)}, DecodeBatch: bucketing.Override{Max: new(5)},
			DecodeBlocks: bucketing.Override{Step: new(6)},
		},
	})
}

func TestEveryBadValueIsNamed(t *testing.T) {
	bad := strings.Fields(`VLLM_HPU_CALIBRATE_BUCKETS=yse VLLM_SKIP_WARMUP=2 BUCKETWARM_COVER=none
		VLLM_BUCKETING_STRATEGY=linear
		VLLM_GRAPH_RESERVED_MEM=10 VLLM_GRAPH_PROMPT_RATIO=NaN VLLM_GRAPH_PROMPT_STRATEGY=x VLLM_GRAPH_DECODE_STRATEGY=x
		VLLM_PROMPT_BS_BUCKET_MIN=010 VLLM_DECODE_BS_BUCKET_STEP=1.9 VLLM_DECODE_BLOCK_BUCKET_MAX=-1`)
	_, err := ParseEnv(bad)
	for _, entry := range bad {
		wantError(t, err, strings.Replace(entry, "=", `: "`, 1))
	}
}

func TestOverrides(t *testing.T) {
	ranges, err := ReadFile(filepath.Join("..", "testdata", "formats", "v1", "ranges.yaml"))
	must(t, err)
	listed := File{Buckets: bucketing.Set{decode(1, 1)}, Ranges: ranges.Ranges}
	env := parsed(t, "VLLM_DECODE_BS_BUCKET_MAX=4")

	buckets, err := env.Buckets(ranges, bucketing.Limits{MaxNumBatchedTokens: 128})
	must(t, err)
	equal(t, buckets, bucketing.Set{prefill(1, 128, 0), decode(4, 128)})
	buckets, err = env.Buckets(listed, bucketing.Limits{})
	must(t, err)
	equal(t, buckets, listed.Buckets)
	_, err = parsed(t, "VLLM_DECODE_BS_BUCKET_MAX=1").Buckets(ranges, bucketing.Limits{})
	wantError(t, err, "overrides: range {min: 4, step: 4, max: 1} has its min above its max")

	for _, c := range []struct {
		variables string
		file      *File
		want      string
	}{
		{"VLLM_DECODE_BS_BUCKET_MAX=4", &ranges, ""},
		{"VLLM_DECODE_BS_BUCKET_MAX=4 VLLM_BUCKETING_STRATEGY=pad", nil, ""},
		{"VLLM_DECODE_BS_BUCKET_MAX=4", nil, "VLLM_DECODE_BS_BUCKET_MAX has no effect: the exp strategy"},
		{"VLLM_DECODE_BS_BUCKET_MAX=4", &listed, "VLLM_DECODE_BS_BUCKET_MAX has no effect: the bucket file lists"},
		{"VLLM_PROMPT_CTX_BUCKET_MAX=4", &ranges, "VLLM_PROMPT_CTX_BUCKET_MAX has no effect: bucket_cfg has no"},
		{"VLLM_DECODE_SEQ_BUCKET_MAX=4", &ranges, "VLLM_DECODE_SEQ_BUCKET_MAX has no effect: prompts have"},
		{"VLLM_PROMPT_SEQ_BUCKET_MAX=4 VLLM_PROMPT_QUERY_BUCKET_MAX=8", &ranges,
			"VLLM_PROMPT_SEQ_BUCKET_MAX has no effect: VLLM_PROMPT_QUERY_BUCKET_MAX"},
	} {
		got := strings.Join(parsed(t, c.variables).Ignored(c.file), "\n")
		if !strings.HasPrefix(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%s: got %q, want %q", c.variables, got, c.want)
		}
	}
}

func TestEnvconfigAndTheListKnowTheSameNames(t *testing.T) {
	var v variables
	var names strings.Builder
	must(t, envconfig.Usagef("", &v, &names, "{{range .}}{{.Key}} {{end}}"))
	equal(t, slices.Sorted(strings.FieldsSeq(names.String())), slices.Sorted(maps.Keys(v.byName())))
}

func TestExponentialBucketingBeatsTheStrategy(t *testing.T) {
	for value, want := range map[string]bucketing.Strategy{
		"false": bucketing.Linear, "": bucketing.Linear, "flase": bucketing.Linear,
		"True": bucketing.Exponential, "y": bucketing.Exponential,
	} {
		env := parsed(t, "VLLM_BUCKETING_STRATEGY=pad VLLM_DECODE_BS_BUCKET_MAX=4 VLLM_EXPONENTIAL_BUCKETING="+value)
		equal(t, env.Defaults.Strategy, want)
		equal(t, env.Ignored(nil) == nil, want == bucketing.Linear)
	}
}

func TestAFileCarriesTheVariablesOfItsEstimate(t *testing.T) {
	equal(t, parsed(t, "VLLM_SKIP_WARMUP=1").ListVariables(), nil)
	env := parsed(t, "VLLM_PROMPT_SEQ_BUCKET_MIN=0 VLLM_EXPONENTIAL_BUCKETING=no VLLM_DECODE_SEQ_BUCKET_MAX=4")
	equal(t, env.ListVariables(), []string{"VLLM_BUCKETING_STRATEGY=lin", "VLLM_PROMPT_QUERY_BUCKET_MIN=0"})
	equal(t, parsed(t, strings.Join(env.ListVariables(), " ")).Defaults, env.Defaults)
	roundTrip(t, t.TempDir(), File{Buckets: bucketing.Set{decode(1, 1)}, Variables: env.ListVariables()})
}
