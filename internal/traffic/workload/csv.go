package workload

import (
	"fmt"
	"io"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// The numbers of the columns in a header that is made from a [layout].
const (
	inputColumn = iota
	outputColumn
	firstArrivalColumn
)

// csvRows reads a trace that is a table.
type csvRows struct {
	*table.Reader
	arrivalColumn int // 0 if there is none
	unit          time.Duration
	rows          int
	dated         bool // the first arrival is a date, so all must be
}

func newCSVRows(text io.Reader, name string, columns Columns) (*csvRows, error) {
	layouts := columns.layouts()
	headers := make([]table.Header, len(layouts))
	for i, layout := range layouts {
		headers[i].Required = []string{layout.input, layout.output}
		for _, arrival := range layout.arrivals {
			if arrival == columns.arrival {
				headers[i].Required = append(headers[i].Required, arrival.name)
			} else {
				headers[i].Optional = append(headers[i].Optional, arrival.name)
			}
		}
	}
	reader, err := table.NewReader(text, name, table.Options{Headers: headers, AllowUnknown: true})
	if err != nil && columns == (Columns{}) {
		return nil, fmt.Errorf("%w; %s", err, otherNamesHint)
	}
	if err != nil {
		return nil, err
	}

	rows := &csvRows{Reader: reader}
	for i, arrival := range layouts[reader.Header()].arrivals {
		if reader.Has(firstArrivalColumn + i) {
			rows.arrivalColumn = firstArrivalColumn + i
			rows.unit = arrival.unit
		}
	}
	return rows, nil
}

func (c *csvRows) timed() bool { return c.arrivalColumn != 0 }

func (c *csvRows) next() (Request, bool) {
	if !c.Next() {
		return Request{}, false
	}
	c.rows++
	row := Request{Input: c.Int(inputColumn), Output: c.Int(outputColumn)}
	if c.timed() {
		var err error
		row.Arrival, err = c.arrival()
		c.Fail(err)
	}
	return row, c.Err() == nil
}

func (c *csvRows) arrival() (time.Duration, error) {
	if c.rows == 1 {
		c.dated = looksLikeDate(c.Text(c.arrivalColumn))
	}
	if c.dated {
		return parseDate(c.Text(c.arrivalColumn))
	}
	return sinceEpoch(c.Float(c.arrivalColumn), c.unit)
}
