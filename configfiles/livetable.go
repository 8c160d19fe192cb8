package configfiles

import (
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// liveTable is a recording as a [Store] last read or wrote it. While no other process changes the
// files, it spares each update the parsing and sorting of the whole table.
type liveTable struct {
	Recording
	rows []row // of the usage
	sum  checksum
	// stored is the checksum of the table on disk. It is not sum while that is a preview.
	stored checksum
	// written is the origin and the table. It is nil unless the files once held just this recording.
	written []atomicfile.Content
}

func (t *liveTable) read(path string) error {
	if err := checkUsagePath(path); err != nil {
		return err
	}
	if t.written != nil && t.written[0].InPlace() && t.written[1].InPlace() {
		return nil
	}
	*t = liveTable{Recording: Recording{Usage: bucketing.Usage{}}}
	if !atomicfile.IsBlank(path) {
		recording, err := ReadUsage(path)
		if err != nil {
			return err
		}
		t.stored = usageChecksum(recording.Usage)
		if !recording.allFrom(previewRun) {
			t.Recording = recording
			t.rows = rowsOf(recording.Usage)
			t.sum = t.stored
		}
	}
	if t.Runs == nil {
		t.Runs = map[string]int64{}
	}
	return nil
}

// add adds the traffic of a run, and returns the writes that bring the files at path in line. The
// origin goes first, and until the table follows it describes the old table too.
func (t *liveTable) add(path string, running Origin, runID string, traffic Traffic) ([]atomicfile.Content, error) {
	t.written = nil
	t.Warnings = nil
	t.Origin = t.continuedBy(running)
	t.Runs[runID] += traffic.Usage.Steps()
	t.addTimes(traffic.Times)
	t.addRows(traffic.Usage)
	t.sum += usageChecksum(traffic.Usage)
	previous := t.stored
	t.stored = t.sum

	origin, originErr := t.encodeOrigin(tableKeys{Table: t.sum.text(), PreviousTable: previous.text()})
	text, tableErr := encodeUsage(t.rows)
	if err := errors.Join(tableErr, originErr); err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	return []atomicfile.Content{{Path: originPath(path), Data: origin}, {Path: path, Data: text}}, nil
}

func (t *liveTable) addRows(usage bucketing.Usage) {
	t.Usage.Add(usage)
	var fresh []row
	for _, r := range rowsOf(usage) {
		if at, known := slices.BinarySearchFunc(t.rows, r, row.compare); known {
			t.rows[at].count += r.count
		} else {
			fresh = append(fresh, r)
		}
	}
	// Merge from the end, so that each row moves once.
	end := len(t.rows)
	t.rows = append(t.rows, fresh...)
	for before, r := range slices.Backward(fresh) {
		at, _ := slices.BinarySearchFunc(t.rows[:end], r, row.compare)
		copy(t.rows[at+before+1:], t.rows[at:end])
		t.rows[at+before] = r
		end = at
	}
}
