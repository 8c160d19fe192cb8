package server

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

// padded is a valid request of exactly size bytes.
func padded(size int) string {
	const request = `{"prompt": "a", "max_tokens": 2}`
	return request + strings.Repeat(" ", size-len(request))
}

// upload reads a body that claims to have length bytes, or -1 if it does not say.
func upload(u *uploads, body io.Reader, length int) (read string, err error) {
	request := httptest.NewRequest(http.MethodPost, "/v1/completions", body)
	request.ContentLength = int64(length)
	err = u.read(httptest.NewRecorder(), request, func(body []byte) error {
		read = string(body)
		return nil
	})
	return read, err
}

func TestABodyIsReadWholeUpToTheLimit(t *testing.T) {
	u := newUploads(defaultPatience)
	for _, size := range []int{100, smallBodyBytes, smallBodyBytes + 1, maxBodyBytes, maxBodyBytes + 1} {
		for _, length := range []int{size, -1} {
			body := padded(size)
			got, err := upload(u, iotest.DataErrReader(strings.NewReader(body)), length)
			if size > maxBodyBytes && !errors.Is(err, errTooLarge) {
				t.Errorf("%d bytes with length %d gave %v", size, length, err)
			}
			if size <= maxBodyBytes && (err != nil || got != body) {
				t.Errorf("%d bytes with length %d were read as %d: %v", size, length, len(got), err)
			}
		}
	}
}

// Over a socket, the refusal would race with the client's writing.
func TestALargeBodyIsToldTheLimit(t *testing.T) {
	r := start(t, configFor())
	request := httptest.NewRequest(http.MethodPost, "/v1/completions", strings.NewReader(padded(maxBodyBytes+1)))
	recorder := httptest.NewRecorder()
	r.routes().ServeHTTP(recorder, request)
	if got := (reply{recorder.Code, recorder.Body.String()}); !got.is(http.StatusRequestEntityTooLarge, "8 MiB") {
		t.Errorf("got %v", got)
	}
}

func TestLargeUploadsShareBoundedMemoryAndSmallOnesPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUploads(defaultPatience)
		const fitting = uploadMemoryBytes / maxBodyBytes
		var clients sync.WaitGroup
		var stalled []*io.PipeWriter
		for range fitting {
			body, client := io.Pipe()
			stalled = append(stalled, client)
			clients.Go(func() {
				if _, err := upload(u, body, maxBodyBytes); !errors.Is(err, io.ErrUnexpectedEOF) {
					t.Errorf("a broken upload gave %v", err)
				}
			})
			must(io.WriteString(client, padded(2*smallBodyBytes)))
		}

		large, began := padded(smallBodyBytes+1), time.Now()
		if _, err := upload(u, strings.NewReader(padded(smallBodyBytes)), -1); err != nil || time.Since(began) > 0 {
			t.Errorf("a small request took %v: %v", time.Since(began), err)
		}
		if _, err := upload(u, strings.NewReader(large), len(large)); !errors.Is(err, errTooManyUploads) {
			t.Errorf("with the memory taken, a large request gave %v", err)
		}

		// One that waits gets the memory of those that end.
		time.AfterFunc(time.Second, func() {
			for _, client := range stalled {
				client.CloseWithError(io.ErrUnexpectedEOF)
			}
		})
		if got, err := upload(u, strings.NewReader(large), len(large)); err != nil || got != large {
			t.Errorf("with the memory free again, a large request gave %v", err)
		}
		clients.Wait()
	})
}

func startWithPatience(t *testing.T, config Config, patience patience) *running {
	s := must(New(config))
	s.uploads = newUploads(patience)
	return launch(t, s).whenReady(t)
}

// sendStart opens a connection, and sends the start of a request whose body is to have length bytes.
func (r *running) sendStart(t *testing.T, route string, length int, body string) net.Conn {
	connection := must(net.Dial("tcp", r.address))
	t.Cleanup(func() { _ = connection.Close() })
	if err := connection.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	must(fmt.Fprintf(connection, "%s HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s", route, length, body))
	return connection
}

// shortly is a wait that a test can sit out, and that a loaded machine still keeps to on loopback.
const shortly = time.Second

func TestAnUploadThatStallsIsAnsweredAndDropped(t *testing.T) {
	t.Parallel()
	r := startWithPatience(t, configFor(), patience{stall: shortly, transfer: time.Hour})
	var connections []net.Conn
	for _, sent := range []int{100, 2 * smallBodyBytes} {
		connections = append(connections, r.sendStart(t, "POST /v1/completions", maxBodyBytes, padded(sent)))
	}
	for _, connection := range connections {
		answer := string(must(io.ReadAll(connection))) // until the server hangs up
		if !strings.HasPrefix(answer, "HTTP/1.1 408") || !strings.Contains(answer, "did not arrive in time") {
			t.Errorf("got %s", answer)
		}
	}
	if !r.uploads.memory.TryAcquire(uploadMemoryBytes) {
		t.Error("the uploads still hold memory")
	}
}

func TestNoRouteWaitsForABodyBeyondTheTransferTime(t *testing.T) {
	t.Parallel()
	r := startWithPatience(t, configFor(), patience{stall: time.Hour, transfer: shortly})
	var connections []net.Conn
	for _, route := range []string{"POST /v1/completions", "GET /livez", "POST /absent"} {
		connections = append(connections, r.sendStart(t, route, 1000, "{"))
	}
	for i, connection := range connections {
		if _, err := io.ReadAll(connection); err != nil {
			t.Errorf("the server did not hang up on request %d: %v", i, err)
		}
	}
}

func TestASlowAnswerOutlastsTheServersPatience(t *testing.T) {
	t.Parallel()
	config := configFor("VLLM_SKIP_WARMUP=true")
	turns := gatePasses(&config)
	r := startWithPatience(t, config, patience{stall: shortly, transfer: shortly})
	turns <- struct{}{}
	streamed := r.open(`{"prompt": "a", "max_tokens": 3, "stream": true}`) //nolint:bodyclose // readReply closes it
	body := padded(smallBodyBytes + 1)
	whole := r.sendStart(t, "POST /v1/completions", len(body), body)

	time.Sleep(2 * shortly) // every deadline that was set has now passed
	close(turns)
	if got := readReply(streamed); !got.is(http.StatusOK, "[DONE]") {
		t.Errorf("the streamed answer is %v", got)
	}
	got := readReply(must(http.ReadResponse(bufio.NewReader(whole), nil))) //nolint:bodyclose // readReply closes it
	if !got.is(http.StatusOK, `"completion_tokens":2`) {
		t.Errorf("the whole answer is %v", got)
	}
}

func TestAClientThatStopsReadingIsDropped(t *testing.T) {
	t.Parallel()
	config := Config{Env: configFor().Env, Observe: withInstantPasses}
	r := startWithPatience(t, config, patience{stall: shortly, transfer: shortly})
	// The events come to some 40 MB, which no socket's buffers hold.
	const body = `{"prompt": "a", "n": 32, "max_tokens": 8000, "temperature": 0, "stream": true}`
	connection := r.sendStart(t, "POST /v1/completions", len(body), body)
	must(connection.Read(make([]byte, 1)))

	r.requests.Wait()
	rest, _ := io.ReadAll(connection) // the end may be a reset
	if strings.Contains(string(rest), "[DONE]") {
		t.Error("the whole answer fitted in the socket, so the test shows nothing")
	}
}
