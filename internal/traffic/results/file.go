package results

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxFileBytes holds about 80 million gaps between tokens.
const maxFileBytes = 1 << 30

const wantResults = "want the results of bench, simulate or vllm bench serve"

// ReadRuns reads the runs that bench, simulate or `vllm bench serve` saved in a file, oldest first.
// There is at least one, and there are more if they were appended to it.
func ReadRuns(path string) ([]Run, error) {
	text, err := table.ReadText(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	return parseRuns(path, text)
}

// parseRuns reads the text of the file at path.
func parseRuns(path string, text []byte) ([]Run, error) {
	fault := func(offset int64, err error) error {
		line := 1 + bytes.Count(text[:min(offset, int64(len(text)))], []byte("\n"))
		return &table.Error{File: path, Line: line, Err: err}
	}

	var runs []Run
	decoder := json.NewDecoder(bytes.NewReader(text))
	for {
		previousEnd := decoder.InputOffset()
		var object json.RawMessage
		err := decoder.Decode(&object)
		if errors.Is(err, io.EOF) && len(runs) > 0 {
			return runs, nil
		}
		if err != nil {
			offset, cause := syntaxFault(text[previousEnd:])
			return nil, fault(previousEnd+offset, cause)
		}
		var run Run
		if err := run.UnmarshalJSON(object); err != nil {
			start := decoder.InputOffset() - int64(len(object))
			offset, cause := valueFault(err)
			return nil, fault(start+offset, cause)
		}
		runs = append(runs, run)
	}
}

// syntaxFault says where and why text does not start with a JSON value. It parses the text again,
// since the offsets in a decoder's errors leave out the space between values.
func syntaxFault(text []byte) (offset int64, cause error) {
	err := json.Unmarshal(text, new(json.RawMessage))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		offset = syntax.Offset
	}
	return offset, fmt.Errorf("%w: %s", err, wantResults)
}

// valueFault says where in a run err lies, and words it by the JSON key in place of our Go types.
func valueFault(err error) (offset int64, cause error) {
	mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return 0, err
	}
	key := mistyped.Field[strings.LastIndex(mistyped.Field, ".")+1:]
	return mistyped.Offset, fmt.Errorf("%s has an unexpected %s: %s", cmp.Or(key, "the file"), mistyped.Value, wantResults)
}
