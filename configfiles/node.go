package configfiles

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// formatVersion is the version of the YAML files that this release writes, and the newest it reads.
const formatVersion = 1

// node is a YAML value and the key that it stands under. Files are read node by node because
// yaml.v3's own decoding takes 1.9 for 1, 010 for 8 and an empty value for 0. No alias is expanded
// further than the format nests, so aliases cannot multiply a file's size.
type node struct {
	*yaml.Node
	key string
}

func child(value *yaml.Node, key string) node {
	if value.Kind == yaml.AliasNode {
		value = value.Alias
	}
	return node{value, key}
}

// keys says what to do with the value of each key that a mapping may have.
type keys map[string]func(node) error

// into stores what read makes of a value.
func into[T any](target *T, read func(node) (T, error)) func(node) error {
	return func(n node) (err error) {
		*target, err = read(n)
		return err
	}
}

// readDocument reads a YAML file whose top level has an optional version and the given keys.
func readDocument(path string, known keys, required ...string) error {
	text, err := table.ReadText(path, maxYAMLBytes)
	if err != nil {
		return err
	}
	err = decodeDocument(text, known, required)
	if fault, ok := errors.AsType[*table.Error](err); ok {
		fault.File = path
	}
	return err
}

func decodeDocument(text []byte, known keys, required []string) error {
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return syntaxError(err)
		}
		if root := document.Content[0]; !child(root, "").isNull() {
			documents = append(documents, root)
		}
	}
	switch {
	case len(documents) == 0:
		return &table.Error{Err: errors.New("is empty")}
	case len(documents) > 1:
		return &table.Error{Line: documents[1].Line, Err: errors.New("a second YAML document starts here: keep one")}
	}
	root := child(documents[0], "the file")
	// The version comes first: a newer file's unknown keys are not misspelt.
	if err := root.entries(func(key, value node) error {
		if strings.EqualFold(key.Value, "version") {
			return checkVersion(value)
		}
		return nil
	}); err != nil {
		return err
	}
	known["version"] = checkVersion
	return root.mapping(known, required...)
}

func checkVersion(n node) error {
	version, err := n.whole()
	if err == nil && version != formatVersion {
		return n.errorf("is %d and this release reads version %d: upgrade bucketwarm", version, formatVersion)
	}
	return err
}

var yamlFault = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)

func syntaxError(err error) error {
	parts := yamlFault.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(parts[1]) // 0 if the library names none
	return &table.Error{Line: line, Err: errors.New("not valid YAML: " + parts[2])}
}

// errorf reports a fault of n. The message reads on from n's key.
func (n node) errorf(format string, args ...any) error {
	return &table.Error{Line: n.Line, Err: fmt.Errorf("%s %w", n.key, fmt.Errorf(format, args...))}
}

// check reports err, if any, as a fault of n.
func (n node) check(err error) error {
	if err != nil {
		return &table.Error{Line: n.Line, Err: fmt.Errorf("%s: %w", n.key, err)}
	}
	return nil
}

func (n node) isNull() bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// entries visits a mapping. An empty value has no entries.
func (n node) entries(visit func(key, value node) error) error {
	if n.Kind != yaml.MappingNode && !n.isNull() {
		return n.errorf("must have the form key: value")
	}
	for pair := range slices.Chunk(n.Content, 2) {
		key := child(pair[0], n.key)
		if err := visit(key, child(pair[1], key.Value)); err != nil {
			return err
		}
	}
	return nil
}

// mapping reads a mapping that has only known keys, in any letter case, and each at most once.
func (n node) mapping(known keys, required ...string) error {
	var seen []string
	if err := n.entries(func(key, value node) error {
		name := strings.ToLower(key.Value)
		read, ok := known[name]
		if !ok {
			return key.errorf("has the unknown key %s: want one of %s", table.Quote(key.Value), strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
		if slices.Contains(seen, name) {
			return key.errorf("has the key %s twice", name)
		}
		seen = append(seen, name)
		return read(value)
	}); err != nil {
		return err
	}
	for _, name := range required {
		if !slices.Contains(seen, name) {
			return n.errorf("lacks %s", name)
		}
	}
	return nil
}

// listOf reads each item of a list. An empty value has no items.
func listOf[T any](n node, read func(node) (T, error)) ([]T, error) {
	if n.Kind != yaml.SequenceNode && !n.isNull() {
		return nil, n.errorf("must be a list")
	}
	var items []T
	for _, content := range n.Content {
		item, err := read(child(content, n.key))
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}

func scalar[T any](n node, parse func(string) (T, error)) (value T, err error) {
	text := n.Value
	if n.Kind != yaml.ScalarNode {
		return value, n.errorf("must be a single value")
	} else if n.isNull() {
		text = ""
	}
	if value, err = parse(text); err != nil {
		return value, n.errorf("%w", err)
	}
	return value, nil
}

func (n node) whole() (int, error)     { return scalar(n, table.ParseWhole) }
func (n node) float() (float64, error) { return scalar(n, table.ParseFloat) }
func (n node) boolean() (bool, error)  { return scalar(n, parseBool) }

func (n node) text() (string, error) {
	return scalar(n, func(text string) (string, error) { return text, nil })
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "1":
		return true, nil
	case "false", "0":
		return false, nil
	}
	return false, fmt.Errorf("%s is not true, false, 1 or 0", table.Quote(text))
}

// flowMapping is a mapping on one line, with its keys in the order in which they were added.
type flowMapping struct{ content []*yaml.Node }

func (m *flowMapping) add(key string, value *yaml.Node) {
	m.content = append(m.content, plain(key), value)
}

func (m *flowMapping) node() *yaml.Node {
	if m.content == nil {
		return nil
	}
	return &yaml.Node{Kind: yaml.MappingNode, Style: yaml.FlowStyle, Content: m.content}
}

func plain(text string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: text} }

func marshal[T any](document T) ([]byte, error) {
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(document), encoder.Close())
	return out.Bytes(), err
}

// freeText is a user's text. With a line break it is quoted, since yaml.v3's block style can lose one.
type freeText string

// MarshalYAML implements [yaml.Marshaler].
func (t freeText) MarshalYAML() (any, error) {
	if strings.ContainsAny(string(t), "\n\u0085\u2028\u2029") {
		return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: string(t)}, nil
	}
	return string(t), nil
}
