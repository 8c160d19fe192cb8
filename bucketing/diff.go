package bucketing

import "strconv"

// Difference is what turns one set into another.
type Difference struct {
	Added   Set `json:"added"`
	Removed Set `json:"removed"`
	Kept    int `json:"kept"`
}

// Diff compares two sets.
func Diff(before, after Set) Difference {
	removed := before.Without(after)
	return Difference{Added: after.Without(before), Removed: removed, Kept: len(before) - len(removed)}
}

// Empty reports whether the sets are the same.
func (d Difference) Empty() bool { return len(d.Added)+len(d.Removed) == 0 }

// Change is a setting that has two values.
type Change struct {
	Name   string `json:"name"`
	Before string `json:"before"`
	After  string `json:"after"`
}

// DiffLimits lists the limits that both sides know and that differ. A side that knows MaxNumSeqs
// is taken to know its modes too: with no max_prefill_batch, it has one prompt a prefill.
func DiffLimits(before, after Limits) []Change {
	var changes []Change
	modesKnown := before.MaxNumSeqs > 0 && after.MaxNumSeqs > 0
	if modesKnown {
		plain := Limits{MaxPrefillBatch: 1, SizeMultiple: 1}
		before, after = before.Or(plain), after.Or(plain)
	}
	others := after.Fields()
	for i, field := range before.Fields() {
		a, b := *field.Value, *others[i].Value
		if known := a > 0 && b > 0 || modesKnown && field.Value == &before.SpeculativeTokens; known && a != b {
			changes = append(changes, Change{field.Name, strconv.Itoa(a), strconv.Itoa(b)})
		}
	}
	if modesKnown && before.ContiguousPA != after.ContiguousPA {
		changes = append(changes, Change{"contiguous_pa", strconv.FormatBool(before.ContiguousPA), strconv.FormatBool(after.ContiguousPA)})
	}
	return changes
}
