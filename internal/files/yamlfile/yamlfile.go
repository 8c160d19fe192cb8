// Package yamlfile decodes YAML files, as people save them, into typed structs.
//
// yaml.v3 does the decoding and refuses unknown keys. Left alone it would take 1.9 for 1, 010 for 8
// and an empty value for 0, so a document is built from the types here: [Whole], [Float], [Text] and
// [List]. Each struct in it passes through [Mapping], which lets keys have any letter case. Every
// error names file, line and cause.
//
// For writing there are [Encode], [Seal], by which an edit shows, and [KeepComments].
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// MaxBytes is the most text that a file may hold. YAML takes a hundred times its size to parse.
const MaxBytes = 2 << 20

// Version is the version of the formats that this release writes, and the newest that it reads.
const Version = 2

// Decode reads the one document in text into a struct, which must have the required keys. Errors
// call the text name.
func Decode[T any](name string, text []byte, required ...string) (T, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	document := root[T]{required: required}
	for {
		// An empty document, such as a last line of dashes, leaves the root as it is.
		err := decoder.Decode(&document)
		switch {
		case err == nil:
		case !errors.Is(err, io.EOF):
			return document.value, locate(name, document.node, err)
		case document.node == nil:
			return document.value, &table.Error{File: name, Err: errors.New("is empty")}
		default:
			return document.value, nil
		}
	}
}

// root is the top level of a document.
type root[T any] struct {
	required []string
	node     *yaml.Node
	value    T
}

func (r *root[T]) UnmarshalYAML(decode Decoder) error {
	node := nodeOf(decode)
	if r.node != nil {
		return &table.Error{Line: node.Line, Err: errors.New("a second YAML document starts here: keep one")}
	}
	r.node = node
	// The version comes first, because the unknown keys of a newer file are not misspelt.
	if err := Entries(node, checkVersion); err != nil {
		return err
	}
	return Mapping(decode, &r.value, nil, r.required...)
}

func checkVersion(key, value *yaml.Node) error {
	if !strings.EqualFold(key.Value, "version") {
		return nil
	}
	version, err := Scalar(value, table.ParseWhole)
	if err == nil && (version < 1 || version > Version) {
		return Errorf(value, "is %d and this release reads up to version %d: upgrade bucketwarm", version, Version)
	}
	return err
}

// fault is an error in one node. Its message reads on from the key that the node stands under.
type fault struct {
	node *yaml.Node
	err  error
}

func (f *fault) Error() string { return f.err.Error() }

// Errorf reports a fault of node, in words that follow its key.
func Errorf(node *yaml.Node, format string, args ...any) error {
	return &fault{node, fmt.Errorf(" "+format, args...)}
}

// Blame reports err, if it is not nil, as a fault of node.
func Blame(node *yaml.Node, err error) error {
	if err == nil {
		return nil
	}
	return &fault{node, fmt.Errorf(": %w", err)}
}

var syntaxError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)

// locate gives err its file, line and key.
func locate(name string, document *yaml.Node, err error) error {
	if located, ok := errors.AsType[*table.Error](err); ok {
		located.File = name
		return located
	}
	if f, ok := errors.AsType[*fault](err); ok {
		key := keyAbove(f.node, document, "the file")
		return &table.Error{File: name, Line: f.node.Line, Err: fmt.Errorf("%s%w", key, f.err)}
	}
	parts := syntaxError.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(parts[1]) // It is 0 if the library names no line.
	return &table.Error{File: name, Line: line, Err: errors.New("not valid YAML: " + parts[2])}
}

// keyAbove returns the key that target stands under, or "" if target is not in tree. The tree itself
// stands under key.
func keyAbove(target, tree *yaml.Node, key string) string {
	if tree == target {
		return key
	}
	for i, child := range tree.Content {
		childKey := key
		if tree.Kind == yaml.MappingNode && i%2 == 1 {
			childKey = tree.Content[i-1].Value
		}
		if found := keyAbove(target, child, childKey); found != "" {
			return found
		}
	}
	return ""
}
