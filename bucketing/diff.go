package bucketing

import (
	"cmp"
	"strconv"
)

// Difference is what turns one set into another.
type Difference struct {
	Added   Set `json:"added"`
	Removed Set `json:"removed"`
	// Kept is the number of buckets that both sets have.
	Kept int `json:"kept"`
}

// Diff compares two sets.
func Diff(before, after Set) Difference {
	removed := before.Without(after)
	return Difference{Added: after.Without(before), Removed: removed, Kept: len(before) - len(removed)}
}

// Empty reports whether the sets are the same.
func (d Difference) Empty() bool { return len(d.Added) == 0 && len(d.Removed) == 0 }

// Change is a setting that has one value before and another after.
type Change struct {
	Name   string `json:"name"`
	Before string `json:"before"`
	After  string `json:"after"`
}

// DiffLimits lists the limits that both sides know and that differ.
//
// A mode, such as speculative decoding, is zero both when it is off and when it is unknown. A side
// that knows MaxNumSeqs is taken to know its modes too, so there zero means off.
func DiffLimits(before, after Limits) []Change {
	modesKnown := before.MaxNumSeqs > 0 && after.MaxNumSeqs > 0
	if modesKnown {
		modesOff := Limits{MaxPrefillBatch: 1, SizeMultiple: 1}
		before = before.Or(modesOff)
		after = after.Or(modesOff)
	}

	var changes []Change
	afterFields := after.Fields()
	for i, field := range before.Fields() {
		was, is := *field.Value, *afterFields[i].Value
		zeroMeansOff := modesKnown && field.Value == &before.SpeculativeTokens
		if was != is && (was > 0 && is > 0 || zeroMeansOff) {
			changes = append(changes, Change{Name: field.Name, Before: strconv.Itoa(was), After: strconv.Itoa(is)})
		}
	}
	if modesKnown && before.ContiguousPA != after.ContiguousPA {
		changes = append(changes, Change{
			Name:   "contiguous_pa",
			Before: strconv.FormatBool(before.ContiguousPA),
			After:  strconv.FormatBool(after.ContiguousPA),
		})
	}
	if modesKnown && before.GraphMode != after.GraphMode {
		const usual = "default"
		changes = append(changes, Change{
			Name:   "graph_mode",
			Before: cmp.Or(string(before.GraphMode), usual),
			After:  cmp.Or(string(after.GraphMode), usual),
		})
	}
	return changes
}
