package bucketing

import (
	"slices"
	"sort"
)

// Set is a list of buckets in [Shape.Compare] order, without duplicates. Make one with [NewSet].
// No method changes its receiver.
type Set []Shape

// NewSet sorts a copy of buckets and drops the duplicates.
func NewSet(buckets ...Shape) Set {
	set := append(Set{}, buckets...)
	slices.SortFunc(set, Shape.Compare)
	return slices.Compact(set)
}

// Contains reports whether bucket is in s.
func (s Set) Contains(bucket Shape) bool {
	_, found := slices.BinarySearchFunc(s, bucket, Shape.Compare)
	return found
}

// Phase returns the buckets of one phase.
func (s Set) Phase(p Phase) Set {
	split := sort.Search(len(s), func(i int) bool { return s[i].Phase == Decode })
	if p == Prefill {
		return s[:split:split]
	}
	return s[split:]
}

// Union returns the buckets that are in s or t.
func (s Set) Union(t Set) Set { return NewSet(slices.Concat(s, t)...) }

// Without returns the buckets of s that are not in t.
func (s Set) Without(t Set) Set { return slices.DeleteFunc(append(Set{}, s...), t.Contains) }
