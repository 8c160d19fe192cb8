package server

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/bucketwarm/bucketwarm/internal/builtin/steploop"
)

var (
	errWarming        = errors.New("the server is warming up; wait for /readyz")
	errTooLarge       = fmt.Errorf("the request is larger than the limit of %d MiB", maxBodyBytes>>20)
	errStalled        = errors.New("the request did not arrive in time; send its body without pauses")
	errTooManyUploads = errors.New("too many large requests are arriving at once; try again shortly")
)

// statuses has the errors that are answered with the same status wherever they arise.
var statuses = map[error]int{
	errWarming:            http.StatusServiceUnavailable,
	errTooLarge:           http.StatusRequestEntityTooLarge,
	errStalled:            http.StatusRequestTimeout,
	errTooManyUploads:     http.StatusTooManyRequests,
	steploop.ErrQueueFull: http.StatusTooManyRequests,
	steploop.ErrStopped:   http.StatusServiceUnavailable,
}

// errorBody is an error in OpenAI's form.
type errorBody struct {
	Error errorDetail `json:"error"`
}

type errorDetail struct {
	Message string `json:"message"`
	Type    string `json:"type"`
	Code    int    `json:"code"`
}

// newErrorBody gives err its own status, if it has one, and otherwise the given one.
func newErrorBody(err error, status int) errorBody {
	for known, own := range statuses {
		if errors.Is(err, known) {
			status = own
		}
	}
	kind := "invalid_request_error"
	switch {
	case status == http.StatusTooManyRequests:
		kind = "rate_limit_error"
	case status >= http.StatusInternalServerError:
		kind = "server_error"
	}
	return errorBody{errorDetail{Message: err.Error(), Type: kind, Code: status}}
}

// writeError answers with err, under the status that [newErrorBody] gives it.
func writeError(w http.ResponseWriter, err error, status int) {
	body := newErrorBody(err, status)
	if body.Error.Code == http.StatusTooManyRequests || body.Error.Code == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, body.Error.Code, body)
}
