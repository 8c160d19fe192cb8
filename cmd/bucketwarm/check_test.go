package main

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
)

func TestTheRemedyOfCheckGivesASafeSet(t *testing.T) {
	t.Chdir(t.TempDir())
	outputOf(t, 0, "simulate --requests 30 -o day.usage.csv --engine vllm-gaudi --max-num-seqs 8 "+
		"--max-num-batched-tokens 512 --max-model-len 2048 --block-size 128 --kv-blocks 100")
	for _, name := range []string{"day.yaml", "other.yaml"} {
		if err := os.WriteFile(name, []byte("buckets: {decode: [[4, 16]]}\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	const changes = " --max-num-seqs 12 --engine-version main --max-slowdown 1.3"
	for _, c := range []struct{ file, flags, remedy string }{
		{"day.yaml", "", "plan day.yaml -o safe.yaml"},
		{"other.yaml", " --usage day.usage.csv", "plan day.usage.csv -o safe.yaml"},
		{"day.yaml", changes, "plan day.yaml --engine-version main --max-num-seqs 12 --max-slowdown 1.3 -o safe.yaml"},
	} {
		var result checkResult
		if err := json.Unmarshal([]byte(outputOf(t, 1, "check --json "+c.file+c.flags)), &result); err != nil {
			t.Fatal(err)
		}
		remedy := strings.TrimPrefix(result.Remedy.Command, "bucketwarm ")
		if remedy != c.remedy {
			t.Errorf("the remedy is %q, want %q", remedy, c.remedy)
		}
		outputOf(t, 0, remedy)
		outputOf(t, 0, "check safe.yaml"+c.flags)
	}
}
