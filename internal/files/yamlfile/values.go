package yamlfile

import (
	"errors"
	"reflect"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Decoder is the argument of the older of yaml.v3's two UnmarshalYAML methods. Only that one passes
// the setting KnownFields on to what it decodes.
type Decoder = func(target any) error

// nodeOf returns the node that decode would decode.
func nodeOf(decode Decoder) *yaml.Node {
	var holder nodeHolder
	_ = decode(&holder) // A holder takes any node.
	return holder.node
}

type nodeHolder struct{ node *yaml.Node }

func (h *nodeHolder) UnmarshalYAML(node *yaml.Node) error {
	h.node = node
	return nil
}

// emptyTag replaces the tag of a null value, which yaml.v3 would skip without asking its type.
const emptyTag = "!empty"

// open follows an alias, and marks an empty value. No alias is followed further than the format
// nests, so aliases cannot multiply a file's size.
func open(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if node.Tag == "!!null" && node.Kind == yaml.ScalarNode {
		node.Tag, node.Value = emptyTag, ""
	} else if node.Tag == "!!null" {
		node.Tag = "" // A list or mapping is not empty, whatever its tag says.
	}
	return node
}

// IsEmpty reports whether the key that is being decoded has no value.
func IsEmpty(decode Decoder) bool { return nodeOf(decode).Tag == emptyTag }

// Entries visits a mapping whose keys are not fixed. An empty value has no entries.
func Entries(node *yaml.Node, visit func(key, value *yaml.Node) error) error {
	if node.Kind != yaml.MappingNode && node.Tag != emptyTag {
		return Errorf(node, "must have the form key: value")
	}
	for pair := range slices.Chunk(node.Content, 2) {
		if err := visit(open(pair[0]), open(pair[1])); err != nil {
			return err
		}
	}
	return nil
}

// FoldKeys puts the keys of a mapping in lower case, returns them, and refuses one that comes twice.
func FoldKeys(node *yaml.Node) ([]string, error) {
	// No format has so many keys, and yaml.v3 compares every two of them.
	const maxKeys = 100

	var names []string
	err := Entries(node, func(key, _ *yaml.Node) error {
		name := strings.ToLower(key.Value)
		// The key gets a new node, since it may be an alias of a value that must keep its case.
		folded := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: name, Line: key.Line}
		node.Content[2*len(names)] = folded
		switch {
		case slices.Contains(names, name):
			return Errorf(folded, "has the key %s twice", name)
		case len(names) == maxKeys:
			return Errorf(node, "has more than %d keys", maxKeys)
		}
		names = append(names, name)
		return nil
	})
	return names, err
}

// Mapping decodes into a struct, which must have the required keys and then pass validate, if that
// is not nil. It is the body of a struct's UnmarshalYAML method, where fields is the struct as a
// type without that method. An empty value leaves the struct as it is.
func Mapping[T any](decode Decoder, fields *T, validate func() error, required ...string) error {
	node := nodeOf(decode)
	names, err := FoldKeys(node)
	if err != nil {
		return err
	}
	if node.Tag != emptyTag {
		err = decode(fields)
	}
	if _, refused := errors.AsType[*yaml.TypeError](err); refused {
		known := keysOf(reflect.TypeFor[T]())
		unknown := slices.IndexFunc(names, func(name string) bool { return !slices.Contains(known, name) })
		if unknown >= 0 {
			return UnknownKey(node.Content[2*unknown], known)
		}
	}
	if err != nil {
		return err
	}
	for _, name := range required {
		if !slices.Contains(names, name) {
			return Errorf(node, "lacks %s", name)
		}
	}
	if validate == nil {
		return nil
	}
	return Blame(node, validate())
}

// keysOf lists the keys of a struct, for the message that yaml.v3 words in terms of Go's types.
func keysOf(structure reflect.Type) []string {
	var keys []string
	for field := range structure.Fields() {
		key, options, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		if options == "inline" {
			keys = append(keys, keysOf(field.Type)...)
		} else if key != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

// UnknownKey is the error for a key that is not among the known ones.
func UnknownKey(key *yaml.Node, known []string) error {
	choices := strings.Join(slices.Sorted(slices.Values(known)), ", ")
	return Errorf(key, "has the unknown key %s: want one of %s", table.Quote(key.Value), choices)
}

// List is a list of values. An empty value is an empty list.
type List[T any] []T

// UnmarshalYAML decodes the items.
func (l *List[T]) UnmarshalYAML(decode Decoder) error {
	node := nodeOf(decode)
	if node.Tag == emptyTag {
		return nil
	}
	if node.Kind != yaml.SequenceNode {
		return Errorf(node, "must be a list")
	}
	for _, item := range node.Content {
		open(item)
	}
	return decode((*[]T)(l))
}

// Scalar reads a single value with parse, whose error reads on from the name of the value.
func Scalar[T any](node *yaml.Node, parse func(string) (T, error)) (value T, err error) {
	node = open(node)
	if node.Kind != yaml.ScalarNode {
		return value, Errorf(node, "must be a single value")
	}
	value, err = parse(node.Value)
	if err != nil {
		return value, Errorf(node, "%w", err)
	}
	return value, nil
}

// Whole is a number as [table.ParseWhole] reads it.
type Whole int

// UnmarshalYAML implements [yaml.Unmarshaler].
func (w *Whole) UnmarshalYAML(node *yaml.Node) error {
	n, err := Scalar(node, table.ParseWhole)
	*w = Whole(n)
	return err
}

// Float is a number as [table.ParseFloat] reads it.
type Float float64

// UnmarshalYAML implements [yaml.Unmarshaler].
func (f *Float) UnmarshalYAML(node *yaml.Node) error {
	x, err := Scalar(node, table.ParseFloat)
	*f = Float(x)
	return err
}

// Text is a user's text, which stays as it is even if it looks like a number.
type Text string

// UnmarshalYAML implements [yaml.Unmarshaler].
func (t *Text) UnmarshalYAML(node *yaml.Node) (err error) {
	*t, err = Scalar(node, func(text string) (Text, error) { return Text(text), nil })
	return err
}

// MarshalYAML quotes text with a line break, since yaml.v3's block style can lose one.
func (t Text) MarshalYAML() (any, error) {
	if strings.ContainsAny(string(t), "\n\u0085\u2028\u2029") {
		return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: string(t)}, nil
	}
	return string(t), nil
}
