package configfiles

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Input is something to merge, with the name that messages call it.
type Input[T Recording | File] struct {
	Name  string
	Value T
}

// Merge adds up recordings, with their times, and counts each run once: it leaves out, and names in
// repeated, an input whose runs the others hold as far or further. It refuses origins that disagree,
// and inputs that share only some of their runs, since a table cannot be taken apart. A table with no
// runs is always added. The order of the inputs makes no difference to the sum.
//
// [Output.MergeUsage] does the same for files and URLs, without holding them all in memory.
func Merge(inputs ...Input[Recording]) (sum Recording, repeated []string, err error) {
	var m merger
	for _, input := range inputs {
		reload := func() (Recording, error) { return input.Value, nil }
		if err := m.add(input, reload); err != nil {
			return Recording{}, nil, err
		}
	}
	return m.finish()
}

// merger adds up recordings one at a time. Whether one is repeated shows only after the last, so it
// adds them all, and then takes the repeated ones out again.
type merger struct {
	sum     Recording
	steps   int64
	origins originMix
	parts   []*part
}

// part is an input that has runs, and so may turn out to be repeated.
type part struct {
	name string
	runs map[string]int64
	// reload returns its usage and times.
	reload func() (Recording, error)
}

func (m *merger) add(input Input[Recording], reload func() (Recording, error)) error {
	if err := m.origins.add(input.Name, input.Value.Origin); err != nil {
		return err
	}
	// Repeated inputs may pass the limit for a while, but must not overflow.
	m.steps += input.Value.Usage.Steps()
	if m.steps > maxSteps<<9 {
		return errTooManySteps
	}
	if m.sum.Usage == nil {
		m.sum.Usage = bucketing.Usage{}
	}
	m.sum.Origin = m.origins.united()
	m.sum.Usage.Add(input.Value.Usage)
	m.sum.addTimes(input.Value.Times)
	m.sum.Warnings = append(m.sum.Warnings, input.Value.Warnings...)
	if len(input.Value.Runs) > 0 {
		m.parts = append(m.parts, &part{input.Name, input.Value.Runs, reload})
	}
	return nil
}

func (m *merger) finish() (sum Recording, repeated []string, err error) {
	// An earlier sum is tried before its parts, which may be needed to stand in for another. Of two
	// equal inputs, the first stays.
	slices.Reverse(m.parts)
	slices.SortStableFunc(m.parts, func(a, b *part) int { return cmp.Compare(len(b.runs), len(a.runs)) })
	for _, p := range slices.Clone(m.parts) {
		dropped, err := m.dropIfHeld(p)
		if err != nil {
			return Recording{}, nil, err
		}
		if dropped {
			repeated = append(repeated, p.name)
		}
	}
	slices.Sort(repeated)

	m.sum.Runs = map[string]int64{}
	holder := map[string]string{}
	for _, p := range slices.Backward(m.parts) {
		for _, id := range slices.Sorted(maps.Keys(p.runs)) {
			if other, taken := holder[id]; taken {
				return Recording{}, nil, fmt.Errorf("%s and %s both hold run %s, and each has steps that the other "+
					"lacks: merge the files that they were made from", other, p.name, id)
			}
			holder[id] = p.name
			m.sum.Runs[id] = p.runs[id]
		}
	}
	if m.sum.Usage.Steps() > maxSteps {
		return Recording{}, nil, errTooManySteps
	}
	if m.sum.Device == severalDevices {
		m.sum.Warnings = append(m.sum.Warnings, "the inputs come from unlike devices, so the sum has no times")
	}
	return m.sum, repeated, nil
}

// dropIfHeld takes p out of the sum if other parts have every step of it. The runs must say so and the
// tables must bear them out, since a table may also hold steps of no known run.
func (m *merger) dropIfHeld(p *part) (dropped bool, err error) {
	holders := map[*part]bool{}
	for id, steps := range p.runs {
		i := slices.IndexFunc(m.parts, func(other *part) bool {
			theirs, found := other.runs[id]
			return other != p && found && theirs >= steps
		})
		if i < 0 {
			return false, nil
		}
		holders[m.parts[i]] = true
	}
	recording, err := p.reload()
	if err != nil {
		return false, err
	}
	missing := maps.Clone(recording.Usage)
	for holder := range holders {
		held, err := holder.reload()
		if err != nil {
			return false, err
		}
		subtract(missing, held.Usage)
	}
	if len(missing) > 0 {
		return false, nil
	}

	// Its warmups stay in the sum, where they count once however often they are added.
	subtract(m.sum.Usage, recording.Usage)
	for bucket, timing := range recording.Times {
		subtract(m.sum.Times[bucket].Steps, timing.Steps)
	}
	m.parts = slices.DeleteFunc(m.parts, func(other *part) bool { return other == p })
	return true, nil
}

// subtract takes counts out of from, and deletes what falls to zero or below.
func subtract[Counts ~map[Key]int64, Key comparable](from, counts Counts) {
	for key, count := range from {
		if count > counts[key] {
			from[key] -= counts[key]
		} else {
			delete(from, key)
		}
	}
}

// originMix unites origins, and refuses one that disagrees with any before it.
type originMix struct {
	// reported unites the origins that have an own list, and estimated the others. They are kept
	// apart so that each list is compared by the cache that it was reported for.
	reported, estimated Origin
	// distinct has the first input with each origin, less all that may differ.
	distinct []namedOrigin
}

func (m *originMix) united() Origin { return m.reported.unite(m.estimated) }

type namedOrigin struct {
	name string
	Origin
}

func (m *originMix) add(name string, origin Origin) error {
	if origin.OwnList != nil {
		m.reported = m.reported.unite(origin)
	} else {
		m.estimated = m.estimated.unite(origin)
	}
	origin = Origin{Engine: origin.Engine, Model: origin.Model, Limits: origin.Limits}
	origin.Limits.KVBlocks = 0
	for _, seen := range m.distinct {
		if seen.Equal(origin) {
			return nil
		}
		if err := seen.Agree(seen.name, origin, name); err != nil {
			return fmt.Errorf("%w: merge only what comes from one configuration", err)
		}
	}
	m.distinct = append(m.distinct, namedOrigin{name, origin})
	return nil
}

// Unite returns a file with the buckets of all the inputs, and refuses origins that disagree. It keeps
// ranges and criteria if all inputs that have them have the same, and the variables and the mark of a
// plan if all have them.
func Unite(inputs ...Input[File]) (File, error) {
	union := File{Planned: len(inputs) > 0}
	var origins originMix
	var all, wanted []bucketing.Shape
	var criteria []bucketing.Criteria
	var variables [][]string
	ranges := map[bucketing.Ranges]bool{}
	for _, input := range inputs {
		file := input.Value
		if err := origins.add(input.Name, file.Origin); err != nil {
			return File{}, err
		}
		all = append(all, file.Buckets...)
		wanted = append(wanted, file.Buckets.Without(file.ForSafety)...)
		union.Planned = union.Planned && file.Planned
		union.Warnings = append(union.Warnings, file.Warnings...)
		variables = append(variables, file.Variables)
		if file.Ranges != nil {
			union.Ranges = file.Ranges
			ranges[*file.Ranges] = true
		}
		if file.Criteria != (bucketing.Criteria{}) {
			criteria = append(criteria, file.Criteria)
		}
	}
	if len(ranges) > 1 {
		union.Ranges = nil
	}
	criteria = slices.CompactFunc(criteria, sameCriteria)
	if len(criteria) == 1 {
		union.Criteria = criteria[0]
	} else if len(criteria) > 1 {
		union.Warnings = append(union.Warnings, "the inputs were made with unlike costs or bounds, so the union "+
			"has none: give check the one to judge it by")
	}
	variables = slices.CompactFunc(variables, slices.Equal)
	if len(variables) == 1 {
		union.Variables = variables[0]
	}
	union.Origin = origins.united()
	union.Buckets = bucketing.NewSet(all...)
	union.ForSafety = union.Buckets.Without(bucketing.NewSet(wanted...))
	return union, nil
}

// sameCriteria reports whether a file would hold the same for a as for b.
func sameCriteria(a, b bucketing.Criteria) bool {
	if a.Cost == nil || b.Cost == nil {
		return a == b
	}
	return a.MaxSlowdown == b.MaxSlowdown && reflect.DeepEqual(costKeysOf(a.Cost), costKeysOf(b.Cost))
}
