package adapter

import (
	"path/filepath"
	"slices"
	"strings"
)

// Command is how an engine is started. Its methods return changed copies.
type Command struct {
	// Args starts with the program. Env is the whole environment.
	Args, Env []string
}

// Getenv is the value that the engine will see, or "".
func (c Command) Getenv(name string) string {
	for _, entry := range slices.Backward(c.Env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// WithoutEnv leaves out the named variables.
func (c Command) WithoutEnv(names ...string) Command {
	c.Env = slices.DeleteFunc(slices.Clone(c.Env), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(names, name)
	})
	return c
}

// withEnv sets variables, each given as NAME=VALUE.
func (c Command) withEnv(entries ...string) Command {
	for _, entry := range entries {
		name, _, _ := strings.Cut(entry, "=")
		c = c.WithoutEnv(name)
		c.Env = append(c.Env, entry)
	}
	return c
}

func (c Command) withArgs(args ...string) Command {
	c.Args = slices.Concat(c.Args, args)
	return c
}

// shellLine returns the words of the line that a command such as sh -c LINE runs, roughly.
func (c Command) shellLine() ([]string, bool) {
	for i, arg := range c.Args[:max(0, len(c.Args)-2)] {
		if !slices.Contains([]string{"sh", "bash", "dash", "ash", "zsh"}, filepath.Base(arg)) {
			continue
		}
		for j, option := range c.Args[i+1 : len(c.Args)-1] {
			if strings.HasPrefix(option, "-") && !strings.HasPrefix(option, "--") && strings.Contains(option, "c") && !strings.Contains(c.Args[i+j+2], "$@") {
				return strings.Fields(c.Args[i+j+2]), true
			}
			if !strings.HasPrefix(option, "-") {
				break
			}
		}
	}
	return nil, false
}
