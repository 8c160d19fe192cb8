package workload

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// The columns of both headers.
const (
	inputColumn = iota
	outputColumn
	timestampColumn
	secondsColumn
	millisColumn
	microsColumn
)

var timeColumns = []string{"timestamp", "arrived_at|arrival_s|arrival_time", "arrival_ms", "arrival_us"}

// The headers. Published tables count a numeric timestamp in seconds. Under plain names it could
// as well be Mooncake's milliseconds.
const (
	publishedHeader = iota
	plainHeader
)

var headers = []table.Header{
	publishedHeader: {
		Required: []string{"ContextTokens|Request tokens|num_prefill_tokens", "GeneratedTokens|Response tokens|num_decode_tokens"},
		Optional: timeColumns,
	},
	plainHeader: {
		Required: []string{
			"input_tokens|input_length|input_len|prompt_tokens|prompt_length|prompt_len",
			"output_tokens|output_length|output_len|completion_tokens",
		},
		Optional: timeColumns,
	},
}

// tableRows reads the traces of Azure, BurstGPT and Vidur, and plain tables.
type tableRows struct {
	*table.Reader
	column int // of the arrival; 0 if there is none
	rows   int
	dated  bool
}

func newTableRows(text io.Reader, name string) (*tableRows, error) {
	reader, err := table.NewReader(text, name, table.Options{Headers: headers, AllowUnknown: true})
	if err != nil {
		return nil, err
	}
	t := &tableRows{Reader: reader}
	for column := timestampColumn; column <= microsColumn; column++ {
		if t.Has(column) {
			t.column = column
		}
	}
	return t, nil
}

func (t *tableRows) timed() bool { return t.column != 0 }

func (t *tableRows) next() (Request, bool) {
	if !t.Next() {
		return Request{}, false
	}
	r := Request{Input: t.Int(inputColumn), Output: t.Int(outputColumn)}
	if t.timed() {
		var err error
		r.Arrival, err = t.arrival()
		t.Fail(err)
	}
	return r, t.Err() == nil
}

func (t *tableRows) arrival() (time.Duration, error) {
	text := t.Text(t.column)
	if t.rows++; t.rows == 1 {
		t.dated = strings.Contains(text, ":") || strings.Count(text, "/")+strings.Count(text, "-") > 1
	}
	switch {
	case t.dated:
		return parseDate(text)
	case t.column == timestampColumn && t.Header() == plainHeader:
		return 0, errors.New("the unit of timestamp is unknown: name the column arrival_s, arrival_ms or arrival_us")
	case t.column == millisColumn:
		return sinceEpoch(t.Float(t.column), time.Millisecond)
	case t.column == microsColumn:
		return sinceEpoch(t.Float(t.column), time.Microsecond)
	}
	return sinceEpoch(t.Float(t.column), time.Second)
}

// dateLayouts take any fraction of a second. A time without a zone is taken as UTC.
var dateLayouts = []string{time.DateTime, time.DateTime + "Z07:00", time.RFC3339, "2006-01-02T15:04:05", "2006/01/02 15:04:05", time.DateTime + "Z07"}

func parseDate(text string) (time.Duration, error) {
	for _, layout := range dateLayouts {
		if date, err := time.Parse(layout, text); err == nil && date.Year() >= 1900 && date.Year() < 2100 {
			return time.Duration(date.UnixNano()), nil
		}
	}
	return 0, fmt.Errorf("arrival %s is not a time like 2024-05-10 18:17:03.98: write the year first, and keep the seconds", table.Quote(text))
}
