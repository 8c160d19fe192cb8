package admin

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// fakeSource is an engine that says what a test tells it to.
type fakeSource struct {
	refusal   error
	status    Status
	recording configfiles.Recording
	saved     bool
}

func (f *fakeSource) Ready() error                             { return f.refusal }
func (f *fakeSource) Status() Status                           { return f.status }
func (f *fakeSource) Recording() (configfiles.Recording, bool) { return f.recording, f.saved }

func get(routes http.Handler, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	routes.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
	return reply
}

func TestProbesOfAnEngineThatIsWarming(t *testing.T) {
	warming := Routes(&fakeSource{refusal: errors.New("warming up")})
	for path, want := range map[string]int{
		"/livez": 200, "/readyz": 503, "/metrics": 200, "/usage": 404, "/report": 503,
	} {
		if got := get(warming, path).Code; got != want {
			t.Errorf("%s gave %d, want %d", path, got, want)
		}
	}
	if got := get(Routes(&fakeSource{}), "/readyz").Code; got != http.StatusOK {
		t.Errorf("/readyz gave %d when warm", got)
	}
}

func TestUsageTravelsWithItsOriginAndTimes(t *testing.T) {
	origin := configfiles.Origin{Engine: "builtin", Model: "m"}
	want := configfiles.NewRecording(origin, "run", bucketing.Usage{smallPass: 3})
	want.Times = measuredTimes()
	server := httptest.NewServer(Routes(&fakeSource{recording: want, saved: true}))
	defer server.Close()

	got, _, err := configfiles.Output{}.MergeUsage(t.Context(), server.Client(), []string{server.URL})
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestTheReportShowsTheBucketsInForceAndTheTraffic(t *testing.T) {
	source := servingSource(t)
	source.recording.Usage[smallPass] = 1234
	reply := get(Routes(source), "/report")
	if reply.Code != http.StatusOK || !strings.HasPrefix(reply.Header().Get("Content-Type"), "text/html") {
		t.Fatalf("got %d %s", reply.Code, reply.Body)
	}
	for _, want := range []string{largeBucket.String(), "1,234"} {
		if !strings.Contains(reply.Body.String(), want) {
			t.Errorf("the page lacks %q", want)
		}
	}

	source.recording.Usage = nil
	if reply := get(Routes(source), "/report"); reply.Code != http.StatusOK {
		t.Errorf("before any traffic: %d %s", reply.Code, reply.Body)
	}
}
