package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// BenchmarkCommands times each command as a process, on an hour of synthetic traffic and on ten.
func BenchmarkCommands(b *testing.B) {
	for _, scale := range []int{1, 10} {
		dir := b.TempDir()
		limits := fmt.Sprintf(" --engine vllm-gaudi --max-num-seqs 128 --max-num-batched-tokens 2048"+
			" --max-model-len %d --block-size 128 --kv-blocks 3584", 8192*scale)
		traffic := fmt.Sprintf(" --requests %d --seed 7", 18_000*scale)
		run := func(b *testing.B, line string) {
			cmd := exec.Command("bucketwarm", strings.Fields(line)...)
			cmd.Dir = dir
			output, err := cmd.CombinedOutput()
			if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != int(exitNegative)) {
				b.Fatalf("%s: %v\n%s", line, err, output)
			}
		}
		log := strings.Repeat("INFO [loggers.py:182] Engine 000: Iteration(1): 0 context requests, 0 context tokens, "+
			"9 generation requests, 9 generation tokens, iteration elapsed time: 7.18 ms\n", 100_000*scale)
		if err := os.WriteFile(filepath.Join(dir, "server.log"), []byte(log), 0o600); err != nil {
			b.Fatal(err)
		}
		run(b, "simulate -o other.usage.csv --speed 1.1"+traffic+limits)
		for _, line := range []string{ // each may need the files of those before it
			"version",
			"devices",
			"buckets -o default.yaml" + limits,
			"convert default.yaml default.txt",
			"simulate -o day.usage.csv" + traffic + limits,
			"merge day.usage.csv other.usage.csv -o both.usage.csv",
			"plan day.usage.csv -o day.yaml",
			"check day.yaml",
			"diff default.txt day.yaml --usage day.usage.csv",
			"report day.yaml -o day.html",
			"import --engine vllm server.log -o log.usage.csv",
		} {
			run(b, line)
			b.Run(fmt.Sprintf("%s/%dx", strings.Fields(line)[0], scale), func(b *testing.B) {
				for b.Loop() {
					run(b, line)
				}
			})
		}
	}
}
