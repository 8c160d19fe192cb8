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
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// maxReplyBytes bounds a reply that is not streamed, and each event of one that is.
const maxReplyBytes = 16 << 20

// Client sends to one server.
type Client struct {
	// Model is the one in use, and MaxModelLen its limit, if the server lists one.
	Model       string
	MaxModelLen int

	config   Config
	clock    *Clock
	http     *http.Client
	endpoint string
	wording  wording
}

// Connect asks the server for its models. If prompts are to be text, it also sends two short
// requests, to learn how the server counts their tokens.
func Connect(ctx context.Context, config Config) (*Client, error) {
	base, err := url.Parse(config.URL)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, errors.New("the server's URL must look like http://127.0.0.1:8000")
	}
	path, chat := strings.CutSuffix(strings.TrimRight(base.Path, "/"), "/chat/completions")
	if path = strings.TrimSuffix(path, "/completions"); !strings.HasSuffix(path, "/v1") {
		path += "/v1"
	}
	base.Path, base.RawPath = path, ""
	config.Chat, config.Timeout = config.Chat || chat, cmp.Or(config.Timeout, DefaultTimeout)

	c := &Client{
		Model: config.Model, config: config, clock: cmp.Or(config.Clock, new(Clock)), endpoint: base.JoinPath("completions").String(),
		http: &http.Client{
			Transport: &http.Transport{
				Proxy: http.ProxyFromEnvironment, DisableCompression: true, MaxIdleConnsPerHost: 1 << 16,
				// llama.cpp closes a connection after a stream without notice, and would fail the
				// next request on it. Only a TLS handshake costs enough to be worth that risk.
				DisableKeepAlives: base.Scheme == "http",
			},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
	if config.Chat {
		c.endpoint = base.JoinPath("chat", "completions").String()
	}
	// A server that has been told which model to use need not list any.
	if err = c.findModel(ctx, base.JoinPath("models").String()); err != nil && (c.Model == "" || errors.Is(err, errUnreachable)) {
		err = fmt.Errorf("list the models of %s: %w", base.Host, err)
	} else if err = nil; config.Chat || config.Text {
		err = c.learnWording(ctx)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

var errUnreachable = errors.New("no answer")

// Await is [Connect], tried again for up to patience until the server completes a short request.
// With no patience, it sends none.
func Await(ctx context.Context, config Config, patience time.Duration) (*Client, error) {
	if patience == 0 {
		return Connect(ctx, config)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var last error
	for {
		c, err := Connect(ctx, config)
		if err == nil {
			if err = c.Warm(ctx, workload.Request{Input: 8, Output: 1}, 1); err == nil {
				return c, nil
			}
			c.Close()
		}
		if ctx.Err() == nil || last == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("the server was not ready in %v: %w", patience, last)
		case <-time.After(250 * time.Millisecond):
		}
	}
}

// The names that vLLM's benchmark has for the two APIs.
const (
	CompletionsBackend = "openai"
	ChatBackend        = "openai-chat"
)

// Backend names the API in use.
func (c *Client) Backend() string {
	if c.config.Chat {
		return ChatBackend
	}
	return CompletionsBackend
}

// Close closes the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

func (c *Client) findModel(ctx context.Context, address string) error {
	var list struct {
		Data []struct {
			ID          string `json:"id"`
			MaxModelLen int    `json:"max_model_len"`
		} `json:"data"`
	}
	err := c.exchange(ctx, http.MethodGet, address, nil, func(reply *http.Response) error {
		return json.NewDecoder(io.LimitReader(reply.Body, maxReplyBytes)).Decode(&list)
	})
	if err != nil {
		return err
	}
	for _, model := range list.Data {
		if c.Model = cmp.Or(c.Model, model.ID); c.Model == model.ID {
			c.MaxModelLen = model.MaxModelLen
		}
	}
	if c.Model == "" {
		return errors.New("it lists none: give --model")
	}
	return nil
}

// exchange makes one HTTP request within the timeout, and lets read have a reply that says OK.
// Its errors are short, and the same for every request that fails the same way.
func (c *Client) exchange(ctx context.Context, method, address string, body []byte, read func(*http.Response) error) error {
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
	reply, err := c.http.Do(request)
	if err != nil {
		err = fmt.Errorf("%w: %w", errUnreachable, rootCause(err))
	} else {
		defer reply.Body.Close() //nolint:errcheck // nothing is lost if closing a reply fails
		if reply.StatusCode == http.StatusOK {
			err = read(reply)
		} else {
			text, _ := io.ReadAll(io.LimitReader(reply.Body, 4096)) // the status is cause enough
			err = fmt.Errorf("refused with HTTP %d: %s", reply.StatusCode, c.complaint(text))
		}
	}
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("timed out after %v", c.config.Timeout)
	}
	return err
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

// complaint is the message in a server's error, on one short line and without the key.
func (c *Client) complaint(body []byte) string {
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

// send makes one call that was due at the given time of the clock.
func (c *Client) send(ctx context.Context, next call, due time.Duration) results.Record {
	r := reply{client: c, due: due, choices: make([]choice, next.Sequences())}
	r.Record = results.Record{ID: next.ID, InputTokens: next.Input, Samples: next.Samples}
	err := c.exchange(ctx, http.MethodPost, c.endpoint, next.body, r.read)
	if err == nil {
		err = r.check(next.Request)
	}
	if err != nil {
		r.Error, r.Latency = err.Error(), c.clock.now()-due
	}
	return r.Record
}
