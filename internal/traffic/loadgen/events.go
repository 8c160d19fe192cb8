package loadgen

import (
	"bufio"
	"bytes"
	"io"
	"iter"
)

// serverEvents yields the data of each server-sent event, which is valid until the next. An error
// is the last thing that it yields.
func serverEvents(body io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		lines := bufio.NewScanner(body)
		lines.Buffer(make([]byte, 1024), maxReplyBytes)
		var data []byte
		endEvent := func() (more bool) {
			event := bytes.TrimSpace(data)
			data = data[:0]
			return len(event) == 0 || yield(event, nil)
		}

		for lines.Scan() {
			line := lines.Bytes()
			if value, ok := bytes.CutPrefix(line, []byte("data:")); ok {
				data = append(data, value...)
				data = append(data, '\n')
			}
			if len(data) > maxReplyBytes {
				yield(nil, bufio.ErrTooLong)
				return
			}
			if len(line) == 0 {
				more := endEvent()
				if !more {
					return
				}
			}
		}
		if err := lines.Err(); err != nil {
			yield(nil, err)
			return
		}
		endEvent() // some servers leave out the empty line after the last
	}
}
