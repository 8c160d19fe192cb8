package main

import (
	"cmp"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/spf13/cobra"
)

// version is set by the release build. Other builds report the module's version.
var version string

type versionResult struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	CGo      bool   `json:"cgo"`
}

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version, and whether this build has the xla backend and NVML",
		Example: "  bucketwarm version --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			result := thisBuild()
			return printResult(cmd, result, result.writeText)
		},
	}
	addJSONFlag(cmd)
	return cmd
}

func thisBuild() versionResult {
	result := versionResult{Version: version, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		result.Version = cmp.Or(version, info.Main.Version)
		result.CGo = slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "1"})
	}
	return result
}

func (r versionResult) writeText(w io.Writer) {
	build := "static: no xla backend or NVML"
	if r.CGo {
		build = "cgo: with the xla backend and NVML"
	}
	fmt.Fprintf(w, "bucketwarm %s (%s, %s, %s)\n", r.Version, r.Go, r.Platform, build)
}
