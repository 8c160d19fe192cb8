// Package enginetest has what the tests of engines that take their lists by flags share.
package enginetest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

// Opened is a command line, understood.
type Opened struct {
	engines.Deployment
	engines.ByFlags
	Command cmdline.Command
}

// Open reads "NAME=VALUE... program arguments...", which it splits at spaces.
func Open(t *testing.T, engine engines.Definition, line string) Opened {
	t.Helper()
	words := strings.Fields(line)
	program := slices.IndexFunc(words, func(word string) bool { return !strings.Contains(word, "=") })
	cmd := cmdline.Command{Env: words[:program], Args: words[program:]}
	deployment, err := engine.Open(cmd)
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	byFlags, _ := deployment.(engines.ByFlags)
	return Opened{deployment, byFlags, cmd}
}

func lineOf(cmd cmdline.Command) string { return strings.Join(slices.Concat(cmd.Env, cmd.Args), " ") }

// expect compares a command with want or, if want starts with "!", an error with the rest of it.
func expect(t *testing.T, given string, got cmdline.Command, err error, want string) {
	t.Helper()
	matches := err == nil && lineOf(got) == want
	if reason, fails := strings.CutPrefix(want, "!"); fails {
		matches = err != nil && strings.Contains(err.Error(), reason)
	}
	if !matches {
		t.Errorf("%s\n got %s (%v)\nwant %s", given, lineOf(got), err, want)
	}
}

// Records checks the command that records given. A want that starts with "!" is part of an error.
func Records(t *testing.T, engine engines.Definition, given, want string) {
	t.Helper()
	opened := Open(t, engine, given)
	got, _, err := opened.Record(opened.Command)
	expect(t, given, got, err, want)
}

// Applies checks the command that applies buckets to given, under the limits that it has with a
// file's. A want that starts with "!" is part of an error, which must be [errors.ErrUnsupported].
func Applies(
	t *testing.T, engine engines.Definition, file bucketing.Limits, buckets bucketing.Set, given, want string,
) {
	t.Helper()
	opened := Open(t, engine, given)
	var got cmdline.Command
	err := opened.Settings().Unmodelled
	if err == nil {
		rules, rulesErr := engine.NewRules(opened.Expect(file), bucketing.Defaults{Version: opened.Settings().Version})
		if rulesErr != nil {
			t.Fatalf("%s: %v", given, rulesErr)
		}
		got, _, err = opened.Apply(t.Context(), opened.Command, rules, buckets)
	}
	expect(t, given, got, err, want)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) || lineOf(opened.Command) != given {
		t.Errorf("%s: got %v, and the command became %s", given, err, lineOf(opened.Command))
	}
}

// InFolder moves to a new folder that has some files, which are given by their paths.
func InFolder(t *testing.T, files map[string]string) {
	t.Helper()
	t.Chdir(t.TempDir())
	for path, text := range files {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
}

// Read returns the engine's reader after it has read text.
func Read(engine engines.Definition, options enginelog.Options, text string) *enginelog.Log {
	log := engine.NewLog(options)
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		log.Line([]byte(line))
	}
	return log
}

// Lists prints the prefill sizes of a set, and then its decode sizes.
func Lists(set bucketing.Set) string {
	return fmt.Sprint(set.Sizes(bucketing.Prefill), set.Sizes(bucketing.Decode))
}
