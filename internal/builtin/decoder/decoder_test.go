package decoder

import (
	"encoding/json"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
)

// tolerance is the most that two float32 computations of one logit may differ. Logits are near 1.
const tolerance = 5e-5

var testLimits = bucketing.Limits{
	MaxNumSeqs: 8, MaxNumBatchedTokens: 256, MaxModelLen: 256, BlockSize: 16, KVBlocks: 64,
}

// rig is an open backend with the graphs that a test has used so far.
type rig struct {
	*Backend
	t      testing.TB
	graphs map[bucketing.Shape]device.Graph[Batch, Logits]
}

func openRig(t testing.TB, options Options) *rig {
	t.Helper()
	options.Plugin = os.Getenv("BUCKETWARM_PJRT_PLUGIN")
	if options.Device == "xla" && (options.Plugin == "" || !hasXLA) {
		t.Skip("needs cgo, and the path of a PJRT plugin in BUCKETWARM_PJRT_PLUGIN")
	}
	backend, err := Open(options)
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{Backend: backend, t: t, graphs: map[bucketing.Shape]device.Graph[Batch, Logits]{}}
	t.Cleanup(func() {
		var err error
		for _, graph := range r.graphs {
			err = errors.Join(err, graph.Free())
		}
		if err := errors.Join(err, backend.Close()); err != nil {
			t.Error(err)
		}
	})
	return r
}

func (r *rig) graph(bucket bucketing.Shape) device.Graph[Batch, Logits] {
	r.t.Helper()
	if r.graphs[bucket] == nil {
		graph, err := r.Compile(r.t.Context(), bucket)
		if err != nil {
			r.t.Fatal(err)
		}
		r.graphs[bucket] = graph
	}
	return r.graphs[bucket]
}

func (r *rig) run(bucket bucketing.Shape, batch ...Sequence) Logits {
	r.t.Helper()
	logits, err := r.graph(bucket).Run(r.t.Context(), batch)
	if err != nil || len(logits) != len(batch) {
		r.t.Fatalf("%v gave logits for %d of %d sequences: %v", bucket, len(logits), len(batch), err)
	}
	return logits
}

func onEachDevice(t *testing.T, model string, test func(*testing.T, *rig)) {
	for _, name := range Devices() {
		t.Run(name, func(t *testing.T) {
			test(t, openRig(t, Options{Device: name, Model: model, Limits: testLimits}))
		})
	}
}

// request is a sequence that a test feeds in pieces.
type request struct {
	tokens, blocks []int32
	done           int
}

// next takes n more tokens.
func (r *request) next(n int) Sequence {
	r.done += n
	return Sequence{Tokens: r.tokens[r.done-n : r.done], Cached: r.done - n, Blocks: r.blocks}
}

// newRequests share out the whole cache in a random order.
func newRequests(random *rand.Rand, vocab int) []*request {
	var requests []*request
	blocksEach := testLimits.MaxModelLen / testLimits.BlockSize
	for blocks := range slices.Chunk(random.Perm(testLimits.KVBlocks), blocksEach) {
		r := &request{}
		for _, block := range blocks {
			r.blocks = append(r.blocks, int32(block))
		}
		for range testLimits.MaxModelLen {
			r.tokens = append(r.tokens, int32(random.IntN(vocab)))
		}
		requests = append(requests, r)
	}
	return requests
}

// distance is the largest difference between two rows of logits, or NaN if either has one.
func distance(got, want []float32) (worst float64) {
	for i := range want {
		worst = max(worst, math.Abs(float64(got[i]-want[i])))
	}
	return worst
}

func near(distance float64) bool { return distance <= tolerance }

func TestFiguresLogitsMatchTransformers(t *testing.T) {
	for _, name := range []string{"f32", "bf16-sharded-tied-llama3", "f16-linear"} {
		dir := filepath.Join("testdata", name)
		var expected struct {
			Tokens      []int32           `json:"tokens"`
			LogitsAfter map[int][]float32 `json:"logits_after"`
		}
		text, err := os.ReadFile(filepath.Join(dir, "expected.json"))
		err = errors.Join(err, json.Unmarshal(text, &expected))
		if err != nil || len(expected.LogitsAfter) == 0 {
			t.Fatal("no expected logits:", err)
		}
		t.Run(name, func(t *testing.T) {
			onEachDevice(t, dir, func(t *testing.T, r *rig) {
				request := newRequests(rand.New(rand.NewPCG(1, 1)), 1)[0]
				request.tokens = expected.Tokens
				var worst float64
				for _, length := range slices.Sorted(maps.Keys(expected.LogitsAfter)) {
					bucket := bucketing.PrefillShape(1, 96, 10)
					if length == request.done+1 {
						bucket = bucketing.DecodeShape(2, 12)
					}
					got := r.run(bucket, request.next(length-request.done))[0]
					worst = max(worst, distance(got, expected.LogitsAfter[length]))
				}
				t.Logf("largest difference from Transformers: %.1e", worst)
				if !near(worst) {
					t.Errorf("want at most %g", tolerance)
				}
			})
		})
	}
}

// TestPaddingNeverChangesAnAnswer feeds requests in random chunks, batches and buckets, with
// passes of pure padding between, and compares every step with the unpadded whole prompt.
func TestPaddingNeverChangesAnAnswer(t *testing.T) {
	buckets := []bucketing.Shape{
		bucketing.PrefillShape(1, 131, 0),
		bucketing.PrefillShape(3, 7, 16),
		bucketing.PrefillShape(2, 141, 17), // past the longest sequence
		bucketing.DecodeShape(1, 16),
		bucketing.DecodeShape(7, 3*testLimits.KVBlocks),
	}
	const model = "testdata/f32"
	reference := openRig(t, Options{Model: model, Limits: testLimits})
	onEachDevice(t, model, func(t *testing.T, r *rig) {
		random := rand.New(rand.NewPCG(2, 2))
		requests := newRequests(random, r.config.Vocab)
		for step := range 400 {
			bucket := buckets[random.IntN(len(buckets))]
			random.Shuffle(len(requests), func(i, j int) { requests[i], requests[j] = requests[j], requests[i] })
			chosen := requests[:random.IntN(min(bucket.Batch, len(requests))+1)]
			var batch Batch
			for _, request := range chosen {
				if request.done == len(request.tokens) || bucket.Blocks == 0 {
					// A new request takes over the blocks, and the stale keys in them.
					request.done = 0
					request.tokens = newRequests(random, r.config.Vocab)[0].tokens
				}
				chunk := min(1+random.IntN(bucket.Query), len(request.tokens)-request.done)
				batch = append(batch, request.next(chunk))
			}
			for i, got := range r.run(bucket, batch...) {
				whole := Sequence{Tokens: chosen[i].tokens[:chosen[i].done], Blocks: chosen[i].blocks}
				want := reference.run(bucketing.PrefillShape(1, whole.Len(), 0), whole)[0]
				if d := distance(got, want); !near(d) {
					t.Fatalf("step %d in %v: sequence %d, with %d tokens after %d, is off by %g",
						step, bucket, i, len(batch[i].Tokens), batch[i].Cached, d)
				}
			}
		}
	})
}

func TestLongDecodeAmongPadding(t *testing.T) {
	prefill, decode := bucketing.PrefillShape(1, 256, 0), bucketing.DecodeShape(8, 40)
	onEachDevice(t, "", func(t *testing.T, r *rig) {
		request := newRequests(rand.New(rand.NewPCG(3, 3)), r.config.Vocab)[0]
		request.blocks[slices.Index(request.blocks, slices.Min(request.blocks))] = 0 // which padding reads
		want := r.run(prefill, Sequence{Tokens: request.tokens, Blocks: request.blocks})[0]
		r.run(prefill, request.next(len(request.tokens)-200))
		var got []float32
		for range 200 {
			r.run(prefill)
			r.run(decode)
			got = r.run(decode, request.next(1))[0]
		}
		if d := distance(got, want); !near(d) {
			t.Errorf("off by %g after 200 steps", d)
		}
	})
}

func TestConcurrentUse(t *testing.T) {
	onEachDevice(t, "testdata/f16-linear", func(t *testing.T, r *rig) {
		var group sync.WaitGroup
		var results [2]Logits
		requests := newRequests(rand.New(rand.NewPCG(4, 4)), r.config.Vocab)
		for i := range results {
			group.Go(func() {
				graph, err := r.Compile(t.Context(), bucketing.DecodeShape(1+i, 4))
				if err != nil {
					t.Error(err)
					return
				}
				request := request{tokens: requests[0].tokens, blocks: requests[i].blocks}
				for err == nil && request.done < 50 {
					results[i], err = graph.Run(t.Context(), Batch{request.next(1)})
				}
				if err := errors.Join(err, graph.Free()); err != nil {
					t.Error(err)
				}
			})
		}
		group.Wait()
		if !t.Failed() && !near(distance(results[0][0], results[1][0])) {
			t.Error("the same tokens gave different logits")
		}
	})
}

func TestRunRefusesBadBatches(t *testing.T) {
	r := openRig(t, Options{Limits: testLimits})
	prefill := bucketing.PrefillShape(1, 4, 1)
	decode := bucketing.DecodeShape(2, 2)
	one := []int32{1}
	for _, test := range []struct {
		bucket bucketing.Shape
		batch  Batch
		want   string
	}{
		{prefill, Batch{{Blocks: one}}, "0 new tokens"},
		{prefill, Batch{{Tokens: one, Cached: -1, Blocks: one}}, "after -1 cached"},
		{prefill, Batch{{Tokens: one, Cached: 256, Blocks: make([]int32, 17)}}, "at most 256"},
		{prefill, Batch{{Tokens: one, Cached: 16, Blocks: one}}, "need 2"},
		{prefill, Batch{{Tokens: one, Blocks: []int32{64}}}, "outside the cache"},
		{prefill, Batch{{Tokens: []int32{256}, Blocks: one}}, "outside the vocabulary"},
		{prefill, Batch{{Tokens: []int32{-1}, Blocks: one}}, "outside the vocabulary"},
		{prefill, Batch{{Tokens: one, Cached: 17, Blocks: []int32{0, 1}}}, "does not fit"},
		{decode, Batch{{Tokens: []int32{1, 2}, Blocks: one}}, "does not fit"},
		{decode, Batch{{Tokens: one, Cached: 32, Blocks: []int32{0, 1, 2}}}, "does not fit"},
	} {
		_, err := r.graph(test.bucket).Run(t.Context(), test.batch)
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%v in %v: got %v, want %q", test.batch, test.bucket, err, test.want)
		}
	}
}

func TestFillComesAsNearAsTheLimitsAllow(t *testing.T) {
	prefill, decode := bucketing.PrefillShape, bucketing.DecodeShape
	for bucket, want := range map[bucketing.Shape]bucketing.Shape{
		prefill(2, 9, 0):   prefill(2, 9, 0),
		prefill(1, 20, 15): prefill(1, 20, 15),
		prefill(1, 32, 15): prefill(1, 32, 14),
		prefill(1, 257, 0): prefill(1, 256, 0),
		decode(3, 11):      decode(3, 11),
		decode(8, 128):     decode(8, 128),
		decode(3, 2):       decode(2, 2),
		decode(1, 17):      decode(1, 16),
	} {
		batch := Fill(bucket, testLimits)
		got := batch.Shape(bucket.Phase, testLimits.BlockSize)
		err := batch.validate(bucket, testLimits, 1)
		if got != want || err != nil {
			t.Errorf("Fill(%v) has shape %v, want %v: %v", bucket, got, want, err)
		}
	}
}

func TestMemoryLimit(t *testing.T) {
	d, err := Describe("", testLimits)
	if err != nil || d.BlockBytes != 2*2*16*16*4 || d.Vocab != 256 {
		t.Fatalf("Describe = %+v, %v", d, err)
	}
	resident := d.WeightBytes + int64(testLimits.KVBlocks)*d.BlockBytes
	if _, err := Open(Options{Limits: testLimits, MemoryLimit: resident - 1}); !errors.Is(err, device.ErrOutOfMemory) {
		t.Errorf("a cache past the limit gave %v", err)
	}
	r := openRig(t, Options{Limits: testLimits, MemoryLimit: resident + d.WorkingBytes})
	r.run(bucketing.PrefillShape(1, 256, 0))
	if _, err := r.Compile(t.Context(), bucketing.PrefillShape(2, 256, 0)); !errors.Is(err, device.ErrOutOfMemory) {
		t.Errorf("a bucket past the limit gave %v", err)
	}
}

// A step that copied the cache would need a buffer of its size.
func TestXLAUpdatesTheCacheInPlace(t *testing.T) {
	limits := bucketing.Limits{KVBlocks: 1 << 14}.Or(testLimits)
	r := openRig(t, Options{Device: "xla", Limits: limits})
	layerBytes := int64(limits.KVBlocks) * r.config.BlockBytes(limits.BlockSize) / int64(r.config.Layers)
	for _, bucket := range []bucketing.Shape{
		bucketing.PrefillShape(1, 256, 8), bucketing.DecodeShape(4, 32), bucketing.DecodeShape(1, 7),
	} {
		if bytes := r.graph(bucket).Bytes(); bytes <= 0 || bytes > layerBytes/4 {
			t.Errorf("%v takes %d bytes, and a layer's cache %d", bucket, bytes, layerBytes)
		}
	}
}

func TestOpenSaysWhatIsWrong(t *testing.T) {
	for want, options := range map[string]Options{
		"want cpu or xla":  {Device: "tpu", Limits: testLimits},
		"PJRT plugin":      {Device: "xla", Limits: testLimits},
		"a PJRT plugin":    {Device: "xla", Plugin: "testdata/generate.py", Limits: testLimits},
		"unknown limits":   {},
		"with a config.js": {Model: t.TempDir(), Limits: testLimits},
	} {
		if _, err := Open(options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
