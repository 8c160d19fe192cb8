// Package review judges bucket files and plans new ones. It is what the commands check, diff, plan
// and report do, for programs.
//
// [Settings.Open] reads a bucket file, a usage table or both into a [Subject]. [Subject.Assess] then
// gives the verdict, and [Subject.Plan] a new set, which [Plan.Write] saves.
//
// # Precedence
//
// The engine, its limits and its version come from the first of these that states them: the
// [Settings], the engine's command, the bucket file, the usage table. The engine's own list is the
// first that was reported under those limits. If there is none, it is an estimate, by the
// bucket variables that are set or else by those that the file was made under.
//
// The cost and the bound come from the settings, then the bucket file, then the times in the usage
// table. With none of these, a set must hold for every plausible device. Recorded times come
// before the file's cost only for a new plan.
package review

import (
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// Settings are what the caller states, as a command's flags do. They win over every file. The zero
// value leaves everything to the files.
type Settings struct {
	// Origin has the engine, its version and its limits, as far as the caller knows them.
	Origin configfiles.Origin
	// Command is the engine's command line, if there is one. It is never run. It is read with this
	// process's environment, which then takes the place of Env in an estimate.
	Command []string
	// Rules are those of an engine at hand. If they are set, they alone give the engine, the limits
	// and the own list, and Origin only describes the engine in a new plan.
	Rules bucketing.Rules
	// Env has the variables that shape an estimate of the own list, and a file of ranges.
	Env configfiles.Env

	// Criteria may give the cost, the bound or both. CostPath names a cost file to use if they have
	// no cost.
	Criteria bucketing.Criteria
	CostPath string
}

// Subject is a set and its traffic, with everything that it takes to judge them.
type Subject struct {
	// Inputs has the buckets that the engine would be given: ranges are expanded under the Rules.
	Inputs
	Rules bucketing.Rules
	// Origin describes the engine of the Rules, as a file made for it would.
	Origin configfiles.Origin
	// Criteria are what the file is judged by, and PlanCriteria what a new plan is made by. Both have
	// a cost and a bound.
	Criteria, PlanCriteria bucketing.Criteria
	// Notes say what had to be assumed, and Warnings where the inputs disagree.
	Notes, Warnings []string

	settings Settings
	// variables shaped the estimate of the own list.
	variables []string
}

// Open is [Read] and then [Settings.Resolve].
func (s Settings) Open(filePath, usagePath string) (Subject, error) {
	inputs, err := Read(filePath, usagePath)
	if err != nil {
		return Subject{}, err
	}
	return s.Resolve(inputs)
}

// Resolve finds the rules and the criteria that apply to inputs. If limits are missing, the error
// wraps a [*bucketing.MissingLimitsError]. If the engine is in a mode that is not modelled, it wraps
// [errors.ErrUnsupported].
func (s Settings) Resolve(inputs Inputs) (Subject, error) { return s.resolve(inputs, Inputs{}) }

// resolve takes what the bucket file does not state from peer, a file that it is compared with.
func (s Settings) resolve(inputs, peer Inputs) (Subject, error) {
	subject := Subject{Inputs: inputs, settings: s}
	subject.Warnings = slices.Concat(inputs.File.Warnings, inputs.Recording.Warnings)
	if err := s.resolveRules(&subject, peer); err != nil {
		return Subject{}, err
	}
	if err := s.resolveCriteria(&subject, peer); err != nil {
		return Subject{}, err
	}
	buckets, err := s.Env.Buckets(inputs.File, subject.Rules.Limits())
	if err != nil {
		return Subject{}, err
	}
	subject.File.Buckets = buckets
	if err := inputs.File.Agree(inputs.fileName(), inputs.Recording.Origin, inputs.usageName()); err != nil {
		subject.Warnings = append(subject.Warnings, err.Error())
	}
	if err := subject.checkUsageKind(); err != nil {
		subject.Warnings = append(subject.Warnings, err.Error())
	}
	if known.ByFileName(inputs.FilePath) == subject.Rules.Engine() && inputs.oddEncoding {
		subject.Warnings = append(subject.Warnings, fmt.Sprintf("given %s directly, the engine crashes on its encoding: "+
			"load it through run, or rewrite it with convert", inputs.FilePath))
	}
	return subject, nil
}
