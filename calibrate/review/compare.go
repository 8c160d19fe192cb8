package review

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Difference is what turns one bucket file into another.
type Difference struct {
	Same bool `json:"same"`
	// Changes are the settings that both files state, and state differently.
	Changes []bucketing.Change   `json:"changes"`
	Prefill bucketing.Difference `json:"prefill"`
	Decode  bucketing.Difference `json:"decode"`
}

// Pair is two bucket files to compare, each with the same usage. What one file does not state is
// taken from the other.
type Pair struct{ Before, After Inputs }

// ReadPair reads two bucket files, and the usage table at usagePath unless that is empty.
func ReadPair(beforePath, afterPath, usagePath string) (Pair, error) {
	traffic, err := Read("", usagePath)
	if err != nil {
		return Pair{}, err
	}
	before, err := traffic.withFile(beforePath)
	if err != nil {
		return Pair{}, err
	}
	after, err := traffic.withFile(afterPath)
	return Pair{Before: before, After: after}, err
}

// Diff compares the buckets and the settings of two files. It needs no engine, and the limits only
// to expand a file of ranges.
func (s Settings) Diff(pair Pair) (Difference, error) {
	before, err := s.listed(pair.Before, pair.After)
	if err != nil {
		return Difference{}, err
	}
	after, err := s.listed(pair.After, pair.Before)
	if err != nil {
		return Difference{}, err
	}
	difference := Difference{
		Changes: append([]bucketing.Change{}, pair.Before.File.Changes(pair.After.File)...),
		Prefill: bucketing.Diff(before.Phase(bucketing.Prefill), after.Phase(bucketing.Prefill)),
		Decode:  bucketing.Diff(before.Phase(bucketing.Decode), after.Phase(bucketing.Decode)),
	}
	difference.Same = len(difference.Changes) == 0 && difference.Prefill.Empty() && difference.Decode.Empty()
	return difference, nil
}

func (s Settings) listed(inputs, peer Inputs) (bucketing.Set, error) {
	origin := s.Origin.Or(combine(inputs.File.Origin, peer.File.Origin))
	return s.Env.Buckets(inputs.File, origin.Limits)
}

// ResolvePair is [Settings.Resolve] for both files. A plan is judged by its own cost. Any other file
// that has none takes the other's, so that their figures can be compared.
func (s Settings) ResolvePair(pair Pair) (before, after Subject, err error) {
	before, err = s.resolve(pair.Before, pair.After)
	if err != nil {
		return Subject{}, Subject{}, err
	}
	after, err = s.resolve(pair.After, pair.Before)
	return before, after, err
}
