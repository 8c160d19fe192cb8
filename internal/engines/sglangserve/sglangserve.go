// Package sglangserve reads what the flags and the log of SGLang's server mean on any device. SGLang
// and SGLang-JAX share it.
package sglangserve

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// Flags of the server that both engines read.
const (
	RequestsFlag = "--max-running-requests"
	ChunkFlag    = "--chunked-prefill-size"
	RanksFlag    = "--dp-size"

	intervalFlag = "--decode-log-interval"
)

// Spellings returns those of the flags that [Read] reads, and of any more.
func Spellings(more ...string) cmdline.Spellings {
	return cmdline.Spelled(append([]string{
		"--config", "--model-path --model", "--host", "--port", "--nnodes", "--log-level", intervalFlag,
		RequestsFlag, ChunkFlag, "--context-length", "--page-size",
		"--tp-size --tensor-parallel-size --tp", RanksFlag + " --data-parallel-size --dp",
		"--speculative-algorithm", "--speculative-num-draft-tokens",
	}, more...)...)
}

// LimitFlags returns the entries of [engines.Definition.LimitFlags] that both engines have.
func LimitFlags() map[string]string {
	return map[string]string{
		"max_num_seqs":           RequestsFlag,
		"max_num_batched_tokens": ChunkFlag,
		"max_model_len":          "--context-length",
		"block_size":             "--page-size",
		"speculative_tokens":     "--speculative-num-draft-tokens",
	}
}

// SavedFiles says how to import the server's log.
var SavedFiles = engines.SavedFiles{
	Advice: "start the engine with --decode-log-interval 1 at --log-level info, and save its standard error",
	Steps:  engines.Channel{Name: "step lines"},
}

// Server is a command line of the server. An engine's deployment embeds it, and adds to Given.
type Server struct {
	Flags cmdline.Flags
	// Given are the settings that the command line shows.
	Given engines.Settings

	spellings cmdline.Spellings
}

// Read parses a command line. The error is as for [cmdline.Parse].
func Read(cmd cmdline.Command, spellings cmdline.Spellings) (Server, error) {
	flags, err := cmdline.Parse(cmd.Args, spellings)
	given := engines.Settings{
		Model: enginelog.ModelName(flags.Text("--model-path")),
		URL:   flags.ServerURL("30000"),
		Limits: bucketing.Limits{
			MaxNumSeqs:          flags.Number(RequestsFlag),
			MaxNumBatchedTokens: flags.Number(ChunkFlag),
			MaxModelLen:         flags.Number("--context-length"),
			BlockSize:           flags.Number("--page-size"),
		},
	}
	if flags.Has("--speculative-algorithm") {
		given.Limits.SpeculativeTokens = cmp.Or(flags.Number("--speculative-num-draft-tokens"), 1)
	}
	return Server{Flags: flags, Given: given, spellings: spellings}, err
}

// Settings implements [engines.Deployment].
func (s Server) Settings() engines.Settings { return s.Given }

// SizingCommand implements [engines.Deployment].
func (s Server) SizingCommand(cmd cmdline.Command, maxNumSeqs int) cmdline.Command {
	return cmd.WithFlag(s.spellings, RequestsFlag, strconv.Itoa(maxNumSeqs))
}

// KVCache implements [engines.Deployment]. It gives no limit on a step's tokens, since the server's
// is on prefills alone.
func (s Server) KVCache(facts enginelog.Facts) engines.KVCache {
	pageSize := cmp.Or(facts.Limits.BlockSize, s.Given.Limits.BlockSize, 1)
	return engines.KVCache{Blocks: facts.KVTokens / pageSize, BlockSize: pageSize}
}

// Record implements [engines.ByFlags]. It has every decode logged, and hides those that the user
// would not have seen.
func (s Server) Record(cmd cmdline.Command) (cmdline.Command, enginelog.Options, error) {
	if s.isQuiet() {
		return cmd, enginelog.Options{}, errors.New("--log-level silences the engine's steps: set it to info while recording")
	}
	options := enginelog.Options{
		DecodeLogInterval: 1,
		HideSteps:         true,
		ShowDecodeEvery:   cmp.Or(s.Flags.Number(intervalFlag), usualDecodeLogInterval),
	}
	return cmd.WithFlag(s.spellings, intervalFlag, "1"), options, nil
}

// CheckTakesList says why the server must keep its own list whatever its mode, or returns nil.
func (s Server) CheckTakesList() error {
	switch {
	case s.isQuiet():
		return engines.Unsupported("--log-level hides which sizes the engine keeps: set it to info")
	case s.Flags.Number("--nnodes") > 1:
		return engines.ErrSeveralHosts
	}
	return nil
}

func (s Server) isQuiet() bool {
	return !slices.Contains([]string{"", "info", "debug"}, strings.ToLower(s.Flags.Text("--log-level")))
}
