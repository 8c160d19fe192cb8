package configfiles

import (
	"cmp"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Origin is what a file was made for. A zero field is unknown, and agrees with anything.
type Origin struct {
	Engine string           `json:"engine,omitzero"`
	Model  string           `json:"model,omitzero"`
	Limits bucketing.Limits `json:"limits,omitzero"`
}

// Or returns o with each unknown field taken from fallback.
func (o Origin) Or(fallback Origin) Origin {
	return Origin{cmp.Or(o.Engine, fallback.Engine), cmp.Or(o.Model, fallback.Model), o.Limits.Or(fallback.Limits)}
}

// Agree returns an error that names both sides if o, called name, and other, called otherName, are
// for different engines, models or limits. KVBlocks may differ: it varies from start to start.
func (o Origin) Agree(name string, other Origin, otherName string) error {
	o.Limits.KVBlocks = 0
	var ours, theirs []string
	for _, change := range o.changes(other) {
		ours = append(ours, change.Name+" "+change.Before)
		theirs = append(theirs, change.Name+" "+change.After)
	}
	if ours == nil {
		return nil
	}
	return fmt.Errorf("%s is for %s, but %s is for %s", name, strings.Join(ours, " and "), otherName, strings.Join(theirs, " and "))
}

func (o Origin) changes(after Origin) []bucketing.Change {
	var changes []bucketing.Change
	for _, c := range []bucketing.Change{
		{Name: "engine", Before: o.Engine, After: after.Engine},
		{Name: "model", Before: o.Model, After: after.Model},
	} {
		if c.Before != "" && c.After != "" && c.Before != c.After {
			changes = append(changes, c)
		}
	}
	return append(changes, bucketing.DiffLimits(o.Limits, after.Limits)...)
}

// unite is the origin of a mix of two that agree. It takes the larger cache, as a set that covers
// that covers the smaller too.
func (o Origin) unite(other Origin) Origin {
	o.Limits.KVBlocks = max(o.Limits.KVBlocks, other.Limits.KVBlocks)
	return o.Or(other)
}

func (o *Origin) keys() keys {
	return keys{"engine": into(&o.Engine, node.text), "model": into(&o.Model, node.text), "limits": into(&o.Limits, node.limits)}
}

func (n node) limits() (limits bucketing.Limits, err error) {
	known := keys{"contiguous_pa": into(&limits.ContiguousPA, node.boolean)}
	for _, field := range limits.Fields() {
		known[field.Name] = into(field.Value, node.whole)
	}
	if err := n.mapping(known); err != nil {
		return limits, err
	}
	return limits, n.check(limits.Validate())
}

func (o Origin) document() document {
	var limits flowMapping
	for _, field := range o.Limits.Fields() {
		if *field.Value != 0 {
			limits.add(field.Name, plain(strconv.Itoa(*field.Value)))
		}
	}
	if o.Limits.ContiguousPA {
		limits.add("contiguous_pa", plain("true"))
	}
	return document{Version: formatVersion, Engine: o.Engine, Model: freeText(o.Model), Limits: limits.node()}
}

// originPath names the file that holds what the table or text file at path has no place for.
func originPath(path string) string { return path + ".origin" }

// readOrigin reads the origin file beside path, if there is one.
func readOrigin(path string, known keys) error {
	return ignoreMissing(readDocument(originPath(path), known))
}

// originOutput is the origin file for path. With nothing to say, it removes any earlier one.
func originOutput(path string, origin document) (out output, err error) {
	out.path = originPath(path)
	if len(origin.Runs) == 0 {
		origin.Runs = nil
	}
	if reflect.DeepEqual(origin, document{Version: formatVersion}) {
		return out, nil
	}
	if out.data, err = marshal(origin); len(out.data) > maxYAMLBytes {
		return out, fmt.Errorf("write %s: its %d runs pass the limit of %d MiB; record to a new path", out.path, len(origin.Runs), maxYAMLBytes>>20)
	}
	return out, err
}
