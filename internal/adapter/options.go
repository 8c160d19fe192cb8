package adapter

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"
)

// spellings maps each name of an option that matters to its usual one.
type spellings map[string]string

// spelled takes the names of each option, the usual one first, with spaces between.
func spelled(options ...string) spellings {
	all := spellings{}
	for _, option := range options {
		names := strings.Fields(option)
		for _, name := range names {
			all[name] = names[0]
		}
	}
	return all
}

// usual resolves a name as Python's argparse does, which takes any prefix that is not ambiguous.
func (s spellings) usual(name string) string {
	if usual, ok := s[name]; ok || !strings.HasPrefix(name, "--") {
		return cmp.Or(usual, name)
	}
	found := ""
	for full, usual := range s {
		if strings.HasPrefix(full, name) {
			if found != "" && found != usual {
				return name
			}
			found = usual
		}
	}
	return cmp.Or(found, name)
}

// option is one use of a flag.
type option struct {
	name     string
	path     []string // the keys after the name in --name.key.key
	values   []string
	from, to int // where it is in the arguments; 0 and 0 if it comes from a file
}

// options are an engine's flags, those of its --config file first. The last use of a flag wins.
type options []option

func isFlag(arg string) bool {
	return len(arg) > 1 && arg[0] == '-' && (arg[1] < '0' || arg[1] > '9')
}

// parseOptions reads the flags that follow the program.
func parseOptions(args []string, names spellings) (options, error) {
	var all options
	for i := 1; i < len(args); i++ {
		if !isFlag(args[i]) {
			continue
		}
		key, value, joined := strings.Cut(args[i], "=")
		keys := strings.Split(key, ".")
		o := option{name: names.usual(strings.ReplaceAll(keys[0], "_", "-")), path: keys[1:], from: i}
		if joined {
			o.values = []string{value}
		}
		for ; !joined && i+1 < len(args) && !isFlag(args[i+1]); i++ {
			o.values = append(o.values, args[i+1])
		}
		o.to = i + 1
		all = append(all, o)
	}
	if path := all.text("--config"); path != "" {
		fromFile, err := readConfig(path, names)
		return append(fromFile, all...), err
	}
	return all, nil
}

// readConfig reads a YAML file of flags. Its errors quote no value, since one may be a secret.
func readConfig(path string, names spellings) (options, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the engine's --config file: %w", err)
	}
	var config map[string]any // what YAML allows
	if yaml.Unmarshal(text, &config) != nil {
		return nil, fmt.Errorf("the engine's --config file %s is not a YAML map of flags", path)
	}
	var all options
	for _, key := range slices.Sorted(maps.Keys(config)) {
		o := option{name: names.usual("--" + strings.ReplaceAll(key, "_", "-"))}
		switch value := config[key].(type) {
		case bool:
			if !value {
				continue
			}
		case []any:
			for _, item := range value {
				o.values = append(o.values, fmt.Sprint(item))
			}
		case map[string]any:
			encoded, err := json.Marshal(value)
			if err != nil {
				return nil, fmt.Errorf("the engine's --config file %s: %s is not JSON", path, key)
			}
			o.values = []string{string(encoded)}
		default:
			o.values = []string{fmt.Sprint(value)}
		}
		all = append(all, o)
	}
	return all, nil
}

func (all options) last(name string) option {
	for _, o := range slices.Backward(all) {
		if o.name == name && len(o.path) == 0 {
			return o
		}
	}
	return option{}
}

// has reports whether a flag is given, and not undone by a later --no-NAME.
func (all options) has(name string) bool {
	for _, o := range slices.Backward(all) {
		if o.name == name || o.name == "--no"+name[1:] {
			return o.name == name
		}
	}
	return false
}

func (all options) inFile(name string) bool {
	return slices.ContainsFunc(all, func(o option) bool { return o.name == name && o.to == 0 })
}

func (all options) text(name string) string {
	if o := all.last(name); len(o.values) > 0 {
		return o.values[0]
	}
	return ""
}

// number is 0 for a flag that is absent or, like -1 and auto, leaves the choice to the engine.
func (all options) number(name string) int { return parseNumber(all.text(name)) }

// largest is the largest number in a flag's list, or 0.
func (all options) largest(name string) int {
	most := 0
	for _, value := range all.last(name).values {
		most = max(most, parseNumber(value))
	}
	return most
}

// parseNumber also reads vLLM's suffixes: 1k is 1000 and 1K is 1024.
func parseNumber(text string) int {
	digits := strings.TrimRight(text, "kKmM")
	unit := map[string]float64{"": 1, "k": 1e3, "K": 1 << 10, "m": 1e6, "M": 1 << 20}[text[len(digits):]]
	value, err := strconv.ParseFloat(digits, 64)
	if value *= unit; err != nil || math.IsNaN(value) || value < 0 {
		return 0
	}
	return int(min(value, math.MaxInt32))
}

// object is a JSON object whose values pass through unchanged.
type object map[string]json.RawMessage

// object is the value of a JSON flag. As in vLLM, dotted keys are gathered, and replace a whole one.
func (all options) object(name string) object {
	gathered := object{}
	for _, o := range all {
		if o.name == name && len(o.path) > 0 && len(o.values) > 0 {
			gathered.set(o.path, o.values[0])
		}
	}
	if len(gathered) == 0 {
		return parseObject([]byte(all.text(name)))
	}
	return gathered
}

// parseObject gives an empty object for anything else, which is the engine's to refuse.
func parseObject(text []byte) object {
	var parsed object
	if json.Unmarshal(text, &parsed) != nil || parsed == nil {
		return object{}
	}
	return parsed
}

func encode[T any](value T) json.RawMessage {
	text, _ := json.Marshal(value) // strings, numbers and valid JSON always encode
	return text
}

// set stores a value of a dotted flag. A last key that ends in + adds to a list.
func (o object) set(path []string, value string) {
	key, adds := strings.CutSuffix(path[0], "+")
	switch {
	case len(path) > 1:
		inner := parseObject(o[key])
		inner.set(path[1:], value)
		o[key] = encode(inner)
	case adds:
		var items []string
		_ = json.Unmarshal(o[key], &items) // absent at first
		o[key] = encode(append(items, strings.Split(value, ",")...))
	case json.Valid([]byte(value)):
		o[key] = json.RawMessage(value)
	default:
		o[key] = encode(value)
	}
}

func (o object) text(key string) string { return strings.Trim(string(o[key]), `"`) }

// numbers lists the whole numbers in a list.
func (o object) numbers(key string) []int {
	var items []json.RawMessage
	_ = json.Unmarshal(o[key], &items) // anything but a list holds none
	var numbers []int
	for _, item := range items {
		if n := parseNumber(strings.Trim(string(item), `"`)); n > 0 {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// without removes every use of the named flags from the arguments, which all must describe. Of a
// flag's values it removes the first and any further numbers, so a positional argument stays.
func (all options) without(cmd Command, names ...string) Command {
	cmd.Args = slices.Clone(cmd.Args)
	for _, o := range slices.Backward(all) {
		if o.to > 0 && slices.Contains(names, o.name) {
			end := min(o.from+2, o.to)
			for end < o.to && parseNumber(cmd.Args[end]) > 0 {
				end++
			}
			cmd.Args = slices.Delete(cmd.Args, o.from, end)
		}
	}
	return cmd
}
