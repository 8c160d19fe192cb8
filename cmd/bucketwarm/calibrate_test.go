package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/trial"
)

func TestCalibrateRunsTheLoopOnAWrappedEngine(t *testing.T) {
	for _, engine := range []string{"vllm-gaudi", "vllm", "sglang"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			engineFlags := "serve tiny --max-num-seqs 8 --max-num-batched-tokens 512 --max-model-len 1024"
			if engine == "sglang" {
				engineFlags = "--model-path tiny"
			}
			args := "calibrate --compare --json --engine " + engine +
				" --requests 6 --concurrency 1 --random-input-len 50 --random-output-len 4" +
				" -- standin " + engineFlags + " --port " + unusedPort(t)
			cmd := exec.Command("bucketwarm", strings.Fields(args)...)
			scratch := t.TempDir()
			var log strings.Builder
			cmd.Dir, cmd.Stderr = t.TempDir(), &log
			cmd.Env = append(os.Environ(), "STANDIN="+engine, "STANDIN_THEN=serve", "BUCKETWARM_STATE_DIR="+scratch)
			output, err := cmd.Output()
			var r trial.Result
			if err != nil || json.Unmarshal(output, &r) != nil {
				t.Fatalf("%v\n%s\n%s", err, output, &log)
			}

			file, err := configfiles.ReadFile(filepath.Join(cmd.Dir, "buckets.yaml"))
			if err != nil || !file.Planned || file.Engine != engine {
				t.Errorf("wrote %+v: %v", file, err)
			}
			for _, m := range []trial.Measured{r.Recording, r.Calibrated, *r.Default, *r.Repeated} {
				if m.Requests != 3 || m.Failed != 0 || m.Steps != 12 || m.RuntimeCompiles != 0 {
					t.Errorf("want 3 requests of 4 steps in each run:\n%s\n%s", output, &log)
				}
			}
			if left, _ := os.ReadDir(scratch); r.Calibrated.Graphs != len(file.Buckets) || len(left) > 0 {
				t.Errorf("warmed %d graphs of %d, and left %v", r.Calibrated.Graphs, len(file.Buckets), left)
			}
		})
	}
}
