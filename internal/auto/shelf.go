package auto

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

// A shelf is a folder of files of one kind, which drops the oldest when it is full.
type shelf struct {
	folder   string
	suffix   string
	capacity int
}

// An entry is one file on a shelf.
type entry struct {
	path string
	// stem is the file's TIME-ID, which its origin and its other companions share. It is empty for a
	// file that a person put there. Such a file is read, but never removed.
	stem string
	// started is when its writer began, and modified when it last wrote.
	started, modified time.Time
}

const timeInName = "20060102T150405.000Z"

var stemPattern = regexp.MustCompile(`^(\d{8}T\d{6}\.\d{3}Z)-[a-z0-9]+$`)

// activeWindow is how recently a file must have been written to count as in use by a replica.
const activeWindow = time.Minute

// list returns the entries, most recently written first. A folder that cannot be read has none.
func (s shelf) list() []entry {
	files, _ := os.ReadDir(s.folder) // the reason shows when something is written there
	var entries []entry
	for _, file := range files {
		name, ofThisKind := strings.CutSuffix(file.Name(), s.suffix)
		if !ofThisKind || strings.HasPrefix(name, ".") {
			continue
		}
		path := filepath.Join(s.folder, file.Name())
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() {
			continue // another replica may have just removed it
		}
		e := entry{path: path, started: info.ModTime(), modified: info.ModTime()}
		if match := stemPattern.FindStringSubmatch(name); match != nil {
			e.stem = name
			e.started, _ = time.Parse(timeInName, match[1]) // a date that does not exist counts as long ago
		}
		entries = append(entries, e)
	}
	sortNewestFirst(entries)
	return entries
}

func sortNewestFirst(entries []entry) {
	slices.SortFunc(entries, func(a, b entry) int {
		return cmp.Or(b.modified.Compare(a.modified), b.started.Compare(a.started))
	})
}

// reserve returns the path for a new entry, and removes old ones until there is room for it.
func (s shelf) reserve() (string, error) {
	stem := time.Now().UTC().Format(timeInName) + "-" + configfiles.NewRunID()[:8]
	path := filepath.Join(s.folder, stem+s.suffix)
	if err := os.MkdirAll(s.folder, 0o777); err != nil {
		return path, err
	}
	ours := slices.DeleteFunc(s.list(), func(e entry) bool { return e.stem == "" })
	for _, e := range ours[min(len(ours), s.capacity-1):] {
		if time.Since(e.modified) > activeWindow {
			s.remove(e)
		}
	}
	return path, nil
}

// remove deletes an entry with its companions. Whatever is left is tried again by the next writer.
func (s shelf) remove(e entry) {
	files, _ := os.ReadDir(s.folder)
	for _, file := range files {
		path := filepath.Join(s.folder, file.Name())
		if path != e.path && strings.Contains(file.Name(), e.stem) {
			_ = os.Remove(path)
		}
	}
	_ = os.Remove(e.path)
}
