// Package report draws bucket sets and benchmark runs as one HTML page that needs no network and
// runs no script.
//
// The page leads with the answer, and the evidence follows. A set's verdict and figures are those of
// package review, so they agree with the check command. What is unknown is called unknown: it is
// never drawn as zero, or in green.
package report

import (
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

// Set is a bucket file, with what to judge it by, under the name that the page gives it.
type Set struct {
	Name string
	review.Subject
}

// Run is the result of a load test or a simulation, under the name that the page gives it.
type Run struct {
	Name    string
	Results results.Run
}

// Write renders the report on up to two sets and up to two runs. Of two, the first is "before". The
// same input gives the same bytes.
func Write(w io.Writer, sets []Set, runs []Run) error {
	if len(sets) > 2 || len(runs) > 2 || len(sets)+len(runs) == 0 {
		return fmt.Errorf("got %d bucket files and %d runs: a report takes one or two of either or both",
			len(sets), len(runs))
	}
	var p page
	if len(sets) > 0 {
		p.addSets(sets)
	}
	if len(runs) > 0 {
		p.addRuns(runs)
	}
	return p.write(w)
}

// WriteLive renders the report on a running engine: the buckets in force, and the traffic so far.
// criteria are those of its bucket file, or zero if it has none.
func WriteLive(
	w io.Writer, rules bucketing.Rules, buckets bucketing.Set,
	recording configfiles.Recording, criteria bucketing.Criteria,
) error {
	settings := review.Settings{Rules: rules, Origin: recording.Origin}
	file := configfiles.File{Buckets: buckets, Criteria: criteria}
	subject, err := settings.Resolve(review.Inputs{File: file, Recording: recording})
	if err != nil {
		return err
	}
	return Write(w, []Set{{Name: "the buckets in force", Subject: subject}}, nil)
}

// ReadRuns reads the runs to draw from result files. Runs may have been appended to a file: one file
// then gives its last two, and each of several files its last.
func ReadRuns(paths []string) ([]Run, error) {
	each := 1
	if len(paths) == 1 {
		each = 2
	}
	var runs []Run
	for _, path := range paths {
		saved, err := results.ReadRuns(path)
		if err != nil {
			return nil, err
		}
		for i := max(0, len(saved)-each); i < len(saved); i++ {
			name := ShortName(path, paths)
			if len(saved) > 1 {
				name += fmt.Sprintf(" (run %d of %d)", i+1, len(saved))
			}
			runs = append(runs, Run{Name: name, Results: saved[i]})
		}
	}
	return runs, nil
}

// ShortName leaves out the folders of path, which a shared report need not show, unless they are
// what tells it from another of paths.
func ShortName(path string, paths []string) string {
	for _, other := range paths {
		if other != path && filepath.Base(other) == filepath.Base(path) {
			return path
		}
	}
	return filepath.Base(path)
}

// withShortNames puts the page's names in place of the set's paths in text.
func (s Set) withShortNames(text string) string {
	if s.UsagePath != "" {
		text = strings.ReplaceAll(text, s.UsagePath, filepath.Base(s.UsagePath))
	}
	if s.FilePath != "" {
		text = strings.ReplaceAll(text, s.FilePath, s.Name)
	}
	return text
}
