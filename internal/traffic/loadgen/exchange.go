package loadgen

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

const (
	// maxReplyBytes bounds a reply that is not streamed, and each event of one that is.
	maxReplyBytes = 16 << 20
	// maxRefusalBytes is how much of a refusal is read for its message.
	maxRefusalBytes = 4096
)

var errUnreachable = errors.New("no answer")

// send makes one call that was due at the given time of the clock.
func (c *Client) send(ctx context.Context, next call, due time.Duration) results.Record {
	r := reply{
		Record:  results.Record{ID: next.ID, InputTokens: next.Input, Samples: next.Samples},
		client:  c,
		due:     due,
		choices: make([]choice, next.Sequences()),
	}
	err := c.exchange(ctx, http.MethodPost, c.endpoint, next.body, r.read)
	if err == nil {
		err = r.finish(next.Request)
	}
	if err != nil {
		r.Error = err.Error()
		r.Latency = c.clock.now() - due
	}
	return r.Record
}

// exchange makes one HTTP request within the timeout, and lets read have a reply that says OK.
// Its errors are short, and the same for every request that fails the same way.
func (c *Client) exchange(
	ctx context.Context, method, address string, body []byte, read func(*http.Response) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.config.APIKey != "" {
		request.Header.Set("Authorization", "Bearer "+c.config.APIKey)
	}
	err = c.do(request, read)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("timed out after %v", c.config.Timeout)
	}
	return err
}

func (c *Client) do(request *http.Request, read func(*http.Response) error) error {
	response, err := c.http.Do(request)
	if err != nil {
		return fmt.Errorf("%w: %w", errUnreachable, rootCause(err))
	}
	defer response.Body.Close() //nolint:errcheck // nothing is lost if closing a reply fails
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxRefusalBytes)) // the status is cause enough
		return fmt.Errorf("refused with HTTP %d: %s", response.StatusCode, c.errorMessage(text))
	}
	return read(response)
}

// rootCause drops the URL, which may hold a secret, and the port numbers.
func rootCause(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return wrapped.Err
	}
	return err
}

// errorMessage is the message in a server's error, on one short line and without the key.
func (c *Client) errorMessage(body []byte) string {
	var parsed struct {
		Message string
		Error   struct{ Message string }
	}
	_ = json.Unmarshal(body, &parsed) // any other body is shown as it is
	text := cmp.Or(parsed.Error.Message, parsed.Message, string(body))
	if c.config.APIKey != "" {
		text = strings.ReplaceAll(text, c.config.APIKey, "[key]")
	}
	words := strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsPrint(r) })
	return fmt.Sprintf("%.200s", strings.Join(words, " "))
}
