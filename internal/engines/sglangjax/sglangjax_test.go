package sglangjax_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglangjax"
	"github.com/bucketwarm/bucketwarm/internal/testkit/enginetest"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

type limits = bucketing.Limits

const launch = "python -m sgl_jax.launch_server"

func TestExpectedLimits(t *testing.T) {
	for _, test := range []struct {
		flags      string
		file, want limits
	}{
		{"", limits{}, limits{MaxNumBatchedTokens: 4096}},
		{"", limits{MaxNumBatchedTokens: 512}, limits{MaxNumBatchedTokens: 512}},
		{"--chunked-prefill-size -1", limits{}, limits{MaxNumBatchedTokens: 16384}},
		{"--max-prefill-tokens 1000 --dp-size 2", limits{}, limits{MaxNumBatchedTokens: 2000, SizeMultiple: 2}},
		{"--max-running-requests 256", limits{MaxNumSeqs: 100}, limits{MaxNumSeqs: 100, MaxNumBatchedTokens: 4096}},
		{"--max-running-requests 64", limits{MaxNumSeqs: 100}, limits{MaxNumSeqs: 64, MaxNumBatchedTokens: 4096}},
	} {
		if got := enginetest.Open(t, sglangjax.Definition, launch+" "+test.flags).Expect(test.file); got != test.want {
			t.Errorf("%q with %+v: got %+v", test.flags, test.file, got)
		}
	}
}

func TestApply(t *testing.T) {
	const lists = " --precompile-token-paddings 96 1024 --precompile-bs-paddings 12 32"
	for flags, want := range map[string]string{
		"":                                     launch + lists,
		" --precompile-bs-paddings 1 2 --dp 1": launch + " --dp 1" + lists,
		" --speculative-algorithm EAGLE":       "!speculative",
		" --multimodal":                        "!other graphs",
		" --disable-precompile":                "!does not log",
		" --moe-backend fused":                 "!known to run",
		" --nnodes 4":                          "!each host",
	} {
		buckets := bucketing.NewSet(bucketing.DecodeShape(12, 0), bucketing.PrefillShape(1, 96, 0))
		file := limits{MaxNumSeqs: 32, MaxNumBatchedTokens: 1024}
		enginetest.Applies(t, sglangjax.Definition, file, buckets, launch+flags, want)
	}
}

// start is the log of a start, in which the engine lowers its limit on requests.
func start(arguments string) string {
	return "server_args=ServerArgs(model_path='m', chunked_prefill_size=256, device='tpu', decode_log_interval=1, " +
		arguments + ` precompile_token_paddings=None, precompile_bs_paddings=None)
		  → Final max_running_requests: 9
		Adjusted max_running_requests from 9 to 8 for fused MoE
		[EXTEND] Begin to precompile bs_paddings=[8] token_paddings=[64, 128, 256]
		[EXTEND] Precompile finished in 60 secs
		[DECODE] Begin to precompile bs_paddings=[4, 8]
		[DECODE] Precompile finished in 30 secs
		Prefill batch. #new-seq: 1, #new-token: 6, #running-req: 0,
		The server is fired up and ready to roll!
		Decode batch. #running-req: 1, #token: 0, gen throughput (token/s): 10.87,
	`
}

func TestAStartShowsTheTrueLimitsAndTheOwnList(t *testing.T) {
	log := enginetest.Read(sglangjax.Definition, enginelog.Options{}, start(""))
	opened := enginetest.Open(t, sglangjax.Definition, launch+" --max-running-requests 64")
	report := opened.Started(log.Facts(), limits{}, false)
	if report.Limits != (limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 256}) || report.Device != "tpu" ||
		enginetest.Lists(report.OwnList) != "[64 128 256] [4 8]" {
		t.Errorf("got %+v", report)
	}
	var seconds []float64
	for _, warmup := range log.Warmups() {
		seconds = append(seconds, warmup.Seconds)
	}
	if !slices.Equal(seconds, []float64{20, 20, 20, 15, 15}) || log.Facts().WarmupSeconds != 90 {
		t.Errorf("got warmups of %v seconds", seconds)
	}
	if usage := log.TakeUsage(); len(usage) > 0 {
		t.Errorf("the trial request was recorded as %v", usage)
	}
}

func TestOnlyStepsWhoseTimeIsCertainAreTimed(t *testing.T) {
	decode := func(millis int) string {
		return fmt.Sprintf("Decode batch. #running-req: 4, gen throughput (token/s): %.2f, \n", 4000/float64(millis))
	}
	prefill := func(tokens, running int) string {
		return fmt.Sprintf("Prefill batch. #new-seq: 1, #new-token: %d, #running-req: %d, \n", tokens, running)
	}
	steady := prefill(10, 0) + decode(2000) + decode(25) + decode(20)
	const timed = "(decode, 4, 0) 20ms"
	for _, test := range []struct{ name, arguments, log, want string }{
		{"a step ahead", "", prefill(100, 4) + decode(20) + decode(100), timed + ", (prefill, 1, 100) 80ms"},
		{"in order", "disable_overlap_schedule=True,", prefill(100, 4) + decode(100), timed + ", (prefill, 1, 100) 80ms"},
		{"after a wait", "", prefill(100, 0) + decode(2000) + decode(25), timed},
		{"two prefills", "", prefill(100, 4) + decode(20) + prefill(50, 4) + decode(100) + decode(50), timed},
		{"in doubt between buckets", "page_size=128,", prefill(128, 4) + decode(20) + decode(100), timed},
		{"a compile", "", prefill(100, 4) + decode(20) + "Prefill batch. #bid: 8, #cache_miss: 2\n" + decode(999), timed},
	} {
		var got []string
		options := enginelog.Options{OnTime: func(shape bucketing.Shape, took time.Duration) {
			got = append(got, fmt.Sprint(shape, took.Round(time.Millisecond)))
		}}
		enginetest.Read(sglangjax.Definition, options, start(test.arguments)+steady+test.log)
		if strings.Join(got, ", ") != test.want {
			t.Errorf("%s: got %q", test.name, got)
		}
	}
}

func readShared(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(sharedtest.Path(t, "engines", "sglang-jax", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// truth reads the passes that the real engine ran, after those of its trial request. It returns their
// shapes and the buckets that they were padded to.
func truth(t *testing.T, run string, trialPasses int) (shapes, buckets bucketing.Usage) {
	t.Helper()
	shapes, buckets = bucketing.Usage{}, bucketing.Usage{}
	const header = 1
	for _, row := range strings.Fields(readShared(t, run+".truth.csv"))[header+trialPasses:] {
		mode, numbers, _ := strings.Cut(row, ",")
		var requests, tokens, paddedRequests, paddedTokens int
		if _, err := fmt.Sscanf(numbers, "%d,%d,%d,%d", &requests, &tokens, &paddedRequests, &paddedTokens); err != nil {
			t.Fatal(err)
		}
		phase := bucketing.Prefill
		if mode == "DECODE" {
			phase = bucketing.Decode
		}
		shapes[bucketing.SizeBucket(phase, tokens)]++
		buckets[bucketing.SizeBucket(phase, paddedTokens)]++
	}
	return shapes, buckets
}

// unmatched counts the steps of want that got lacks.
func unmatched(got, want bucketing.Usage) (steps int64) {
	for shape, count := range want {
		steps += max(0, count-got[shape])
	}
	return steps
}

func TestRecordedStepsAreThoseThatTheEngineRan(t *testing.T) {
	for _, test := range []struct {
		run         string
		trialPasses int
		// sameShapes means that the log shows each step exactly. otherBucket counts the steps that are
		// missing, as a last decode is at shutdown, or are recorded in another bucket.
		sameShapes  bool
		otherBucket int64
	}{
		{"default", 3, true, 1},
		{"odd-lists", 3, true, 0},
		{"dp2", 4, false, 3},
		{"no-precompile-page16-mixed", 3, false, 2},
	} {
		log := enginetest.Read(sglangjax.Definition, enginelog.Options{}, readShared(t, test.run+".log"))
		rules, err := sglangjax.Definition.NewRules(log.Facts().Limits, bucketing.Defaults{OwnList: log.Facts().Listed})
		if err != nil {
			t.Fatal(err)
		}
		recorded := log.TakeUsage()
		padded := bucketing.Usage{}
		router := bucketing.NewRouter(rules, rules.Default())
		for shape, count := range recorded {
			padded[router.Route(shape).Bucket] += count
		}

		shapes, buckets := truth(t, test.run, test.trialPasses)
		if got := unmatched(padded, buckets); got != test.otherBucket || recorded.Steps() > shapes.Steps() {
			t.Errorf("%s: %d steps are not in their true bucket: got %v, want %v", test.run, got, padded, buckets)
		}
		if test.sameShapes && unmatched(shapes, recorded) > 0 {
			t.Errorf("%s: recorded %v, but it ran %v", test.run, recorded, shapes)
		}
	}
}
