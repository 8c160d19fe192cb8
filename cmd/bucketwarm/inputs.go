package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// addCostFlag offers the choice that [loadCost] makes.
func addCostFlag(cmd *cobra.Command) {
	cmd.Flags().String("cost", "", "cost `FILE`, as fit writes it (default: NAME.cost.yaml beside a bucket file, else the reference cost, an estimate)")
}

// loadCost returns the model in --cost, or else the reference cost, for the block size of limits.
func loadCost(cmd *cobra.Command, limits bucketing.Limits) (*bucketing.CostModel, error) {
	path, _ := cmd.Flags().GetString("cost")
	if path == "" {
		return bucketing.ReferenceCost(limits.BlockSize), nil
	}
	cost, err := configfiles.ReadCost(path, limits.BlockSize)
	if err != nil && !errors.Is(err, os.ErrNotExist) && !fit.IsCostFile(path) {
		err = fmt.Errorf("%w\nIf it has measurements, make a cost file of it first: bucketwarm fit %s -o cost.yaml", err, path)
	}
	return cost, err
}

// costPath is where calibrate saves the cost that it fits for a bucket file.
func costPath(bucketPath string) string {
	return strings.TrimSuffix(bucketPath, filepath.Ext(bucketPath)) + ".cost.yaml"
}

// useCostBeside makes any cost file beside a bucket file the default of --cost, since its plan is
// safe by that cost.
func useCostBeside(cmd *cobra.Command, bucketPath string) error {
	if _, err := os.Stat(costPath(bucketPath)); err == nil && cmd.Flag("cost") != nil && !cmd.Flag("cost").Changed {
		return cmd.Flags().Set("cost", costPath(bucketPath))
	}
	return nil
}

// addOriginFlags binds --engine and the LIMITS flags to flags, for [newRules] or [loadInput].
func addOriginFlags(cmd *cobra.Command, flags *configfiles.Origin) {
	addEngineFlag(cmd, &flags.Engine)
	addLimitFlags(cmd, &flags.Limits)
}

// newRules returns the rules for origin, which is the flags Or what the files say, with the default
// set that the environment selects. It logs whatever it has to assume.
func newRules(cmd *cobra.Command, origin configfiles.Origin) (bucketing.Rules, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return nil, err
	}
	log := newLogger(cmd)
	missing, incomplete := errors.AsType[*bucketing.MissingLimitsError](
		origin.Limits.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size", "kv_blocks"))
	if origin.Engine == "" {
		if origin.Engine = gaudi.Name; incomplete {
			origin.Engine = builtin.Name
		}
		log.Info().Msgf("no engine is named, so the rules are those of %s; choose with --engine", origin.Engine)
	}
	if origin.Engine == builtin.Name && incomplete {
		log.Info().Msgf("using the built-in engine's defaults for --%s", flagName(strings.Join(missing.Names, ", --")))
	}
	return known.NewRules(origin.Engine, origin.Limits, env.Defaults)
}

// input is a bucket file, with its usage if it has any, under the rules that apply to it.
type input struct {
	// file has the buckets that the engine would be given: ranges are expanded under the rules.
	file configfiles.File
	// recording has nil Usage if there is none.
	recording configfiles.Recording
	// origin is the flags, or else what the file says, or else what the usage says.
	origin configfiles.Origin
	rules  bucketing.Rules
}

// loadInput reads a bucket file and the usage at usagePath or, if that is empty, any beside the file.
// It also calls [useCostBeside].
func loadInput(cmd *cobra.Command, flags configfiles.Origin, bucketPath, usagePath string) (in input, err error) {
	if in.file, err = configfiles.ReadFile(bucketPath); err != nil {
		return input{}, err
	}
	path := cmp.Or(usagePath, configfiles.UsagePath(bucketPath))
	if in.recording, err = configfiles.ReadUsage(path); err != nil && (usagePath != "" || !errors.Is(err, os.ErrNotExist)) {
		return input{}, err
	}
	warnOfMismatch(cmd, in.file, bucketPath, in.recording, path)
	if err := useCostBeside(cmd, bucketPath); err != nil {
		return input{}, err
	}
	in.origin = flags.Or(fillOrigin(in.file.Origin, in.recording.Origin)).Or(impliedBy(bucketPath))
	if in.rules, err = newRules(cmd, in.origin); err != nil {
		return input{}, err
	}
	in.file.Buckets, err = bucketsUnder(in.file, in.rules.Limits())
	return in, err
}

// warnOfMismatch logs if a bucket file is to be judged on the usage of another configuration.
func warnOfMismatch(cmd *cobra.Command, file configfiles.File, path string, recording configfiles.Recording, usagePath string) {
	if err := file.Agree(path, recording.Origin, usagePath); err != nil {
		log := newLogger(cmd)
		log.Warn().Msg(err.Error())
	}
}

// fillOrigin takes what one file does not state from another. A file that states its limits has
// only the modes that it names, such as contiguous_pa, as in [bucketing.DiffLimits].
func fillOrigin(own, other configfiles.Origin) configfiles.Origin {
	if l := other.Limits; own.Limits.MaxNumSeqs > 0 {
		other.Limits = bucketing.Limits{MaxNumBatchedTokens: l.MaxNumBatchedTokens, MaxModelLen: l.MaxModelLen,
			BlockSize: l.BlockSize, KVBlocks: l.KVBlocks, MaxCaptureSize: l.MaxCaptureSize}
	}
	return own.Or(other)
}

// impliedBy is what a bucket file's name says: the text format is vllm-gaudi's own.
func impliedBy(path string) configfiles.Origin {
	if strings.EqualFold(filepath.Ext(path), ".txt") {
		return configfiles.Origin{Engine: gaudi.Name}
	}
	return configfiles.Origin{}
}

// readPair reads two bucket files to compare, and the usage at usagePath, if any, for both. What a
// file does not state is taken from the other. The inputs have no rules until [resolvePair].
func readPair(cmd *cobra.Command, flags configfiles.Origin, paths [2]string, usagePath string) (pair [2]input, err error) {
	var recording configfiles.Recording
	if usagePath != "" {
		if recording, err = configfiles.ReadUsage(usagePath); err != nil {
			return pair, err
		}
	}
	for i, path := range paths {
		if pair[i].file, err = configfiles.ReadFile(path); err != nil {
			return pair, err
		}
		warnOfMismatch(cmd, pair[i].file, path, recording, usagePath)
	}
	for i := range pair {
		in := &pair[i]
		stated := fillOrigin(in.file.Origin, pair[1-i].file.Origin)
		in.recording, in.origin = recording, flags.Or(fillOrigin(stated, recording.Origin)).Or(impliedBy(paths[0])).Or(impliedBy(paths[1]))
		if in.file.Buckets, err = (configfiles.Env{}).Buckets(in.file, flags.Or(stated).Limits); err != nil {
			return pair, err
		}
	}
	return pair, nil
}

// resolvePair gives each input its rules.
func resolvePair(cmd *cobra.Command, pair *[2]input) (err error) {
	if pair[0].rules, err = newRules(cmd, pair[0].origin); err != nil {
		return err
	}
	if pair[1].rules = pair[0].rules; !pair[1].origin.Equal(pair[0].origin) {
		pair[1].rules, err = newRules(cmd, pair[1].origin)
	}
	return err
}

// bucketsUnder returns the buckets that an engine with these limits, started from this
// environment, would take from file.
func bucketsUnder(file configfiles.File, limits bucketing.Limits) (bucketing.Set, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return nil, err
	}
	return env.Buckets(file, limits)
}
