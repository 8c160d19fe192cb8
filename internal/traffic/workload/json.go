package workload

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

const (
	maxRecordBytes = 16 << 20
	// bytesPerToken estimates the length of English text without a tokenizer.
	bytesPerToken = 4
)

// record has the fields of every JSON format.
type record struct {
	// Mooncake, and Qwen, which has a chat_id.
	Timestamp    json.Number     `json:"timestamp"`
	InputLength  json.Number     `json:"input_length"`
	OutputLength json.Number     `json:"output_length"`
	HashIDs      hashIDs         `json:"hash_ids"`
	ChatID       json.RawMessage `json:"chat_id"`
	// ShareGPT.
	Conversations []struct{ From, Value string } `json:"conversations"`
	// Alpaca.
	Instruction   *string `json:"instruction"`
	Input, Output string
}

// hashIDs takes 7, 7.0 and "7" alike, as exporters write them.
type hashIDs []uint64

func (h *hashIDs) UnmarshalJSON(text []byte) error {
	list := strings.Trim(string(text), "[] \t\r\n")
	if list == "" || list == "null" {
		return nil
	}
	*h = make(hashIDs, 0, 1+strings.Count(list, ","))
	for item := range strings.SplitSeq(list, ",") {
		item = strings.Trim(strings.TrimSpace(item), `"`)
		id, err := strconv.ParseUint(strings.TrimSuffix(item, ".0"), 10, 64)
		if err != nil {
			return fmt.Errorf("hash_ids has %s: want whole numbers", table.Quote(item))
		}
		*h = append(*h, id)
	}
	return nil
}

// jsonRows reads records that follow one another or stand in one array.
type jsonRows struct {
	name     string
	text     lineCounter
	decoder  *json.Decoder
	inArray  bool
	rows     int
	hasTimes bool
	err      error
}

var jsonStart = regexp.MustCompile(`^\s*(\[\s*)?\{\s*["}]|^\s*(\[\s*)\]`)

// newJSONRows fails, having consumed nothing, if text is not JSON.
func newJSONRows(text *bufio.Reader, name string) (*jsonRows, bool) {
	head, _ := text.Peek(4096) // the next read gives any error again
	if !jsonStart.Match(head) {
		return nil, false
	}
	j := &jsonRows{name: name, inArray: bytes.TrimSpace(head)[0] == '['}
	j.text.R, j.text.N = text, maxRecordBytes
	j.decoder = json.NewDecoder(&j.text)
	if j.inArray {
		_, err := j.decoder.Token()
		j.Fail(err)
	}
	return j, true
}

func (j *jsonRows) timed() bool { return j.hasTimes }
func (j *jsonRows) Err() error  { return j.err }

// Fail records err at the line that the decoder has reached.
func (j *jsonRows) Fail(err error) {
	if j.err != nil || err == nil {
		return
	}
	if j.text.N <= 0 {
		err = fmt.Errorf("a record is longer than the limit of %d MiB", maxRecordBytes>>20)
	}
	ahead, _ := io.ReadAll(j.decoder.Buffered()) // it is in memory
	j.err = &table.Error{File: j.name, Line: 1 + j.text.lines - bytes.Count(ahead, []byte("\n")), Err: err}
}

func (j *jsonRows) next() (Request, bool) {
	j.text.N = maxRecordBytes
	if j.err != nil {
		return Request{}, false
	}
	if !j.decoder.More() {
		j.Fail(j.checkEnd())
		return Request{}, false
	}
	var rec record
	if err := j.decoder.Decode(&rec); err != nil {
		if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			err = fmt.Errorf("unexpected %s in %s", mistyped.Value, strings.TrimSpace("the record "+mistyped.Field))
		}
		j.Fail(err)
		return Request{}, false
	}
	if j.rows++; j.rows == 1 {
		j.hasTimes = rec.Timestamp != "" && rec.InputLength != ""
	}
	r, err := rec.request(j.hasTimes)
	j.Fail(err)
	return r, err == nil
}

func (j *jsonRows) checkEnd() error {
	if j.inArray {
		if _, err := j.decoder.Token(); err != nil {
			return fmt.Errorf("the array is cut short: %w", err)
		}
	}
	if _, err := j.decoder.Token(); err == nil {
		return errors.New("text follows the end of the array")
	} else if !errors.Is(err, io.EOF) || j.text.N <= 0 {
		return err
	}
	return nil
}

func (rec *record) request(timed bool) (r Request, err error) {
	switch {
	case rec.Conversations != nil:
		for i, turn := range rec.Conversations[:max(0, len(rec.Conversations)-1)] {
			if turn.From == "human" || turn.From == "user" {
				return textRequest(turn.Value, rec.Conversations[i+1].Value), nil
			}
		}
		return Request{}, nil
	case rec.Instruction != nil:
		return textRequest(strings.TrimSpace(*rec.Instruction+"\n\n"+rec.Input), rec.Output), nil
	case rec.InputLength == "":
		return r, errors.New("the record has no input_length (Mooncake, Qwen), conversations (ShareGPT) or instruction (Alpaca)")
	}

	unit := time.Millisecond
	r.Prefix, r.PrefixTokens = rec.HashIDs, 512
	if rec.ChatID != nil {
		unit, r.PrefixTokens = time.Second, 16
	}
	if r.Input, err = table.ParseWhole(string(rec.InputLength)); err != nil {
		return r, fmt.Errorf("input_length %w", err)
	}
	if r.Output, err = table.ParseWhole(string(rec.OutputLength)); err != nil {
		return r, fmt.Errorf("output_length %w", err)
	}
	if timed {
		var stamp float64
		if stamp, err = table.ParseFloat(string(rec.Timestamp)); err != nil {
			return r, fmt.Errorf("timestamp %w", err)
		}
		r.Arrival, err = sinceEpoch(stamp, unit)
	}
	return r, err
}

func textRequest(prompt, answer string) Request {
	return Request{Text: prompt, Input: bucketing.CeilDiv(len(prompt), bytesPerToken), Output: bucketing.CeilDiv(len(answer), bytesPerToken)}
}

// lineCounter counts the line ends that have been read.
type lineCounter struct {
	io.LimitedReader
	lines int
}

func (c *lineCounter) Read(p []byte) (int, error) {
	n, err := c.LimitedReader.Read(p)
	c.lines += bytes.Count(p[:n], []byte("\n"))
	return n, err
}
