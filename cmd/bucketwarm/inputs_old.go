package main

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Deprecated: use addSettingsFlags.
func addCostFlag(cmd *cobra.Command) { cmd.Flags().String("cost", "", "cost `FILE`, as fit writes it") }

// Deprecated: use openSubject.
func loadCost(cmd *cobra.Command, limits bucketing.Limits) (*bucketing.CostModel, error) {
	path, _ := cmd.Flags().GetString("cost")
	if path == "" {
		return bucketing.ReferenceCost(limits.BlockSize), nil
	}
	return configfiles.ReadCost(path, limits.BlockSize)
}

// Deprecated: a plan carries its cost.
func costPath(bucketPath string) string {
	return strings.TrimSuffix(bucketPath, filepath.Ext(bucketPath)) + ".cost.yaml"
}

// Deprecated: use openSubject.
func newRules(cmd *cobra.Command, origin configfiles.Origin) (bucketing.Rules, error) {
	subject, err := openSubject(cmd, review.Settings{Origin: origin}, "", "")
	return subject.Rules, err
}

type input struct {
	file   configfiles.File
	origin configfiles.Origin
	rules  bucketing.Rules
}

// Deprecated: use openSubject.
func loadInput(cmd *cobra.Command, flags configfiles.Origin, bucketPath, usagePath string) (input, error) {
	subject, err := openSubject(cmd, review.Settings{Origin: flags}, bucketPath, usagePath)
	return input{subject.File, subject.Origin, subject.Rules}, err
}

// Deprecated: use readBuckets.
func bucketsUnder(file configfiles.File, limits bucketing.Limits) (bucketing.Set, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return nil, err
	}
	return env.Buckets(file, limits)
}

// Deprecated: use atomicfile.SamePath.
func sameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}
