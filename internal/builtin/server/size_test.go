package server

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
)

func TestLimitsComeFromFlagsThenTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.yaml")
	const file = "limits: {max_num_seqs: 7, block_size: 32}\nbuckets: {decode: [[1, 1]]}\n"
	if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	flags := decoder.Options{Limits: bucketing.Limits{BlockSize: 16}}
	got := must(chooseSize(configFor("VLLM_HPU_BUCKET_CFG="+path).Env, flags)).limits
	if got.MaxNumSeqs != 7 || got.BlockSize != 16 || got.MaxModelLen != 8192 {
		t.Errorf("got %+v", got)
	}
}

func TestKVBlocksFallAsSequencesGrow(t *testing.T) {
	const limit = 32 << 20
	sizeFor := func(seqs int) (size, error) {
		options := decoder.Options{MemoryLimit: limit, Limits: bucketing.Limits{MaxNumSeqs: seqs}}
		return chooseSize(configFor().Env, options)
	}
	few := must(sizeFor(8))
	many := must(sizeFor(2048))
	if many.limits.KVBlocks >= few.limits.KVBlocks {
		t.Errorf("sizes %+v and %+v", few, many)
	}
	for _, s := range []size{few, many} {
		if s.graphBytes < limit/10 || s.graphBytes > limit/10+s.model.BlockBytes {
			t.Errorf("the graphs do not get a tenth in %+v", s)
		}
	}
	if _, err := sizeFor(60000); !errors.Is(err, device.ErrOutOfMemory) {
		t.Errorf("got %v", err)
	}
}
