// Package vllmserve reads what the flags and the log of vLLM's server mean on any device. The
// engines that are built on that server share it.
package vllmserve

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/logtext"
)

// Starts reports whether a command starts vLLM's server.
func Starts(cmd cmdline.Command) bool { return cmd.Runs("vllm") || cmd.RunsModule("vllm") }

// Spellings returns those of the flags that [Read] reads, and of any more.
func Spellings(more ...string) cmdline.Spellings {
	return cmdline.Spelled(append([]string{
		"--config", "--model", "--host", "--port",
		"--max-num-seqs", "--max-num-batched-tokens", "--max-model-len", "--block-size", "--num-gpu-blocks-override",
		"--speculative-config -sc", "--spec-tokens", "--spec-method", "--spec-model",
		"--tensor-parallel-size -tp", "--data-parallel-size -dp", "--enforce-eager",
	}, more...)...)
}

// Read parses a command line, and returns its flags and the settings that they give.
func Read(cmd cmdline.Command, names cmdline.Spellings) (cmdline.Flags, engines.Settings, error) {
	flags, err := cmdline.Parse(cmd.Args, names)
	if err != nil {
		return nil, engines.Settings{}, err
	}
	model := flags.Text("--model")
	if i := slices.Index(cmd.Args, "serve"); i >= 0 && i+1 < len(cmd.Args) && !cmdline.IsFlag(cmd.Args[i+1]) {
		model = cmd.Args[i+1]
	}
	drafts := cmdline.ParseNumber(flags.Object("--speculative-config").Text("num_speculative_tokens"))
	return flags, engines.Settings{
		Model: enginelog.ModelName(model),
		URL:   flags.ServerURL("8000"),
		Limits: bucketing.Limits{
			MaxNumSeqs:          flags.Number("--max-num-seqs"),
			MaxNumBatchedTokens: flags.Number("--max-num-batched-tokens"),
			MaxModelLen:         flags.Number("--max-model-len"),
			BlockSize:           flags.Number("--block-size"),
			KVBlocks:            flags.Number("--num-gpu-blocks-override"),
			SpeculativeTokens:   cmp.Or(flags.Number("--spec-tokens"), drafts),
		},
	}, nil
}

// LogRules read the lines of the server itself.
var LogRules = []enginelog.Rule{
	enginelog.On("non-default args: {", readArguments),
	enginelog.On("Using max model len ", func(s *enginelog.State, _, rest []byte) {
		s.Learn(bucketing.Limits{MaxModelLen: logtext.Number(rest)})
	}),
	enginelog.On("enabled with max_num_batched_tokens=", func(s *enginelog.State, _, rest []byte) {
		s.Learn(bucketing.Limits{MaxNumBatchedTokens: logtext.Number(rest)})
	}),
	enginelog.On("with config: model=", readConfig),
	enginelog.On("Application startup complete", func(s *enginelog.State, _, _ []byte) { s.Facts.Ready = true }),
	enginelog.RejectedFlags,
}

func readArguments(s *enginelog.State, _, rest []byte) {
	s.Learn(bucketing.Limits{
		MaxNumSeqs:          logtext.NumberAfter(rest, "'max_num_seqs': "),
		MaxNumBatchedTokens: logtext.NumberAfter(rest, "'max_num_batched_tokens': "),
		MaxModelLen:         logtext.NumberAfter(rest, "'max_model_len': "),
		BlockSize:           logtext.NumberAfter(rest, "'block_size': "),
	})
}

func readConfig(s *enginelog.State, _, rest []byte) {
	model, _ := logtext.Between(rest, "'", "'")
	s.Facts.Model = enginelog.ModelName(string(model))
	s.Learn(bucketing.Limits{
		MaxModelLen:       logtext.NumberAfter(rest, " max_seq_len="),
		SpeculativeTokens: logtext.NumberAfter(rest, "num_spec_tokens="),
	})
	// The last range that is compiled ends at the token limit.
	if ends, found := logtext.Between(rest, "'compile_ranges_endpoints': [", "]"); found {
		s.Learn(bucketing.Limits{MaxNumBatchedTokens: slices.Max(logtext.AppendNumbers([]int{0}, ends))})
	}
}

var totalsPattern = regexp.MustCompile(`^(\d+) secs, \w+ (\S+) ([KMGT]?)i?B`)

// ReadWarmupTotals is the rule for a line that ends like "49 secs, allocated 14.19 GiB".
func ReadWarmupTotals(s *enginelog.State, _, rest []byte) {
	match := totalsPattern.FindSubmatch(rest)
	if match == nil {
		return
	}
	s.Facts.WarmupSeconds = float64(logtext.Number(match[1]))
	if size := logtext.ByteSize(match[2], match[3]); size > 0 {
		s.Facts.GraphBytes = size
	}
}
