package cmdline

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"
)

// Spellings maps each name of the flags that matter to the usual one.
type Spellings map[string]string

// Spelled takes the names of each flag, the usual one first, with spaces between.
func Spelled(flags ...string) Spellings {
	all := Spellings{}
	for _, flag := range flags {
		names := strings.Fields(flag)
		for _, name := range names {
			all[name] = names[0]
		}
	}
	return all
}

// usual resolves a name as argparse does, which takes any prefix that is not ambiguous.
func (s Spellings) usual(name string) string {
	if usual, ok := s[name]; ok || !strings.HasPrefix(name, "--") {
		return cmp.Or(usual, name)
	}
	found := ""
	for full, usual := range s {
		if !strings.HasPrefix(full, name) {
			continue
		}
		if found != "" && found != usual {
			return name
		}
		found = usual
	}
	return cmp.Or(found, name)
}

// Flag is one use of a flag.
type Flag struct {
	// Name is the usual spelling.
	Name string
	// Path has the keys after the name in --name.key.key.
	Path   []string
	Values []string
	// The flag is at Args[from:to]. Both are 0 if it comes from a file.
	from, to int
}

// Flags are an engine's flags, those of its --config file first. The last use of a flag wins.
type Flags []Flag

// IsFlag tells a flag from a value, which may be a negative number.
func IsFlag(arg string) bool {
	return len(arg) > 1 && arg[0] == '-' && (arg[1] < '0' || arg[1] > '9')
}

// Parse reads the flags that follow the program. If the error is not nil, it is about the --config
// file, and the flags of the command line itself are still returned.
func Parse(args []string, names Spellings) (Flags, error) {
	var all Flags
	for i := 1; i < len(args); i++ {
		if !IsFlag(args[i]) {
			continue
		}
		key, value, joined := strings.Cut(args[i], "=")
		keys := strings.Split(key, ".")
		flag := Flag{Name: names.usual(strings.ReplaceAll(keys[0], "_", "-")), Path: keys[1:], from: i}
		if joined {
			flag.Values = []string{value}
		}
		for ; !joined && i+1 < len(args) && !IsFlag(args[i+1]); i++ {
			flag.Values = append(flag.Values, args[i+1])
		}
		flag.to = i + 1
		all = append(all, flag)
	}
	path := all.Text("--config")
	if path == "" {
		return all, nil
	}
	fromFile, err := readConfig(path, names)
	return append(fromFile, all...), err
}

// readConfig reads a YAML file of flags. Its errors quote no value, since one may be a secret.
func readConfig(path string, names Spellings) (Flags, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the engine's --config file: %w", err)
	}
	var config map[string]any // a flag's value may be of any YAML type
	if yaml.Unmarshal(text, &config) != nil {
		return nil, fmt.Errorf("the engine's --config file %s is not a YAML map of flags", path)
	}
	var all Flags
	for _, key := range slices.Sorted(maps.Keys(config)) {
		flag := Flag{Name: names.usual("--" + strings.ReplaceAll(key, "_", "-"))}
		switch value := config[key].(type) {
		case bool:
			if !value {
				continue
			}
		case []any:
			for _, item := range value {
				flag.Values = append(flag.Values, fmt.Sprint(item))
			}
		case map[string]any:
			encoded, err := json.Marshal(value)
			if err != nil {
				return nil, fmt.Errorf("the engine's --config file %s: %s is not JSON", path, key)
			}
			flag.Values = []string{string(encoded)}
		default:
			flag.Values = []string{fmt.Sprint(value)}
		}
		all = append(all, flag)
	}
	return all, nil
}

// Values returns those of the last use of a flag.
func (all Flags) Values(name string) []string {
	for _, flag := range slices.Backward(all) {
		if flag.Name == name && len(flag.Path) == 0 {
			return flag.Values
		}
	}
	return nil
}

// Has reports whether a flag is given, and not undone by a later --no-NAME.
func (all Flags) Has(name string) bool {
	for _, flag := range slices.Backward(all) {
		if flag.Name == name || flag.Name == "--no"+name[1:] {
			return flag.Name == name
		}
	}
	return false
}

// InFile reports whether the --config file gives a flag.
func (all Flags) InFile(name string) bool {
	return slices.ContainsFunc(all, func(flag Flag) bool { return flag.Name == name && flag.to == 0 })
}

// Text returns the first value of a flag, or "".
func (all Flags) Text(name string) string {
	if values := all.Values(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

// Number is 0 for a flag that is absent or, like -1 and auto, leaves the choice to the engine.
func (all Flags) Number(name string) int { return ParseNumber(all.Text(name)) }

// Largest is the largest number in a flag's list, or 0.
func (all Flags) Largest(name string) int {
	largest := 0
	for _, value := range all.Values(name) {
		largest = max(largest, ParseNumber(value))
	}
	return largest
}

var units = map[string]float64{"": 1, "k": 1e3, "K": 1 << 10, "m": 1e6, "M": 1 << 20}

// ParseNumber reads a number with an optional suffix: 1k is 1000 and 1K is 1024. It gives 0 for
// anything else.
func ParseNumber(text string) int {
	digits := strings.TrimRight(text, "kKmM")
	value, err := strconv.ParseFloat(digits, 64)
	value *= units[text[len(digits):]]
	if err != nil || math.IsNaN(value) || value < 0 {
		return 0
	}
	return int(min(value, math.MaxInt32))
}

// Without removes every use of the named flags from cmd, whose arguments all must describe. Of a
// flag's values it removes the first and any further numbers, so a positional argument stays.
func (all Flags) Without(cmd Command, names ...string) Command {
	cmd.Args = slices.Clone(cmd.Args)
	for _, flag := range slices.Backward(all) {
		if flag.to == 0 || !slices.Contains(names, flag.Name) {
			continue
		}
		end := min(flag.from+2, flag.to)
		for end < flag.to && ParseNumber(cmd.Args[end]) > 0 {
			end++
		}
		cmd.Args = slices.Delete(cmd.Args, flag.from, end)
	}
	return cmd
}

// WithFlag replaces a flag. It goes last, where it also beats a --config file.
func (c Command) WithFlag(names Spellings, name, value string) Command {
	flags, _ := Parse(c.Args, names) // what the --config file holds does not matter here
	return flags.Without(c, name).WithArgs(name, value)
}

// ServerURL is where a server with these flags can be reached from this machine, without a path. It
// is empty if the flags do not show that.
func (all Flags) ServerURL(defaultPort string) string {
	port := cmp.Or(all.Text("--port"), defaultPort)
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 || all.Has("--uds") {
		return ""
	}
	host := strings.Trim(all.Text("--host"), "[]")
	switch ip := net.ParseIP(host); {
	case host == "" || ip.Equal(net.IPv4zero):
		host = "127.0.0.1"
	case ip.IsUnspecified():
		host = "::1"
	}
	if all.Has("--ssl-certfile") {
		return "https://" + net.JoinHostPort(host, port)
	}
	return "http://" + net.JoinHostPort(host, port)
}
