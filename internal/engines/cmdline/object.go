package cmdline

import (
	"encoding/json"
	"strings"
)

// Object is a JSON object whose values pass through unchanged.
type Object map[string]json.RawMessage

// Object is the value of a JSON flag. Dotted keys, as in --name.key=value, are gathered into one
// object, which replaces one that is given whole.
func (all Flags) Object(name string) Object {
	gathered := Object{}
	for _, flag := range all {
		if flag.Name == name && len(flag.Path) > 0 && len(flag.Values) > 0 {
			gathered.set(flag.Path, flag.Values[0])
		}
	}
	if len(gathered) == 0 {
		return ParseObject([]byte(all.Text(name)))
	}
	return gathered
}

// ParseObject gives an empty object for anything but an object, which is the engine's to refuse.
func ParseObject(text []byte) Object {
	var parsed Object
	if json.Unmarshal(text, &parsed) != nil || parsed == nil {
		return Object{}
	}
	return parsed
}

// Encode writes a value as JSON.
func Encode[T Object | string | []string | []int](value T) json.RawMessage {
	text, _ := json.Marshal(value) // strings, numbers and valid JSON always encode
	return text
}

// set stores a value of a dotted flag. A last key that ends in + adds to a list.
func (o Object) set(path []string, value string) {
	key, adds := strings.CutSuffix(path[0], "+")
	switch {
	case len(path) > 1:
		inner := ParseObject(o[key])
		inner.set(path[1:], value)
		o[key] = Encode(inner)
	case adds:
		var items []string
		_ = json.Unmarshal(o[key], &items) // the list is absent at first
		o[key] = Encode(append(items, strings.Split(value, ",")...))
	case json.Valid([]byte(value)):
		o[key] = json.RawMessage(value)
	default:
		o[key] = Encode(value)
	}
}

// Text is a value without its quotes, or "".
func (o Object) Text(key string) string { return strings.Trim(string(o[key]), `"`) }

// Numbers lists the positive whole numbers in a list.
func (o Object) Numbers(key string) []int {
	var items []json.RawMessage
	_ = json.Unmarshal(o[key], &items) // anything but a list holds none
	var numbers []int
	for _, item := range items {
		if n := ParseNumber(strings.Trim(string(item), `"`)); n > 0 {
			numbers = append(numbers, n)
		}
	}
	return numbers
}
