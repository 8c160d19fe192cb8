package sglang

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	listrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

// Apply replaces the user's lists and maximums. The rules keep ours within them.
func (d deployment) Apply(
	ctx context.Context, cmd cmdline.Command, given bucketing.Rules, buckets bucketing.Set,
) (cmdline.Command, bucketing.Set, error) {
	rules, ok := given.(*listrules.Rules)
	if !ok {
		return cmdline.Command{}, nil, fmt.Errorf("the rules of %s do not suit SGLang", given.Engine())
	}
	if err := d.CheckTakesList(); err != nil {
		return cmdline.Command{}, nil, err
	}
	installed := installedListFlags(ctx, cmd)
	if installed[decodeFlags.list] == "" {
		return cmdline.Command{}, nil, engines.Unsupported("this SGLang is too old to take a list of batch sizes")
	}

	held, _ := rules.Load(buckets)
	replaced := []phaseFlags{decodeFlags, prefillFlags}
	if installed[prefillFlags.list] == "" || len(held.Phase(bucketing.Prefill)) == 0 {
		held = held.Phase(bucketing.Decode)
		replaced = []phaseFlags{decodeFlags}
	}
	cmd = withoutSizes(cmd, replaced)
	for _, arg := range rules.Args(held) {
		cmd = cmd.WithArgs(cmp.Or(installed[arg], arg))
	}
	return cmd, held, nil
}

// withoutSizes removes the lists and maximums of some phases, from flags and from JSON.
func withoutSizes(cmd cmdline.Command, phases []phaseFlags) cmdline.Command {
	flags, _ := cmdline.Parse(cmd.Args, spellings) // read has reported a bad file
	graphs := flags.Object(graphsFlag)
	names := []string{graphsFlag}
	for _, p := range phases {
		names = append(names, p.list, p.ceiling)
		if config := p.config(flags); len(config) > 0 {
			delete(config, "bs")
			delete(config, "max_bs")
			graphs[p.phase.String()] = cmdline.Encode(config)
		}
	}
	cmd = flags.Without(cmd, names...)
	if len(graphs) > 0 {
		cmd = cmd.WithArgs(graphsFlag, string(cmdline.Encode(graphs)))
	}
	return cmd
}

// installedListFlags maps the flag for each list to its name in the installed version. A list that
// this version lacks is left out.
func installedListFlags(ctx context.Context, cmd cmdline.Command) map[string]string {
	text := argumentsSource(cmd)
	mentions := func(flag string) bool { return strings.Contains(text, strings.TrimPrefix(flag, "--")) }
	if !mentions(decodeFlags.oldList) {
		text = helpText(ctx, cmd)
	}
	switch {
	case mentions(decodeFlags.list) || !mentions("--cuda-graph"): // if nothing is known, assume the newest
		return map[string]string{decodeFlags.list: decodeFlags.list, prefillFlags.list: prefillFlags.list}
	case mentions(prefillFlags.oldList):
		return map[string]string{decodeFlags.list: decodeFlags.oldList, prefillFlags.list: prefillFlags.oldList}
	case mentions(decodeFlags.oldList):
		return map[string]string{decodeFlags.list: decodeFlags.oldList}
	}
	return nil
}

// argumentsSource is the Python file that declares SGLang's flags, with dashes for underscores. It
// is empty if the file cannot be found.
func argumentsSource(cmd cmdline.Command) string {
	for _, path := range cmd.Installed("sglang", "sglang/srt/server_args.py") {
		if source, err := os.ReadFile(path); err == nil {
			return strings.ReplaceAll(string(source), "_", "-")
		}
	}
	return ""
}

const (
	// helpTime allows for Python's imports from a cold disk.
	helpTime     = time.Minute
	maxHelpBytes = 1 << 20
)

// helpText returns the lines with flags that the command prints for --help.
func helpText(ctx context.Context, cmd cmdline.Command) string {
	ctx, cancel := context.WithTimeout(ctx, helpTime)
	defer cancel()
	var text strings.Builder
	log := enginelog.New(logFormat(), enginelog.Options{})
	watch := func(line []byte) (hide bool) {
		log.Line(line)
		facts := log.Facts()
		switch {
		case facts.Model != "" || facts.Ready: // a script has dropped the flag, and is starting the server
			cancel()
		case strings.Contains(string(line), "--") && text.Len() < maxHelpBytes:
			text.Write(line)
		}
		return true
	}
	child, err := supervisor.Start(supervisor.Command{Args: cmd.WithArgs("--help").Args, Env: cmd.Env, Watch: watch})
	if err != nil {
		return "" // the start itself will report it
	}
	defer context.AfterFunc(ctx, func() { child.Stop(syscall.SIGKILL) })()
	child.Wait()
	return text.String()
}
