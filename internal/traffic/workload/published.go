package workload

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// bytesPerToken estimates the length of English text without a tokenizer.
const bytesPerToken = 4

// How many tokens one of the hash_ids stands for.
const (
	mooncakeHashTokens = 512
	qwenHashTokens     = 16
)

// publishedFormat reads the JSON of Mooncake, Qwen, ShareGPT and Alpaca.
type publishedFormat struct{ hasArrivals bool }

// isPublished reports whether a trace that starts with record is in a [publishedFormat].
func isPublished(record object) bool {
	if record.find("conversations|instruction") != "" {
		return true
	}
	// Mooncake's name for a prompt's length is also a plain name, but it never comes with a date
	// or with one of our names for the arrival.
	arrival := record.findArrival(plainLayout.arrivals)
	isMooncakeArrival := arrival.unit == 0 && !looksLikeDate(record.text(arrival.name))
	return record.find("input_length") != "" && record.find("output_length") != "" && isMooncakeArrival
}

// publishedRecord has the fields of every published format.
type publishedRecord struct {
	// Mooncake, and Qwen, which has a chat_id.
	Timestamp    json.Number     `json:"timestamp"`
	InputLength  json.Number     `json:"input_length"`
	OutputLength json.Number     `json:"output_length"`
	HashIDs      []hashID        `json:"hash_ids"`
	ChatID       json.RawMessage `json:"chat_id"`
	// ShareGPT.
	Conversations []turn `json:"conversations"`
	// Alpaca.
	Instruction *string `json:"instruction"`
	Input       string  `json:"input"`
	Output      string  `json:"output"`
}

type turn struct {
	From  string `json:"from"`
	Value string `json:"value"`
}

// hashID takes 7, 7.0 and "7" alike, as exporters write them.
type hashID uint64

func (h *hashID) UnmarshalJSON(value []byte) error {
	text := scalarText(value)
	id, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 64)
	if err != nil {
		return fmt.Errorf("hash_ids has %s: want whole numbers", table.Quote(text))
	}
	*h = hashID(id)
	return nil
}

func (f publishedFormat) timed() bool { return f.hasArrivals }

func (f publishedFormat) read(decoder *json.Decoder) (Request, error) {
	var record publishedRecord
	if err := decoder.Decode(&record); err != nil {
		return Request{}, err
	}
	switch {
	case record.Conversations != nil:
		return firstExchange(record.Conversations), nil
	case record.Instruction != nil:
		return textRequest(strings.TrimSpace(*record.Instruction+"\n\n"+record.Input), record.Output), nil
	case record.InputLength == "":
		return Request{}, errors.New("the record has no input_length, conversations or instruction, as the first one has")
	}
	return f.tracedRequest(record)
}

// tracedRequest reads a record of Mooncake or Qwen, which differ only in their units.
func (f publishedFormat) tracedRequest(record publishedRecord) (Request, error) {
	input, err := table.ParseWhole(string(record.InputLength))
	if err != nil {
		return Request{}, fmt.Errorf("input_length %w", err)
	}
	output, err := table.ParseWhole(string(record.OutputLength))
	if err != nil {
		return Request{}, fmt.Errorf("output_length %w", err)
	}
	row := Request{Input: input, Output: output, PrefixTokens: mooncakeHashTokens}
	unit := time.Millisecond
	if record.ChatID != nil {
		row.PrefixTokens = qwenHashTokens
		unit = time.Second
	}
	if len(record.HashIDs) > 0 {
		row.Prefix = make([]uint64, len(record.HashIDs))
	}
	for i, id := range record.HashIDs {
		row.Prefix[i] = uint64(id)
	}
	if !f.hasArrivals {
		return row, nil
	}

	timestamp, err := table.ParseFloat(string(record.Timestamp))
	if err != nil {
		return Request{}, fmt.Errorf("timestamp %w", err)
	}
	row.Arrival, err = sinceEpoch(timestamp, unit)
	return row, err
}

// firstExchange is the first turn of the user, with its answer. Without one, the row has no lengths.
func firstExchange(turns []turn) Request {
	for i := 0; i+1 < len(turns); i++ {
		if turns[i].From == "human" || turns[i].From == "user" {
			return textRequest(turns[i].Value, turns[i+1].Value)
		}
	}
	return Request{}
}

func textRequest(prompt, answer string) Request {
	return Request{
		Text:   prompt,
		Input:  bucketing.CeilDiv(len(prompt), bytesPerToken),
		Output: bucketing.CeilDiv(len(answer), bytesPerToken),
	}
}
