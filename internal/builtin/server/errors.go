package server

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/bucketwarm/bucketwarm/internal/builtin/engine"
)

var (
	errWarming  = errors.New("the server is warming up; wait for /readyz")
	errTooLarge = fmt.Errorf("the request is larger than the limit of %d MiB", maxRequestBytes>>20)
)

var statuses = map[error]int{
	errWarming:          http.StatusServiceUnavailable,
	errTooLarge:         http.StatusRequestEntityTooLarge,
	engine.ErrQueueFull: http.StatusTooManyRequests,
	engine.ErrStopped:   http.StatusServiceUnavailable,
}

// errorBody is an error in OpenAI's form.
type errorBody struct {
	Error struct {
		Message string `json:"message"`
		Type    string `json:"type"`
		Code    int    `json:"code"`
	} `json:"error"`
}

// describe gives err its own status, if it has one, and otherwise the given one.
func describe(err error, status int) (body errorBody) {
	for known, own := range statuses {
		if errors.Is(err, known) {
			status = own
		}
	}
	body.Error.Message, body.Error.Code, body.Error.Type = err.Error(), status, "invalid_request_error"
	if status == http.StatusTooManyRequests {
		body.Error.Type = "rate_limit_error"
	} else if status >= http.StatusInternalServerError {
		body.Error.Type = "server_error"
	}
	return body
}

func writeError(w http.ResponseWriter, err error, status int) {
	body := describe(err, status)
	if body.Error.Code == http.StatusTooManyRequests || body.Error.Code == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, body.Error.Code, body)
}
