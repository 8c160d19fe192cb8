package importer

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/testkit/sharedtest"
)

func TestTheWholeEnginesFilesGiveItsTrueSteps(t *testing.T) {
	folder := sharedtest.Path(t, "engines", "gaudi", "run-default")
	profiles, err := filepath.Glob(filepath.Join(folder, "server_events_*.json"))
	if err != nil || len(profiles) != 1 {
		t.Fatal(profiles, err)
	}
	imported := mustImport(t, "vllm-gaudi", readFile(t, filepath.Join(folder, "server.log")), readFile(t, profiles[0]))

	truth := bucketing.Usage{}
	for line := range strings.Lines(readFile(t, filepath.Join(folder, "truth.jsonl"))) {
		var pass struct {
			Phase  bucketing.Phase
			Warmup bool
			Real   [3]int
		}
		if err := json.Unmarshal([]byte(line), &pass); err != nil {
			t.Fatal(err)
		}
		if !pass.Warmup {
			truth[bucketing.Shape{Phase: pass.Phase, Batch: pass.Real[0], Query: pass.Real[1], Blocks: pass.Real[2]}]++
		}
	}
	same(t, "usage", imported.Usage, truth)
	same(t, "own list of an engine that ran on a file", imported.OwnList, nil)
	same(t, "device", imported.Device, "gaudi2")
}

const gaudiStart = `non-default args: {'max_num_batched_tokens': 512, 'max_model_len': 2048}
INFO [runtime.py:32]     hw: gaudi3
Usable num_blocks: 400, actual
`

const gaudiLists = `Generated 1 prompt buckets [bs, query, num_blocks]: [(1, 512, 0)]
Generated 1 decode buckets [bs, query, num_blocks]: [(8, 1, 128)]
`

func TestAListIsTheOwnListOnlyIfTheLogShowsThat(t *testing.T) {
	own := bucketing.NewSet(prefill(1, 512, 0), decode(8, 128))
	for name, c := range map[string]struct {
		log  string
		want bucketing.Set
	}{
		"whole":         {gaudiStart + gaudiLists, own},
		"without start": {gaudiLists, nil},
		"from a file":   {gaudiStart + "    VLLM_BUCKETING_FROM_FILE: b.txt\n" + gaudiLists, nil},
		"speculative":   {gaudiStart + "Generated 2 spec decode buckets [bs]: []\n" + gaudiLists, nil},
	} {
		same(t, name, mustImport(t, "vllm-gaudi", c.log).OwnList, c.want)
	}
	same(t, "the default max_num_seqs", mustImport(t, "vllm-gaudi", gaudiStart+gaudiLists).Limits.MaxNumSeqs, 8)
	other, err := tryImport("vllm-gaudi", bucketing.Limits{MaxNumSeqs: 9}, gaudiStart+gaudiLists)
	if err != nil || other.OwnList != nil {
		t.Errorf("under other limits: got %v, %v", other.OwnList, err)
	}
}

func TestWarmupLinesInTheSpellingOfEachRelease(t *testing.T) {
	for _, passes := range [][2]string{
		{"Graph/prompt", "Graph/decode"}, // 0.10
		{"Graph/Prompt", "Graph/Decode"},
		{"Prompt", "Decode"},
	} {
		log := fmt.Sprintf(`01-02 15:04:00 [Warmup][%s][1/1] batch_size:1 query_len:128 num_blocks:4 free_mem:3 GiB
01-02 15:04:02 [Warmup][%s][1/2] batch_size:8 query_len:1 num_blocks:64 free_mem:2 GiB`, passes[0], passes[1])
		imported := mustImport(t, "vllm-gaudi", log)
		same(t, passes[0], imported.Warmups, []enginelog.Warmup{{Bucket: prefill(1, 128, 4), Seconds: 2, Bytes: 1 << 30}})
		same(t, passes[0], imported.Times, bucketing.Times{prefill(1, 128, 4): {WarmupSeconds: 2, GraphBytes: 1 << 30}})
	}
}

// counter is the profiler's event for a pass that began at some millisecond.
func counter(millis int, phase string, batch, query int, more string) string {
	return fmt.Sprintf(`{"pid": 1, "tid": 1, "ph": "C", "name": "utils", "ts": %[1]d000.0, "args": {`+
		`"%[2]s_batch_size": %[3]d, "%[2]s_bucket_batch_size": %[3]d, "%[2]s_bucket_seq_len": %[4]d, `+
		`"%[2]s_seq_len": 200, "%[2]s_ctx_len": 0, "%[2]s_bucket_ctx_blocks": 64, `+
		`"%[2]s_batch_token_utilization": 200.0, "cache_num_blocks_used": %[3]d%[5]s}},`,
		1_790_000_000_000+millis, phase, batch, query, more)
}

func TestAProfileGivesTimesWithoutItsIdleGaps(t *testing.T) {
	var file strings.Builder
	now := 0
	for range 20 {
		// One request alone, with a long wait before it.
		now += 5000
		file.WriteString(counter(now, "prompt", 1, 256, ""))
		for range 6 {
			now += 20
			file.WriteString(counter(now, "decode", 1, 1, ""))
		}
	}
	times := mustImport(t, "vllm-gaudi", file.String()).Times
	steps := times[decode(1, 64)].Steps
	if millis := costfit.TypicalMillis(steps); len(times) != 1 || len(steps) != 1 || millis < 19 || millis > 21 {
		t.Errorf("got %v", times)
	}
}

func TestHybridModelsAreImportedInTheUnitOfTheirBuckets(t *testing.T) {
	for line, c := range map[string]struct {
		cacheBlockSize int
		limits         bucketing.Limits
		want           bucketing.Shape
	}{
		"Setting granitemoehybrid block_size to 768 tokens": {
			768, bucketing.Limits{BlockSize: 768, KVBlocks: 100, SizeMultiple: 256}, decode(1, 1),
		},
		"GDN layers detected (1)": {
			384, bucketing.Limits{BlockSize: 128, KVBlocks: 300, SizeMultiple: 128}, decode(1, 2),
		},
	} {
		cache := fmt.Sprintf(`, "const_cache_num_blocks": 100, "const_block_size": %d`, c.cacheBlockSize)
		imported := mustImport(t, "vllm-gaudi", line, counter(0, "decode", 1, 1, cache))
		same(t, line, imported.Limits, c.limits)
		same(t, line, imported.Usage, bucketing.Usage{c.want: 1})
	}
}
