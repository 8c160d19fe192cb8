package guard

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// Kind is a kind of output. It replaces only an earlier output of its own kind.
type Kind struct {
	// objection is [Target.Objection] for the content of the old file.
	objection func(old *bufio.Reader) string
	// trailer, if it is set, gives a last line for content with some checksum.
	trailer func(checksum uint32) string
}

// The kinds of output.
var (
	// Page is an HTML report. It ends with a checksum, by which an edit shows.
	Page = Kind{objection: objectToPage, trailer: pageTrailer}
	// MeasuredResults are the JSON results of a real server.
	MeasuredResults = Kind{objection: func(old *bufio.Reader) string { return objectToResults(old, false) }}
	// SimulatedResults are the JSON results of a simulation. They never replace measured ones.
	SimulatedResults = Kind{objection: func(old *bufio.Reader) string { return objectToResults(old, true) }}
	// Measurements is a table of measured buckets. Its writer keeps the rows that are there.
	Measurements = Kind{objection: objectToMeasurements}
)

// Check reports now what would later stop [Kind.Write].
func (k Kind) Check(path string, force bool) error { return k.target(path, force).Check() }

// Write replaces the file at path with what fill writes. fill runs under the file's lock, so it may
// read the old content in order to add to it.
func (k Kind) Write(ctx context.Context, path string, force bool, fill func(io.Writer) error) error {
	return k.target(path, force).Replace(ctx, func() error {
		atomicfile.ClearLeftovers(path)
		return atomicfile.WriteFunc(path, func(w io.Writer) error {
			if k.trailer == nil {
				return fill(w)
			}
			checksum := crc32.NewIEEE()
			if err := fill(io.MultiWriter(w, checksum)); err != nil {
				return err
			}
			_, err := io.WriteString(w, k.trailer(checksum.Sum32()))
			return err
		})
	})
}

func (k Kind) target(path string, force bool) Target {
	return Target{Path: path, Lock: path, Force: force, Objection: func() string {
		old, err := os.Open(path)
		if err != nil {
			return fmt.Sprintf("cannot be read (%v)", err)
		}
		defer old.Close() //nolint:errcheck // it was only read
		return k.objection(bufio.NewReader(old))
	}}
}

const pageTrailerStart = "<!-- bucketwarm checksum "

func pageTrailer(checksum uint32) string {
	return fmt.Sprintf("%s%08x -->\n", pageTrailerStart, checksum)
}

func objectToPage(old *bufio.Reader) string {
	head, _ := old.Peek(old.Size()) // A short file is all head.
	if !bytes.HasPrefix(head, []byte("<!doctype html>")) || !bytes.Contains(head, []byte("· bucketwarm</title>")) {
		return "is not a report that bucketwarm wrote"
	}
	page, err := io.ReadAll(old)
	if err != nil {
		return fmt.Sprintf("cannot be read (%v)", err)
	}
	// A page from the first release, or from standard output, has no trailer to check.
	end := bytes.LastIndex(page, []byte(pageTrailerStart))
	if end >= 0 && string(page[end:]) != pageTrailer(crc32.ChecksumIEEE(page[:end])) {
		return "was edited after bucketwarm wrote it"
	}
	return ""
}

func objectToResults(old *bufio.Reader, simulated bool) string {
	const foreign = "does not hold results as bucketwarm writes them"

	// They are one object on one line, and no other benchmark writes the key "skipped".
	start, _ := old.Peek(2) // A shorter file fails the comparison.
	if string(start) != `{"` {
		return foreign
	}
	var results struct {
		Backend string          `json:"backend"`
		Prompts json.RawMessage `json:"num_prompts"`
		Skipped json.RawMessage `json:"skipped"`
	}
	decoder := json.NewDecoder(old)
	if err := decoder.Decode(&results); err != nil || decoder.More() {
		return foreign
	}
	if results.Prompts == nil || results.Skipped == nil {
		return foreign
	}
	if simulated && results.Backend != "simulated" {
		return "holds measured results, and these are simulated"
	}
	return ""
}

func objectToMeasurements(old *bufio.Reader) string {
	const header = "phase,batch_size,query_len,blocks,block_size,step_ms,"

	start, _ := old.Peek(len(header)) // A shorter file fails the comparison.
	if !strings.HasPrefix(string(start), header) {
		return "is not a table of measurements as bucketwarm writes it"
	}
	return ""
}
