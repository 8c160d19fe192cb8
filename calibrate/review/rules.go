package review

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// resolveRules sets the Rules and the Origin of subject.
func (s Settings) resolveRules(subject *Subject, peer Inputs) error {
	if s.Rules != nil {
		subject.use(s.Rules, s.Origin, s.Env)
		return nil
	}
	sources := []configfiles.Origin{subject.File.Origin, peer.File.Origin, subject.Recording.Origin}
	stated := combine(sources...)
	stated.Engine = cmp.Or(stated.Engine, known.ByFileName(subject.FilePath), known.ByFileName(peer.FilePath))

	var running configfiles.Origin
	var err error
	if len(s.Command) > 0 {
		running, s.Env, err = s.readCommand(stated)
		if err != nil {
			return err
		}
		stated.Limits = bucketing.Limits{} // the command has taken those that it leaves open
	}
	origin := s.Origin.Or(running).Or(stated)
	if origin.Engine == "" {
		origin.Engine, err = subject.assumeEngine(origin.Limits)
		if err != nil {
			return err
		}
	}
	origin = withReportedList(origin, s.Origin.Or(running).EngineVersion, sources)
	if s.Env.ListVariables() == nil {
		s.Env, err = storedEnv(s.Env, subject.Inputs, peer)
		if err != nil {
			return err
		}
	}
	rules, err := s.newRules(subject, origin)
	if err != nil {
		return err
	}
	if err := subject.admitDefaultLimits(origin.Limits, rules); err != nil {
		return err
	}
	if origin.Limits.MaxPrefillBatch == 0 && rules.Limits().MaxPrefillBatch == 1 {
		if err := subject.admitSinglePrompts(); err != nil {
			return err
		}
	}
	subject.use(rules, origin, s.Env)
	return nil
}

// storedEnv returns the variables that the first of some files estimated its own list under, or
// fallback if none names any.
func storedEnv(fallback configfiles.Env, files ...Inputs) (configfiles.Env, error) {
	for _, in := range files {
		if in.File.Variables != nil {
			return configfiles.ParseEnv(in.File.Variables)
		}
	}
	return fallback, nil
}

// use sets the Rules, which were made under env, and an Origin that agrees with them.
func (s *Subject) use(rules bucketing.Rules, origin configfiles.Origin, env configfiles.Env) {
	origin.Engine = rules.Engine()
	origin.Limits = rules.Limits()
	// A plan names the release that its own list was estimated for, so that it is judged by the
	// same list when there are newer releases.
	origin.EngineVersion = cmp.Or(bucketing.TraitsOf(rules).Estimate, origin.EngineVersion)
	s.Rules = rules
	s.Origin = origin
	if origin.OwnList == nil {
		s.variables = env.ListVariables()
	}
}

// combine takes each field from the first origin that states it. An origin that states its limits
// has only the modes that it names, such as contiguous_pa, as in [bucketing.DiffLimits]. The own
// list is left out, since it depends on the limits that are in force in the end.
func combine(origins ...configfiles.Origin) configfiles.Origin {
	var combined configfiles.Origin
	for _, origin := range origins {
		if combined.Limits.MaxNumSeqs > 0 {
			origin.Limits = bucketing.Limits{
				MaxNumBatchedTokens: origin.Limits.MaxNumBatchedTokens,
				MaxModelLen:         origin.Limits.MaxModelLen,
				BlockSize:           origin.Limits.BlockSize,
				KVBlocks:            origin.Limits.KVBlocks,
			}
		}
		origin.OwnList = nil
		combined = combined.Or(origin)
	}
	return combined
}

// readCommand describes the engine that s.Command starts, given what the files state. It also returns
// the variables that the engine would see.
func (s Settings) readCommand(stated configfiles.Origin) (configfiles.Origin, configfiles.Env, error) {
	// The files know the engine better than this machine, which is seldom the server.
	command := cmdline.Command{Args: s.Command, Env: os.Environ()}
	expected, err := known.Expect(s.Origin.Engine, command, stated)
	if errors.Is(err, errors.ErrUnsupported) {
		err = fmt.Errorf("no set can be judged under this command: %w", err)
	}
	if err != nil {
		return configfiles.Origin{}, configfiles.Env{}, err
	}
	env, err := configfiles.ParseEnv(command.Inner().Env)
	return expected, env, err
}

// mainLimits are the limits that most engines need.
var mainLimits = []string{"max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size", "kv_blocks"}

// assumeEngine names an engine where nothing does. A file was made under some limits, and to guess
// them would judge it wrongly, so limits are assumed only if there is no file.
func (s *Subject) assumeEngine(limits bucketing.Limits) (string, error) {
	engine := known.ForPlanning
	if err := limits.Require(mainLimits...); err != nil {
		switch {
		case s.File.Buckets != nil:
			return "", fmt.Errorf("%s does not name its engine: give --engine; %w", s.fileName(), err)
		case s.Recording.Usage != nil:
			return "", fmt.Errorf("%s has no origin that names its engine: give --engine; %w", s.usageName(), err)
		}
		engine = known.Builtin
	}
	s.Notes = append(s.Notes, "no engine is named, so the rules are those of "+engine+"; choose with --engine")
	return engine, nil
}

// admitDefaultLimits notes the main limits that rules have filled in. Traffic with no origin may have
// run under any limits, so for that it asks for them.
func (s *Subject) admitDefaultLimits(given bucketing.Limits, rules bucketing.Rules) error {
	var names, flags []string
	for _, name := range mainLimits {
		if given.Require(name) != nil && rules.Limits().Require(name) == nil {
			names = append(names, name)
			flags = append(flags, limitFlag(name))
		}
	}
	switch {
	case names == nil:
	case s.Recording.Usage != nil && s.Recording.Engine == "" && s.File.Engine == "":
		return fmt.Errorf("%s has no origin: %w", s.usageName(), &bucketing.MissingLimitsError{Names: names})
	default:
		s.Notes = append(s.Notes, fmt.Sprintf("using the defaults of %s for %s", rules.Engine(), strings.Join(flags, ", ")))
	}
	return nil
}

// admitSinglePrompts asks for max_prefill_batch if the usage shows that it is not the 1 that was
// assumed. Those prefills would otherwise count as outside the limits, and get no bucket.
func (s *Subject) admitSinglePrompts() error {
	for shape := range s.Recording.Usage {
		if shape.Phase == bucketing.Prefill && shape.Batch > 1 && shape.Blocks == 0 {
			missing := &bucketing.MissingLimitsError{Names: []string{"max_prefill_batch"}}
			return fmt.Errorf("%s has prefills of several prompts: %w", s.usageName(), missing)
		}
	}
	return nil
}

// withReportedList adds to origin the first own list that its engine reported under its limits, and
// in version unless that is empty. Such a list is better than an estimate for the version that some
// other file names.
func withReportedList(origin configfiles.Origin, version string, sources []configfiles.Origin) configfiles.Origin {
	wanted := origin
	wanted.EngineVersion = version
	for _, source := range sources {
		reported := wanted.Or(source)
		if reported.OwnList != nil && reported.Limits == origin.Limits {
			return reported
		}
	}
	return origin
}

// newRules makes the rules for origin. A file or an installed engine may have a version whose own
// list cannot be estimated, and the newest release then stands in for it.
func (s Settings) newRules(subject *Subject, origin configfiles.Origin) (bucketing.Rules, error) {
	rules, err := known.NewRules(origin.Engine, origin.Limits, origin.Defaults(s.Env.Defaults))
	if err == nil || origin.EngineVersion == s.Origin.EngineVersion {
		return rules, err
	}
	origin.EngineVersion = ""
	newest, newestErr := known.NewRules(origin.Engine, origin.Limits, origin.Defaults(s.Env.Defaults))
	if newestErr != nil {
		return nil, newestErr
	}
	subject.Warnings = append(subject.Warnings, fmt.Sprintf("%v; the newest release stands in for it", err))
	return newest, nil
}

// EngineArgs are the flags or the variables that make the engine warm the set, which is or will be
// in the file at path. Some engines need that file, and for them an empty path gives none.
func (s Subject) EngineArgs(path string) []string {
	return append([]string{}, known.Args(s.Rules, s.File.Buckets, path)...)
}

// Usage is the traffic to judge the set on. It is nil if there is none, or if it was recorded on an
// engine whose steps are measured in another way.
func (s Subject) Usage() bucketing.Usage {
	if s.checkUsageKind() != nil {
		return nil
	}
	return s.Recording.Usage
}

func (s Subject) checkUsageKind() error {
	recorder, err := known.Find(s.Recording.Engine)
	if err == nil && recorder.CountsBlocks != bucketing.CountsBlocks(s.Rules) {
		return fmt.Errorf("%s was recorded on %s, whose steps are not measured as those of %s are, so it cannot be used",
			s.usageName(), recorder.Name, s.Rules.Engine())
	}
	return nil
}
