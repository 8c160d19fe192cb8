// Package cmdline reads and changes the command that starts an engine: its environment, its flags in
// the syntax of Python's argparse, and the Python packages that are installed beside its program.
//
// A command line may hold secrets, so no error quotes it.
package cmdline

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Command is how an engine is started. Its methods return changed copies.
type Command struct {
	// Args starts with the program. Env is the whole environment.
	Args, Env []string
}

// LookupEnv returns the value that the engine will see, and whether the variable is set.
func (c Command) LookupEnv(name string) (string, bool) {
	for _, entry := range slices.Backward(c.Env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value, true
		}
	}
	return "", false
}

// Getenv returns the value that the engine will see, or "".
func (c Command) Getenv(name string) string {
	value, _ := c.LookupEnv(name)
	return value
}

// WithoutEnv leaves out the named variables.
func (c Command) WithoutEnv(names ...string) Command {
	c.Env = slices.DeleteFunc(slices.Clone(c.Env), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(names, name)
	})
	return c
}

// WithEnv sets variables, each given as NAME=VALUE.
func (c Command) WithEnv(entries ...string) Command {
	for _, entry := range entries {
		name, _, _ := strings.Cut(entry, "=")
		c = c.WithoutEnv(name)
		c.Env = append(c.Env, entry)
	}
	return c
}

// WithDefaultEnv is [Command.WithEnv] for those of the variables that have no value yet.
func (c Command) WithDefaultEnv(entries ...string) Command {
	for _, entry := range entries {
		name, _, _ := strings.Cut(entry, "=")
		if c.Getenv(name) == "" {
			c = c.WithEnv(entry)
		}
	}
	return c
}

// WithArgs adds arguments at the end.
func (c Command) WithArgs(args ...string) Command {
	c.Args = slices.Concat(c.Args, args)
	return c
}

// InShell reports whether the command is of the form sh -c LINE, which added arguments do not reach.
func (c Command) InShell() bool {
	_, found := c.shellLine()
	return found
}

var assignment = regexp.MustCompile(`^[A-Za-z_]\w*=`)

// Inner returns the command as the engine will see it, as far as that can be told: the words inside
// sh -c LINE, with the variables that are set in front of the program. It is for reading only.
func (c Command) Inner() Command {
	if line, found := c.shellLine(); found {
		c.Args = strings.Fields(line)
	}
	for len(c.Args) > 1 {
		word := c.Args[0]
		if assignment.MatchString(word) {
			c = c.WithEnv(word)
		} else if filepath.Base(word) != "env" && word != "exec" {
			break
		}
		c.Args = c.Args[1:]
	}
	return c
}

var shells = []string{"sh", "bash", "dash", "ash", "zsh"}

// shellLine returns the LINE of sh -c LINE, unless that passes its own arguments on.
func (c Command) shellLine() (line string, found bool) {
	for i, arg := range c.Args {
		if !slices.Contains(shells, filepath.Base(arg)) {
			continue
		}
		for j := i + 1; j+1 < len(c.Args) && strings.HasPrefix(c.Args[j], "-"); j++ {
			option, next := c.Args[j], c.Args[j+1]
			if !strings.HasPrefix(option, "--") && strings.Contains(option, "c") && !strings.Contains(next, "$@") {
				return next, true
			}
		}
	}
	return "", false
}

// Runs reports whether the command runs the named program: as its first word, or behind a launcher
// and followed by "serve". A path or a value that merely has the name does not count.
func (c Command) Runs(program string) bool {
	for i, word := range c.Args {
		if filepath.Base(word) != program || strings.Contains(word, "=") {
			continue
		}
		if i == 0 || i+1 < len(c.Args) && c.Args[i+1] == "serve" {
			return true
		}
	}
	return false
}

// RunsModule reports whether the command runs a module of the named Python package with -m.
func (c Command) RunsModule(pythonPackage string) bool {
	for i := 1; i < len(c.Args); i++ {
		top, _, _ := strings.Cut(c.Args[i], ".")
		if c.Args[i-1] == "-m" && top == pythonPackage {
			return true
		}
	}
	return false
}
