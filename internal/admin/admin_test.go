package admin

import (
	"errors"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

type fake struct {
	refusal   error
	status    Status
	recording configfiles.Recording
	saved     bool
}

func (f fake) Ready() error                             { return f.refusal }
func (f fake) Status() Status                           { return f.status }
func (f fake) Recording() (configfiles.Recording, bool) { return f.recording, f.saved }

func get(source Source, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	Routes(source).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
	return reply
}

func TestProbesOfAnEngineThatIsWarming(t *testing.T) {
	warming := fake{refusal: errors.New("warming up")}
	for path, want := range map[string]int{"/livez": 200, "/readyz": 503, "/metrics": 200, "/usage": 404} {
		if got := get(warming, path).Code; got != want {
			t.Errorf("%s gave %d, want %d", path, got, want)
		}
	}
	if got := get(fake{}, "/readyz").Code; got != http.StatusOK {
		t.Errorf("/readyz gave %d when warm", got)
	}
}

func TestUsageTravelsWithItsOrigin(t *testing.T) {
	want := configfiles.NewRecording(configfiles.Origin{Engine: "vllm", Model: "m"}, "run", bucketing.Usage{bucketing.DecodeShape(2, 0): 3})
	reply := get(fake{recording: want, saved: true}, "/usage")
	got, err := configfiles.DecodeUsage("/usage", reply.Body, reply.Header().Get(configfiles.OriginHeader))
	if err != nil || !got.Equal(want.Origin) || !maps.Equal(got.Usage, want.Usage) || !maps.Equal(got.Runs, want.Runs) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestMetrics(t *testing.T) {
	rules, err := builtin.New(bucketing.Limits{}, bucketing.Defaults{})
	if err != nil {
		t.Fatal(err)
	}
	// By the reference cost the shape takes 8.0284 ms, as does its default bucket; (decode, 100, 1000) takes 18.4.
	body := get(fake{
		status:    Status{Rules: rules, Buckets: bucketing.Set{bucketing.DecodeShape(100, 1000)}, PlannedPaddingPct: new(12.5), Warmed: 3, ToWarm: 4, Misses: 2},
		recording: configfiles.Recording{Usage: bucketing.Usage{bucketing.DecodeShape(1, 1): 1000}},
	}, "/metrics").Body.String()
	for _, want := range []string{
		"ready 1", "warmup_buckets 4", "warmup_buckets_done 3", "misses_total 2", "planned_padding_ratio 0.125", "steps_total 1000",
		"unpadded_step_seconds_total 8.028", "default_step_seconds_total 8.028", "padded_step_seconds_total 18.", "padding_ratio 1.29",
	} {
		if !strings.Contains(body, "\nbucketwarm_"+want) {
			t.Errorf("%q is missing from:\n%s", want, body)
		}
	}
	if problems, err := promlint.New(strings.NewReader(body)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
}
