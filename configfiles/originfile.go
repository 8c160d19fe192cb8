package configfiles

import (
	"fmt"
	"reflect"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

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
