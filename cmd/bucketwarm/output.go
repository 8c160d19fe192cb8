package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// addJSONFlag offers the choice that [printResult] makes.
func addJSONFlag(cmd *cobra.Command) {
	cmd.Flags().Bool("json", false, "print the result as one JSON document")
}

// printResult writes result to standard output as JSON, or else lets text describe it. Cells that
// text ends with tabs are aligned.
func printResult[T any](cmd *cobra.Command, result T, text func(w io.Writer)) error {
	if asJSON, _ := cmd.Flags().GetBool("json"); asJSON {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		return encoder.Encode(result)
	}
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	text(table)
	return table.Flush()
}

// addForceFlag binds --force, which every command that writes a file passes to its guard.
func addForceFlag(cmd *cobra.Command, force *bool) {
	cmd.Flags().BoolVar(force, "force", false,
		"replace the output even if it holds a recording, was written by a person or is of another kind")
}

// checkOutput refuses, whatever --force says, standard output and the command's own inputs.
func checkOutput(cmd *cobra.Command, path string) error {
	if path == "-" {
		return fmt.Errorf("%s prints its result on standard output: name a file in place of -", cmd.Name())
	}
	for _, name := range []string{"trace", "buckets", "cost"} {
		input, _ := cmd.Flags().GetString(name) // empty if the command has no such flag
		if input != "" && atomicfile.SamePath(input, path) {
			return fmt.Errorf("%s is the input of --%s: write to another file", path, name)
		}
	}
	return atomicfile.CheckWritable(path)
}

// newLogger logs to standard error: for people on a terminal, and as JSON lines elsewhere.
func newLogger(cmd *cobra.Command) zerolog.Logger {
	w := cmd.ErrOrStderr()
	if isTerminal(w) {
		w = zerolog.ConsoleWriter{Out: w, TimeFormat: time.TimeOnly} // it honours NO_COLOR
	}
	level := zerolog.InfoLevel
	if debug, _ := cmd.Flags().GetBool("debug"); debug {
		level = zerolog.DebugLevel
	}
	return zerolog.New(zerolog.SyncWriter(w)).Level(level).With().Timestamp().Logger()
}

// isTerminal reports whether w can show colours and redraw a line.
func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// oneLine keeps a name from a file from breaking a table or driving a terminal.
func oneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}
