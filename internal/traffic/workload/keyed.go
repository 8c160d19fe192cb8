package workload

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// object is one JSON record.
type object map[string]json.RawMessage

// find returns the key of o that is one of the aliases in names, in any letter case, or else "".
func (o object) find(names string) string {
	keys := slices.Sorted(maps.Keys(o))
	for name := range strings.SplitSeq(names, "|") {
		for _, key := range keys {
			if strings.EqualFold(key, name) {
				return key
			}
		}
	}
	return ""
}

// findArrival returns the last of columns that o has, under o's own key. Without any, it is zero.
func (o object) findArrival(columns []arrivalColumn) arrivalColumn {
	for _, column := range slices.Backward(columns) {
		if key := o.find(column.name); key != "" {
			return arrivalColumn{key, column.unit}
		}
	}
	return arrivalColumn{}
}

// text returns the value at path as [scalarText] does, or "" if there is none. A path is a key, or
// keys joined by dots, as in usage.prompt_tokens.
func (o object) text(path string) string {
	if value, ok := o[path]; ok {
		return scalarText(value)
	}
	key, rest, _ := strings.Cut(path, ".")
	var inner object
	if err := json.Unmarshal(o[key], &inner); err != nil {
		return ""
	}
	return inner.text(rest)
}

// scalarText is the text of a JSON string, "" for null, and any other value as it is written.
func scalarText(value []byte) string {
	if value[0] != '"' && value[0] != 'n' {
		return string(value)
	}
	var text string
	_ = json.Unmarshal(value, &text) // the decoder has checked that it is a string or null
	return strings.TrimSpace(text)
}

// keyedFormat reads JSON records whose keys are the columns that a table would have.
type keyedFormat struct {
	input, output tokenKey
	arrival       arrivalColumn
	records       int
	dated         bool // the first arrival is a date, so all must be
}

// tokenKey is where the records have a number of tokens.
type tokenKey struct {
	path string
	// aliases are the other names that we know for it. It has none if the user named it.
	aliases string
	seen    bool
}

func newTokenKey(first object, named, aliases string) tokenKey {
	if named != "" {
		return tokenKey{path: named}
	}
	return tokenKey{path: first.find(aliases), aliases: aliases}
}

// newKeyedFormat finds, in the first record, the keys that columns does not name.
func newKeyedFormat(first object, columns Columns) (*keyedFormat, error) {
	for _, layout := range columns.layouts() {
		format := &keyedFormat{
			input:   newTokenKey(first, columns.input, layout.input),
			output:  newTokenKey(first, columns.output, layout.output),
			arrival: cmp.Or(columns.arrival, first.findArrival(layout.arrivals)),
		}
		if format.input.path != "" && format.output.path != "" {
			return format, nil
		}
	}
	keys := strings.Join(slices.Sorted(maps.Keys(first)), ", ")
	return nil, fmt.Errorf("the record has the keys %s: want input_tokens and output_tokens, "+
		"or the keys of Mooncake, Qwen, ShareGPT or Alpaca; %s", table.Quote(keys), otherNamesHint)
}

func (f *keyedFormat) timed() bool { return f.arrival.name != "" }

func (f *keyedFormat) read(decoder *json.Decoder) (Request, error) {
	var record object
	if err := decoder.Decode(&record); err != nil {
		return Request{}, err
	}
	f.records++
	input, err := f.input.read(record)
	if err != nil {
		return Request{}, err
	}
	output, err := f.output.read(record)
	if err != nil {
		return Request{}, err
	}
	row := Request{Input: input, Output: output}
	if f.timed() {
		row.Arrival, err = f.readArrival(record)
	}
	return row, err
}

// read returns 0 for a record that lacks the key, since that is how a gateway logs a request that failed.
func (k *tokenKey) read(record object) (int, error) {
	text := record.text(k.path)
	if text == "" {
		if other := record.find(k.aliases); other != "" && other != k.path {
			return 0, fmt.Errorf("the record has no %s, as the first one has, but %s: use one name", k.path, other)
		}
		return 0, nil
	}
	k.seen = true
	tokens, err := table.ParseWhole(text)
	if err != nil {
		return 0, fmt.Errorf("%s %w", k.path, err)
	}
	return tokens, nil
}

func (f *keyedFormat) readArrival(record object) (time.Duration, error) {
	text := record.text(f.arrival.name)
	if text == "" {
		return 0, fmt.Errorf("the record has no %s", f.arrival.name)
	}
	if f.records == 1 {
		f.dated = looksLikeDate(text)
	}
	if f.dated {
		return parseDate(text)
	}
	value, err := table.ParseFloat(text)
	if err != nil {
		return 0, fmt.Errorf("%s %w", f.arrival.name, err)
	}
	return sinceEpoch(value, f.arrival.unit)
}

// checkKeysWereSeen tells a misspelt key from a trace of failed requests, once all have been read.
func (f *keyedFormat) checkKeysWereSeen() error {
	for _, key := range []tokenKey{f.input, f.output} {
		if !key.seen {
			return fmt.Errorf("no record has %s", key.path)
		}
	}
	return nil
}
