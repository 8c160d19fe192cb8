package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// addLimitFlags binds the LIMITS flags to limits. One that is not given stays zero, for
// [bucketing.Limits.Or] to fill in.
func addLimitFlags(cmd *cobra.Command, limits *bucketing.Limits) {
	for _, field := range limits.Fields() {
		cmd.Flags().Var((*count)(field.Value), flagName(field.Name), field.Help)
	}
	cmd.Flags().BoolVar(&limits.ContiguousPA, "contiguous-pa", false, "vllm-gaudi runs with VLLM_CONTIGUOUS_PA=true")
}

// addEngineFlag binds --engine to name.
func addEngineFlag(cmd *cobra.Command, name *string) {
	cmd.Flags().Var((*engineName)(name), "engine", "one of "+strings.Join(known.Names(), ", "))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("engine", cobra.FixedCompletions(known.Names(), cobra.ShellCompDirectiveNoFileComp)))
}

// engineName is a flag for an engine. A misspelt one would otherwise be written to files.
type engineName string

func (e *engineName) String() string { return string(*e) }
func (*engineName) Type() string     { return "NAME" }

func (e *engineName) Set(text string) error {
	if text != "" && !slices.Contains(known.Names(), text) {
		return fmt.Errorf("unknown engine %q: want one of %s", text, strings.Join(known.Names(), ", "))
	}
	*e = engineName(text)
	return nil
}

func flagName(key string) string { return strings.ReplaceAll(key, "_", "-") }

// count is a flag for a whole number that is not negative. It is always decimal, where the flag
// package's own integers read 010 as 8.
type count int

func (c *count) String() string { return strconv.Itoa(int(*c)) }
func (*count) Type() string     { return "N" }

func (c *count) Set(text string) error {
	n, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return errors.New("want a whole number, 0 or more")
	}
	*c = count(n)
	return nil
}
