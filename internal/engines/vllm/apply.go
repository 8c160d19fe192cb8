package vllm

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// Apply replaces the user's lists and maximums, since vLLM refuses one that is given twice and a
// maximum that is not the end of the list. The rules keep ours within them.
func (d deployment) Apply(
	_ context.Context, cmd cmdline.Command, given bucketing.Rules, buckets bucketing.Set,
) (cmdline.Command, bucketing.Set, error) {
	rules, ok := given.(*listrules.Rules)
	if !ok {
		return cmdline.Command{}, nil, fmt.Errorf("the rules of %s do not suit vLLM", given.Engine())
	}
	if err := d.checkTakesList(cmd, rules); err != nil {
		return cmdline.Command{}, nil, err
	}
	flags, _ := cmdline.Parse(cmd.Args, spellings) // read has reported a bad file
	config := flags.Object(compilationFlag)
	held := withCompileSizes(rules, buckets, config.Numbers("compile_sizes"))
	sizes := rules.Sizes(held)
	if len(sizes) == 0 {
		return cmdline.Command{}, nil, engines.Unsupported("vLLM can capture none of the buckets")
	}

	edited := maps.Clone(config)
	maps.DeleteFunc(edited, func(key string, _ json.RawMessage) bool { return slices.Contains(sizeKeys, key) })
	args := rules.Args(held)
	if rules.Separate() {
		// A second --compilation-config would replace the user's, so our lists go into theirs.
		maps.Copy(edited, cmdline.ParseObject([]byte(args[1])))
		args = nil
	}
	if rules.Separate() || len(edited) < len(config) {
		cmd = withConfig(cmd, flags, edited)
	} else {
		cmd = flags.Without(cmd, sizesFlag, maxSizeFlag)
	}
	if flags.InFile(maxSizeFlag) { // it cannot be removed, only overridden
		cmd = cmd.WithArgs(maxSizeFlag, strconv.Itoa(slices.Max(sizes)))
	}
	return cmd.WithArgs(args...), held, nil
}

// checkTakesList says why vLLM must keep its own list whatever its mode, or returns nil.
func (d deployment) checkTakesList(cmd cmdline.Command, rules *listrules.Rules) error {
	release, tooOld := cmd.InstalledBefore("vllm", cmdline.Version{0, 11, 1})
	config := d.flags.Object(compilationFlag)
	hasPhaseList := slices.ContainsFunc(phaseKeys, func(key string) bool { return config[key] != nil })
	switch {
	case tooOld:
		return engines.Unsupported(fmt.Sprintf("vLLM %v has no %s: that takes 0.11.1 or later", release, sizesFlag))
	case quietingVariable(cmd) != "":
		return engines.Unsupported(quietingVariable(cmd) + " hides which sizes vLLM keeps: unset it")
	case d.flags.Number("--nnodes") > 1 || d.flags.Has("--headless"):
		return engines.ErrSeveralHosts
	case hasPhaseList && !rules.Separate() && rules.Limits().GraphMode != bucketing.MixedGraphs:
		return engines.Unsupported("the command sets sizes for one phase, and the file is for a vLLM with one list: " +
			"record again")
	case rules.Separate() && (d.flags.InFile(sizesFlag) || d.flags.InFile(maxSizeFlag)):
		return engines.Unsupported("the --config file sets one list for both phases: " +
			"move that to the command line, or remove it")
	}
	return nil
}

// withCompileSizes loads buckets, with the sizes that the user has vLLM compile for. vLLM refuses
// such a size if a step of that size would be padded.
func withCompileSizes(rules *listrules.Rules, buckets bucketing.Set, compileSizes []int) bucketing.Set {
	largest := slices.Max(append(rules.Sizes(buckets), 0))
	for _, size := range compileSizes {
		if size < largest {
			buckets = buckets.Union(bucketing.Set{bucketing.SizeBucket(bucketing.Prefill, size)})
		}
	}
	held, _ := rules.Load(buckets)
	return held
}

// withConfig replaces every use of [compilationFlag], and removes the flags for the one list.
func withConfig(cmd cmdline.Command, flags cmdline.Flags, config cmdline.Object) cmdline.Command {
	// -O with a level is another option, which shares a name with an old spelling.
	flags = slices.DeleteFunc(slices.Clone(flags), func(flag cmdline.Flag) bool {
		return flag.Name == compilationFlag && len(flag.Path) == 0 &&
			len(flag.Values) > 0 && !strings.Contains(flag.Values[0], "{")
	})
	cmd = flags.Without(cmd, sizesFlag, maxSizeFlag, compilationFlag)
	return cmd.WithArgs(compilationFlag, string(cmdline.Encode(config)))
}

func (d deployment) Started(facts enginelog.Facts, expected bucketing.Limits, applied bool) engines.Report {
	limits := facts.Limits.Or(d.settings.Limits).Or(expected)
	if facts.Settings[modeSetting] != "" {
		// The log is the last word on what is off. A file may be from before that changed.
		limits.GraphMode = facts.Limits.GraphMode
		limits.SpeculativeTokens = facts.Limits.SpeculativeTokens
		limits.SizeMultiple = facts.Limits.SizeMultiple
	}
	report := engines.Report{
		Model:   facts.Model,
		Version: cmp.Or(facts.Version, d.settings.Version),
		Limits:  withUsualSequences(limits, facts.FullGraphs),
	}
	captured, err := capturedGraphs(facts, report.Limits)
	switch {
	case err != nil:
		report.Unmodelled = err
	case !applied:
		report.OwnList = captured
	}
	return report
}

// capturedGraphs returns the buckets of the lists that vLLM has logged. The error says why the rules
// cannot account for what it has captured.
func capturedGraphs(facts enginelog.Facts, limits bucketing.Limits) (bucketing.Set, error) {
	if _, err := graphMode(cmp.Or(facts.Settings[modeSetting], "FULL_AND_PIECEWISE")); err != nil {
		return nil, err
	}
	if len(facts.Listed) == 0 {
		return nil, engines.Unsupported("vLLM has not logged its capture sizes")
	}
	rules, err := listrules.New(limits, bucketing.Defaults{OwnList: facts.Listed, Version: facts.Version})
	if err != nil {
		return nil, err
	}
	if loggedDecodes := len(facts.Listed.Phase(bucketing.Decode)) > 0; loggedDecodes != rules.Separate() {
		return nil, engines.Unsupported("vLLM has not logged the lists that its version should have")
	}
	// There may be more full graphs than buckets, as with LoRA. Fewer mean that some decodes lost theirs.
	decodes := len(bucketing.Graphs(rules, rules.Default()).Phase(bucketing.Decode))
	if facts.FullGraphs > 0 && facts.FullGraphs < decodes {
		reason := fmt.Sprintf("vLLM has captured %d full graphs, where its sizes should give %d", facts.FullGraphs, decodes)
		return nil, engines.Unsupported(reason)
	}
	return rules.Default(), nil
}
