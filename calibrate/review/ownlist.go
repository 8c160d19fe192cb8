package review

import (
	"cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// OwnListFile returns the bucket file of what the engine in s.Origin warms when it is left alone. The
// file names the release and the variables that the list was estimated for.
func (s Settings) OwnListFile() (configfiles.File, error) {
	origin := s.Origin
	rules, err := known.NewRules(origin.Engine, origin.Limits, origin.Defaults(s.Env.Defaults))
	if err != nil {
		return configfiles.File{}, err
	}
	origin.Limits = rules.Limits()
	origin.EngineVersion = cmp.Or(bucketing.TraitsOf(rules).Estimate, origin.EngineVersion)
	return configfiles.File{
		Origin:    origin,
		Buckets:   rules.Default(),
		Variables: s.Env.ListVariables(),
		Warnings:  s.Env.Ignored(nil),
	}, nil
}
