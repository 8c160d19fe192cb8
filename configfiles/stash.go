package configfiles

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// stashMemoryBytes is how much a stash holds before it turns to the disk. A usual merge stays below
// it, and so needs no temporary directory.
const stashMemoryBytes = 16 << 20

// stash keeps the counts of merged inputs in case they are needed again. The inputs themselves cannot
// be read twice: a live table or a URL has moved on, and a pipe is used up.
type stash struct {
	inMemory int
	file     *os.File
	fileSize int64
}

// stashed has the usage as flat numbers, which gob encodes several times faster than a map of structs.
type stashed struct {
	Rows  []int64 // phase, batch, query, blocks and count of each shape
	Times bucketing.Times
}

const numbersInRow = 5

// put keeps the usage and times of recording, and returns the function that gives them back.
func (s *stash) put(recording Recording) (func() (Recording, error), error) {
	if len(recording.Runs) == 0 {
		return nil, nil // It is always added, and so never needed again.
	}
	counts := stashed{Rows: make([]int64, 0, numbersInRow*len(recording.Usage)), Times: recording.Times}
	for shape, count := range recording.Usage {
		counts.Rows = append(counts.Rows,
			int64(shape.Phase), int64(shape.Batch), int64(shape.Query), int64(shape.Blocks), count)
	}
	var packed bytes.Buffer
	if err := gob.NewEncoder(&packed).Encode(counts); err != nil {
		return nil, err
	}
	section, err := s.keep(packed.Bytes())
	if err != nil {
		return nil, fmt.Errorf("a merge of this size needs room in the temporary directory (TMPDIR): %w", err)
	}
	return func() (Recording, error) { return unpack(io.NewSectionReader(section.Outer())) }, nil
}

func (s *stash) keep(data []byte) (*io.SectionReader, error) {
	size := int64(len(data))
	if s.inMemory+len(data) <= stashMemoryBytes {
		s.inMemory += len(data)
		return io.NewSectionReader(bytes.NewReader(data), 0, size), nil
	}
	if s.file == nil {
		file, err := os.CreateTemp("", "bucketwarm-merge-")
		if err != nil {
			return nil, err
		}
		s.file = file
		// Without a name, the file ends with the process, even if that is killed.
		if err := os.Remove(file.Name()); err != nil {
			return nil, err
		}
	}
	section := io.NewSectionReader(s.file, s.fileSize, size)
	s.fileSize += size
	_, err := s.file.Write(data)
	return section, err
}

func unpack(packed io.Reader) (Recording, error) {
	var counts stashed
	if err := gob.NewDecoder(packed).Decode(&counts); err != nil {
		return Recording{}, err
	}
	usage := make(bucketing.Usage, len(counts.Rows)/numbersInRow)
	for r := range slices.Chunk(counts.Rows, numbersInRow) {
		shape := bucketing.Shape{Phase: bucketing.Phase(r[0]), Batch: int(r[1]), Query: int(r[2]), Blocks: int(r[3])}
		usage[shape] = r[4]
	}
	return Recording{Usage: usage, Times: counts.Times}, nil
}

func (s *stash) close() {
	if s.file != nil {
		_ = s.file.Close() // Nothing in it is needed any more.
	}
}
