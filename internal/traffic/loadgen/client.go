package loadgen

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// The names that vLLM's benchmark has for the two APIs.
const (
	CompletionsBackend = "openai"
	ChatBackend        = "openai-chat"
)

// retryInterval is how long [Await] waits between tries.
const retryInterval = 250 * time.Millisecond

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
	api, isChat, err := parseURL(config.URL)
	if err != nil {
		return nil, err
	}
	config.Chat = config.Chat || isChat
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	endpoint := api.JoinPath("completions")
	if config.Chat {
		endpoint = api.JoinPath("chat", "completions")
	}
	c := &Client{
		Model:    config.Model,
		config:   config,
		clock:    cmp.Or(config.Clock, new(Clock)),
		http:     newHTTPClient(api),
		endpoint: endpoint.String(),
	}
	if err := c.meet(ctx, api); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// parseURL returns the address of a server's API, which ends in /v1, and whether text names the
// endpoint for chat.
func parseURL(text string) (api *url.URL, isChat bool, err error) {
	api, err = url.Parse(text)
	if err != nil || api.Host == "" || (api.Scheme != "http" && api.Scheme != "https") {
		return nil, false, errors.New("the server's URL must look like http://127.0.0.1:8000")
	}
	path, isChat := strings.CutSuffix(strings.TrimRight(api.Path, "/"), "/chat/completions")
	path = strings.TrimSuffix(path, "/completions")
	api.Path = strings.TrimSuffix(path, "/v1") + "/v1"
	api.RawPath = ""
	return api, isChat, nil
}

func newHTTPClient(api *url.URL) *http.Client {
	return &http.Client{
		Transport: &http.Transport{
			Proxy:               http.ProxyFromEnvironment,
			DisableCompression:  true,
			MaxIdleConnsPerHost: 1 << 16,
			// llama.cpp closes a connection after a stream without notice, and would fail the next
			// request on it. Only a TLS handshake costs enough to be worth that risk.
			DisableKeepAlives: api.Scheme == "http",
		},
		// A redirect would be timed as if it were the server's work, so it counts as a refusal.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// meet learns what the client needs to know of the server before it can send a workload.
func (c *Client) meet(ctx context.Context, api *url.URL) error {
	err := c.findModel(ctx, api.JoinPath("models").String())
	// A server need not list its models if we have been told which to use, but it must answer.
	if err != nil && (c.Model == "" || errors.Is(err, errUnreachable)) {
		return fmt.Errorf("list the models of %s: %w", api.Host, err)
	}
	if c.config.Chat || c.config.Text {
		return c.learnWording(ctx)
	}
	return nil
}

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
		c.Model = cmp.Or(c.Model, model.ID)
		if c.Model == model.ID {
			c.MaxModelLen = model.MaxModelLen
		}
	}
	if c.Model == "" {
		return errors.New("it lists none: give --model")
	}
	return nil
}

// Await is [Connect], tried again for up to patience until the server completes a short request.
// With no patience, it sends none.
func Await(ctx context.Context, config Config, patience time.Duration) (*Client, error) {
	if patience == 0 {
		return Connect(ctx, config)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var cause error
	for {
		c, err := connectAndComplete(ctx, config)
		if err == nil {
			return c, nil
		}
		// A try that the deadline cut short says less than the one before it.
		if ctx.Err() == nil || cause == nil {
			cause = err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("the server was not ready in %v: %w", patience, cause)
		case <-time.After(retryInterval):
		}
	}
}

func connectAndComplete(ctx context.Context, config Config) (*Client, error) {
	c, err := Connect(ctx, config)
	if err != nil {
		return nil, err
	}
	if err := c.Warm(ctx, workload.Request{Input: 8, Output: 1}, 1); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Backend names the API in use.
func (c *Client) Backend() string {
	if c.config.Chat {
		return ChatBackend
	}
	return CompletionsBackend
}

// Close closes the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }
