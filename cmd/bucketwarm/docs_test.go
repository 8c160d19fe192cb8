package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

var (
	codeBlock = regexp.MustCompile("(?ms)^```(\\w+)\n(.*?)^```$")
	// A call runs up to a comment, a pipe, a redirection or the end of the line.
	call     = regexp.MustCompile(`(?m)(?:^|[\s/])bucketwarm +([a-z][^#|>&;\n]*)`)
	pageLink = regexp.MustCompile(`\]\(([^):#]+)[^):]*\)`)
)

// requireCallsParse fails unless each call of bucketwarm in text has a known command and valid flags.
func requireCallsParse(t *testing.T, text string) {
	t.Helper()
	for _, match := range call.FindAllStringSubmatch(strings.ReplaceAll(text, "\\\n", ""), -1) {
		root := newRootCommand()
		root.InitDefaultCompletionCmd()
		cmd, args, err := root.Find(strings.Fields(match[1]))
		if err == nil {
			cmd.InitDefaultHelpFlag()
			err = cmd.ParseFlags(args)
		}
		if err != nil {
			t.Errorf("bucketwarm %s: %v", match[1], err)
		}
	}
}

// TestManual runs each page's sh blocks, in order, in an empty folder. Console blocks need an
// engine, a server or minutes, so only their flags are checked.
func TestManual(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, page := range append(pages, "../../README.md") {
		t.Run(filepath.Base(page), func(t *testing.T) {
			t.Parallel()
			text, err := os.ReadFile(page)
			if err != nil {
				t.Fatal(err)
			}
			for _, link := range pageLink.FindAllStringSubmatch(codeBlock.ReplaceAllString(string(text), ""), -1) {
				if _, err := os.Stat(filepath.Join(filepath.Dir(page), link[1])); err != nil {
					t.Errorf("broken link: %v", err)
				}
			}
			var script strings.Builder
			for _, block := range codeBlock.FindAllStringSubmatch(string(text), -1) {
				switch block[1] {
				case "sh":
					script.WriteString(block[2])
				case "console":
					requireCallsParse(t, block[2])
				}
			}
			if script.Len() == 0 || testing.Short() {
				return
			}
			shell := exec.CommandContext(t.Context(), "bash", "-exc", script.String())
			shell.Dir, shell.Env = t.TempDir(), []string{"PATH=" + os.Getenv("PATH")}
			if output, err := shell.CombinedOutput(); err != nil {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
}

func TestEveryCommandHasAnExample(t *testing.T) {
	root := newRootCommand()
	for _, cmd := range slices.Concat(root.Commands(), []*cobra.Command{root}) {
		if !strings.Contains(cmd.Example, cmd.CommandPath()) {
			t.Errorf("%s has no example", cmd.Name())
		}
		requireCallsParse(t, cmd.Example)
	}
}
