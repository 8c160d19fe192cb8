package wrap

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/rs/zerolog"
)

const (
	pollInterval = 100 * time.Millisecond
	// pollPatience allows for an engine that generates a token before it answers.
	pollPatience = 10 * time.Second
)

// health asks the engine's /health until it first answers. An engine that listens elsewhere than
// its command shows is ready only by its log.
type health struct {
	// unusable says why answered will never be closed.
	unusable error
	answered chan struct{}

	url    string
	client *http.Client
}

// newHealth must be called before the engine starts.
func newHealth(url string, wanted bool, log zerolog.Logger) *health {
	h := &health{answered: make(chan struct{}), url: url + "/health", client: &http.Client{
		Transport:     &http.Transport{DisableKeepAlives: true}, // and no proxy
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Timeout:       pollPatience,
	}}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	switch {
	case !wanted || url == "":
		h.unusable = errors.New("cannot tell where the engine listens: give it --port")
	case h.status(ctx) != 0:
		h.unusable = fmt.Errorf("another server already answers at %s: give the engine another --port", url)
		log.Warn().Msg(h.unusable.Error())
	}
	return h
}

// status is 0 if there is no answer.
func (h *health) status(ctx context.Context) int {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, h.url, nil)
	if err != nil {
		return 0
	}
	response, err := h.client.Do(request)
	if err != nil {
		return 0
	}
	_ = response.Body.Close() // only the status matters
	return response.StatusCode
}

// poll takes any answer but 503 from an engine that has logged that it is warm. If such an engine
// stays silent, it listens elsewhere, and is asked ever more rarely.
func (h *health) poll(ctx context.Context, warm func() bool) {
	for wait := pollInterval; h.unusable == nil; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		switch status := h.status(ctx); {
		case status == http.StatusOK, warm() && status != 0 && status != http.StatusServiceUnavailable:
			close(h.answered)
			return
		case warm():
			wait = min(2*wait, time.Hour)
		}
	}
}
