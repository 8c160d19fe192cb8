package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

// openSubject is [resolveSubject] for a bucket file and a usage table, as [review.Read] takes them.
func openSubject(cmd *cobra.Command, settings review.Settings, filePath, usagePath string) (review.Subject, error) {
	inputs, err := review.Read(filePath, usagePath)
	if err != nil {
		return review.Subject{}, err
	}
	return resolveSubject(cmd, settings, inputs)
}

// resolveSubject is [review.Settings.Resolve] under this process's environment. It logs what had to
// be assumed, and where the inputs disagree.
func resolveSubject(cmd *cobra.Command, settings review.Settings, inputs review.Inputs) (review.Subject, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return review.Subject{}, err
	}
	settings.Env = env
	subject, err := settings.Resolve(inputs)
	logRemarks(cmd, subject)
	return subject, withCostHint(err, settings.CostPath)
}

// resolvePair is [resolveSubject] for two files. It returns the earlier one first.
func resolvePair(cmd *cobra.Command, settings review.Settings, pair review.Pair) ([]review.Subject, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return nil, err
	}
	settings.Env = env
	before, after, err := settings.ResolvePair(pair)
	logRemarks(cmd, before, after)
	return []review.Subject{before, after}, withCostHint(err, settings.CostPath)
}

// logRemarks logs each note and each warning of some subjects once.
func logRemarks(cmd *cobra.Command, subjects ...review.Subject) {
	log := newLogger(cmd)
	var logged []string
	for _, subject := range subjects {
		for _, note := range subject.Notes {
			if !slices.Contains(logged, note) {
				log.Info().Msg(note)
			}
		}
		for _, warning := range subject.Warnings {
			if !slices.Contains(logged, warning) {
				log.Warn().Msg(warning)
			}
		}
		logged = slices.Concat(logged, subject.Notes, subject.Warnings)
	}
}

// withCostHint names the command that makes a cost file, if err is that --cost is some other file.
func withCostHint(err error, costPath string) error {
	fault, ok := errors.AsType[*table.Error](err)
	if !ok || fault.File != costPath || fit.IsCostFile(costPath) {
		return err
	}
	return fmt.Errorf("%w\nIf it has measurements, make a cost file of it first: bucketwarm fit %s -o cost.yaml",
		err, costPath)
}

// readBuckets returns the buckets that an engine with these limits, started from this environment,
// would take from the file at path.
func readBuckets(path string, limits bucketing.Limits) (bucketing.Set, error) {
	env, err := configfiles.ReadEnv()
	if err != nil {
		return nil, err
	}
	file, err := configfiles.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return env.Buckets(file, limits)
}
