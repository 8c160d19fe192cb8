package workload

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

const maxRecordBytes = 16 << 20

// jsonStart matches the start of an object, of an array of objects, or an empty array. A bracket
// alone is not enough, since a table's title may start with one.
var jsonStart = regexp.MustCompile(`^\s*(\[\s*)?\{\s*["}]|^\s*(\[\s*)\]`)

// peek returns the start of text without consuming it. Any error comes again with the next read.
func peek(text *bufio.Reader) []byte {
	head, _ := text.Peek(4096)
	return head
}

func startsAsJSON(text *bufio.Reader) bool { return jsonStart.Match(peek(text)) }

// recordFormat turns the JSON records of one trace into rows.
type recordFormat interface {
	// read makes a row of the next record.
	read(decoder *json.Decoder) (Request, error)
	timed() bool
}

// jsonRows reads records that follow one another or stand in one array.
type jsonRows struct {
	name    string
	columns Columns
	text    lineCounter
	decoder *json.Decoder
	inArray bool
	format  recordFormat // nil until the first record has shown it
	err     error
}

func newJSONRows(text *bufio.Reader, name string, columns Columns) *jsonRows {
	rows := &jsonRows{
		name:    name,
		columns: columns,
		text:    lineCounter{LimitedReader: io.LimitedReader{R: text, N: maxRecordBytes}},
		inArray: bytes.HasPrefix(bytes.TrimSpace(peek(text)), []byte("[")),
	}
	rows.decoder = json.NewDecoder(&rows.text)
	if rows.inArray {
		_, err := rows.decoder.Token()
		rows.Fail(err)
	}
	return rows
}

func (j *jsonRows) timed() bool { return j.format != nil && j.format.timed() }
func (j *jsonRows) Err() error  { return j.err }

// Fail records err at the line that the decoder has reached.
func (j *jsonRows) Fail(err error) {
	if j.err != nil || err == nil {
		return
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("unexpected %s in %s", mistyped.Value, strings.TrimSpace("the record "+mistyped.Field))
	}
	if j.text.N <= 0 {
		err = fmt.Errorf("a record is longer than the limit of %d MiB", maxRecordBytes>>20)
	}
	readAhead, _ := io.ReadAll(j.decoder.Buffered()) // it is in memory, so this cannot fail
	line := 1 + j.text.lines - bytes.Count(readAhead, []byte("\n"))
	j.err = &table.Error{File: j.name, Line: line, Err: err}
}

func (j *jsonRows) next() (Request, bool) {
	if j.err != nil {
		return Request{}, false
	}
	j.text.N = maxRecordBytes
	if !j.decoder.More() {
		j.Fail(j.checkEnd())
		return Request{}, false
	}
	row, err := j.read()
	j.Fail(err)
	return row, err == nil
}

func (j *jsonRows) read() (Request, error) {
	if j.format != nil {
		return j.format.read(j.decoder)
	}
	var first json.RawMessage
	if err := j.decoder.Decode(&first); err != nil {
		return Request{}, err
	}
	format, err := formatOf(first, j.columns)
	if err != nil {
		return Request{}, err
	}
	j.format = format
	return format.read(json.NewDecoder(bytes.NewReader(first)))
}

// formatOf tells the format of a trace by the keys of its first record.
func formatOf(first json.RawMessage, columns Columns) (recordFormat, error) {
	var record object
	if err := json.Unmarshal(first, &record); err != nil {
		return nil, err
	}
	if columns == (Columns{}) && isPublished(record) {
		return publishedFormat{hasArrivals: record.find("timestamp") != "" && record.find("input_length") != ""}, nil
	}
	return newKeyedFormat(record, columns)
}

// checkEnd checks that nothing follows the last record but the end of any array.
func (j *jsonRows) checkEnd() error {
	if j.inArray {
		if _, err := j.decoder.Token(); err != nil {
			return fmt.Errorf("the array is cut short: %w", err)
		}
	}
	_, err := j.decoder.Token()
	if err == nil {
		return errors.New("text follows the end of the array")
	}
	if !errors.Is(err, io.EOF) || j.text.N <= 0 {
		return err
	}
	if keyed, ok := j.format.(*keyedFormat); ok {
		return keyed.checkKeysWereSeen()
	}
	return nil
}

// lineCounter counts the line ends that have been read, and bounds how much one record may read.
type lineCounter struct {
	io.LimitedReader
	lines int
}

func (c *lineCounter) Read(p []byte) (int, error) {
	n, err := c.LimitedReader.Read(p)
	c.lines += bytes.Count(p[:n], []byte("\n"))
	return n, err
}
