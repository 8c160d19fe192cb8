// Package builtin describes the engine of bucketwarm serve. It reads bucketwarm's variables itself,
// so a wrapper only supervises it.
package builtin

import (
	"encoding/json"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	rules "github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// Definition is the built-in engine.
var Definition = engines.Definition{
	Name:         rules.Name,
	NewRules:     engines.Rules(rules.New),
	CountsBlocks: true,
	Starts:       func(cmd cmdline.Command) bool { return cmd.Runs("bucketwarm") && slices.Contains(cmd.Args, "serve") },
	Read:         read,
	LogFormat: func() enginelog.Format {
		return enginelog.Format{Rules: []enginelog.Rule{enginelog.On(`"kv_blocks"`, readLimits)}}
	},
}

// readLimits reads a line of JSON that names limits as bucket files do.
func readLimits(s *enginelog.State, line, _ []byte) {
	var limits bucketing.Limits
	if json.Unmarshal(line, &limits) == nil {
		s.Learn(limits)
	}
}

type deployment struct{ url string }

func read(cmd cmdline.Command) (engines.Deployment, error) {
	flags, err := cmdline.Parse(cmd.Args, nil)
	return deployment{url: flags.ServerURL("")}, err
}

func (d deployment) Settings() engines.Settings { return engines.Settings{URL: d.url} }

func (deployment) Expect(file bucketing.Limits) bucketing.Limits { return file }

func (deployment) SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command {
	return cmd.WithArgs("--max-num-seqs", strconv.Itoa(maxNumSeqs), "--port", "0").WithEnv("VLLM_SKIP_WARMUP=true")
}

func (deployment) KVCache(facts enginelog.Facts) engines.KVCache {
	limits := facts.Limits
	return engines.KVCache{Blocks: limits.KVBlocks, BlockSize: limits.BlockSize, StepTokens: limits.MaxNumBatchedTokens}
}
