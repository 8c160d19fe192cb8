package configfiles

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Input is something to merge, with the name that messages call it.
type Input[T Recording | File] struct {
	Name  string
	Value T
}

// Merge adds up recordings and counts each run once: it leaves out, and names in repeated, an
// input whose runs the others hold as far or further. It refuses origins that disagree, and inputs
// that share only some of their runs, since a table cannot be taken apart. A table with no runs is
// always added. The order of the inputs makes no difference to the sum.
func Merge(inputs ...Input[Recording]) (sum Recording, repeated []string, err error) {
	if sum.Origin, err = commonOrigin(inputs, func(r Recording) Origin { return r.Origin }); err != nil {
		return Recording{}, nil, err
	}
	// An earlier sum goes before its parts, which may be needed to stand in for another.
	inputs = slices.Clone(inputs)
	slices.Reverse(inputs) // of two equal inputs, the first stays
	slices.SortStableFunc(inputs, func(a, b Input[Recording]) int { return cmp.Compare(len(b.Value.Runs), len(a.Value.Runs)) })
	for i, input := range inputs {
		inputs[i].Value = Recording{}
		if input.Value.heldBy(inputs) {
			repeated = append(repeated, input.Name)
		} else {
			inputs[i] = input
		}
	}
	slices.Sort(repeated)

	sum.Runs, sum.Usage = map[string]int64{}, bucketing.Usage{}
	holder := map[string]string{}
	var steps int64
	for _, input := range slices.Backward(inputs) {
		for _, id := range slices.Sorted(maps.Keys(input.Value.Runs)) {
			if other, taken := holder[id]; taken {
				return Recording{}, nil, fmt.Errorf("%s and %s both hold run %s, and each has steps that the other lacks: merge the files that they were made from",
					other, input.Name, id)
			}
			holder[id], sum.Runs[id] = input.Name, input.Value.Runs[id]
		}
		if steps += input.Value.Usage.Steps(); steps > maxSteps {
			return Recording{}, nil, errTooManySteps
		}
		sum.Usage.Add(input.Value.Usage)
	}
	return sum, repeated, nil
}

// heldBy reports whether others have every step of r. The runs must say so and the tables must bear
// them out, since a table may also hold steps of no known run.
func (r Recording) heldBy(others []Input[Recording]) bool {
	holders := map[int]bool{}
	for id, steps := range r.Runs {
		i := slices.IndexFunc(others, func(other Input[Recording]) bool {
			theirs, ok := other.Value.Runs[id]
			return ok && theirs >= steps
		})
		if i < 0 {
			return false
		}
		holders[i] = true
	}
	if len(holders) == 0 {
		return false
	}
	held := bucketing.Usage{}
	for i := range holders {
		held.Add(others[i].Value.Usage)
	}
	for shape, count := range r.Usage {
		if held[shape] < count {
			return false
		}
	}
	return true
}

// Unite returns a file with the buckets of all the inputs, and refuses origins that disagree. It
// keeps ranges if all inputs that have them have the same, and the mark of a plan if all have it.
func Unite(inputs ...Input[File]) (File, error) {
	origin, err := commonOrigin(inputs, func(f File) Origin { return f.Origin })
	if err != nil {
		return File{}, err
	}
	union := File{Origin: origin, Planned: len(inputs) > 0}
	var all, wanted []bucketing.Shape
	ranges := map[bucketing.Ranges]bool{}
	for _, input := range inputs {
		file := input.Value
		all, wanted = append(all, file.Buckets...), append(wanted, file.Buckets.Without(file.ForSafety)...)
		union.Planned = union.Planned && file.Planned
		if file.Ranges != nil {
			union.Ranges, ranges[*file.Ranges] = file.Ranges, true
		}
	}
	if len(ranges) > 1 {
		union.Ranges = nil
	}
	union.Buckets = bucketing.NewSet(all...)
	union.ForSafety = union.Buckets.Without(bucketing.NewSet(wanted...))
	return union, nil
}

func commonOrigin[T Recording | File](inputs []Input[T], originOf func(T) Origin) (common Origin, err error) {
	var distinct []Input[File]
	for _, input := range inputs {
		origin := originOf(input.Value)
		common = common.unite(origin)
		origin.Limits.KVBlocks = 0
		if slices.ContainsFunc(distinct, func(seen Input[File]) bool { return seen.Value.Equal(origin) }) {
			continue
		}
		for _, seen := range distinct {
			if err := seen.Value.Agree(seen.Name, origin, input.Name); err != nil {
				return Origin{}, fmt.Errorf("%w: merge only what comes from one configuration", err)
			}
		}
		distinct = append(distinct, Input[File]{input.Name, File{Origin: origin}})
	}
	return common, nil
}
