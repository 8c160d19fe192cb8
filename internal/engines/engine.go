// Package engines says what bucketwarm needs to know about an engine. Each folder below it describes
// one engine, and package known lists them.
package engines

import "github.com/bucketwarm/bucketwarm/bucketing"

// Definition is one engine.
type Definition struct {
	// Name is the engine's name in files and flags.
	Name string
	// NewRules returns its rules. If it needs more limits, the error is a
	// [*bucketing.MissingLimitsError]. For a mode that is not modelled it wraps [errors.ErrUnsupported].
	NewRules func(bucketing.Limits, bucketing.Defaults) (bucketing.Rules, error)
	// CountsBlocks is [bucketing.CountsBlocks] for callers that have no limits to make rules from.
	// Usage that was recorded on an engine that counts blocks means nothing to one that does not.
	CountsBlocks bool
	// FileExtension, such as ".txt", marks the bucket file format that is this engine's own.
	FileExtension string
}

// Rules adapts the constructor of some rules to [Definition.NewRules].
func Rules[R bucketing.Rules](
	construct func(bucketing.Limits, bucketing.Defaults) (R, error),
) func(bucketing.Limits, bucketing.Defaults) (bucketing.Rules, error) {
	return func(limits bucketing.Limits, defaults bucketing.Defaults) (bucketing.Rules, error) {
		rules, err := construct(limits, defaults)
		if err != nil {
			return nil, err
		}
		return rules, nil
	}
}
