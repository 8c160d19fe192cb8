package review

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Remedy is how to get a safe set in place of a file's.
type Remedy struct {
	// Advice is a sentence that leads up to Command, which is a line for a shell.
	Advice  string `json:"advice"`
	Command string `json:"command"`
}

// Remedy gives the command that plans a safe set under the subject's engine, limits and criteria.
// It writes a new file, since the old one may be a person's own.
func (s Subject) Remedy() Remedy {
	remedy := Remedy{Advice: "Plan a safe one from its traffic:"}
	input := s.UsagePath
	stated := s.Recording.Origin
	statedBound := bucketing.DefaultMaxSlowdown
	switch {
	case s.UsagePath == "" || s.Usage().Steps() == 0:
		remedy.Advice = "Plan a safe one from a usage table or a trace of its traffic:"
		input = "TRAFFIC"
		stated = configfiles.Origin{}
	case s.FilePath != "" && s.UsagePath == configfiles.UsagePath(s.FilePath):
		input = s.FilePath
		stated = combine(s.File.Origin, s.Recording.Origin)
		statedBound = s.File.Criteria.For(s.Rules).MaxSlowdown
	}

	wanted := s.Origin
	wanted.EngineVersion = cmp.Or(s.settings.Origin.EngineVersion, s.File.EngineVersion)
	words := append([]string{"bucketwarm", "plan", quote(input)}, originFlags(wanted, stated)...)
	if s.settings.CostPath != "" {
		words = append(words, "--cost", quote(s.settings.CostPath))
	}
	if s.Criteria.MaxSlowdown != statedBound {
		words = append(words, fmt.Sprintf("--max-slowdown %g", s.Criteria.MaxSlowdown))
	}
	remedy.Command = strings.Join(append(words, "-o", "safe.yaml"), " ")
	return remedy
}

// originFlags are the flags that turn the origin stated into wanted.
func originFlags(wanted, stated configfiles.Origin) []string {
	var flags []string
	if wanted.Engine != stated.Engine {
		flags = append(flags, "--engine", wanted.Engine)
	}
	if wanted.EngineVersion != stated.EngineVersion && wanted.OwnList == nil && wanted.EngineVersion != "" {
		flags = append(flags, "--engine-version", quote(wanted.EngineVersion))
	}
	statedFields := stated.Limits.Fields()
	for i, field := range wanted.Limits.Fields() {
		if *field.Value != *statedFields[i].Value && *field.Value != 0 {
			flags = append(flags, limitFlag(field.Name), strconv.Itoa(*field.Value))
		}
	}
	if wanted.Limits.ContiguousPA && !stated.Limits.ContiguousPA {
		flags = append(flags, "--contiguous-pa")
	}
	if mode := wanted.Limits.GraphMode; mode != stated.Limits.GraphMode && mode != "" {
		flags = append(flags, "--graph-mode", string(mode))
	}
	return flags
}

func limitFlag(name string) string { return "--" + strings.ReplaceAll(name, "_", "-") }

var plainWord = regexp.MustCompile(`^[\w./+-]+$`)

// quote makes text one word of a shell.
func quote(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
