package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// maxBodyBytes holds a prompt of a million token ids.
	maxBodyBytes = 8 << 20
	// smallBodyBytes holds a prompt of some ten thousand tokens. A body up to this size never waits.
	smallBodyBytes = 64 << 10
	// uploadMemoryBytes is what all larger bodies may take together while they are read and parsed.
	uploadMemoryBytes = 32 << 20
	maxHeaderBytes    = 64 << 10
)

// patience is how long the server waits for a client.
type patience struct {
	// stall is the longest that a client may send or read nothing, and the longest that a large body
	// waits for memory.
	stall time.Duration
	// transfer is the most time for a whole request to arrive, or for one write to leave.
	transfer time.Duration
}

var defaultPatience = patience{stall: 10 * time.Second, transfer: time.Minute}

// uploads reads request bodies in bounded time and memory, whatever their clients do.
type uploads struct {
	patience patience
	memory   *semaphore.Weighted
}

func newUploads(patience patience) *uploads {
	return &uploads{patience: patience, memory: semaphore.NewWeighted(uploadMemoryBytes)}
}

// read reads the body of r and gives it to parse, which must not keep it.
//
// A large body takes all the memory that it may need at once. If it took it as it grew, several could
// each hold a part, and none would finish.
func (u *uploads) read(w http.ResponseWriter, r *http.Request, parse func(body []byte) error) error {
	if r.ContentLength > maxBodyBytes {
		return errTooLarge
	}
	client := &impatientReader{
		body:       r.Body,
		connection: http.NewResponseController(w),
		stall:      u.patience.stall,
		deadline:   time.Now().Add(u.patience.transfer),
	}
	start, err := io.ReadAll(io.LimitReader(client, smallBodyBytes+1))
	if err != nil {
		return err
	}
	if len(start) <= smallBodyBytes {
		return parse(start)
	}

	size := r.ContentLength
	if size < 0 { // the client did not say
		size = maxBodyBytes
	}
	waiting, cancel := context.WithTimeout(r.Context(), u.patience.stall)
	defer cancel()
	if u.memory.Acquire(waiting, size) != nil {
		return errTooManyUploads
	}
	defer u.memory.Release(size)

	body, err := readRest(client, start, size)
	if err != nil {
		return err
	}
	return parse(body)
}

// readRest returns start and all that follows it, unless that is more than size bytes.
func readRest(client io.Reader, start []byte, size int64) ([]byte, error) {
	body := make([]byte, size+1) // the last byte is filled only if there are too many
	filled := copy(body, start)
	for filled < len(body) {
		n, err := client.Read(body[filled:])
		filled += n
		if errors.Is(err, io.EOF) && filled < len(body) {
			return body[:filled], nil
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
	}
	return nil, errTooLarge
}

// impatientReader reads a request's body, and fails if the client pauses or takes too long.
type impatientReader struct {
	body       io.Reader
	connection *http.ResponseController
	stall      time.Duration
	deadline   time.Time
	ended      bool
}

func (r *impatientReader) Read(p []byte) (int, error) {
	// The HTTP server lifts the deadline at the end of the body. If a new one passed, it would take
	// that for a sign that the client has left.
	if r.ended {
		return 0, io.EOF
	}
	deadline := time.Now().Add(r.stall)
	if deadline.After(r.deadline) {
		deadline = r.deadline
	}
	_ = r.connection.SetReadDeadline(deadline) // if the connection is broken, the read says so

	n, err := r.body.Read(p)
	r.ended = errors.Is(err, io.EOF)
	switch {
	case err == nil || r.ended:
		return n, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n, errStalled
	}
	return n, fmt.Errorf("read the request: %w", err)
}
