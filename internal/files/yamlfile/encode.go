package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"

	"gopkg.in/yaml.v3"
)

// Encode writes a document. The same value always gives the same bytes.
func Encode[T any](document T) ([]byte, error) {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(document), encoder.Close())
	return text.Bytes(), err
}

// OneLine is what a MarshalYAML method returns to have fields written on one line.
func OneLine[T any](fields T) (*yaml.Node, error) {
	var node yaml.Node
	err := node.Encode(fields)
	node.Style = yaml.FlowStyle
	return &node, err
}

// Plain is a single value that needs no quotes.
func Plain(text string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: text} }

// Seal ends a document with the key "checksum", which covers the text above it.
func Seal(text []byte) []byte {
	return fmt.Appendf(bytes.Clone(text), "checksum: %08x\n", crc32.ChecksumIEEE(text))
}

// IsSealed reports whether text is as [Seal] left it. Other line ends are no edit, since version
// control changes them by itself.
func IsSealed(text []byte) bool {
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	end := bytes.LastIndex(text, []byte("\nchecksum: ")) + 1
	return bytes.Equal(bytes.TrimSpace(Seal(text[:end])), bytes.TrimSpace(text))
}
